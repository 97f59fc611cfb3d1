package remutex

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/redistest"
)

func onPair(t *testing.T, test func(w *world, replica *redistest.Server)) {
	t.Parallel()
	pair := redistest.Run(t, redistest.StartPair)
	test(worldOf(t, pair.Servers[0]), pair.Servers[1])
}

// unacknowledged checks that, with WithReplicaAcks(1), nothing counts while replica is frozen.
func (w *world) unacknowledged(p process, name string, replica *redistest.Server) {
	w.Helper()
	mu := p.Mutex(name, WithReplicaAcks(1))
	w.free(mu)
	w.ok(replica.Freeze())
	w.is(try(ctx, mu), ErrUnavailable)
	w.ok(replica.Thaw())
	w.ok(<-visit(w.patiently(), mu, nil))
}

func TestWithReplicaAcksAGrantCountsOnlyOnceTheyHaveIt(t *testing.T) {
	onPair(t, func(w *world, replica *redistest.Server) {
		p := w.process(WithReplicaAcks(1))
		w.unacknowledged(p, "n", replica)
		w.is(try(ctx, p.Mutex("two", WithReplicaAcks(2))), ErrUnavailable)

		// Nor do a renewal and a hand-over.
		mu, renewed := p.Mutex("n"), p.Mutex("renewed", WithTTL(shortTTL))
		mu.Lock()
		renewed.Lock()
		var thawed atomic.Bool
		waiter := visit(w.patiently(), w.process(WithReplicaAcks(1)).Mutex("n"), func(context.Context) {
			if !thawed.Load() {
				w.Error("a hand-over counted that no replica has")
			}
		})
		w.awaitSubscribers(1)
		w.ok(replica.Freeze())
		w.ok(mu.UnlockContext(ctx))
		w.free(p.Mutex("off", WithReplicaAcks(0)))
		<-renewed.Context(ctx).Done()
		thawed.Store(true)
		w.ok(replica.Thaw())
		w.ok(<-waiter)
		w.is(renewed.UnlockContext(ctx), ErrLost)
	})
}

func TestAReplicaThatJoinsIsWaitedForAtOnce(t *testing.T) {
	onServer(t, func(w *world) {
		p, replica := w.process(), redistest.Run(w.T, redistest.Start)
		w.is(try(ctx, p.Mutex("one", WithReplicaAcks(1))), ErrUnavailable)
		w.ok(replica.Follow(w.server))
		w.ok(w.server.AwaitReplicas(1))
		w.ok(replica.Freeze())
		w.is(try(w.within(2*time.Second), p.Mutex("n")), ErrUnavailable)
	}, "--repl-ping-replica-period", "1")
}

// following returns a process whose new connections go wherever addr says, as behind DNS.
func (w *world) following(addr *atomic.Value, opts ...Option) process {
	moving := &world{T: w.T, dial: func() (net.Conn, error) { return net.Dial("tcp", addr.Load().(string)) }}
	return moving.process(opts...)
}

func TestAWaiterLeavesADemotedPrimary(t *testing.T) {
	onPair(t, func(w *world, replica *redistest.Server) {
		var addr atomic.Value
		addr.Store(w.server.Addr)
		mu := w.following(&addr).Mutex("n")
		mu.Lock()
		waiter := w.enterAfter(mu.Context(ctx), w.following(&addr).Mutex("n"))
		w.awaitWaiters("n", 1)
		addr.Store(replica.Addr)
		w.ok(replica.Promote())
		w.ok(w.server.Follow(replica))
		w.isNot(mu.UnlockContext(ctx), ErrLost)
		w.ok(<-waiter)
	})
}

func TestAnUnrelatedServerAtTheSameAddressIsLikeARestart(t *testing.T) {
	onServer(t, func(w *world) {
		other := redistest.Run(w.T, redistest.Start)
		w.eventually("it to be no new server", func() bool { return other.Info("server", "uptime_in_seconds") >= "2" })
		var addr atomic.Value
		addr.Store(w.server.Addr)
		holder, rival := w.process(WithTTL(shortTTL)), w.following(&addr, WithTTL(shortTTL), defaultGrace)
		mu := holder.Mutex("n")
		mu.Lock()
		addr.Store(other.Addr)
		w.server.Kill()
		w.ok(<-w.enterAfter(mu.Context(ctx), rival.Mutex("n")))
	})
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(*redistest.Group) error{
		"killed": func(g *redistest.Group) error { g.Servers[0].Kill(); return nil },
		"frozen": func(g *redistest.Group) error { return g.Servers[0].Freeze() },
		"manual": func(g *redistest.Group) error {
			return g.SentinelNodes[0].Admin.Do(ctx, "sentinel", "failover", redistest.MasterName).Err()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, group := &world{T: t}, redistest.Run(t, redistest.StartSentinel)
			options := func() *redis.FailoverOptions {
				return &redis.FailoverOptions{MasterName: redistest.MasterName, SentinelAddrs: group.SentinelAddrs()}
			}
			holder, rival := w.onNew(redis.NewFailoverClient(options())), w.onNew(redis.NewFailoverClusterClient(options()))
			w.workOut(holder, rival)
			w.failOver(holder, rival, group.Servers[1], func() { w.ok(fail(group)) })
		})
	}
}

// failOver checks that a hold and a wait both live through fail.
func (w *world) failOver(holder, rival process, replica *redistest.Server, fail func()) {
	mu := holder.Mutex("n")
	w.ok(mu.LockContext(w.patiently()))
	waiter := w.enterAfter(mu.Context(ctx), rival.Mutex("n"))
	fail()
	w.eventually("the promotion", func() bool { return replica.Info("replication", "role") == "master" })
	w.ok(mu.LockContext(ctx))
	w.eventually("a renewal there", func() bool {
		mu.Unlock()
		mu.Lock()
		return replica.Admin.HGet(ctx, "remutex:n", "count").Val() == "2"
	})
	w.ok(mu.UnlockContext(ctx))
	w.ok(mu.UnlockContext(ctx))
	w.ok(<-waiter)
}
