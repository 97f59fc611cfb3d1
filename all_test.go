package remutex_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestDoAllGivesBackALoanWhoseLenderHasLeft(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, must := w.Process(), mustHold(w)
		a, b := p.Mutex("a"), p.Mutex("b")
		must(w.Process().Mutex("b").Acquire(ctx))
		lender := must(a.Acquire(ctx))
		shared := lender.Share(w.Within(time.Second))
		first := must(a.Acquire(shared))
		done := Async(func() error { return DoAll(shared, []*Mutex{a, b}, noWork) })
		for _, h := range []*Hold{first, lender} {
			synctest.Wait()
			w.OK(h.Release())
		}
		w.Is(<-done, context.DeadlineExceeded)
		Equal(w, w.Exists("a"), false)
	})
}

func TestABorrowersDoAllDoesNotWaitOutOfOrder(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		a, b := p.Mutex("a"), p.Mutex("b")
		both := []*Mutex{a, b}
		w.OK(DoAll(w.Patiently(), both, func(held context.Context) error {
			shared := a.Share(b.Share(held))
			var inOrder <-chan error
			w.OK(<-Visit(shared, b, func(inside context.Context) {
				inOrder = Async(func() error { return DoAll(shared, both, noWork) })
				synctest.Wait()
				err := DoAll(inside, both, noWork)
				w.That(errors.Is(err, ErrBusy) && inside.Err() == nil, "got %v", err)
			}))
			return <-inOrder
		}))
	})
}

func TestDoAllRefusesAnUpgradeBehindABusyLock(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		b := p.RWMutex("b")
		b.RLock()
		mustHold(w)(w.Process().Mutex("a").Acquire(ctx))
		w.Is(DoAll(w.Patiently(), []*Mutex{p.Mutex("a"), &b.Mutex}, noWork), ErrInvalid)
	})
}

func TestALockThatDoAllGivesBackKeepsTheNextHoldersMinHold(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		a := p.Mutex("a", WithMinHold(time.Minute))
		first := mustHold(w)(p.Mutex("a").Acquire(ctx))
		all := Async(func() error { return DoAll(ctx, []*Mutex{a, p.Mutex("b")}, noWork) })
		synctest.Wait()
		job := Visit(ctx, a, nil)
		synctest.Wait()
		w.OK(errors.Join(w.Admin.RPush(ctx, DefaultPrefix+"b", "not a lock").Err(), first.Release(), <-job))
		w.Is(<-all, ErrInvalid)
		w.Busy(w.Process().Mutex("a"))
	})
}

func TestShutdownRefusesADoAllThatStillWaits(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		mustHold(w)(w.Process().Mutex("b").Acquire(ctx))
		done := Async(func() error { return DoAll(ctx, []*Mutex{p.Mutex("a"), p.Mutex("b")}, noWork) })
		synctest.Wait()
		w.OK(p.Shutdown(w.Patiently()))
		w.Is(<-done, ErrClosed)
		Equal(w, w.Exists("a"), false)
	})
}

// A request that is given up may run when the stall ends, and take the lock for nobody.
func TestDoAllGivesUpNoRequestInAStall(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		locks := []*Mutex{p.Mutex("a"), p.RWMutex("b").Reader(), p.Mutex("c")}
		w.OK(DoAll(ctx, locks, noWork))
		p.Link.Forget()
		p.Link.Silence()
		time.AfterFunc(12*time.Second, p.Link.Heal)
		began := time.Now()
		w.OK(DoAll(ctx, locks, func(context.Context) error {
			Equal(w, len(p.Link.Sent(store.Release)), 0)
			return nil
		}))
		w.That(time.Since(began) <= 13*time.Second, "it took %v", time.Since(began))
	})
}
