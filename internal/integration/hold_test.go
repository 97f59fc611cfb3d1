package integration

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	. "github.com/remutex/remutex/internal/testworld"
)

// onEveryTopology runs tests wherever the core of the suite runs, and on a Cluster and under
// Sentinel. There they share the servers, and each has a prefix of its own.
func onEveryTopology(t *testing.T, tests map[string]func(*World)) {
	t.Parallel()
	for name, test := range tests {
		t.Run(name, func(t *testing.T) { Everywhere(t, test) })
	}
	for topology, start := range map[string]func(...string) (*redistest.Group, error){
		"Cluster": func(...string) (*redistest.Group, error) {
			return redistest.StartReplicatedCluster("--cluster-node-timeout", "5000", "--maxmemory-policy", "volatile-lru")
		},
		"Sentinel": redistest.Layout{Replicas: 1, Sentinels: 1, DownAfter: time.Minute}.Start,
	} {
		t.Run(topology, func(t *testing.T) {
			t.Parallel()
			group := redistest.Run(t, start)
			for name, test := range tests {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					test(&World{T: t, Options: []Option{WithPrefix(name + ":")}, NewClient: func() redis.UniversalClient {
						return redis.NewUniversalClient(group.Options())
					}})
				})
			}
		})
	}
}

func acquire(w *World, from context.Context, mu *Mutex) *Hold {
	w.Helper()
	waiting, cancel := context.WithTimeout(from, time.Minute)
	defer cancel()
	h, err := mu.Acquire(waiting)
	w.OK(err)
	return h
}

// taken checks that a call with this context finds the lock busy.
func taken(w *World, from context.Context, mu *Mutex) {
	w.Helper()
	h, err := mu.TryAcquire(from)
	w.That(h == nil, "it got the lock")
	w.Is(err, ErrBusy)
}

// freeSoon is for a lock that somebody has waited for. A waiter's request may take it after
// the waiter has given up, or later than an unlock waits for, until its answer is back.
func freeSoon(w *World, mu *Mutex) {
	w.Helper()
	w.OK(<-Visit(w.Within(2*time.Second), mu, nil))
}

func inspect(w *World, p Process) LockInfo {
	w.Helper()
	info, err := p.Inspect(ctx, "n")
	w.OK(err)
	return info
}

func mentions(w *World, err error, phrase string) {
	w.Helper()
	w.That(err != nil && strings.Contains(err.Error(), phrase), "got %v, want %q", err, phrase)
}

func TestHolds(t *testing.T) {
	onEveryTopology(t, map[string]func(*World){
		"belong to no goroutine":              holdsBelongToNoGoroutine,
		"are released once":                   holdsAreReleasedOnce,
		"TryDo":                               tryDoRunsOnlyIfItCan,
		"have notes":                          holdsHaveNotes,
		"end at their limit":                  holdsEndAtTheirLimit,
		"hear of a revocation":                holdsHearOfARevocation,
		"let their process in once lost":      lostHoldsLetTheirProcessIn,
		"a plain lost lock keeps it out":      aPlainLostLockKeepsItsProcessOut,
		"Shutdown lets holders finish":        shutdownLetsHoldersFinish,
		"Shutdown gives up with its context":  shutdownGivesUpWithItsContext,
		"a wrong unlock gets the hint for it": aWrongUnlockGetsItsHint,
	})
}

func holdsBelongToNoGoroutine(w *World) {
	p := w.Process()
	for _, mu := range []*Mutex{p.Mutex("n"), p.Mutex("n", NonReentrant())} {
		h := acquire(w, ctx, mu)
		Equal(w, h.Owner(), inspect(w, p).Owner)
		Equal(w, h.Fence(), inspect(w, p).Fence)
		Equal(w, mu.TryLock(), false)
		taken(w, h.Context(ctx), mu)
		w.Is(mu.UnlockContext(ctx), ErrNotHeld)

		shared := h.Share(ctx)
		inner := acquire(w, shared, mu)
		w.That(inner.Fence() == h.Fence() && inner.Owner() == h.Owner(), "the borrower has a hold of its own")
		taken(w, shared, mu)
		w.OK(inner.Release())
		w.OK(p.Mutex("n").Do(shared, func(context.Context) error { return nil }))
		w.OK(<-Async(h.Release))
		w.Is(context.Cause(shared), ErrNotHeld)
	}

	mu := p.Mutex("n")
	mu.Lock()
	taken(w, mu.Context(ctx), mu)
	inner := acquire(w, mu.Share(ctx), mu)
	mu.Unlock()
	w.Busy(w.Process().Mutex("n"))
	w.OK(inner.Release())
	w.Free(mu)
}

func holdsAreReleasedOnce(w *World) {
	mu := w.Process().Mutex("n")
	first := acquire(w, ctx, mu)
	calls := []<-chan error{Async(first.Release), Async(first.Release)}
	second := acquire(w, ctx, mu)
	w.OK(errors.Join(<-calls[0], <-calls[1], first.Release()))
	w.Busy(mu)
	w.Is(context.Cause(first.Context(ctx)), ErrNotHeld)
	w.That(second.Fence() > first.Fence(), "the token did not rise")
	w.OK(second.Release())

	for _, none := range []*Hold{nil, {}} {
		w.Is(none.Release(), ErrNotHeld)
		w.Is(context.Cause(none.Share(ctx)), ErrNotHeld)
		_, err := none.Detach(ctx, time.Second)
		w.Is(err, ErrNotHeld)
		w.That(none.Fence() == 0 && none.Owner() == "", "it has a token or an owner")
	}
}

func tryDoRunsOnlyIfItCan(w *World) {
	mu, rival, failure := w.Process().Mutex("n"), w.Process().Mutex("n"), errors.New("the work failed")
	ran, err := mu.TryDo(ctx, func(ctx context.Context) error {
		ran, err := rival.TryDo(ctx, func(context.Context) error { panic("two holders") })
		w.That(!ran && err == nil, "got %v, %v", ran, err)
		return failure
	})
	w.That(ran && errors.Is(err, failure), "got %v, %v", ran, err)
	w.Free(rival)
	_, err = mu.TryDo(ctx, nil)
	w.Is(err, ErrInvalid)
}

func holdsHaveNotes(w *World) {
	const note = "order 7\n\x00\xff %s '"
	p, rival := w.Process(), w.Process()
	h := acquire(w, ctx, p.Mutex("n", WithNote(note)))
	Equal(w, inspect(w, rival).Note, note)

	// It passes neither to the next goroutine nor to the next process.
	notes := make(chan string, 3)
	look := func(context.Context) { info, _ := p.Inspect(ctx, "n"); notes <- info.Note }
	waiters := []<-chan error{Visit(ctx, p.Mutex("n"), look), Visit(ctx, rival.Mutex("n"), look)}
	w.Eventually("the rival", func() bool { return inspect(w, p).Waiters == 1 })
	w.OK(errors.Join(h.Release(), <-waiters[0], <-waiters[1]))
	Equal(w, <-notes+<-notes, "")

	w.Is(p.Mutex("n", WithNote(strings.Repeat("x", 1025))).LockContext(ctx), ErrInvalid)
	w.Is(p.Mutex("n", WithMaxHold(-1)).LockContext(ctx), ErrInvalid)
}

func holdsEndAtTheirLimit(w *World) {
	p, rival := w.Process(WithTTL(shortTTL)), w.Process().Mutex("n")
	h := acquire(w, ctx, p.Mutex("n", WithMaxHold(100*time.Millisecond)))
	held := h.Context(ctx)
	w.OK(<-w.EnterAfter(held, rival))
	w.Is(context.Cause(held), ErrLost)
	mentions(w, context.Cause(held), "WithMaxHold")
	rival.Lock()
	w.Is(h.Release(), ErrLost)
	w.Is(h.Release(), ErrLost)
	w.OK(rival.UnlockContext(ctx))
}

func holdsHearOfARevocation(w *World) {
	operator, p := w.Process(), w.Process(WithTTL(time.Hour)) // so no renewal finds it
	h := acquire(w, ctx, p.Mutex("n"))
	w.OK(operator.Revoke(ctx, inspect(w, operator)))
	held := h.Context(w.Within(2 * time.Second))
	<-held.Done()
	w.Is(context.Cause(held), ErrLost)
	w.Busy(operator.Mutex("n"))
	w.Is(h.Release(), ErrLost)
	w.Free(operator.Mutex("n"))
}

func lostHoldsLetTheirProcessIn(w *World) {
	p := w.Process(WithTTL(shortTTL))
	forgotten := acquire(w, ctx, p.Mutex("n"))
	w.OK(p.Revoke(ctx, inspect(w, p)))
	w.OK(<-w.EnterAfter(forgotten.Context(ctx), p.Mutex("n")))

	mu := p.Mutex("n", WithMaxHold(100*time.Millisecond))
	mu.Lock()
	next := acquire(w, ctx, p.Mutex("n"))
	w.Is(mu.LockContext(ctx), ErrLost)
	w.Is(mu.UnlockContext(ctx), ErrLost)
	w.Is(mu.UnlockContext(ctx), ErrNotHeld)
	w.Is(forgotten.Release(), ErrLost)
	w.That(inspect(w, p).Owner == next.Owner() && inspect(w, p).Count == 1, "got %+v", inspect(w, p))
	w.OK(next.Release())
	freeSoon(w, mu)
}

func aPlainLostLockKeepsItsProcessOut(w *World) {
	p := w.Process(WithTTL(shortTTL))
	for _, mu := range []*Mutex{p.Mutex("n"), p.Mutex("n", NonReentrant(), WithMaxHold(time.Hour))} {
		mu.Lock()
		w.OK(p.Revoke(ctx, inspect(w, p)))
		rival := w.Process()
		next := acquire(w, ctx, rival.Mutex("n"))
		taken(w, lend(w, rival, next.Share(ctx), p), p.Mutex("n"))
		w.OK(next.Release())
		_, err := p.Mutex("n").Acquire(w.Within(50 * time.Millisecond))
		w.Is(err, ErrBusy)
		w.IsNot(err, ErrLost)
		mentions(w, err, "has lost it")
		w.Is(mu.UnlockContext(ctx), ErrLost)
		freeSoon(w, mu)
	}
}

func shutdownLetsHoldersFinish(w *World) {
	p, rival := w.Process(), w.Process()
	mu, theirs := p.Mutex("n"), acquire(w, ctx, rival.Mutex("theirs"))
	h := acquire(w, ctx, p.Mutex("hold"))
	held := h.Context(ctx)
	idle := []<-chan error{Visit(ctx, p.Mutex("theirs"), nil), Visit(ctx, p.Mutex("hold"), nil)}
	working := Visit(held, p.Mutex("theirs"), nil)
	mu.Lock()
	done := Async(func() error { return p.Shutdown(w.Patiently()) })
	w.Is(<-idle[0], ErrClosed)
	w.Is(<-idle[1], ErrClosed)

	w.Is(<-Async(func() error { _, err := p.Mutex("new").Acquire(ctx); return err }), ErrClosed)
	w.OK(<-Async(func() error { return PanicOf(func() { Equal(w, p.Mutex("new").TryLock(), false) }) }))
	w.OK(Try(ctx, p.Mutex("new")))           // this goroutine holds one
	w.OK(<-Visit(held, p.Mutex("new"), nil)) // and so does this context
	w.OK(<-Visit(lend(w, p, h.Share(ctx), p), p.Mutex("hold"), nil))
	w.OK(errors.Join(theirs.Release(), <-working, mu.UnlockContext(ctx), held.Err()))
	select {
	case err := <-done:
		w.Fatalf("it returned %v while a lock was held", err)
	default:
	}
	w.OK(errors.Join(h.Release(), <-done, p.Shutdown(ctx)))
	freeSoon(w, rival.Mutex("hold"))
	w.Is(mu.LockContext(ctx), ErrClosed)
}

func shutdownGivesUpWithItsContext(w *World) {
	p := w.Process()
	h := acquire(w, ctx, p.Mutex("n"))
	Equal(w, p.Shutdown(w.Within(10*time.Millisecond)), context.DeadlineExceeded)
	w.Is(context.Cause(h.Context(ctx)), ErrClosed)
	w.Busy(w.Process().Mutex("n"))
	w.OK(h.Release())
}

func aWrongUnlockGetsItsHint(w *World) {
	p := w.Process()
	mu, loose := p.Mutex("n"), p.Mutex("n", NonReentrant())
	h := acquire(w, ctx, mu)
	mentions(w, mu.UnlockContext(ctx), "Hold.Release")
	err := w.Process().Mutex("n").UnlockContext(ctx)
	mentions(w, err, "Detach")
	w.That(!strings.Contains(err.Error(), "NonReentrant"), "got %v", err)
	w.OK(h.Release())
	mu.Lock()
	mentions(w, <-Async(func() error { return mu.UnlockContext(ctx) }), "lock and unlock with NonReentrant")
	mu.Unlock()
	loose.Lock()
	mentions(w, mu.UnlockContext(ctx), "it was locked with NonReentrant")
	loose.Unlock()
}

func TestALimitCountsFromEachHoldsOwnEntry(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, rival := w.Process(), w.Process().Mutex("n")
		for minHold, free := range map[time.Duration]time.Duration{0: time.Minute + DefaultTTL/10, 2 * time.Minute: 2 * time.Minute} {
			mu, start := p.Mutex("n", WithMaxHold(time.Minute), WithMinHold(minHold)), time.Now()
			mu.Lock()
			time.Sleep(time.Second)
			p.Mutex("n", WithMaxHold(time.Hour)).Lock()
			<-mu.Context(ctx).Done()
			Equal(w, time.Since(start), time.Minute)
			w.OK(<-Visit(ctx, rival, nil))
			Equal(w, time.Since(start).Round(100*time.Millisecond), free)
			w.Is(errors.Join(mu.UnlockContext(ctx), mu.UnlockContext(ctx)), ErrLost)
		}

		// The next goroutine takes over the lease, and not the limit.
		rival.Lock()
		owners := make(chan string, 2)
		first := Visit(ctx, p.Mutex("n", WithMaxHold(time.Second)), func(context.Context) { owners <- w.Field("n", "owner") })
		w.AwaitWaiters("n", 1)
		second := Visit(ctx, p.Mutex("n"), func(context.Context) { owners <- w.Field("n", "owner"); time.Sleep(time.Minute) })
		time.Sleep(time.Millisecond)
		rival.Unlock()
		w.OK(errors.Join(<-first, <-second))
		Equal(w, <-owners, <-owners)
	})
}

func TestShutdownRefusesATicketForALockThatItsProcessDoesNotHold(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, far := w.Process(), w.Process()
		h := acquire(w, ctx, p.Mutex("n"))
		acquire(w, h.Share(ctx), p.Mutex("n"))
		waiter := Visit(lend(w, p, h.Share(ctx), far), far.Mutex("n"), nil)
		w.AwaitWaiters("n", 1)
		w.OK(far.Shutdown(w.Within(time.Second)))
		w.Is(<-waiter, ErrClosed)
		_, err := far.Export(ctx)
		w.Is(err, ErrClosed)
	})
}
