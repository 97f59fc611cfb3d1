package integration

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

// sharedKinds has a way to wait for each kind of seat in the lock called "n". Three of them fit.
var sharedKinds = map[string]func(*World, Process) *pending{
	"reader": func(w *World, p Process) *pending { return ask(w, reader(p)) },
	"permit": func(w *World, p Process) *pending { return askFor(w, p.Semaphore("n", 6), 2) },
}

func eachSharedKind(t *testing.T, test func(t *testing.T, seat func(*World, Process) *pending)) {
	t.Parallel()
	for name, seat := range sharedKinds {
		t.Run(name, func(t *testing.T) { test(t, seat) })
	}
}

func seatsInLedger(w *World) (n int) {
	for _, field := range w.Admin.HKeys(ctx, testLedger).Val() {
		if strings.HasPrefix(field, "seat:") || strings.HasPrefix(field, "members:") || strings.HasPrefix(field, "guard:") {
			n++
		}
	}
	return n
}

func TestNoRequestOfASeatDoesHarmIfItIsLostOrRunsAgain(t *testing.T) {
	eachSharedKind(t, func(t *testing.T, seat func(*World, Process) *pending) {
		for _, stage := range []Stage{Request, Reply} {
			InFakeTime(t, func(w *World) {
				p, q := w.Process(WithTTL(time.Second)), w.Process()
				w.OK(seat(w, p).await(w).Release()) // so that no cut hits a NOSCRIPT
				p.Link.Forget()
				stays := seat(w, q).await(w)
				alone := inspect(w, q).Count
				p.Link.Tap(store.Shared, stage).Cut()
				h := seat(w, p).await(w)
				p.Link.Tap(store.Shared, stage).Cut()
				time.Sleep(2 * time.Second)
				requests := p.Link.Sent(store.Shared)
				for _, request := range requests {
					w.Replay(request)
				}
				Equal(w, inspect(w, q).Count, 2*alone)

				p.Link.Forget()
				p.Link.Tap(store.Shared, stage).Cut()
				w.OK(h.Release())
				renewal := requests[len(requests)-1]
				for _, request := range append(p.Link.Sent(store.Shared), renewal) {
					w.Replay(request)
				}
				Equal(w, inspect(w, q).Count, alone)
				w.OK(stays.Release())
			})
		}
	})
}

func TestAWritersRenewalThatRunsAfterItsDowngradeCostsNothing(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		rw := p.RWMutex("n")
		rw.Lock()
		rw.RLock()
		late := p.Link.Tap(store.Renew, Request)
		<-late.Caught
		rw.Unlock()
		Equal(w, inspect(w, p).Kind, KindReader)
		late.Pass()
		time.Sleep(time.Second)
		w.OK(rw.Reader().UnlockContext(ctx))
	})
}

func TestSeatsOutliveEvictions(t *testing.T) {
	eachSharedKind(t, func(t *testing.T, seat func(*World, Process) *pending) {
		OnServer(t, func(w *World) {
			rival := w.Process()
			var holds []*Hold
			for range 3 {
				holds = append(holds, seat(w, w.Process()).await(w))
			}
			each := inspect(w, rival).Count / 3
			for i, h := range holds {
				evict(w, "remutex:n")
				w.Busy(rival.Mutex("n"))
				lacks(w, ctx, rival.Semaphore("n", 6), int64(2*i+1))
				Equal(w, inspect(w, rival).Count, each*(3-i))
				w.OK(h.Release())
			}
			w.Free(rival.Mutex("n"))
			Equal(w, seatsInLedger(w), 0)
		}, "--maxmemory-policy", "volatile-lru")
	})
}

// A lock's first seat is written by code of its own. The second one has the rest rewrite it.
func TestAFirstSeatIsStoredLikeAnyOther(t *testing.T) {
	eachSharedKind(t, func(t *testing.T, seat func(*World, Process) *pending) {
		OnServer(t, func(w *World) {
			first, second := w.Process(), w.Process()
			stored := func() string {
				fields := w.Admin.HGetAll(ctx, "remutex:n").Val()
				_, guard, _ := strings.Cut(w.Admin.HGet(ctx, testLedger, "guard:remutex:n").Val(), " ")
				Equal(w, guard, fields["owner"]+" "+fields["count"]+" "+fields["since"])
				Equal(w, fields["fence"], fields["since"])
				delete(fields, "fence")
				delete(fields, "since")
				return fmt.Sprint(fields)
			}
			hold := seat(w, first).await(w)
			Equal(w, w.Field("n", "fence"), fmt.Sprint(hold.Fence()))
			alone := stored()
			w.OK(seat(w, second).await(w).Release())
			Equal(w, stored(), alone)
			w.OK(hold.Release())
		}, "--maxmemory-policy", "volatile-lru")
	})
}

func TestReadersOfManyLocksInOneCallLeaveNothingButOthersSeats(t *testing.T) {
	OnServer(t, func(w *World) {
		p, other := w.Process(), w.Process()
		locks := []*Mutex{p.RWMutex("a").Reader(), p.RWMutex("n").Reader(), p.RWMutex("z").Reader()}
		w.OK(DoAll(ctx, locks, func(ctx context.Context) error {
			fence, _ := locks[2].Fence(ctx)
			Equal(w, w.Field("z", "fence"), fmt.Sprint(fence))
			evict(w, "remutex:z")
			w.Busy(other.Mutex("z"))
			return nil
		}))
		w.OK(DoAll(ctx, locks, func(context.Context) error { return nil }))
		Equal(w, fmt.Sprint(w.List(p, "")), "[]")
		Equal(w, seatsInLedger(w), 0)

		hold := ask(w, reader(other)).await(w)
		w.OK(DoAll(ctx, locks, func(context.Context) error { return nil }))
		Equal(w, fmt.Sprint(w.List(p, "")), "[n]")
		w.OK(hold.Release())
		Equal(w, seatsInLedger(w), 0)
	}, "--maxmemory-policy", "volatile-lru")
}

func TestAReleaseOfPermitsDoesNotWaitForTheRequestBeforeIt(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		w.OK(askFor(w, p.Semaphore("n", 1), 1).await(w).Release()) // which loads the script
		hold := askFor(w, p.Semaphore("n", 1), 1).await(w)
		slow := p.Link.Tap(store.Acquire, Reply)
		done := Visit(ctx, p.Mutex("other"), nil)
		<-slow.Caught
		start := time.Now()
		w.OK(hold.Release())
		Equal(w, time.Since(start), 0)
		slow.Pass()
		w.OK(<-done)
	})
}

func TestEvictionsDoNotKeepTheSeatOfACrashedHolder(t *testing.T) {
	OnServer(t, func(w *World) {
		crashes, p := w.Process(WithTTL(time.Second)), w.Process(WithTTL(time.Second))
		s := p.Semaphore("n", 2)
		permits(w, ctx, crashes.Semaphore("n", 2), 1)
		stays := permits(w, ctx, s, 1)
		w.OK(crashes.Crash())
		w.Eventually("the crashed permit to go", func() bool {
			w.Admin.Del(ctx, "remutex:n") // to the scripts, the same as an eviction
			h, err := s.TryAcquire(ctx, 1)
			return err == nil && h.Release() == nil
		})
		w.OK(stays.Release())
	}, "--maxmemory-policy", "volatile-lru")
}

func TestALentPermitOutlivesAnEviction(t *testing.T) {
	OnServer(t, func(w *World) {
		p, q := w.Process(), w.Process()
		far := q.Semaphore("n", 2)
		lender := permits(w, ctx, p.Semaphore("n", 2), 2)
		lent := lend(w, p, lender.Share(ctx), q)
		evict(w, "remutex:n")
		borrower := permits(w, lent, far, 1)
		evict(w, "remutex:n")
		lacks(w, lent, far, 1)
		w.OK(lender.Release())
		evict(w, "remutex:n")
		lacks(w, ctx, far, 1)
		w.OK(errors.Join(borrower.Release(), permits(w, ctx, far, 2).Release()))
		Equal(w, seatsInLedger(w), 0)
	}, "--maxmemory-policy", "volatile-lru")
}

func TestAFullServerRenewsAndReleasesSeats(t *testing.T) {
	eachSharedKind(t, func(t *testing.T, seat func(*World, Process) *pending) {
		OnServer(t, func(w *World) {
			p := w.Process(WithTTL(time.Second))
			one, other := seat(w, p).await(w), seat(w, w.Process()).await(w)
			w.OK(w.Admin.ConfigSet(ctx, "maxmemory", "1").Err())
			field := "seat:" + one.Owner()
			before := w.Field("n", field)
			w.Eventually("a renewal", func() bool { return w.Field("n", field) != before })
			w.OK(errors.Join(one.Release(), other.Release()))
			Equal(w, w.Exists("n"), false)
		})
	})
}

func TestRelease1TakesTurnsWithReadersAndPermits(t *testing.T) {
	eachSharedKind(t, func(t *testing.T, seat func(*World, Process) *pending) {
		OnServer(t, func(w *World) {
			old, p, q := &release1{World: w}, w.Process(), w.Process()
			w.Eventually("the server to open", func() bool { return old.acquire("warm-up", "old:1:CLIENT:0") == release1Granted })

			// It waits for all of them, and they for it.
			owner := old.newOwner()
			first, second := seat(w, p).await(w), seat(w, q).await(w)
			Equal(w, old.acquire("n", owner), release1Busy)
			afterATurn()
			behind := []*pending{seat(w, p), seat(w, q)}
			w.AwaitWaiters("n", 3)
			w.OK(first.Release())
			Equal(w, old.acquire("n", owner), release1Busy)
			w.OK(second.Release())
			Equal(w, old.acquire("n", owner), release1Granted)
			info := inspect(w, p)
			w.That(info.Kind == KindMutex && info.Fence > second.Fence(), "got %+v", info)
			behind[0].stillWaits(w)
			behind[1].stillWaits(w)

			// It hands the lock to one of them, which lets the other in.
			Equal(w, old.call("release", "n", owner, 0, ""), release1Granted)
			first, second = behind[0].await(w), behind[1].await(w)
			w.That(min(first.Fence(), second.Fence()) > info.Fence, "the token went back")

			// It revokes them all.
			owner = old.newOwner()
			Equal(w, old.acquire("n", owner), release1Busy)
			Equal(w, old.call("revoke", "n", inspect(w, p).Owner, 0, ""), release1Granted)
			w.Is(first.Release(), ErrLost)
			Equal(w, old.acquire("n", owner), release1Busy)
			w.Is(second.Release(), ErrLost)
			Equal(w, old.acquire("n", owner), release1Granted)
			Equal(w, fmt.Sprint(slices.Sorted(slices.Values(w.Admin.HKeys(ctx, "remutex:n").Val()))), "[count fence owner since]")
		}, "--maxmemory-policy", "volatile-lru")
	})
}

func TestRelease1WaitsForADoAll(t *testing.T) {
	OnServer(t, func(w *World) {
		old, p := &release1{World: w}, w.Process()
		w.Eventually("the server to open", func() bool { return old.acquire("warm-up", "old:1:CLIENT:0") == release1Granted })
		holder, waiter := old.newOwner(), old.newOwner()
		Equal(w, old.acquire("n", holder), release1Granted)
		done := Async(func() error { return DoAll(w.Patiently(), mutexes(p, "na"), idle) })
		w.AwaitWaiters("n", 1)
		Equal(w, old.acquire("a", waiter), release1Busy)
		Equal(w, old.call("release", "n", holder, 0, ""), release1Granted)
		w.OK(<-done)
		Equal(w, old.acquire("a", waiter), release1Granted)
	})
}

func TestTheCommandsOfAPermitDoNotGrowWithTheNumberHeld(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.Process(WithTTL(time.Hour))
		commands := func() int {
			n, _ := strconv.Atoi(w.Server.Info("stats", "total_commands_processed"))
			return n
		}
		var held []*Hold
		// The least of several, since the holders' checks count too. Every other permit has a longer lease.
		cost := func(n int) (least int) {
			semaphores := []*Semaphore{p.Semaphore("n", 1000), p.Semaphore("n", 1000, WithTTL(2*time.Hour))}
			for len(held) < n {
				held = append(held, permits(w, ctx, semaphores[len(held)%2], 1))
			}
			least = 1 << 30
			for i := range 5 {
				before := commands()
				w.OK(held[2*i].Release())
				held[2*i] = permits(w, ctx, semaphores[0], 1)
				least = min(least, commands()-before)
			}
			return least
		}
		Equal(w, cost(10), cost(500))
		for _, h := range held {
			w.OK(h.Release())
		}
	})
}

func TestAPermitsMinimumHoldOutlastsAnExportAndACrash(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, q := w.Process(WithTTL(time.Second)), w.Process()
		lend(w, p, permits(w, ctx, p.Semaphore("n", 1, WithMinHold(time.Hour)), 1).Share(ctx), q)
		w.OK(p.Crash())
		time.Sleep(5 * time.Second)
		lacks(w, ctx, q.Semaphore("n", 1), 1)
	})
}

func TestRevokeEndsTheMinimumHoldOfAPermitWhoseBorrowerHasCrashed(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, q := w.Process(), w.Process(WithTTL(time.Second))
		h := permits(w, ctx, p.Semaphore("n", 1, WithMinHold(time.Hour)), 1)
		permits(w, lend(w, p, h.Share(ctx), q), q.Semaphore("n", 1), 1)
		w.OK(errors.Join(h.Release(), q.Crash()))
		time.Sleep(5 * time.Second)
		w.OK(p.Revoke(ctx, inspect(w, p)))
		Equal(w, w.Exists("n"), false)
	})
}

func TestBorrowersThatAreKilledInLineLeaveNothingInABusySemaphore(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		s := p.Semaphore("n", 2)
		permits(w, ctx, s, 1)
		before := w.Admin.HLen(ctx, "remutex:n").Val()
		for range 5 {
			h, q, killed := permits(w, ctx, s, 1), w.Process(), w.Process()
			ticket, err := p.Export(h.Share(ctx))
			w.OK(err)
			b := permits(w, q.Import(ctx, ticket), q.Semaphore("n", 2), 1)
			waiter := startAcquire(func() (*Hold, error) { return killed.Semaphore("n", 2).Acquire(killed.Import(ctx, ticket), 1) })
			time.Sleep(100 * time.Millisecond)
			w.OK(killed.Crash())
			w.Is(<-waiter.done, ErrClosed)
			w.OK(b.Release())
			w.OK(h.Release())
		}
		Equal(w, w.Admin.HLen(ctx, "remutex:n").Val(), before)
	})
}

func TestASlowPermitAmongManyQuickOnesKeepsItsOwnMinimumHold(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		s := p.Semaphore("n", 100, WithMinHold(time.Minute))
		slow := permits(w, ctx, s, 1)
		time.Sleep(25 * time.Second)
		for range 70 {
			w.OK(permits(w, ctx, s, 1).Release())
		}
		w.OK(slow.Release())
		for _, h := range inspect(w, p).Holders() {
			w.That(h.Owner != slow.Owner() || h.LeaseLeft < 36*time.Second, "it is kept for %v more, not 35 s", h.LeaseLeft)
		}
	})
}

func TestEvictionsDoNotProlongTheSeatsThatSomebodyWaitsFor(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.Process()
		permits(w, ctx, p.Semaphore("n", 1), 1)
		for range 3 {
			w.Admin.Del(ctx, "remutex:n")
			waiting, giveUp := context.WithCancel(ctx)
			waiter := startAcquire(func() (*Hold, error) { return p.Semaphore("n", 1).Acquire(waiting, 1) })
			w.AwaitWaiters("n", 1)
			left := inspect(w, p).LeaseLeft
			w.That(left < DefaultTTL+time.Second, "it lasts for %v", left)
			w.Admin.Del(ctx, "remutex:n")
			giveUp()
			w.Is(<-waiter.done, context.Canceled)
		}
	}, "--maxmemory-policy", "volatile-lru")
}

func TestAWriterThatCannotSubscribeKeepsItsPlaceAheadOfReaders(t *testing.T) {
	OnServer(t, func(w *World) {
		p, q := w.Process(), w.ColdProcess(user(w, "deaf", "resetchannels ~* +@all"), WithBackOff(never))
		h := acquire(w, ctx, reader(p))
		writer := ask(w, q.Mutex("n"))
		awaitLine(w, p, 1)
		afterATurn()
		place := "wait:" + w.Field("n", "next:")
		for first := w.Field("n", place); w.Field("n", place) == first; { // until it asks again, after a second
			w.Busy(reader(p))
			afterATurn()
		}
		w.OK(errors.Join(h.Release(), writer.await(w).Release()))
	})
}

func TestSeatsThatExpireSoonerThanOthersInTheirRingGoFirst(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		s := p.Semaphore("n", 3, WithMinHold(time.Hour))
		var holds []*Hold
		for range 3 {
			holds = append(holds, permits(w, ctx, s, 1))
			afterATurn()
		}
		for _, i := range []int{2, 0, 1} {
			w.OK(holds[i].Release())
		}
		kept := inspect(w, p).Holders()
		Equal(w, len(kept), 3)
		w.That(slices.IsSortedFunc(kept, func(a, b HolderInfo) int { return cmp.Compare(a.LeaseLeft, b.LeaseLeft) }), "got %+v", kept)
	})
}
