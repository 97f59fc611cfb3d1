package integration

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/server"
	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

// The locks would like 1,500 calls a second for their renewals and checks. They get 500, and can do with 100.
func TestAServerThatIsTooSlowIsNotBuriedInCopies(t *testing.T) {
	const locks, ttl, callTime = 1000, 15 * time.Second, 2 * time.Millisecond
	InFakeTime(t, func(w *World) {
		_, link := w.Connect(&redis.Options{})
		p := w.OnNew(redis.NewClusterClient(&redis.ClusterOptions{
			ClusterSlots: func(context.Context) ([]redis.ClusterSlot, error) {
				return []redis.ClusterSlot{{End: 16383, Nodes: []redis.ClusterNode{{Addr: "127.0.0.1:1"}}}}, nil
			},
			Dialer: link.Dial, PoolSize: AmplePool,
		}), remutex.WithTTL(ttl), remutex.NonReentrant())
		w.Free(p.Mutex("first"))
		slow := grantAfter(w, callTime)

		var wg sync.WaitGroup
		for i := range locks {
			wg.Go(p.Mutex(fmt.Sprint(i)).Lock)
		}
		wg.Wait()
		time.Sleep(2 * ttl)
		Equal(w, p.Log.Count("lock lost"), 0)
		w.That(slow.Load() > int64(2*ttl/callTime), "the server had time to spare, with %d calls", slow.Load())
		w.That(w.Mini.TotalConnectionCount() < 60, "it opened %d connections", w.Mini.TotalConnectionCount())

		calls := grantAfter(w, 0)
		time.Sleep(100 * time.Millisecond)
		w.That(calls.Load() < 3*locks, "%d calls were waiting: more than a renewal and a check for each lock", calls.Load())
	})
}

// grantAfter has the server take one call at a time, and agree to each without running its script.
func grantAfter(w *World, callTime time.Duration) *atomic.Int64 {
	core, calls := make(chan struct{}, 1), new(atomic.Int64)
	w.Mini.Server().SetPreHook(func(c *server.Peer, name string, args ...string) bool {
		isFor := func(kind store.Kind) bool { return Scripts[kind].SHA == args[0] }
		if name != "EVALSHA" || !slices.ContainsFunc([]store.Kind{store.Acquire, store.Renew, store.Release, store.Check}, isFor) {
			return false
		}
		if keys, _ := strconv.Atoi(args[1]); redistest.Slot(args[2]) != redistest.Slot(args[1+keys]) {
			c.WriteError("CROSSSLOT Keys in request don't hash to the same slot") // which miniredis never says
			return true
		}
		calls.Add(1)
		core <- struct{}{}
		time.Sleep(callTime)
		<-core
		reply := []int{1, 1, 1}
		if isFor(store.Check) {
			reply = []int{0, 0, -1, 1}
		}
		c.WriteLen(len(reply))
		for _, n := range reply {
			c.WriteInt(n)
		}
		return true
	})
	return calls
}
