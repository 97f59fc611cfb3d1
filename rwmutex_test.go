package remutex_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

func mustHold(w *World) func(*Hold, error) *Hold {
	return func(h *Hold, err error) *Hold {
		w.Helper()
		w.OK(err)
		return h
	}
}

func noWork(context.Context) error { return nil }

func TestTheLateUnlockOfALostNonReentrantReaderFreesNoOther(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		rw := p.RWMutex("n", NonReentrant(), WithTTL(time.Second))
		rw.RLock()
		p.Link.Refuse()
		<-rw.Reader().Context(ctx).Done()
		p.Link.Heal()
		rw.RLock()
		w.Is(<-Async(func() error { return rw.Reader().UnlockContext(ctx) }), ErrLost)
		time.Sleep(5 * time.Second)
		w.Busy(w.Process().Mutex("n"))
		rw.RUnlock()
	})
}

func TestAnRUnlockLeavesAnotherReadersDoAlone(t *testing.T) {
	InFakeTime(t, func(w *World) {
		rw := w.Process().RWMutex("n", NonReentrant())
		rw.RLock()
		done := Async(func() error {
			return rw.Reader().Do(ctx, func(ctx context.Context) error { time.Sleep(time.Second); return context.Cause(ctx) })
		})
		time.Sleep(100 * time.Millisecond)
		rw.RUnlock()
		w.OK(<-done)
	})
}

func TestADoLeavesAnotherReadersContextAlone(t *testing.T) {
	InFakeTime(t, func(w *World) {
		rw := w.Process().RWMutex("n", NonReentrant())
		done := Visit(ctx, rw.Reader(), func(context.Context) { time.Sleep(time.Second) })
		time.Sleep(100 * time.Millisecond)
		rw.RLock()
		defer rw.RUnlock()
		held := rw.Reader().Context(ctx)
		w.OK(<-done)
		w.OK(context.Cause(held))
	})
}

func TestShortReadersThatOverlapStayWithinTheirLimit(t *testing.T) {
	InFakeTime(t, func(w *World) {
		rw := w.Process().RWMutex("n", NonReentrant(), WithMaxHold(time.Second))
		rw.RLock()
		for range 20 { // each reads for 200 ms
			time.Sleep(100 * time.Millisecond)
			rw.RLock()
			w.OK(rw.Reader().UnlockContext(ctx))
		}
		w.OK(rw.Reader().UnlockContext(ctx))
	})
}

func TestEachReaderHasItsOwnBackOff(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, q := w.Process(), w.Process()
		mustHold(w)(q.Mutex("n").Acquire(ctx))
		rw := p.RWMutex("n", WithBackOff(func() backoff.BackOff {
			return backoff.WithMaxRetries(backoff.NewConstantBackOff(500*time.Millisecond), 3)
		}))
		var took []time.Duration
		for _, n := range []int{1, 30} {
			start := time.Now()
			var wg sync.WaitGroup
			for range n {
				wg.Go(func() { _ = rw.Reader().LockContext(ctx) })
			}
			wg.Wait()
			took = append(took, time.Since(start))
		}
		w.That(took[1] < 2*took[0], "one reader gives up after %v, and 30 after %v", took[0], took[1])
	})
}

func TestForgottenHoldsWithALimitLeaveNothingBehind(t *testing.T) {
	for _, kind := range []string{"writer", "permit", "reader"} {
		t.Run(kind, func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				p, must := w.Process(WithMaxHold(time.Second)), mustHold(w)
				for i := range 10 {
					switch name := fmt.Sprint(i); kind {
					case "writer":
						must(p.Mutex(name).Acquire(ctx))
					case "permit":
						must(p.Semaphore(name, 2).Acquire(ctx, 1))
					default:
						must(p.RWMutex(name).Reader().Acquire(ctx))
					}
				}
				time.Sleep(time.Minute)
				Equal(w, p.LocksAndLeases(), 0)
			})
		})
	}
}

func TestAWritersBorrowersThatReadAndThatWriteExcludeEachOther(t *testing.T) {
	InFakeTime(t, func(w *World) {
		rw, must := w.Process().RWMutex("n"), mustHold(w)
		rw.Lock()
		rw.RLock()
		lent := context.WithoutCancel(rw.Reader().Share(ctx))
		one, other := must(rw.Reader().TryAcquire(lent)), must(rw.Reader().TryAcquire(rw.Share(ctx)))
		_, err := rw.TryAcquire(rw.Share(ctx))
		w.Is(err, ErrBusy)
		w.OK(errors.Join(one.Release(), other.Release()))

		writer := must(rw.TryAcquire(rw.Share(ctx)))
		_, err = rw.Reader().TryAcquire(lent)
		w.Is(err, ErrBusy)
		w.OK(writer.Release())
		rw.RUnlock()
		rw.Unlock()
	})
}

func TestAHoldIsDowngradedThroughShare(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, rival, must := w.Process(), w.Process().RWMutex("n"), mustHold(w)
		rw := p.RWMutex("n")
		writer := must(rw.Acquire(ctx))
		reader := must(rw.Reader().Acquire(writer.Share(ctx)))
		w.OK(writer.Release())
		w.Is(context.Cause(writer.Context(ctx)), ErrNotHeld)
		w.Free(rival.Reader())
		w.Busy(&rival.Mutex)
		w.OK(reader.Release())
		Equal(w, p.LocksAndLeases(), 0)
	})
}

func TestAReaderWithATicketStaysBehindALostWriterOfItsProcess(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, q := w.Process(), w.Process()
		rw := p.RWMutex("n")
		rw.Lock()
		w.Erase("n")
		<-rw.Context(ctx).Done()
		lender := mustHold(w)(q.RWMutex("n").Reader().Acquire(ctx))
		ticket, err := q.Export(lender.Share(ctx))
		w.OK(err)
		_, err = rw.Reader().TryAcquire(p.Import(ctx, ticket))
		w.Is(err, ErrBusy)
		w.Is(rw.UnlockContext(ctx), ErrLost)
	})
}

func TestAWriterDoesNotOvertakeAReaderOfItsProcessWhoseRequestIsSlow(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		rw := p.RWMutex("n")
		w.Free(rw.Reader()) // which loads the script
		slow := p.Link.Tap(store.Shared, Request)
		var o Order
		waiters := []<-chan error{o.Visit(w, rw.Reader(), 1)}
		<-slow.Caught
		waiters = append(waiters, o.Visit(w, &rw.Mutex, 2))
		time.Sleep(100 * time.Millisecond)
		slow.Pass()
		o.Expect(w, waiters, "[1 2]")
	})
}
