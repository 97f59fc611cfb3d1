package integration

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	. "github.com/remutex/remutex"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestSemaphores(t *testing.T) {
	onEveryTopology(t, map[string]func(*World){
		"count permits":                  permitsAreCounted,
		"serve in order, all or nothing": permitsAreServedInOrder,
		"a waiter gives up":              permitsFollowAWaiterThatGivesUp,
		"refuse bad numbers":             badNumbersOfPermitsAreRefused,
		"capacities differ":              eachCallerGoesByItsOwnCapacity,
		"exclude the other kinds":        aSemaphoreIsBusyForTheOtherKinds,
		"a crashed permit":               aCrashedPermitIsGoneWithinATTL,
		"killed waiters":                 killedWaitersDoNotKeepASemaphore,
		"a rate limit":                   aMinimumHoldMakesARateLimit,
		"are inspected and revoked":      permitsAreInspectedAndRevoked,
		"are lent":                       permitsAreLentToOneAtATime,
	})
}

// never leaves a waiter only its wake-ups, and the request that keeps its place once a second.
func never() backoff.BackOff { return backoff.NewConstantBackOff(time.Hour) }

func permits(w *World, from context.Context, s *Semaphore, n int64) *Hold {
	w.Helper()
	waiting, cancel := context.WithTimeout(from, time.Minute)
	defer cancel()
	h, err := s.Acquire(waiting, n)
	w.OK(err)
	return h
}

func askFor(w *World, s *Semaphore, n int64) *pending {
	patiently := w.Patiently()
	return startAcquire(func() (*Hold, error) { return s.Acquire(patiently, n) })
}

func lacks(w *World, from context.Context, s *Semaphore, n int64) {
	w.Helper()
	_, err := s.TryAcquire(from, n)
	w.Is(err, ErrBusy)
}

func permitsAreCounted(w *World) {
	p := w.Process()
	q := w.Process()
	near, far := p.Semaphore("n", 5), q.Semaphore("n", 5)
	two := permits(w, ctx, near, 2)
	failed := errors.New("the work failed")
	w.Is(far.Do(ctx, 2, func(held context.Context) error {
		fence, _ := q.Mutex("n").Fence(held)
		Equal(w, fence, inspect(w, p).Fence)
		lacks(w, held, far, 2)
		one := permits(w, held, far, 1)
		lacks(w, ctx, near, 1)
		w.OK(one.Release())
		return failed
	}), failed)
	three := permits(w, ctx, far, 3)
	w.OK(errors.Join(two.Release(), two.Release()))
	lacks(w, ctx, near, 3)
	Equal(w, inspect(w, p).Count, 3)
	w.OK(three.Release())
	_, err := p.Inspect(ctx, "n")
	w.Is(err, ErrNotHeld)
}

func permitsAreServedInOrder(w *World) {
	p := w.Process(WithBackOff(never))
	near, far := p.Semaphore("n", 3), w.Process(WithBackOff(never)).Semaphore("n", 3)
	holds := []*Hold{permits(w, ctx, near, 1), permits(w, ctx, near, 1), permits(w, ctx, far, 1)}
	var line []*pending
	for i, n := range []int64{3, 1, 2, 1} {
		line = append(line, askFor(w, []*Semaphore{far, near}[i%2], n))
		awaitLine(w, p, i+1)
	}
	began := time.Now()
	for _, h := range holds {
		line[0].stillWaits(w)
		lacks(w, ctx, near, 1)
		w.OK(h.Release())
	}
	all := line[0].await(w)
	line[1].stillWaits(w)
	w.OK(all.Release())
	one, two := line[1].await(w), line[2].await(w)
	line[3].stillWaits(w)
	w.OK(errors.Join(one.Release(), line[3].await(w).Release(), two.Release()))
	w.That(w.Mini == nil || time.Since(began) == 0, "they were not woken, and took %v", time.Since(began))
}

func permitsFollowAWaiterThatGivesUp(w *World) {
	p := w.Process()
	s := p.Semaphore("n", 2)
	h := permits(w, ctx, s, 1)
	waiting, giveUp := context.WithCancel(ctx)
	big := startAcquire(func() (*Hold, error) { return s.Acquire(waiting, 2) })
	awaitLine(w, p, 1)
	small := askFor(w, s, 1)
	awaitLine(w, p, 2)
	giveUp()
	w.Is(<-big.done, context.Canceled)
	w.OK(errors.Join(small.await(w).Release(), h.Release()))
}

func badNumbersOfPermitsAreRefused(w *World) {
	p := w.Process()
	for _, bad := range []struct{ capacity, n int64 }{{3, 0}, {3, -1}, {3, 4}, {0, 1}, {-1, -1}} {
		s := p.Semaphore("n", bad.capacity)
		_, err := s.Acquire(ctx, bad.n)
		w.Is(err, ErrInvalid)
		w.Is(s.Do(ctx, bad.n, func(context.Context) error { return nil }), ErrInvalid)
	}
	_, err := new(Semaphore).TryAcquire(ctx, 1)
	w.Is(err, ErrInvalid)
	w.Is(new(RWMutex).Reader().LockContext(ctx), ErrInvalid)

	huge := p.Semaphore("n", math.MaxInt64)
	bytes, one := permits(w, ctx, huge, 1<<50+1), permits(w, ctx, huge, 1)
	Equal(w, inspect(w, p).Count, 1<<50+2)
	lacks(w, ctx, huge, math.MaxInt64)
	w.OK(errors.Join(bytes.Release(), one.Release(), permits(w, ctx, huge, math.MaxInt64).Release()))
}

func eachCallerGoesByItsOwnCapacity(w *World) {
	small, large := w.Process().Semaphore("n", 2), w.Process().Semaphore("n", 4)
	one, two := permits(w, ctx, small, 1), permits(w, ctx, large, 2)
	lacks(w, ctx, small, 1)
	w.OK(permits(w, ctx, large, 1).Release())
	w.OK(errors.Join(two.Release(), permits(w, ctx, small, 1).Release(), one.Release()))
}

func aSemaphoreIsBusyForTheOtherKinds(w *World) {
	p := w.Process()
	s := p.Semaphore("n", 9)
	for _, mu := range []*Mutex{p.Mutex("n"), reader(p), reader(w.Process())} {
		h := permits(w, ctx, s, 1)
		taken(w, h.Share(ctx), mu)
		other := ask(w, mu)
		awaitLine(w, p, 1)
		w.OK(h.Release())
		h = other.await(w)
		lacks(w, h.Share(ctx), s, 1)
		permit := askFor(w, s, 1)
		awaitLine(w, p, 1)
		w.OK(errors.Join(h.Release(), permit.await(w).Release()))
	}
}

func aCrashedPermitIsGoneWithinATTL(w *World) {
	const ttl = 500 * time.Millisecond
	crashes, s := w.Process(WithTTL(ttl)), w.Process(WithBackOff(never)).Semaphore("n", 2)
	permits(w, ctx, crashes.Semaphore("n", 2), 1)
	stays := permits(w, ctx, s, 1)
	w.OK(crashes.Crash())
	crashed := time.Now()
	w.OK(errors.Join(permits(w, ctx, s, 1).Release(), stays.Release()))
	w.That(w.Mini == nil || (time.Since(crashed)-ttl).Abs() < 5*time.Millisecond, "it took %v", time.Since(crashed))
}

func killedWaitersDoNotKeepASemaphore(w *World) {
	p, killed := w.Process(), w.Process()
	s := p.Semaphore("n", 2)
	h := permits(w, ctx, s, 2)
	var dead []*pending
	for i := range 6 {
		dead = append(dead, askFor(w, killed.Semaphore("n", 2), int64(1+i%2)))
		awaitLine(w, p, i+1)
	}
	live := askFor(w, s, 2)
	awaitLine(w, p, 7)
	w.OK(killed.Crash())
	if w.Mini != nil { // where the time is exact
		w.AwaitSubscribers(1)
	}
	began := time.Now()
	w.OK(errors.Join(h.Release(), live.await(w).Release()))
	w.That(w.Mini == nil || time.Since(began) < 1100*time.Millisecond, "it took %v", time.Since(began))
	for _, waiter := range dead {
		w.Is(<-waiter.done, ErrClosed)
	}
}

func aMinimumHoldMakesARateLimit(w *World) {
	const period = 300 * time.Millisecond
	p := w.Process(WithBackOff(never))
	s, began := p.Semaphore("n", 2, WithMinHold(period)), time.Now()
	var calls []<-chan error
	for range 6 {
		calls = append(calls, Async(func() error { return s.Do(w.Patiently(), 1, func(context.Context) error { return nil }) }))
	}
	for _, done := range calls {
		w.OK(<-done)
	}
	took := time.Since(began)
	w.That(took >= 2*period && (w.Mini == nil || took < 2*period+20*time.Millisecond), "it took %v", took)

	kept := p.Semaphore("kept", 1, WithMinHold(time.Hour))
	w.OK(permits(w, ctx, kept, 1).Release())
	lacks(w, ctx, kept, 1)
	info, err := p.Inspect(ctx, "kept")
	w.That(err == nil && info.Holders()[0].Released && info.LeaseLeft > 59*time.Minute, "got %+v, %v", info, err)
	w.OK(p.Revoke(ctx, info))
	w.OK(permits(w, ctx, kept, 1).Release())
}

func permitsAreInspectedAndRevoked(w *World) {
	p, q := w.Process(), w.Process()
	s := p.Semaphore("n", 5, WithNote("export"))
	two, three := permits(w, ctx, s, 2), permits(w, ctx, s, 3)
	waiter := askFor(w, s, 2)
	awaitLine(w, p, 1)
	var infos []LockInfo
	for info, err := range q.List(ctx, "n") {
		w.OK(err)
		infos = append(infos, info)
	}
	w.That(len(infos) == 1 && infos[0].Kind == KindSemaphore && infos[0].Capacity == 5 && infos[0].Count == 5, "got %+v", infos)
	holder := slices.MaxFunc(infos[0].Holders(), func(a, b HolderInfo) int { return cmp.Compare(a.Permits, b.Permits) })
	w.That(holder.Owner == three.Owner() && holder.Permits == 3 && holder.Note == "export", "got %+v", holder)
	_, err := two.Detach(ctx, time.Minute)
	w.Is(err, ErrInvalid)

	w.OK(q.Revoke(ctx, LockInfo{Name: "n", Owner: two.Owner()}))
	<-two.Context(ctx).Done()
	waiter.stillWaits(w)
	w.Is(two.Release(), ErrLost)
	w.OK(errors.Join(waiter.await(w).Release(), three.Release()))
}

func permitsAreLentToOneAtATime(w *World) {
	p := w.Process()
	near := p.Semaphore("n", 3)
	for _, q := range []Process{p, w.Process()} {
		far := q.Semaphore("n", 3)
		lender, rest := permits(w, ctx, near, 2), permits(w, ctx, near, 1)
		lent := context.WithoutCancel(lender.Share(ctx))
		if q != p {
			lent = lend(w, p, lender.Share(ctx), q)
		}
		lacks(w, lent, far, 3)
		borrower := permits(w, lent, far, 2)
		Equal(w, borrower.Fence(), lender.Fence())
		Equal(w, inspect(w, p).Count, 3)
		lacks(w, lent, far, 1)
		next := startAcquire(func() (*Hold, error) { return far.Acquire(lent, 1) })
		w.OK(borrower.Release())
		borrower = next.await(w)

		w.OK(lender.Release())
		lacks(w, lent, far, 1)
		w.OK(borrower.Release())
		w.OK(errors.Join(permits(w, lent, far, 2).Release(), rest.Release()))
	}
}
