package integration

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

func detach(w *World, h *Hold, d time.Duration) string {
	w.Helper()
	ticket, err := h.Detach(ctx, d)
	w.OK(err)
	return ticket
}

func resume(w *World, mu *Mutex, ticket string) *Hold {
	w.Helper()
	h, err := mu.Resume(w.Patiently(), ticket)
	w.OK(err)
	return h
}

func cannotResume(w *World, mu *Mutex, ticket string, why error) {
	w.Helper()
	_, err := mu.Resume(w.Patiently(), ticket)
	w.Is(err, why)
}

// lend returns a context with which `to` borrows what shared lends in `from`.
func lend(w *World, from Process, shared context.Context, to Process) context.Context {
	w.Helper()
	ticket, err := from.Export(shared)
	w.OK(err)
	w.That(regexp.MustCompile(`^\w{35,}$`).MatchString(ticket), "the ticket is %q", ticket)
	return to.Import(w.Patiently(), ticket)
}

func TestTickets(t *testing.T) {
	onEveryTopology(t, map[string]func(*World){
		"resume once":                      aDetachedHoldIsResumedOnce,
		"expire, or are revoked":           aDetachedHoldExpiresOrIsRevoked,
		"are not given with a borrower in": detachIsRefusedWithABorrowerInside,
		"may be any text":                  anyTextIsAnsweredQuickly,
		"nest onward and back":             callsNestOnwardAndBack,
		"lend several locks":               aTicketLendsSeveralLocks,
		"let borrowers in one at a time":   borrowersEnterOneAtATime,
		"wait for a borrower that is near": anExportCountsTheBorrowerThatIsInside,
		"keep the lock past the lender":    aBorrowerKeepsTheLockPastItsLender,
		"keep it past a lender that dies":  aBorrowerKeepsTheLockPastACrash,
		"survive a borrower that dies":     aBorrowerThatCrashesCostsATTL,
		"end with a revocation or a limit": borrowersEndWithTheirLender,
		"name one hold, and no successor":  aTicketNamesOneHold,
		"keep their lender's minimum hold": aMinimumHoldOutlastsTheBorrowers,
	})
}

func aDetachedHoldIsResumedOnce(w *World) {
	first, second, third := w.Process(WithTTL(time.Second)), w.Process(), w.Process()
	h := acquire(w, ctx, first.Mutex("n", WithNote("seat 4")))
	held, fence := h.Context(ctx), h.Fence()
	var over atomic.Bool
	waiter := Visit(w.Patiently(), second.Mutex("n"), func(context.Context) { w.That(over.Load(), "the lock was free in between") })
	w.Eventually("the waiter", func() bool { return inspect(w, first).Waiters == 1 })
	ticket, err := h.Detach(held, time.Hour) // which ends that very context
	w.OK(err)
	w.Is(context.Cause(held), ErrNotHeld)
	w.Is(h.Release(), ErrNotHeld)
	w.OK(first.Close())
	info := inspect(w, third)
	w.That(info.Count == 0 && info.LeaseLeft > 59*time.Minute && info.Note == "seat 4", "got %+v", info)

	// The process that resumes has a goroutine waiting for the same lock.
	for _, p := range []Process{second, third} {
		h = resume(w, p.Mutex("n"), ticket)
		info = inspect(w, p)
		w.That(h.Fence() > fence && info.Fence == h.Fence() && info.Owner == h.Owner() && info.Note == "seat 4" && info.LeaseLeft <= DefaultTTL, "got %+v", info)
		cannotResume(w, third.Mutex("n"), ticket, ErrNotHeld)
		used := ticket
		fence, ticket = h.Fence(), detach(w, h, time.Hour)
		cannotResume(w, third.Mutex("n"), used, ErrNotHeld)
	}
	h = resume(w, third.Mutex("n"), " "+ticket+"\n")
	w.OK(third.Mutex("n").Do(h.Share(ctx), func(context.Context) error { return nil }))
	over.Store(true)
	w.OK(errors.Join(h.Release(), <-waiter))
	cannotResume(w, third.Mutex("n"), ticket, ErrNotHeld)
}

func aDetachedHoldExpiresOrIsRevoked(w *World) {
	p := w.Process()
	mu := p.Mutex("n")
	ticket := detach(w, acquire(w, ctx, mu), 50*time.Millisecond)
	next := acquire(w, ctx, mu)
	cannotResume(w, mu, ticket, ErrNotHeld)

	ticket = detach(w, next, time.Hour)
	w.OK(p.Revoke(ctx, inspect(w, p)))
	cannotResume(w, mu, ticket, ErrNotHeld)

	h := acquire(w, ctx, mu)
	w.OK(w.Process().Revoke(ctx, inspect(w, p)))
	ticket, err := h.Detach(ctx, time.Hour)
	w.That(ticket == "" && errors.Is(err, ErrLost), "got %q, %v", ticket, err)
	freeSoon(w, mu)

	// A minimum hold keeps the lock taken, but not the ticket good. Nor does the resumer's.
	ticket = detach(w, acquire(w, ctx, p.Mutex("kept")), time.Hour)
	w.OK(resume(w, p.Mutex("kept", WithMinHold(time.Hour)), ticket).Release())
	cannotResume(w, p.Mutex("kept"), ticket, ErrNotHeld)
	ticket = detach(w, acquire(w, ctx, p.Mutex("n", WithMinHold(time.Hour))), time.Millisecond)
	<-w.Within(20 * time.Millisecond).Done()
	cannotResume(w, mu, ticket, ErrNotHeld)
	w.Busy(mu)
}

func detachIsRefusedWithABorrowerInside(w *World) {
	p, far := w.Process(), w.Process()
	h := acquire(w, ctx, p.Mutex("n"))
	for _, borrow := range []func() *Hold{
		func() *Hold { return acquire(w, h.Share(ctx), p.Mutex("n")) },
		func() *Hold { return acquire(w, lend(w, p, h.Share(ctx), far), far.Mutex("n")) },
	} {
		borrower := borrow()
		_, err := h.Detach(ctx, time.Hour)
		w.Is(err, ErrBusy)
		_, err = borrower.Detach(ctx, time.Hour)
		w.Is(err, ErrInvalid)
		w.OK(errors.Join(h.Context(ctx).Err(), borrower.Release()))
	}
	_, err := h.Detach(ctx, 0)
	w.Is(err, ErrInvalid)
	imported := lend(w, p, h.Share(ctx), far)
	h = resume(w, far.Mutex("n"), detach(w, h, time.Hour))
	taken(w, imported, far.Mutex("n"))
	w.OK(h.Release())
	w.Free(p.Mutex("n"))
}

func anyTextIsAnsweredQuickly(w *World) {
	p := w.Process()
	h := acquire(w, ctx, p.Mutex("n"))
	loan, err := p.Export(h.Share(ctx))
	w.OK(err)
	other, guessed := detach(w, acquire(w, ctx, p.Mutex("other")), time.Hour), loan[:9]+strings.Repeat("A", 26)
	for _, text := range []string{"", "-", other, loan[:34], loan[:9] + strings.Repeat(",", 26), guessed, strings.Repeat(loan, 1<<15)} {
		cannotResume(w, p.Mutex("n"), text, ErrInvalid)
		taken(w, p.Import(ctx, text), p.Mutex("n"))
	}
	cannotResume(w, p.Mutex("n"), loan, ErrInvalid)
	cannotResume(w, p.Mutex("n"), "D"+loan[1:], ErrNotHeld)
	cannotResume(w, p.Mutex("other", WithPrefix("else:")), other, ErrInvalid)
	for _, lendsNothing := range []context.Context{ctx, h.Context(ctx)} {
		ticket, err := p.Export(lendsNothing)
		w.That(ticket == "" && err == nil, "got %q, %v", ticket, err)
	}
	w.OK(h.Release())
}

func callsNestOnwardAndBack(w *World) {
	a, b, c := w.Process(), w.Process(), w.Process()
	var call func(from context.Context, route []Process, fence int64) error
	call = func(from context.Context, route []Process, fence int64) error {
		mu := route[0].Mutex("n")
		return mu.Do(from, func(ctx context.Context) error {
			got, _ := mu.Fence(ctx)
			w.That(fence == 0 || got == fence, "the token is %d, and its lender's %d", got, fence)
			w.OK(Try(ctx, mu)) // it re-enters too
			if w.Busy(mu); len(route) == 1 {
				return nil
			}
			// The call passes through a service that takes no lock.
			imported := lend(w, c, lend(w, route[0], mu.Share(ctx), c), route[1])
			return <-Async(func() error { return call(imported, route[1:], got) })
		})
	}
	w.OK(call(ctx, []Process{a, b, a, a, c, b}, 0))
	w.Free(c.Mutex("n"))
}

func aTicketLendsSeveralLocks(w *World) {
	p, far := w.Process(), w.Process()
	x, y, kept := acquire(w, ctx, p.Mutex("x")), acquire(w, ctx, p.Mutex("y")), acquire(w, ctx, p.Mutex("kept"))
	imported := lend(w, p, x.Share(kept.Context(y.Share(ctx))), far)
	w.OK(errors.Join(Try(imported, far.Mutex("x")), Try(imported, far.Mutex("y")), Try(imported, far.Mutex("free"))))
	taken(w, imported, far.Mutex("kept"))
	w.Is(Try(imported, far.Mutex("x", NonReentrant())), ErrBusy)
	w.OK(errors.Join(x.Release(), y.Release(), kept.Release()))
}

func borrowersEnterOneAtATime(w *World) {
	p := w.Process()
	h := acquire(w, ctx, p.Mutex("n"))
	shared := h.Share(w.Patiently())
	var inside, visits atomic.Int64
	var wg sync.WaitGroup
	work := func(from context.Context, p Process) {
		for range 3 {
			wg.Go(func() {
				for range 4 {
					if err := p.Mutex("n").Do(from, func(context.Context) error {
						defer inside.Add(-1)
						if visits.Add(1); inside.Add(1) > 1 {
							return errors.New("two borrowers")
						}
						_, err := p.Inspect(ctx, "n") // the work
						return err
					}); err != nil {
						w.Error(err)
					}
				}
			})
		}
	}
	work(shared, p) // the export comes while these enter and queue
	for _, far := range []Process{w.Process(), w.Process()} {
		work(lend(w, p, shared, far), far)
	}
	wg.Wait()
	Equal(w, visits.Load(), 36)
	w.OK(h.Release())
	freeSoon(w, p.Mutex("n"))
}

func anExportCountsTheBorrowerThatIsInside(w *World) {
	p, far := w.Process(), w.Process()
	h := acquire(w, ctx, p.Mutex("n"))
	shared := h.Share(w.Patiently())
	near := acquire(w, shared, p.Mutex("n"))
	deep := acquire(w, lend(w, p, near.Share(ctx), far), far.Mutex("n"))
	imported := lend(w, p, shared, far)
	queued := w.EnterAfter(deep.Context(ctx), p.Mutex("n"))
	borrower := Visit(shared, p.Mutex("n"), func(context.Context) { w.That(deep.Context(ctx).Err() != nil, "two borrowers") })

	// near has left, but its own borrower has not.
	w.OK(near.Release())
	taken(w, shared, p.Mutex("n"))
	taken(w, imported, far.Mutex("n"))
	w.OK(errors.Join(deep.Release(), <-borrower, Try(imported, far.Mutex("n")), h.Release(), <-queued))
}

func aBorrowerKeepsTheLockPastItsLender(w *World) {
	p, far := w.Process(), w.Process()
	h := acquire(w, ctx, p.Mutex("n"))
	imported := lend(w, p, h.Share(ctx), far)
	borrower := acquire(w, imported, far.Mutex("n"))
	Equal(w, borrower.Owner(), h.Owner())
	late := Visit(imported, far.Mutex("n"), func(ctx context.Context) {
		fence, _ := far.Mutex("n").Fence(ctx)
		w.That(fence > h.Fence() && borrower.Context(ctx).Err() != nil, "it has borrowed from a hold that is over")
	})
	w.OK(h.Release())
	w.Busy(p.Mutex("n"))
	w.OK(Try(lend(w, far, borrower.Share(ctx), p), p.Mutex("n")))
	w.OK(errors.Join(borrower.Release(), <-late))
	freeSoon(w, p.Mutex("n"))
}

func aBorrowerKeepsTheLockPastACrash(w *World) {
	p, far, rival := w.Process(WithTTL(time.Second)), w.Process(WithTTL(shortTTL)), w.Process()
	imported := lend(w, p, acquire(w, ctx, p.Mutex("n")).Share(ctx), far)
	borrower := acquire(w, imported, far.Mutex("n"))
	w.OK(p.Crash())
	w.Is(rival.Mutex("n").LockContext(w.Within(shortTTL+time.Second)), ErrBusy)
	w.OK(borrower.Release())
	freeSoon(w, rival.Mutex("n")) // without WAIT, the lender's lease has 4 s more
}

func aBorrowerThatCrashesCostsATTL(w *World) {
	p, far := w.Process(WithTTL(time.Hour)), w.Process(WithTTL(time.Second))
	h := acquire(w, ctx, p.Mutex("n"))
	shared, start := h.Share(ctx), time.Now()
	acquire(w, lend(w, p, shared, far), far.Mutex("n"))
	w.OK(far.Crash())
	w.OK(acquire(w, shared, p.Mutex("n")).Release())
	w.That(time.Since(start) >= time.Second, "it entered after %v", time.Since(start))

	far = w.Process(WithTTL(time.Second))
	acquire(w, lend(w, p, shared, far), far.Mutex("n"))
	w.OK(errors.Join(far.Crash(), h.Release(), <-Visit(w.Patiently(), p.Mutex("n"), nil)))
}

func borrowersEndWithTheirLender(w *World) {
	for _, limit := range []time.Duration{0, 2 * time.Second} {
		p, far, operator := w.Process(WithTTL(shortTTL)), w.Process(WithTTL(10*time.Second)), w.Process()
		h := acquire(w, ctx, p.Mutex("n", WithMaxHold(limit)))
		imported := lend(w, p, h.Share(ctx), far)
		borrower := acquire(w, imported, far.Mutex("n"))
		deep := acquire(w, lend(w, far, borrower.Share(ctx), operator), operator.Mutex("n", WithTTL(shortTTL)))
		held := []context.Context{h.Context(ctx), borrower.Context(ctx), deep.Context(ctx)}
		if limit == 0 {
			w.OK(operator.Revoke(ctx, inspect(w, operator)))
			taken(w, lend(w, far, imported, operator), operator.Mutex("n"))
		}
		// None of them unlocks.
		next := acquire(w, ctx, w.Process().Mutex("n"))
		for _, held := range held {
			w.Is(context.Cause(held), ErrLost)
		}
		w.Is(borrower.Release(), ErrLost)
		w.OK(next.Release())
	}
}

func aTicketNamesOneHold(w *World) {
	p, far := w.Process(), w.Process()
	blocker := acquire(w, ctx, far.Mutex("n"))
	holds := make(chan *Hold)
	for range 2 { // so that the first has a lease that it could pass on
		go func() { h, _ := p.Mutex("n").Acquire(w.Patiently()); holds <- h }()
	}
	w.Eventually("the waiters", func() bool { return inspect(w, p).Waiters == 1 })
	w.OK(blocker.Release())
	first := <-holds
	imported := lend(w, p, first.Share(ctx), far)
	w.OK(first.Release())
	second := <-holds
	w.OK(Try(lend(w, p, second.Share(ctx), far), far.Mutex("n")))
	taken(w, imported, far.Mutex("n"))
	w.OK(second.Release())
	own := acquire(w, imported, far.Mutex("n"))
	w.That(own.Fence() > second.Fence(), "it has borrowed")
	w.OK(own.Release())
}

func aMinimumHoldOutlastsTheBorrowers(w *World) {
	p, far := w.Process(), w.Process()
	h := acquire(w, ctx, p.Mutex("n", WithMinHold(time.Hour)))
	borrower := acquire(w, lend(w, p, h.Share(ctx), far), far.Mutex("n"))
	w.OK(errors.Join(h.Release(), borrower.Release()))
	info := inspect(w, p)
	w.That(info.Count == 0 && info.LeaseLeft > 59*time.Minute, "got %+v", info)
}

func TestFarBorrowersAreServedInOrderAndWoken(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		h := acquire(w, ctx, p.Mutex("n"))
		inside := acquire(w, h.Share(ctx), p.Mutex("n"))
		var order []int
		var waiters []<-chan error
		for i := range 5 {
			far := w.Process()
			waiters = append(waiters, Visit(lend(w, p, h.Share(ctx), far), far.Mutex("n"), func(context.Context) { order = append(order, i) }))
			w.AwaitWaiters("n", i+1)
		}
		time.Sleep(10 * time.Second)
		start := time.Now()
		w.OK(inside.Release())
		for _, waiter := range waiters {
			w.OK(<-waiter)
		}
		Equal(w, fmt.Sprint(order, time.Since(start)), "[0 1 2 3 4] 0s")
		Equal(w, len(w.Admin.HKeys(ctx, "remutex:n").Val()), 6) // with seq and members: the line has left nothing
	})
}

func TestRoundTripsOfHoldsAndTickets(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, far := w.Process(), w.Process()
		var h, borrower *Hold
		var imported context.Context
		var ticket string
		for round := range 2 { // the first loads the script
			for i, step := range []func(){
				func() { h = acquire(w, ctx, p.Mutex("n")) },
				func() { imported = lend(w, p, h.Share(ctx), far) },
				func() { lend(w, p, h.Share(ctx), far); borrower = acquire(w, imported, far.Mutex("n")) },
				func() { w.OK(borrower.Release()) },
				func() { w.OK(h.Release()) },
				func() { h = acquire(w, ctx, p.Mutex("n")) },
				func() { ticket = detach(w, h, time.Hour) },
				func() { h = resume(w, far.Mutex("n"), ticket) },
				func() { w.OK(h.Release()) },
			} {
				before := p.Link.RoundTrips() + far.Link.RoundTrips()
				step()
				trips := p.Link.RoundTrips() + far.Link.RoundTrips() - before
				w.That(round == 0 || trips == 1, "step %d took %d", i, trips)
			}
		}
	})
}

func TestALostRequestOrReplyCostsNoTicket(t *testing.T) {
	for _, stage := range []Stage{Request, Reply} {
		InFakeTime(t, func(w *World) {
			p, far := w.Process(), w.Process()
			for _, p := range []Process{p, far} { // so that no cut hits a NOSCRIPT
				w.OK(resume(w, p.Mutex("n"), detach(w, acquire(w, ctx, p.Mutex("n")), time.Hour)).Release())
			}
			h := acquire(w, ctx, p.Mutex("n"))
			p.Link.Tap(store.Release, stage).Cut()
			ticket := detach(w, h, time.Hour)
			p.Link.Tap(store.Ticket, stage).Cut()
			h = resume(w, p.Mutex("n"), ticket)
			p.Link.Tap(store.Ticket, stage).Cut()
			far.Link.Tap(store.Ticket, stage).Cut()
			borrower := acquire(w, lend(w, p, h.Share(ctx), far), far.Mutex("n"))
			p.Link.Tap(store.Ticket, stage).Cut()
			w.OK(h.Release())

			// No request does harm if it runs once more, now or after the lock has passed on.
			replay := func() {
				for _, kind := range []store.Kind{store.Renew, store.Release, store.Ticket} {
					for _, request := range p.Link.Sent(kind) {
						w.Replay(request)
					}
				}
			}
			replay()
			w.Busy(p.Mutex("n"))
			far.Link.Tap(store.Ticket, stage).Cut()
			w.OK(borrower.Release())
			next := acquire(w, ctx, far.Mutex("n"))
			replay()
			w.OK(next.Release())
			Equal(w, w.Exists("n"), false)
		})
	}
}

func TestAResumeThatGivesUpLeavesTheTicketGood(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n")
		ticket := detach(w, resume(w, mu, detach(w, acquire(w, ctx, mu), time.Hour)), time.Hour)
		answer := p.Link.Tap(store.Ticket, Reply)
		_, err := mu.Resume(w.Within(100*time.Millisecond), ticket)
		w.Is(err, ErrUnavailable)
		Equal(w, w.Field("n", "count"), "1")
		answer.Pass()
		time.Sleep(time.Minute)
		w.OK(resume(w, mu, ticket).Release())
	})
}

func TestDetachAndExportInAnOutage(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		h := acquire(w, ctx, p.Mutex("n"))
		p.Link.Refuse()
		_, err := p.Export(h.Share(w.Within(2 * time.Second)))
		w.Is(err, ErrUnavailable, context.DeadlineExceeded)
		ticket, err := h.Detach(ctx, time.Hour)
		w.Is(err, ErrUnavailable)
		p.Link.Heal()
		time.Sleep(time.Minute)
		h = resume(w, p.Mutex("n"), ticket)
		w.Erase("n")
		_, err = p.Export(h.Share(ctx))
		w.Is(err, ErrLost)
	})
}

// The lender's TTL is the shorter, and its requests from before the Export run again after it.
func TestAnOldRequestOfTheLendersDoesNotCutABorrowerShort(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, far := w.Process(WithTTL(time.Second)), w.Process(WithTTL(time.Hour))
		p.Link.Forget()
		h := acquire(w, ctx, p.Mutex("n", WithNote("which takes a renewal")))
		acquire(w, lend(w, p, h.Share(ctx), far), far.Mutex("n"))
		for _, request := range append(p.Link.Sent(store.Acquire), p.Link.Sent(store.Renew)...) {
			w.Replay(request)
			Equal(w, w.Admin.PTTL(ctx, "remutex:n").Val(), time.Hour)
		}
	})
}

func TestAnEvictionLetsNobodyInBesideALenderOrABorrower(t *testing.T) {
	t.Parallel()
	for _, first := range []string{"lender", "borrower", "another borrower"} {
		t.Run(first, func(t *testing.T) {
			OnServer(t, func(w *World) {
				p, far, rival := w.Process(), w.Process(), w.Process().Mutex("n")
				h := acquire(w, ctx, p.Mutex("n"))
				imported := lend(w, p, h.Share(ctx), far)
				holds := []*Hold{h, acquire(w, imported, far.Mutex("n"))}
				evict(w, "remutex:n")
				switch first {
				case "borrower":
					holds[0], holds[1] = holds[1], holds[0]
				case "another borrower":
					taken(w, imported, far.Mutex("n"))
				}
				w.OK(holds[0].Release())
				w.Busy(rival)
				evict(w, "remutex:n")
				w.Busy(rival)
				w.OK(holds[1].Release())
				w.Free(rival)
				Equal(w, w.Admin.HExists(ctx, testLedger, "members:remutex:n").Val(), false)
			}, "--maxmemory-policy", "volatile-lru")
		})
	}
}

func TestRelease1WaitsForDetachedAndLentHolds(t *testing.T) {
	OnServer(t, func(w *World) {
		old, p, far := &release1{World: w}, w.Process(), w.Process()
		w.Eventually("the server to open", func() bool { return old.acquire("warm-up", "old:1:CLIENT:0") == release1Granted })
		owner := old.newOwner()
		ticket := detach(w, acquire(w, ctx, p.Mutex("n", WithNote("ours"))), time.Hour)
		Equal(w, old.acquire("n", owner), release1Busy)
		h := resume(w, p.Mutex("n"), ticket)
		borrower := acquire(w, lend(w, p, h.Share(ctx), far), far.Mutex("n"))
		w.OK(h.Release())
		Equal(w, old.acquire("n", owner), release1Busy)
		w.OK(borrower.Release())
		Equal(w, old.acquire("n", owner), release1Granted)
		Equal(w, old.call("release", "n", owner, 0, ""), release1Granted)

		// It keeps our fields when it revokes a detached hold and hands the lock over. They are void.
		owner = old.newOwner()
		h = acquire(w, ctx, p.Mutex("n", WithNote("ours")))
		ticket = detach(w, h, time.Hour)
		Equal(w, old.acquire("n", owner), release1Busy)
		Equal(w, old.call("revoke", "n", h.Owner(), 0, ""), release1Granted)
		w.That(w.Field("n", "ticket") != "" && inspect(w, p).Owner == owner && inspect(w, p).Note == "", "got %+v", inspect(w, p))
		cannotResume(w, p.Mutex("n"), ticket, ErrNotHeld)
	})
}

func TestAnOldCopyDoesNotReviveTheTicketOfABorrowerThatHasLeft(t *testing.T) {
	OnServer(t, func(w *World) {
		p, one, two := w.Process(), w.Process(), w.Process()
		h := acquire(w, ctx, p.Mutex("n"))
		first := acquire(w, lend(w, p, h.Share(ctx), one), one.Mutex("n"))
		stale, err := one.Export(first.Share(ctx))
		w.OK(err)
		w.OK(errors.Join(w.Admin.Save(ctx).Err(), first.Release()))
		second := acquire(w, lend(w, p, h.Share(ctx), two), two.Mutex("n"))
		w.OK(w.Server.Restart())
		w.Eventually("the second borrower", func() bool { return strings.Count(w.Field("n", "members"), "\n") == 3 })
		late := w.ColdProcess(&redis.Options{})
		taken(w, late.Import(ctx, stale), late.Mutex("n"))
		w.OK(errors.Join(second.Release(), h.Release()))
	})
}

func TestABorrowerThatComesBackAfterADetachDelaysTheResumeOnlyWhileItIsInside(t *testing.T) {
	OnServer(t, func(w *World) {
		p, far := w.Process(), w.Process()
		h := acquire(w, ctx, p.Mutex("n"))
		borrower := acquire(w, lend(w, p, h.Share(ctx), far), far.Mutex("n"))
		far.Link.Refuse()
		w.OK(w.Server.Restart())
		w.Eventually("the lender", func() bool { return w.Exists("n") })
		ticket := detach(w, h, time.Hour)
		far.Link.Heal()
		w.Eventually("the borrower", func() bool { return w.Field("n", "members") != "" })
		_, err := p.Mutex("n").Resume(w.Within(200*time.Millisecond), ticket)
		w.Is(err, context.DeadlineExceeded)
		w.OK(borrower.Release())
		w.OK(resume(w, p.Mutex("n"), ticket).Release())
	})
}

func TestADetachedHoldThatWasEvictedIsResumedOnce(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n", WithMinHold(time.Hour))
		ticket := detach(w, acquire(w, ctx, mu), time.Hour)
		evict(w, "remutex:n")
		w.Busy(mu)
		w.OK(resume(w, mu, ticket).Release())
		evict(w, "remutex:n")
		cannotResume(w, mu, ticket, ErrNotHeld)
	}, "--maxmemory-policy", "volatile-lru")
}

func TestRevokeEndsAMinimumHoldWhoseBorrowerHasCrashed(t *testing.T) {
	for _, after := range []time.Duration{0, 2 * DefaultTTL} {
		InFakeTime(t, func(w *World) {
			p, far := w.Process(), w.Process()
			h := acquire(w, ctx, p.Mutex("n", WithMinHold(time.Hour)))
			acquire(w, lend(w, p, h.Share(ctx), far), far.Mutex("n"))
			ended, cancel := context.WithCancel(ctx)
			cancel()
			_, err := h.Detach(ended, time.Hour)
			w.Is(err, ErrBusy)
			w.OK(errors.Join(h.Release(), far.Crash()))
			start := time.Now()
			time.Sleep(after)
			w.OK(errors.Join(p.Revoke(ctx, inspect(w, p)), <-Visit(ctx, p.Mutex("n"), nil)))
			Equal(w, time.Since(start).Round(time.Second), max(after, DefaultTTL))
		})
	}
}

func TestAWaiterForALoanThatIsKilledCostsASecond(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, dead, live := w.Process(), w.Process(), w.Process()
		h := acquire(w, ctx, p.Mutex("n"))
		inside := acquire(w, h.Share(ctx), p.Mutex("n"))
		var waiters []<-chan error
		for i, far := range []Process{dead, live} {
			waiters = append(waiters, Visit(lend(w, p, h.Share(ctx), far), far.Mutex("n"), nil))
			w.AwaitWaiters("n", i+1)
		}
		start := time.Now()
		w.OK(errors.Join(dead.Crash(), inside.Release(), <-waiters[1]))
		w.That(time.Since(start) < 1100*time.Millisecond, "it waited %v", time.Since(start))
		w.Is(<-waiters[0], ErrClosed)
	})
}

func TestAnAcquireThatRunsAfterTheDetachNeitherRevivesNorEndsIt(t *testing.T) {
	for _, used := range []bool{true, false} {
		InFakeTime(t, func(w *World) {
			p, other := w.Process(), w.Process().Mutex("n")
			late := p.Link.Tap(store.Acquire, Request)
			h := acquire(w, ctx, p.Mutex("n")) // with the second request
			began := time.Now()
			ticket := detach(w, h, time.Hour)
			Equal(w, time.Since(began).Round(10*time.Millisecond), 0) // the lock stays taken, so there is nothing to outwait
			if used {
				w.OK(resume(w, other, ticket).Release())
			}
			late.Pass()
			if time.Sleep(time.Second); used {
				cannotResume(w, other, ticket, ErrNotHeld)
			} else {
				w.OK(resume(w, other, ticket).Release())
			}
			w.Free(other)
		})
	}
}
