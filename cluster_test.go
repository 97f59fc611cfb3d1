package remutex

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/redistest"
)

func onCluster(t *testing.T, start func(...string) (*redistest.Group, error), test func(*world, *redistest.Group)) {
	t.Parallel()
	group := redistest.Run(t, start)
	w := &world{T: t}
	w.admin = w.clusterClient(group)
	test(w, group)
}

func (w *world) clusterClient(group *redistest.Group) *redis.ClusterClient {
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: group.Addrs()})
	w.Cleanup(func() { _ = rdb.Close() })
	return rdb
}

// wrappers returns rdb as the UniversalClients that hide its type.
func (w *world) wrappers(rdb redis.UniversalClient) []redis.UniversalClient {
	blocking, err := rdb.AutoPipeline()
	w.ok(err)
	duplex, err := rdb.AsyncAutoPipelineWithOptions(&redis.AutoPipelineOptions{FullDuplex: true})
	w.ok(err)
	return []redis.UniversalClient{blocking, duplex, struct{ redis.UniversalClient }{rdb}}
}

func TestClusterTakesAnyNameAndPrefix(t *testing.T) {
	onCluster(t, redistest.StartCluster, func(w *world, group *redistest.Group) {
		for _, prefix := range []string{defaultPrefix, "", "{app}:", "open{", "{}", "a*"} {
			p, rival := w.on(w.clusterClient(group), WithPrefix(prefix)), w.on(w.wrappers(w.clusterClient(group))[0], WithPrefix(prefix))
			w.lockAwkwardNames(p, rival)
			w.workOut(p, rival)
		}

		p := w.on(w.clusterClient(group))
		var wg sync.WaitGroup
		for i := range 300 {
			wg.Go(p.Mutex(fmt.Sprint("many:", i), NonReentrant()).Lock)
		}
		wg.Wait()
		equal(w, len(w.list(p, "many:*")), 300)
		equal(w, len(w.list(w.on(w.wrappers(w.admin)[0]), "many:*")), 300)

		plain := w.on(group.Servers[0].Admin).Mutex("a{b}c{x}", WithPrefix("{a}"))
		err := plain.LockContext(w.patiently())
		w.that(err != nil && strings.Contains(err.Error(), "use a cluster client"), "got %v", err)

		for _, err = range plain.client.List(ctx, "") {
			break
		}
		w.that(err != nil && strings.Contains(err.Error(), "listing locks: the server is part"), "got %v", err)

		closed := w.clusterClient(group)
		mu := w.on(closed).Mutex("n")
		w.free(mu)
		w.ok(closed.Close())
		w.is(mu.LockContext(w.patiently()), ErrClosed)
	})
}

func TestReshardingWhileALockIsHeldAndAwaited(t *testing.T) {
	onCluster(t, redistest.StartReplicatedCluster, func(w *world, group *redistest.Group) {
		p := w.on(w.clusterClient(group))
		mu, released := p.Mutex("{tag}n"), p.Mutex("{tag}released")
		mu.Lock()
		released.Lock()
		held := mu.Context(ctx)
		waiter := w.enterAfter(held, w.on(w.clusterClient(group)).Mutex("{tag}n"))
		w.awaitWaiters("{tag}n", 1)
		steps := 0
		w.ok(group.MoveSlot("{tag}", func() {
			// A nested unlock returns nil only once a renewal has been acknowledged.
			w.ok(mu.LockContext(ctx))
			w.ok(mu.UnlockContext(ctx))
			if steps++; steps == 2 {
				w.ok(released.UnlockContext(ctx))
			}
		}))
		w.that(steps >= 3, "the slot moved in %d steps", steps)
		w.ok(mu.UnlockContext(ctx))
		w.ok(<-waiter)
		equal(w, w.exists("{tag}n") || w.exists("{tag}released"), false)
	})
}

func startEvictingCluster(...string) (*redistest.Group, error) {
	return redistest.StartCluster("--maxmemory-policy", "volatile-lru")
}

func TestNoRenewalCountsWithoutItsGuard(t *testing.T) {
	onCluster(t, startEvictingCluster, func(w *world, group *redistest.Group) {
		mu, unrenewed := w.on(w.clusterClient(group)).Mutex("n"), 0
		mu.Lock()
		w.ok(group.MoveSlot("remutex:n", func() {
			w.ok(mu.LockContext(ctx))
			if mu.UnlockContext(ctx) != nil {
				unrenewed++
			}
		}))
		w.that(unrenewed > 0, "it renewed while its ledger was on another node")
		w.ok(mu.UnlockContext(ctx))
	})
}

// A client that has not met a node does not know yet that it may evict.
func TestGuardsAreKeptUpOnANodeThatIsNewToTheClient(t *testing.T) {
	onCluster(t, startEvictingCluster, func(w *world, group *redistest.Group) {
		renewed, released := w.on(w.clusterClient(group)).Mutex("{tag}a"), w.on(w.clusterClient(group)).Mutex("{tag}b")
		renewed.Lock()
		released.Lock()
		w.ok(group.MoveSlot("{tag}", func() {}))
		w.ok(released.UnlockContext(ctx))
		w.free(released)

		steps := 0
		w.ok(group.MoveSlot("{tag}", func() {
			if steps++; steps == 2 { // the lock and its ledger are on two nodes
				w.ok(renewed.LockContext(ctx))
				equal(w, w.field("{tag}a", "count"), "1")
				w.is(renewed.UnlockContext(ctx), ErrUnavailable)
			}
		}))
		equal(w, steps, 3)
		w.ok(renewed.UnlockContext(ctx))
	})
}

func TestAFrozenShardHoldsUpNoOther(t *testing.T) {
	onCluster(t, func(...string) (*redistest.Group, error) {
		return redistest.StartCluster("--cluster-node-timeout", "60000")
	}, func(w *world, group *redistest.Group) {
		p := w.on(w.clusterClient(group))
		_, frozen, _ := group.Shard("remutex:{a}")
		_, healthy, _ := group.Shard("remutex:{b}")
		w.that(frozen != healthy, "both tags are on one shard")
		w.free(p.Mutex("{a}"))
		w.ok(frozen.Freeze())
		waiting, cancel := context.WithCancel(ctx)
		for i := range 100 {
			visit(waiting, p.Mutex(fmt.Sprint("{a}", i)), nil)
			w.free(p.Mutex(fmt.Sprint("{b}", i)))
		}
		cancel()
		w.ok(frozen.Thaw())
	})
}

func TestWrappersWaitForTheRightReplica(t *testing.T) {
	t.Parallel()
	t.Run("cluster", func(t *testing.T) {
		onCluster(t, func(...string) (*redistest.Group, error) {
			return redistest.StartReplicatedCluster("--cluster-node-timeout", "5000")
		}, func(w *world, group *redistest.Group) {
			rdb := w.clusterClient(group)
			for i, wrapper := range append(w.wrappers(rdb), rdb) {
				name := fmt.Sprint(i)
				_, _, replica := group.Shard(defaultPrefix + name)
				w.unacknowledged(w.on(wrapper), name, replica)
			}
		})
	})
	t.Run("pair", func(t *testing.T) {
		onPair(t, func(w *world, replica *redistest.Server) {
			rdb, _ := w.connect(&redis.Options{})
			for _, wrapper := range w.wrappers(rdb) {
				p := w.on(wrapper)
				w.unacknowledged(p, "n", replica)
				w.workOut(w.process(), p)
			}
		})
	})
}

func TestAMultiDBClientIsRefused(t *testing.T) {
	onServer(t, func(w *world) {
		multi, err := redis.NewMultiDBClient(ctx, &redis.MultiDBOptions{
			Clients: []redis.MultiDBClientConfig{{Options: &redis.Options{Addr: w.server.Addr}, Weight: 1}},
		})
		w.ok(err)
		w.Cleanup(func() { _ = multi.Close() })
		for _, rdb := range []redis.UniversalClient{multi, struct{ *redis.MultiDBClient }{multi}} {
			_, err = New(rdb)
			w.is(err, ErrInvalid)
		}
	})
}
