package remutex_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestALockIsItsPrefixAndName(t *testing.T) {
	Everywhere(t, func(w *World) {
		a, b := w.Process(), w.Process()
		mu := a.Mutex("x:y")
		mu.Lock()
		w.Busy(a.Mutex("x:y"))
		w.Busy(b.Mutex("x:y"))
		w.Busy(b.Mutex("y", WithPrefix("remutex:x:")))
		w.Free(b.Mutex("x:z"))
		w.Free(b.Mutex("x:y", WithPrefix("other:")))
		mu.Unlock()
		w.Free(b.Mutex("x:y"))
	})
}

// With -race this also shows that an Unlock happens before the next Lock.
func TestGoroutinesThatShareAMutexExcludeEachOther(t *testing.T) {
	Everywhere(t, func(w *World) {
		mu := w.Process().Mutex("n")
		var counter int
		var latest int64
		var wg sync.WaitGroup
		for range 50 {
			wg.Go(func() {
				for range 10 {
					mu.Lock()
					seen, fence := counter, FenceOf(mu)
					if fence <= latest {
						w.Errorf("the token %d came after %d", fence, latest)
					}
					w.Admin.Ping(ctx)
					counter, latest = seen+1, fence
					mu.Unlock()
				}
			})
		}
		wg.Wait()
		Equal(w, counter, 500)
		Equal(w, w.Exists("n"), false)
	})
}

var ctx = context.Background()

func TestMain(m *testing.M) {
	if addr := os.Getenv(counterServerEnv); addr != "" {
		runCounterProcess(addr)
		return
	}
	if os.Getenv(shutdownEnv) != "" {
		lockAfterShutdown()
		return
	}
	Main(m)
}

const counterServerEnv = "REMUTEX_TEST_COUNTER_SERVER"

func runCounterProcess(addr string) {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	locks, _ := New(rdb, WithRestartGrace(0))
	var wg sync.WaitGroup
	for range 5 {
		wg.Go(func() {
			mu := locks.Mutex("counter")
			for range 20 {
				mu.Lock()
				n, _ := rdb.Get(ctx, "counter").Int()
				mu.Lock()
				rdb.Set(ctx, "counter", n+1, 0)
				mu.Unlock()
				mu.Unlock()
			}
		})
	}
	wg.Wait()
}

func TestProcessesExcludeEachOther(t *testing.T) {
	count := func(w *World, addr string) {
		var results []<-chan error
		for range 4 {
			child := exec.CommandContext(w.Patiently(), os.Args[0])
			child.Env, child.Stderr = append(os.Environ(), counterServerEnv+"="+addr), os.Stderr
			redistest.DieWithParent(child)
			results = append(results, Async(child.Run))
		}
		for _, result := range results {
			w.OK(<-result)
		}
	}
	t.Run("miniredis", func(t *testing.T) {
		w, mini := &World{T: t}, miniredis.RunT(t)
		count(w, mini.Addr())
		mini.CheckGet(t, "counter", "400")
	})
	t.Run("server", func(t *testing.T) {
		w := WorldOf(t, redistest.Run(t, redistest.Start))
		count(w, w.Server.Addr)
		Equal(w, w.Admin.Get(ctx, "counter").Val(), "400")
	})
}

func TestTheHolderLocksAgainWithAnyMethod(t *testing.T) {
	Everywhere(t, func(w *World) {
		p, rival := w.Process(), w.Process().Mutex("n")
		mu := p.Mutex("n")
		mu.Lock()
		fence := FenceOf(mu)
		p.Mutex("n", WithTTL(time.Hour)).Lock()
		Equal(w, mu.TryLock(), true)
		w.OK(mu.LockContext(ctx))
		w.OK(mu.Do(ctx, func(ctx context.Context) error {
			Equal(w, w.Field("n", "count"), "5")
			nested, _ := mu.Fence(ctx)
			Equal(w, nested, fence)
			return nil
		}))
		w.That(w.Admin.PTTL(ctx, "remutex:n").Val() <= DefaultTTL, "a nested lock changed the TTL")
		for _, count := range []string{"4", "3", "2", "1"} {
			Equal(w, w.Field("n", "count"), count)
			w.Busy(rival)
			mu.Unlock()
		}
		w.Free(rival)
	})
}

func TestOnlyTheHolderUnlocks(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n")
		w.Is(mu.UnlockContext(ctx), ErrNotHeld)
		mu.Lock()
		err := <-Async(func() error { return mu.UnlockContext(ctx) })
		w.Is(err, ErrNotHeld)
		w.That(strings.Contains(err.Error(), "NonReentrant"), "no hint in %q", err)
		w.Is(<-Async(func() error { return PanicOf(mu.Unlock) }), ErrNotHeld)
		w.Is(p.Mutex("n", NonReentrant()).UnlockContext(ctx), ErrNotHeld)
		w.Is(w.Process().Mutex("n").UnlockContext(ctx), ErrNotHeld)
		Equal(w, w.Field("n", "count"), "1")
		w.OK(mu.UnlockContext(ctx))
		w.Is(mu.UnlockContext(ctx), ErrNotHeld)
	})
}

func TestNonReentrantIsASyncMutex(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n", NonReentrant())
		mu.Lock()
		Equal(w, mu.TryLock(), false)
		Equal(w, p.Mutex("n").TryLock(), false)
		w.Is(Try(mu.Share(ctx), p.Mutex("n")), ErrBusy)
		first := mu.Context(ctx)
		unlocked := Async(func() error {
			awaitQueued(w, p, "n", 1)
			return mu.UnlockContext(ctx)
		})
		mu.Lock() // waits for the other goroutine's Unlock
		w.OK(<-unlocked)
		w.Is(context.Cause(first), ErrNotHeld)
		w.OK(<-Async(func() error { return mu.Context(ctx).Err() }))
		mu.Unlock()
		w.Is(PanicOf(mu.Unlock), ErrNotHeld)
	})
}

func TestOnlyShareLendsTheHold(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n")
		mu.Lock()
		defer mu.Unlock()
		held, shared := mu.Context(ctx), mu.Share(ctx)
		w.Is(<-Async(func() error { return Try(held, mu) }), ErrBusy)
		w.Is(<-Async(func() error { return Try(shared, w.Process().Mutex("n")) }), ErrBusy)

		var inside, total atomic.Int64
		var borrowers []<-chan error
		fence := FenceOf(mu)
		for range 8 {
			borrowers = append(borrowers, Visit(shared, p.Mutex("n"), func(ctx context.Context) {
				if inside.Add(1) != 1 || w.Field("n", "count") != "2" || FenceOf(mu) != fence {
					w.Error("a borrower was not alone inside its lender's hold")
				}
				// A borrower may lend too.
				if <-Visit(mu.Share(ctx), mu, func(context.Context) { total.Add(1) }) != nil {
					w.Error("a borrower could not lend")
				}
				inside.Add(-1)
			}))
		}
		for _, done := range borrowers {
			w.OK(<-done)
		}
		Equal(w, total.Load(), 8)
		Equal(w, w.Field("n", "count"), "1")
	})
}

func TestABorrowerKeepsTheLockPastItsLender(t *testing.T) {
	Everywhere(t, func(w *World) {
		p, rival := w.Process(), w.Process().Mutex("n")
		mu := p.Mutex("n")
		mu.Lock()
		shared, fence := mu.Share(ctx), FenceOf(mu)
		inside, leave := make(chan struct{}), make(chan struct{})
		borrower := Visit(shared, mu, func(context.Context) { close(inside); <-leave })
		<-inside
		var lateFence int64
		late := Visit(context.WithoutCancel(shared), mu, func(context.Context) { lateFence = FenceOf(mu) })
		awaitQueued(w, p, "n", 1)

		mu.Unlock()
		w.Busy(rival)
		Equal(w, w.Field("n", "count"), "1")
		w.Is(Try(shared, mu), ErrBusy)
		close(leave)
		w.OK(<-borrower)
		w.Is(context.Cause(shared), ErrNotHeld)
		w.OK(<-late)
		w.That(lateFence > fence, "the queued borrower entered the old hold")
		w.Free(rival)
	})
}

func TestAContextCarriesItsHold(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		a, b := p.Mutex("a"), p.Mutex("b")
		w.Is(context.Cause(a.Context(ctx)), ErrNotHeld)
		a.Lock()
		w.Is(<-Async(func() error { return context.Cause(a.Share(ctx)) }), ErrNotHeld)
		held := a.Context(ctx)
		_, ok := b.Fence(held)
		Equal(w, ok, false)
		w.OK(b.Do(held, func(ctx context.Context) error {
			fence, _ := p.Mutex("a").Fence(ctx)
			Equal(w, fence, FenceOf(a))
			return nil
		}))

		for range 1000 {
			w.OK(a.Do(ctx, func(context.Context) error { return nil }))
			if w.Mini != nil {
				break // too slow there
			}
		}
		kept := a.KeptContexts()
		w.That(kept < 10, "the hold keeps %d contexts", kept)
		w.OK(held.Err())
		a.Unlock()
		w.Is(context.Cause(held), ErrNotHeld)
	})
}

// merged has the values of two contexts.
type merged struct {
	context.Context
	second context.Context
}

func (m merged) Value(key any) any { return cmp.Or(m.Context.Value(key), m.second.Value(key)) }

func TestAMergedContextLendsTheHoldsOfBoth(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		x, y := p.Mutex("x"), p.Mutex("y")
		x.Lock()
		y.Lock()
		both := merged{x.Share(w.Patiently()), y.Share(ctx)}
		w.OK(errors.Join(<-Visit(both, x, nil), <-Visit(both, y, nil)))
	})
}

// countingContext counts the look-ups that pass through it.
type countingContext struct {
	context.Context
	lookUps *int
}

func (c countingContext) Value(key any) any {
	*c.lookUps++
	return c.Context.Value(key)
}

func TestNestedDoDoesNotSearchTheContextsAroundIt(t *testing.T) {
	OnServer(t, func(w *World) {
		const depth = 200
		p, lookUps := w.Process(), 0
		var nest func(ctx context.Context, level int) error
		nest = func(ctx context.Context, level int) error {
			if level == depth {
				return nil
			}
			// Some levels lock again, and some take a lock for the first time.
			return p.Mutex(strconv.Itoa(level/2)).Do(countingContext{ctx, &lookUps}, func(ctx context.Context) error { return nest(ctx, level+1) })
		}
		w.OK(nest(ctx, 0))
		w.That(lookUps < 10*depth, "%d look-ups", lookUps)
	})
}

func TestDoUnlocksAfterAnErrorOrAPanic(t *testing.T) {
	Everywhere(t, func(w *World) {
		mu, failure := w.Process().Mutex("n"), errors.New("failure")
		Equal(w, mu.Do(ctx, func(context.Context) error { return failure }), failure)
		Equal(w, w.Exists("n"), false)
		Equal(w, PanicOf(func() { _ = mu.Do(ctx, func(context.Context) error { panic(failure) }) }), failure)
		Equal(w, w.Exists("n"), false)
		w.Is(mu.Do(ctx, nil), ErrInvalid)
	})
}

func TestCond(t *testing.T) {
	Everywhere(t, func(w *World) {
		cond, turn := sync.NewCond(w.Process().Mutex("n")), 0
		var wg sync.WaitGroup
		for i := range 5 {
			wg.Go(func() {
				cond.L.Lock()
				defer cond.L.Unlock()
				for turn != 4-i {
					cond.Wait()
				}
				turn++
				cond.Broadcast()
			})
		}
		wg.Wait()
		Equal(w, turn, 5)
	})
}

func TestRoundTrips(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		w.Free(p.Mutex("n")) // where there are slots, the first use of each may take more
		mu, before := p.Mutex("n"), p.Link.RoundTrips()
		mu.Lock()
		mu.Unlock()
		Equal(w, p.Link.RoundTrips()-before, 2)
		mu.Lock()
		mu.Lock()
		mu.Unlock()
		mu.Unlock()
		Equal(w, p.Link.RoundTrips()-before, 6)
	})
}

func TestNothingStaysOfANameThatNobodyUses(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		var wg sync.WaitGroup
		names := 100
		if w.Proxy != nil {
			names = 5 // the proxy is slow
		}
		for g := range 100 {
			wg.Go(func() {
				for i := range names {
					mu := p.Mutex(fmt.Sprint(g, ":", i))
					mu.Lock()
					mu.Unlock()
				}
			})
		}
		wg.Wait()
		ledgers := w.Admin.Keys(ctx, "*").Val()
		w.That(len(ledgers) == 1 || w.Profile.CrossSlot != "", "%d keys are left", len(ledgers))
		for _, key := range ledgers {
			w.That(store.IsLedger(key) && w.Admin.HLen(ctx, key).Val() < 14, "%s is left, or grows", key)
		}
		Equal(w, p.LocksAndLeases(), 0)
	})
}

// awaitQueued waits until n goroutines of p queue behind another for name.
func awaitQueued(w *World, p Process, name string, n int) {
	w.Helper()
	w.Eventually("the queued goroutines", func() bool { return p.Queued(name) == n })
}

func TestNothingKeepsALockAfterItsUnlock(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, state := w.Process(), new([64]byte)
		kept := weak.Make(state)
		w.Free(p.Mutex("n", WithOnLost(func(string, error) { state[0]++ })))
		synctest.Wait()
		runtime.GC()
		w.That(kept.Value() == nil, "its options are still reachable")
	})
}
