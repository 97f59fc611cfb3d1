package remutex_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

const linger = 100 * time.Millisecond

// eachKind runs a test in fake time with a way to acquire each kind of lock, called "n".
func eachKind(t *testing.T, test func(w *World, p Process, acquire func() *Hold)) {
	for kind, acquire := range map[LockKind]func(Process) (*Hold, error){
		KindMutex:     func(p Process) (*Hold, error) { return p.Mutex("n").Acquire(ctx) },
		KindReader:    func(p Process) (*Hold, error) { return p.RWMutex("n").Reader().Acquire(ctx) },
		KindSemaphore: func(p Process) (*Hold, error) { return p.Semaphore("n", 2).Acquire(ctx, 1) },
	} {
		t.Run(kind.String(), func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				p := w.Process(WithLinger(linger))
				time.Sleep(time.Second) // for tokens to gather, and the warm-up to be released
				test(w, p, func() *Hold { return mustHold(w)(acquire(p)) })
			})
		})
	}
}

func TestALockThatLingersIsLockedAgainWithoutARoundTrip(t *testing.T) {
	eachKind(t, func(w *World, p Process, acquire func() *Hold) {
		first := acquire()
		trips := p.Link.RoundTrips()
		p.Link.Silence()
		w.OK(first.Release())
		w.Is(context.Cause(first.Context(ctx)), ErrNotHeld)
		for range 99 {
			time.Sleep(time.Millisecond)
			h := acquire()
			w.OK(errors.Join(context.Cause(h.Context(ctx)), h.Release()))
		}
		Equal(w, p.Link.RoundTrips(), trips)
		p.Link.Heal()
		w.Busy(w.Process().Mutex("n"))
		synctest.Sleep(time.Millisecond)
		Equal(w, w.Exists("n"), false)
		Equal(w, p.LocksAndLeases(), 0)
	})
}

func TestARivalWaitsOnlyForTheLingerAndOneHold(t *testing.T) {
	const work = 7 * time.Millisecond
	eachKind(t, func(w *World, _ Process, acquire func() *Hold) {
		rival := w.Process().Mutex("n")
		time.Sleep(time.Second) // for tokens to gather
		h, began := acquire(), time.Now()
		var inside atomic.Bool
		entered := Async(func() error {
			return rival.Do(ctx, func(context.Context) error {
				if waited := time.Since(began); inside.Load() || waited < linger || waited > linger+work {
					return fmt.Errorf("it entered after %v; beside a holder: %t", waited, inside.Load())
				}
				return nil
			})
		})
		for ; len(entered) == 0; h = acquire() {
			inside.Store(true)
			time.Sleep(work)
			inside.Store(false)
			w.OK(h.Release())
		}
		w.OK(errors.Join(h.Release(), <-entered))
	})
}

func TestAHoldOnALeaseThatHasLingeredOutlastsItAndHearsOfALoss(t *testing.T) {
	eachKind(t, func(w *World, p Process, acquire func() *Hold) {
		w.OK(acquire().Release())
		h := acquire()
		time.Sleep(2 * DefaultTTL)
		w.OK(context.Cause(h.Context(ctx)))
		p.Link.Refuse()
		w.OK(<-w.EnterAfter(h.Context(ctx), w.Process().Mutex("n")))
		w.Is(h.Release(), ErrLost)
	})
}

func TestCloseAndShutdownReleaseWhatLingers(t *testing.T) {
	eachKind(t, func(w *World, p Process, acquire func() *Hold) {
		w.OK(errors.Join(acquire().Release(), p.Close()))
		Equal(w, w.Exists("n"), false)
	})
	eachKind(t, func(w *World, p Process, acquire func() *Hold) {
		other := mustHold(w)(p.Mutex("other").Acquire(ctx))
		w.OK(acquire().Release())
		down := Async(func() error { return p.Shutdown(ctx) })
		synctest.Wait()
		Equal(w, w.Exists("n"), false)
		w.OK(other.Release())
		Equal(w, w.Exists("other"), false)
		w.OK(<-down)
	})
}

func TestWhatLingersNeverKeepsItsOwnProcessOut(t *testing.T) {
	eachKind(t, func(w *World, p Process, acquire func() *Hold) {
		for _, try := range []func() (*Hold, error){
			func() (*Hold, error) { return p.Mutex("n", WithLinger(0)).TryAcquire(ctx) },
			func() (*Hold, error) { return p.Mutex("n", WithNote("x")).TryAcquire(ctx) },
			func() (*Hold, error) { return p.RWMutex("n").Reader().TryAcquire(ctx) },
			func() (*Hold, error) { return p.Semaphore("n", 2).TryAcquire(ctx, 2) },
			func() (*Hold, error) { return nil, DoAll(ctx, []*Mutex{p.Mutex("m"), p.Mutex("n")}, noWork) },
		} {
			began := time.Now()
			w.OK(acquire().Release())
			_ = mustHold(w)(try()).Release()
			Equal(w, time.Since(began), 0)
		}
	})
}

func TestALeaseThatIsRevokedWhileItLingersIsNeitherReportedNorUsedAgain(t *testing.T) {
	eachKind(t, func(w *World, p Process, acquire func() *Hold) {
		first := acquire()
		w.OK(first.Release())
		info, err := p.Inspect(ctx, "n")
		w.OK(errors.Join(err, p.Revoke(ctx, info)))
		h := acquire()
		w.That(h.Owner() != first.Owner(), "it has the same lease")
		w.OK(h.Release())
		time.Sleep(time.Second)
		Equal(w, p.Log.Count("lost"), 0)
	})
}

func TestTokensRiseThroughLingering(t *testing.T) {
	test := func(w *World) {
		var mu sync.Mutex
		var last int64
		var wg sync.WaitGroup
		for range 2 {
			lock := w.Process(WithLinger(3 * time.Millisecond)).Mutex("n")
			wg.Go(func() {
				for i := range 1500 {
					if i%100 == 0 {
						time.Sleep(time.Millisecond)
					}
					lock.Lock()
					fence := FenceOf(lock)
					mu.Lock()
					if fence <= last {
						w.Errorf("the token %d follows %d", fence, last)
					}
					last = fence
					mu.Unlock()
					lock.Unlock()
				}
			})
		}
		wg.Wait()
	}
	// Not beside other tests, since it keeps both cores busy.
	InFakeTime(t, test)
	test(WorldOf(t, redistest.Run(t, redistest.Start)))
}

func TestLingeringLeavesTheOtherOptionsAsTheyAre(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, rival, must := w.Process(WithLinger(time.Hour)), w.Process(), mustHold(w)
		w.OK(must(p.Mutex("kept", WithMinHold(time.Minute)).Acquire(ctx)).Release())
		w.Busy(p.Mutex("kept"))

		ticket, err := must(p.Mutex("detached").Acquire(ctx)).Detach(ctx, time.Minute)
		w.OK(err)
		w.OK(must(rival.Mutex("detached").Resume(ctx, ticket)).Release())

		limited := p.Mutex("limited", WithMaxHold(time.Second))
		w.OK(must(limited.Acquire(ctx)).Release())
		time.Sleep(time.Minute)
		h, began := must(limited.Acquire(ctx)), time.Now()
		<-h.Context(ctx).Done()
		Equal(w, time.Since(began), time.Second)

		must(rival.Mutex("b").Acquire(ctx))
		w.Is(DoAll(w.Within(time.Second), []*Mutex{p.Mutex("a"), p.Mutex("b")}, noWork), ErrBusy)
		synctest.Wait()
		Equal(w, w.Exists("a"), false)
		w.Is(p.Mutex("n", WithLinger(-1)).LockContext(ctx), ErrInvalid)
	})
}

func TestTriesAndDoAllUseWhatLingers(t *testing.T) {
	for name, use := range map[string]func(Process) error{
		"try": func(p Process) error { return Try(ctx, p.Mutex("a")) },
		"DoAll": func(p Process) error {
			return DoAll(ctx, []*Mutex{p.Mutex("a"), p.Mutex("b"), p.Mutex("c"), p.Mutex("d"), p.Mutex("e")}, noWork)
		},
	} {
		t.Run(name, func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				p := w.Process(WithLinger(time.Second))
				time.Sleep(2 * time.Second)
				w.OK(use(p))
				before := p.Link.RoundTrips()
				for range 10 {
					time.Sleep(time.Millisecond)
					w.OK(use(p))
				}
				Equal(w, p.Link.RoundTrips(), before)
			})
		})
	}
}

func TestALeaseWithoutTokensDoesNotLinger(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, rival := w.Process(WithLinger(time.Minute)), w.Process()
		time.Sleep(time.Second)
		for range 512 {
			w.OK(mustHold(w)(p.Mutex("n").Acquire(ctx)).Release())
		}
		synctest.Wait()
		w.Free(rival.Mutex("n"))
	})
}

func TestATryDoesNotOvertakeAReleaseOfItsOwnProcess(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process(WithLinger(linger))
		time.Sleep(time.Second)
		s, must := p.Semaphore("n", 2), mustHold(w)
		w.OK(must(p.Semaphore("warm", 2, WithLinger(0)).Acquire(ctx, 1)).Release())
		a, b := must(s.Acquire(ctx, 1)), must(s.Acquire(ctx, 1))
		defer func() { w.OK(a.Release()) }()
		tap := p.Link.Tap(store.Shared, Request)
		go func() { <-tap.Caught; time.Sleep(200 * time.Millisecond); tap.Pass() }()
		w.OK(b.Release())
		<-tap.Caught
		w.OK(must(s.TryAcquire(ctx, 1)).Release())
	})
}

// pausing has ended, and runs pause when it is first asked for its error.
type pausing struct {
	context.Context
	once  sync.Once
	pause func()
}

func (c *pausing) Err() error { c.once.Do(c.pause); return c.Context.Err() }

func TestACallerWhoseContextHasEndedLeavesNothingLingeringForTheNext(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process(WithLinger(20 * time.Second))
		time.Sleep(time.Minute)
		mu := p.Mutex("n")
		w.OK(mustHold(w)(mu.Acquire(ctx)).Release())
		ended, cancel := context.WithCancel(ctx)
		cancel()
		var next <-chan error
		began := time.Now()
		_, err := mu.Acquire(&pausing{Context: ended, pause: func() { next = Visit(ctx, mu, nil); synctest.Wait() }})
		w.Is(err, context.Canceled)
		w.OK(<-next)
		Equal(w, time.Since(began), 0)
	})
}

func TestNoHoldStartsOnALeaseThatIsAboutToRunOut(t *testing.T) {
	for name, lock := range map[string]func(Process) *Mutex{
		"mutex":  func(p Process) *Mutex { return p.Mutex("n") },
		"reader": func(p Process) *Mutex { return p.RWMutex("n").Reader() },
	} {
		t.Run(name, func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				p := w.Process(WithLinger(time.Minute))
				time.Sleep(2 * time.Minute)
				w.OK(mustHold(w)(lock(p).Acquire(ctx)).Release())
				p.Link.Refuse()
				time.Sleep(25480 * time.Millisecond)
				time.AfterFunc(time.Second, p.Link.Heal)
				w.OK(lock(p).Do(ctx, func(context.Context) error { time.Sleep(20 * time.Millisecond); return nil }))
			})
		})
	}
}

func TestABorrowerIsNotLimitedByItsLendersLingering(t *testing.T) {
	for name, lock := range map[string]func(Process) *Mutex{
		"mutex":  func(p Process) *Mutex { return p.Mutex("n") },
		"reader": func(p Process) *Mutex { return p.RWMutex("n").Reader() },
	} {
		t.Run(name, func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				p, far, must := w.Process(WithLinger(15*time.Second)), w.Process(), mustHold(w)
				time.Sleep(time.Minute)
				w.OK(must(lock(p).Acquire(ctx)).Release())
				time.Sleep(12 * time.Second)
				h := must(lock(p).Acquire(ctx))
				ticket, err := p.Export(h.Share(ctx))
				w.OK(err)
				b := must(lock(far).TryAcquire(far.Import(ctx, ticket)))
				Equal(w, b.Fence(), h.Fence())
				time.Sleep(time.Minute)
				w.OK(b.Release())
				w.OK(h.Release())
			})
		})
	}
}

func TestAHoldThatWasExportedDoesNotLinger(t *testing.T) {
	eachKind(t, func(w *World, p Process, acquire func() *Hold) {
		hold := acquire()
		hold.MarkExported() // as by an Export that has yet to write its loan
		w.OK(hold.Release())
		synctest.Wait()
		Equal(w, w.Exists("n"), false)
	})
}
