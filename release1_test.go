package remutex

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/remutex/remutex/internal/redistest"
)

// release1 is a process of the first release: its scripts, as frozen in
// testdata, called with the arguments that it gave them.
type release1 struct {
	*world
	leases int
}

// call returns the result code of one operation.
func (r *release1) call(script, name, token string, ms int, detail string) int64 {
	r.Helper()
	source, err := os.ReadFile("testdata/release1/" + script + ".lua")
	r.ok(err)
	policy := strings.TrimPrefix(r.server.Info("memory", "maxmemory_policy"), "noeviction")
	header := fmt.Sprintf("%s 0 0 %s 0 30000 0 0", r.server.Info("replication", "master_replid"), r.server.Info("server", "run_id"))
	results, err := r.admin.Eval(ctx, string(source), []string{testLedger, defaultPrefix + name}, policy, header, ms, detail, token).Slice()
	r.ok(err)
	if len(results) == 3 {
		return 1
	}
	if list, ok := results[4].([]any); ok {
		return list[0].(int64)
	}
	return results[4].(int64)
}

const (
	release1Granted = 1
	release1Busy    = 2
	release1Closed  = 3
)

func (r *release1) newToken() string {
	r.leases++
	return fmt.Sprint("old:1:CLIENT:", r.leases)
}

func (r *release1) acquire(name, token string) int64 {
	return r.call("acquire", name, token, 30000, "30000 0 0")
}

func TestRelease1AndThisOneExcludeEachOther(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"noeviction", "volatile-lru"} {
		t.Run(policy, func(t *testing.T) {
			onServer(t, func(w *world) {
				old, mu := &release1{world: w}, w.process().Mutex("n")
				w.eventually("the server to open", func() bool { return old.acquire("warm-up", "old:1:CLIENT:0") == release1Granted })

				// Each hands over to the other, which waits in line.
				token := old.newToken()
				mu.Lock()
				equal(w, old.acquire("n", token), release1Busy)
				mu.Unlock()
				equal(w, w.field("n", "owner"), token)
				equal(w, old.acquire("n", token), release1Granted)
				w.busy(mu)
				waiter := visit(w.patiently(), mu, nil)
				w.awaitWaiters("n", 1)
				equal(w, old.call("renew", "n", "1 2 1 1 0 "+token, 30000, ""), release1Granted)
				equal(w, old.call("release", "n", token, 0, ""), release1Granted)
				w.ok(<-waiter)

				work := func() {
					count, _ := w.admin.Get(ctx, "count").Int()
					fence, _ := w.admin.HGet(ctx, "remutex:n", "since").Int64()
					previous, _ := w.admin.Get(ctx, "fence").Int64()
					w.admin.Set(ctx, "fence", fence, 0)
					if w.admin.Set(ctx, "count", count+1, 0); fence <= previous {
						w.Errorf("the token %d follows %d", fence, previous)
					}
				}
				var wg sync.WaitGroup
				wg.Go(func() {
					for range 100 {
						w.ok(mu.Do(ctx, func(context.Context) error { work(); return nil }))
					}
				})
				for range 100 {
					token := old.newToken()
					w.eventually("its turn", func() bool { return old.acquire("n", token) == release1Granted })
					work()
					equal(w, old.call("release", "n", token, 0, ""), release1Granted)
				}
				wg.Wait()
				equal(w, w.admin.Get(ctx, "count").Val(), "200")
			}, "--maxmemory-policy", policy)
		})
	}
}

func TestRelease1AndThisOneRespectEachOthersClosures(t *testing.T) {
	onPair(t, func(w *world, replica *redistest.Server) {
		w.ok(replica.Promote())
		w = worldOf(w.T, replica)
		old, p := &release1{world: w}, w.onNew(replica.Admin)
		w.is(try(w.within(time.Second), p.Mutex("n")), ErrUnavailable)
		equal(w, old.acquire("n", old.newToken()), release1Closed)

		// Release 1 writes a closure as a time alone.
		w.admin.HSet(ctx, testLedger, "closed", time.Now().Add(time.Hour).UnixMicro())
		err := try(ctx, p.Mutex("n"))
		w.that(err != nil && strings.Contains(err.Error(), "another client found"), "got %v", err)
	})
}

func TestAClosureReachesTheLedgerOfEachSlotInUse(t *testing.T) {
	onCluster(t, redistest.StartCluster, func(w *world, _ *redistest.Group) {
		w.is(try(w.within(time.Second), w.on(w.admin, defaultGrace).Mutex("n")), ErrUnavailable)
		slot, closed := w.admin.ClusterKeySlot(ctx, "remutex:n").Val(), false
		for key := range w.admin.Scan(ctx, 0, "*", 0).Iterator().Vals(ctx) {
			closed = closed || w.admin.ClusterKeySlot(ctx, key).Val() == slot && w.admin.HExists(ctx, key, "closed").Val()
		}
		w.that(closed, "release 1 would not find the slot closed")
	})
}
