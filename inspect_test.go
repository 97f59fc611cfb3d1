package remutex_test

import (
	"context"
	"fmt"
	"os"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/remutex/remutex"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestInspect(t *testing.T) {
	Everywhere(t, func(w *World) {
		operator, mu := w.Process(), w.Process().Mutex("n")
		_, err := operator.Inspect(ctx, "n")
		w.Is(err, ErrNotHeld)
		before := time.Now().Truncate(time.Microsecond)
		mu.Lock()
		mu.Lock()
		waiters := []<-chan error{Visit(ctx, w.Process().Mutex("n"), nil), Visit(ctx, w.Process().Mutex("n"), nil)}
		w.AwaitWaiters("n", 2)

		info, err := operator.Inspect(ctx, "n")
		w.OK(err)
		w.That(!info.Since.Before(before) && info.Since.Before(time.Now().Add(time.Millisecond)), "since %v", info.Since)
		w.That(info.LeaseLeft > 0 && info.LeaseLeft <= DefaultTTL, "%v left", info.LeaseLeft)
		host, _ := os.Hostname()
		Equal(w, info, LockInfo{
			Name: "n", Owner: w.Field("n", "owner"), Host: host, PID: os.Getpid(), Since: info.Since,
			Count: 2, Fence: FenceOf(mu), LeaseLeft: info.LeaseLeft, Waiters: 2,
		})
		mu.Unlock()
		mu.Unlock()
		w.OK(<-waiters[0])
		w.OK(<-waiters[1])

		w.Admin.Set(ctx, "remutex:string", "x", 0)
		for _, name := range []string{"", "string"} {
			_, err = operator.Inspect(ctx, name)
			w.Is(err, ErrInvalid)
		}
	})
}

func TestListTreatsThePrefixAsText(t *testing.T) {
	Everywhere(t, func(w *World) {
		p, other := w.Process(WithPrefix(`a*[b]?\:`), NonReentrant()), w.Process(WithPrefix("axxb!:"), NonReentrant())
		other.Mutex("other").Lock()
		w.Admin.HSet(ctx, `a*[b]?\:foreign`, "x", "y")
		// Minimum holds need no renewals, which would make this a test of the machine's speed.
		for first := 0; first < ListPage+10; first += 10 {
			var locks []*Mutex
			for i := range 10 {
				locks = append(locks, p.Mutex(fmt.Sprint("job:", first+i), WithMinHold(time.Hour)))
			}
			w.OK(DoAll(ctx, locks, func(context.Context) error { return nil }))
		}
		Equal(w, len(w.List(p, "")), ListPage+10)
		Equal(w, fmt.Sprint(w.List(p, "job:[12]")), "[job:1 job:2]")
		for _, err := range p.List(ctx, "") {
			w.OK(err)
			break
		}
		for _, err := range p.List(w.Within(0), "") {
			w.Is(err, context.DeadlineExceeded)
		}
	})
}

func TestRevokeLetsTheNextInOnlyAfterTheHolder(t *testing.T) {
	Everywhere(t, func(w *World) {
		operator, p := w.Process(), w.Process()
		mu := p.Mutex("n")
		mu.Lock()
		held := mu.Context(ctx)
		waiters := []<-chan error{w.EnterAfter(held, w.Process().Mutex("n")), w.EnterAfter(held, mu)}
		w.AwaitWaiters("n", 1)
		info, err := operator.Inspect(ctx, "n")
		w.OK(err)
		w.OK(operator.Revoke(ctx, info))
		revoked, err := operator.Inspect(ctx, "n")
		w.That(err == nil && revoked.Revoked && revoked.Owner == info.Owner, "got %+v, %v", revoked, err)

		w.Is(mu.LockContext(ctx), ErrLost) // a nested lock is a renewal
		w.Is(context.Cause(held), ErrLost)
		Equal(w, w.Field("n", "owner"), info.Owner)
		w.Is(mu.UnlockContext(ctx), ErrLost)
		w.OK(<-waiters[0])
		w.OK(<-waiters[1])

		mu.Lock()
		w.Is(operator.Revoke(ctx, info), ErrNotHeld)
		w.Is(operator.Revoke(ctx, LockInfo{Name: "n"}), ErrInvalid)
		info, _ = operator.Inspect(ctx, "n")
		Equal(w, info.Revoked, false)
		w.OK(operator.Revoke(ctx, info))
		w.Is(mu.UnlockContext(ctx), ErrLost) // the release finds out
	})
}

func TestARevokedLockIsFreeATenthOfItsTTLAfterItsHolderHasHeard(t *testing.T) {
	for _, reachable := range []bool{true, false} {
		InFakeTime(t, func(w *World) {
			operator, p := w.Process(), w.Process()
			mu := p.Mutex("n")
			mu.Lock()
			start, held := time.Now(), mu.Context(ctx)
			if !reachable {
				p.Link.Silence()
			}
			info, _ := operator.Inspect(ctx, "n")
			w.OK(operator.Revoke(ctx, info))
			waiter := w.EnterAfter(held, operator.Mutex("n"))
			<-held.Done()
			heard := time.Now()
			if w.OK(<-waiter); reachable {
				w.That(heard.Sub(start) < time.Second, "it heard after %v", heard.Sub(start))
				Equal(w, time.Since(heard), DefaultTTL/10)
			} else {
				Equal(w, time.Since(start).Round(time.Second), DefaultTTL)
			}
		})
	}
}

func TestRevokeEndsAMinimumHold(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		w.Free(p.Mutex("n", WithMinHold(time.Hour)))
		info, err := p.Inspect(ctx, "n")
		w.That(err == nil && info.Count == 0 && info.LeaseLeft > 50*time.Minute, "got %+v, %v", info, err)
		w.OK(p.Revoke(ctx, info))
		w.Free(p.Mutex("n"))
	})
}

func TestTheObserverSeesWaitsHoldsErrorsAndLosses(t *testing.T) {
	InFakeTime(t, func(w *World) {
		type callerKey struct{}
		events := make(chan Event, 1000)
		p, rival := w.Process(WithObserver(func(ctx context.Context, e Event) {
			if (ctx.Value(callerKey{}) != nil) != (e.Kind == EventWait) {
				w.Errorf("%+v came with the wrong context", e)
			}
			events <- e
		})), w.Process().Mutex("n", NonReentrant())
		mu, caller, start := p.Mutex("n"), context.WithValue(ctx, callerKey{}, true), time.Now()
		rival.Lock()
		w.Is(Try(caller, mu), ErrBusy)
		Equal(w, <-events, Event{Kind: EventWait, Name: "n", Start: start, Err: ErrBusy})
		time.AfterFunc(2*time.Second, rival.Unlock)
		w.OK(mu.LockContext(caller))
		Equal(w, <-events, Event{Kind: EventWait, Name: "n", Start: start, Duration: 2 * time.Second})
		w.OK(Try(caller, mu))
		time.Sleep(time.Second)
		mu.Unlock()
		Equal(w, <-events, Event{Kind: EventHold, Name: "n", Start: start.Add(2 * time.Second), Duration: time.Second})

		w.OK(mu.LockContext(caller))
		<-events
		w.Mini.SetError("ERR broken")
		e := <-events
		Equal(w, e.Kind, EventRenewalError)
		for w.Is(e.Err, ErrUnavailable); e.Kind == EventRenewalError; {
			e = <-events
		}
		Equal(w, e.Kind, EventLoss)
		w.Is(e.Err, ErrLost)
		synctest.Wait()
		Equal(w, len(events), 0)
	})
}
