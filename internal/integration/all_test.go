package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestDoAll(t *testing.T) {
	onEveryTopology(t, map[string]func(*World){
		"takes every lock":             doAllTakesEveryLock,
		"takes none":                   doAllTakesNone,
		"waits in the order of keys":   doAllWaitsInTheOrderOfKeys,
		"never deadlocks":              doAllNeverDeadlocks,
		"re-enters":                    doAllReenters,
		"refuses bad lists":            doAllRefusesBadLists,
		"ends when one lock is lost":   doAllEndsWhenOneLockIsLost,
		"starts again after a loss":    doAllStartsAgainAfterALoss,
		"unlocks when the work panics": doAllUnlocksWhenTheWorkPanics,
	})
}

func mutexes(p Process, names string, opts ...Option) (locks []*Mutex) {
	for _, name := range names {
		locks = append(locks, p.Mutex(string(name), opts...))
	}
	return locks
}

func idle(context.Context) error { return nil }

func doAllTakesEveryLock(w *World) {
	p, q := w.Process(), w.Process()
	locks := append(mutexes(p, "cabc"), p.RWMutex("a").Reader(), p.RWMutex("r").Reader(), p.Mutex("x", NonReentrant()))
	given := slices.Clone(locks)
	var inside context.Context
	w.OK(DoAll(ctx, locks, func(held context.Context) error {
		inside = held
		for _, mu := range locks {
			fence, ok := mu.Fence(held)
			w.That(ok && fence > 0, "a token is missing")
		}
		for _, mu := range append(mutexes(q, "abcrx"), q.RWMutex("a").Reader()) {
			w.Busy(mu)
		}
		w.Free(q.RWMutex("r").Reader())
		return Try(ctx, p.Mutex("b"))
	}))
	w.Is(context.Cause(inside), ErrNotHeld)
	w.That(slices.Equal(locks, given), "the caller's slice has changed")
	Equal(w, len(w.List(p, "")), 0)
}

func doAllTakesNone(w *World) {
	p, q := w.Process(), w.Process()
	for _, busy := range mutexes(q, "abc") {
		h := acquire(w, ctx, busy)
		locks := append(mutexes(p, "ab", WithMinHold(time.Hour)), p.Mutex("c", WithMaxWait(300*time.Millisecond)))
		err := DoAll(ctx, locks, func(context.Context) error { return errors.New("it ran") })
		w.Is(err, context.DeadlineExceeded)
		Equal(w, len(w.List(p, "")), 1)
		w.OK(h.Release())
		freeSoon(w, busy)
	}
}

func doAllWaitsInTheOrderOfKeys(w *World) {
	p, q := w.Process(), w.Process()
	h := acquire(w, ctx, q.Mutex("n"))
	done := Async(func() error { return DoAll(w.Patiently(), mutexes(p, "zna"), idle) })
	awaitLine(w, p, 1)
	Equal(w, fmt.Sprint(w.List(p, "")), "[a n]")
	w.OK(errors.Join(h.Release(), <-done))
}

func doAllNeverDeadlocks(w *World) {
	var balances [3]int
	var wg sync.WaitGroup
	var memory sync.Mutex // the race detector knows nothing of Redis
	for _, pair := range []string{"01", "10", "12", "21", "20", "02"} {
		locks, from, to := mutexes(w.Process(), pair), pair[0]-'0', pair[1]-'0'
		wg.Go(func() {
			for range 10 {
				err := DoAll(w.Patiently(), locks, func(context.Context) error {
					memory.Lock()
					a, b := balances[from], balances[to]
					memory.Unlock()
					<-time.After(100 * time.Microsecond)
					memory.Lock()
					defer memory.Unlock()
					balances[from], balances[to] = a+1, b+1
					return nil
				})
				if err != nil {
					w.Error(err)
				}
			}
		})
	}
	wg.Wait()
	Equal(w, balances, [3]int{40, 40, 40})
}

func doAllReenters(w *World) {
	p, q := w.Process(), w.Process()
	held := p.Mutex("m")
	held.Lock()
	defer held.Unlock()
	w.OK(DoAll(ctx, mutexes(p, "amz"), idle))

	before, after := acquire(w, ctx, q.Mutex("a")), acquire(w, ctx, q.Mutex("n"))
	ticket, err := p.Export(held.Share(ctx))
	w.OK(err)
	callee := w.Process()
	for from, locks := range map[context.Context][]*Mutex{ctx: mutexes(p, "amz"), callee.Import(ctx, ticket): mutexes(callee, "amz")} {
		err = DoAll(from, locks, idle)
		w.Is(err, ErrBusy)
		mentions(w, err, "deadlock")
		Equal(w, fmt.Sprint(w.List(p, "")), "[a m n]")
	}
	released := Async(func() error {
		awaitLine(w, p, 1)
		return errors.Join(before.Release(), after.Release())
	})
	w.OK(errors.Join(DoAll(w.Patiently(), mutexes(p, "mn"), idle), <-released))
	w.Busy(q.Mutex("m"))

	rw := p.RWMutex("r")
	rw.RLock()
	defer rw.RUnlock()
	w.Is(DoAll(ctx, mutexes(p, "ar"), idle), ErrInvalid)
	freeSoon(w, q.Mutex("a"))
}

func doAllRefusesBadLists(w *World) {
	p := w.Process()
	for _, locks := range [][]*Mutex{nil, {nil}, {p.Mutex("a"), w.Process().Mutex("b")}, {p.Mutex("a"), p.Mutex("")}, {new(Mutex)}} {
		w.Is(DoAll(ctx, locks, idle), ErrInvalid)
	}
	w.Is(DoAll(ctx, mutexes(p, "a"), nil), ErrInvalid)
	ended, cancel := context.WithCancel(ctx)
	cancel()
	w.Is(DoAll(ended, mutexes(p, "ab"), idle), context.Canceled)
	Equal(w, len(w.List(p, "")), 0)
}

func doAllEndsWhenOneLockIsLost(w *World) {
	p := w.Process()
	err := DoAll(ctx, mutexes(p, "anz"), func(held context.Context) error {
		w.OK(p.Revoke(ctx, inspect(w, p)))
		w.Is(context.Cause(held), ErrLost)
		return held.Err()
	})
	w.Is(err, ErrLost)
	w.IsNot(err, context.Canceled)
	Equal(w, len(w.List(p, "")), 0)
}

func doAllStartsAgainAfterALoss(w *World) {
	p := w.Process()
	h := acquire(w, ctx, w.Process().Mutex("n"))
	done := Async(func() error { return DoAll(w.Patiently(), mutexes(p, "an"), context.Cause) })
	awaitLine(w, p, 1)
	kept, err := p.Inspect(ctx, "a")
	w.OK(errors.Join(err, p.Revoke(ctx, kept), h.Release(), <-done))
}

func doAllUnlocksWhenTheWorkPanics(w *World) {
	p, failure := w.Process(), errors.New("the work failed")
	w.Is(PanicOf(func() { _ = DoAll(ctx, mutexes(p, "ab"), func(context.Context) error { panic(failure) }) }), failure)
	Equal(w, len(w.List(p, "")), 0)
}

// requestCounter counts the pipelines that take or release locks.
type requestCounter struct {
	mu sync.Mutex
	n  int
}

func (*requestCounter) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (*requestCounter) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (c *requestCounter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if args := cmds[0].Args(); len(args) > 4 && args[0] == "evalsha" && args[2] != 1 {
			c.mu.Lock()
			c.n++
			c.mu.Unlock()
		}
		return next(ctx, cmds)
	}
}

func (c *requestCounter) take() (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, c.n = c.n, 0
	return n
}

func TestDoAllTakesTwoRoundTripsToEachNode(t *testing.T) {
	t.Parallel()
	check := func(w *World, p Process, requests *requestCounter, nodes int) {
		var locks []*Mutex
		for i := range 10 {
			rw := p.RWMutex(strconv.Itoa(i))
			locks = append(locks, []*Mutex{&rw.Mutex, rw.Reader()}[i%2])
		}
		w.OK(DoAll(w.Patiently(), locks, idle)) // which meets the servers, and loads the scripts
		requests.take()
		for range 20 {
			w.OK(DoAll(ctx, locks, idle))
			Equal(w, requests.take(), 2*nodes)
		}
	}
	t.Run("server", func(t *testing.T) {
		OnServer(t, func(w *World) {
			rdb, requests := redis.NewClient(&redis.Options{Addr: w.Server.Addr}), &requestCounter{}
			rdb.AddHook(requests)
			check(w, w.OnNew(rdb), requests, 1)
		})
	})
	t.Run("Cluster", func(t *testing.T) {
		onCluster(t, redistest.StartCluster, func(w *World, group *redistest.Group) {
			rdb, requests := clusterClient(w, group), &requestCounter{}
			rdb.OnNewNode(func(node *redis.Client) { node.AddHook(requests) })
			check(w, w.On(rdb), requests, 3)
		})
	})
}

func TestDoAllKeepsNoLaterLockWhileItWaitsForAFrozenNode(t *testing.T) {
	onCluster(t, redistest.StartCluster, func(w *World, group *redistest.Group) {
		p, rival := w.On(clusterClient(w, group)), w.On(clusterClient(w, group))
		_, frozen, _ := group.Shard("remutex:a")
		later, running := "", frozen
		for running == frozen {
			later += "b"
			_, running, _ = group.Shard("remutex:" + later)
		}
		locks := []*Mutex{p.Mutex("a"), p.Mutex(later)}
		w.OK(DoAll(w.Patiently(), locks, idle))
		w.Free(rival.Mutex(later))
		expiriesSet := func() string { return running.Info("commandstats", "cmdstat_pexpire") }
		before := expiriesSet()
		w.OK(frozen.Freeze())
		done := Async(func() error { return DoAll(w.Patiently(), locks, idle) })
		w.Eventually("the later lock to be taken", func() bool { return expiriesSet() != before })
		err := <-Visit(w.Within(2*time.Second), rival.Mutex(later), nil)
		w.OK(errors.Join(err, frozen.Thaw(), <-done))
	})
}
