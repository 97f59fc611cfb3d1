package remutex

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func (w *world) list(p process, pattern string) (names []string) {
	w.Helper()
	for info, err := range p.List(ctx, pattern) {
		w.ok(err)
		names = append(names, info.Name)
	}
	slices.Sort(names)
	return names
}

func TestInspect(t *testing.T) {
	everywhere(t, func(w *world) {
		operator, mu := w.process(), w.process().Mutex("n")
		_, err := operator.Inspect(ctx, "n")
		w.is(err, ErrNotHeld)
		before := time.Now().Truncate(time.Microsecond)
		mu.Lock()
		mu.Lock()
		waiters := []<-chan error{visit(ctx, w.process().Mutex("n"), nil), visit(ctx, w.process().Mutex("n"), nil)}
		w.awaitWaiters("n", 2)

		info, err := operator.Inspect(ctx, "n")
		w.ok(err)
		w.that(!info.Since.Before(before) && info.Since.Before(time.Now().Add(time.Millisecond)), "since %v", info.Since)
		w.that(info.LeaseLeft > 0 && info.LeaseLeft <= defaultTTL, "%v left", info.LeaseLeft)
		host, _ := os.Hostname()
		equal(w, info, LockInfo{
			Name: "n", Owner: w.field("n", "owner"), Host: host, PID: os.Getpid(), Since: info.Since,
			Count: 2, Fence: fenceOf(mu), LeaseLeft: info.LeaseLeft, Waiters: 2,
		})
		mu.Unlock()
		mu.Unlock()
		w.ok(<-waiters[0])
		w.ok(<-waiters[1])

		w.admin.Set(ctx, "remutex:string", "x", 0)
		for _, name := range []string{"", "string"} {
			_, err = operator.Inspect(ctx, name)
			w.is(err, ErrInvalid)
		}
	})
}

func TestListTreatsThePrefixAsText(t *testing.T) {
	everywhere(t, func(w *world) {
		p, other := w.process(WithPrefix(`a*[b]?\:`), NonReentrant()), w.process(WithPrefix("axxb!:"), NonReentrant())
		other.Mutex("other").Lock()
		w.admin.HSet(ctx, `a*[b]?\:foreign`, "x", "y")
		var wg sync.WaitGroup
		for i := range listPage + 10 {
			wg.Go(p.Mutex(fmt.Sprint("job:", i)).Lock)
		}
		wg.Wait()
		equal(w, len(w.list(p, "")), listPage+10)
		equal(w, fmt.Sprint(w.list(p, "job:[12]")), "[job:1 job:2]")
		for _, err := range p.List(ctx, "") {
			w.ok(err)
			break
		}
		for _, err := range p.List(w.within(0), "") {
			w.is(err, context.DeadlineExceeded)
		}
	})
}

func TestRevokeLetsTheNextInOnlyAfterTheHolder(t *testing.T) {
	everywhere(t, func(w *world) {
		operator, p := w.process(), w.process()
		mu := p.Mutex("n")
		mu.Lock()
		held := mu.Context(ctx)
		waiters := []<-chan error{w.enterAfter(held, w.process().Mutex("n")), w.enterAfter(held, mu)}
		w.awaitWaiters("n", 1)
		info, err := operator.Inspect(ctx, "n")
		w.ok(err)
		w.ok(operator.Revoke(ctx, info))
		revoked, err := operator.Inspect(ctx, "n")
		w.that(err == nil && revoked.Revoked && revoked.Owner == info.Owner, "got %+v, %v", revoked, err)

		w.is(mu.LockContext(ctx), ErrLost) // a nested lock is a renewal
		w.is(context.Cause(held), ErrLost)
		equal(w, w.field("n", "owner"), info.Owner)
		w.is(mu.UnlockContext(ctx), ErrLost)
		w.ok(<-waiters[0])
		w.ok(<-waiters[1])

		mu.Lock()
		w.is(operator.Revoke(ctx, info), ErrNotHeld)
		w.is(operator.Revoke(ctx, LockInfo{Name: "n"}), ErrInvalid)
		info, _ = operator.Inspect(ctx, "n")
		equal(w, info.Revoked, false)
		w.ok(operator.Revoke(ctx, info))
		w.is(mu.UnlockContext(ctx), ErrLost) // the release finds out
	})
}

func TestARevokedHolderThatIsStuckRunsOut(t *testing.T) {
	inFakeTime(t, func(w *world) {
		operator, mu := w.process(), w.process().Mutex("n")
		mu.Lock()
		start := time.Now()
		info, _ := operator.Inspect(ctx, "n")
		w.ok(operator.Revoke(ctx, info))
		w.ok(<-w.enterAfter(mu.Context(ctx), operator.Mutex("n")))
		equal(w, time.Since(start).Round(time.Second), defaultTTL)
	})
}

func TestRevokeEndsAMinimumHold(t *testing.T) {
	everywhere(t, func(w *world) {
		p := w.process()
		w.free(p.Mutex("n", WithMinHold(time.Hour)))
		info, err := p.Inspect(ctx, "n")
		w.that(err == nil && info.Count == 0 && info.LeaseLeft > 50*time.Minute, "got %+v, %v", info, err)
		w.ok(p.Revoke(ctx, info))
		w.free(p.Mutex("n"))
	})
}

func TestTheObserverSeesWaitsHoldsErrorsAndLosses(t *testing.T) {
	inFakeTime(t, func(w *world) {
		type callerKey struct{}
		events := make(chan Event, 1000)
		p, rival := w.process(WithObserver(func(ctx context.Context, e Event) {
			if (ctx.Value(callerKey{}) != nil) != (e.Kind == EventWait) {
				w.Errorf("%+v came with the wrong context", e)
			}
			events <- e
		})), w.process().Mutex("n", NonReentrant())
		mu, caller, start := p.Mutex("n"), context.WithValue(ctx, callerKey{}, true), time.Now()
		rival.Lock()
		w.is(try(caller, mu), ErrBusy)
		equal(w, <-events, Event{Kind: EventWait, Name: "n", Start: start, Err: ErrBusy})
		time.AfterFunc(2*time.Second, rival.Unlock)
		w.ok(mu.LockContext(caller))
		equal(w, <-events, Event{Kind: EventWait, Name: "n", Start: start, Duration: 2 * time.Second})
		w.ok(try(caller, mu))
		time.Sleep(time.Second)
		mu.Unlock()
		equal(w, <-events, Event{Kind: EventHold, Name: "n", Start: start.Add(2 * time.Second), Duration: time.Second})

		w.ok(mu.LockContext(caller))
		<-events
		w.mini.SetError("ERR broken")
		e := <-events
		equal(w, e.Kind, EventRenewalError)
		for w.is(e.Err, ErrUnavailable); e.Kind == EventRenewalError; {
			e = <-events
		}
		equal(w, e.Kind, EventLoss)
		w.is(e.Err, ErrLost)
		synctest.Wait()
		equal(w, len(events), 0)
	})
}
