package remutex_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestALockIsRenewedAtAThirdOfItsTTL(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		mu, before := p.Mutex("n"), len(p.Link.Sent(store.Renew))
		mu.Lock()
		time.Sleep(10*DefaultTTL + time.Second)
		Equal(w, len(p.Link.Sent(store.Renew))-before, 30)
		w.OK(mu.UnlockContext(ctx))
	})
}

func TestRenewalGetsPastAFailedOrHungRequest(t *testing.T) {
	for name, fault := range map[string]func(*Tap){"hung": func(*Tap) {}, "failed": (*Tap).Cut} {
		t.Run(name, func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				p := w.ColdProcess(&redis.Options{MaxRetries: -1}, WithTTL(time.Second))
				mu := p.Mutex("n")
				mu.Lock()
				renewal := p.Link.Tap(store.Renew, Request)
				fault(renewal)
				<-renewal.Caught
				w.Outlast(mu, 9)
				w.OK(mu.UnlockContext(ctx))
			})
		})
	}
}

func TestRenewalDoesNotNeedTheUsersPool(t *testing.T) {
	OnServer(t, func(w *World) {
		rdb, _ := w.Connect(&redis.Options{PoolSize: 1})
		blocked := Async(func() error { return rdb.BLPop(ctx, 0, "list").Err() })
		w.Eventually("BLPOP", func() bool { return w.Server.Info("clients", "blocked_clients") == "1" })
		mu := w.On(rdb, WithTTL(2*time.Second)).Mutex("n")
		w.OK(mu.LockContext(w.Patiently()))
		w.Outlast(mu, 4)
		mu.Unlock()
		w.Admin.RPush(ctx, "list", "x")
		w.OK(<-blocked)
	})
}

func TestAHolderThatIsCutOffIsToldFirst(t *testing.T) {
	for _, ttl := range []time.Duration{MinTTL, 3 * time.Second, DefaultTTL} {
		for _, handedOver := range []bool{false, true} {
			InFakeTime(t, func(w *World) {
				p, rival := w.Process(WithTTL(ttl)), w.Process()
				mu := p.Mutex("n")
				if handedOver {
					inside := make(chan struct{})
					Visit(ctx, rival.Mutex("n"), func(context.Context) { close(inside); time.Sleep(1700 * time.Millisecond) })
					<-inside
				}
				mu.Lock()
				p.Link.Silence()
				cut, held := time.Now(), mu.Context(ctx)
				var entered time.Time
				waiter := Visit(ctx, rival.Mutex("n"), func(context.Context) { entered = time.Now() })
				<-held.Done()
				told := time.Now()
				w.OK(<-waiter)
				w.That(entered.Sub(told) >= ttl/10, "TTL %v: told only %v before", ttl, entered.Sub(told))
				w.That(entered.Sub(cut) <= ttl+5*time.Millisecond, "TTL %v: free only after %v", ttl, entered.Sub(cut))
				w.Is(context.Cause(held), ErrLost)
			})
		}
	}
}

func TestTheLeaseCountsFromTheRequestNotTheReply(t *testing.T) {
	for _, kind := range []store.Kind{store.Acquire, store.Renew} {
		InFakeTime(t, func(w *World) {
			p := w.Process(WithTTL(time.Second))
			slow := p.Link.Tap(kind, Reply)
			var sent time.Time
			go func() {
				<-slow.Caught
				sent = time.Now()
				time.Sleep(120 * time.Millisecond)
				slow.Pass()
				synctest.Wait()
				p.Link.Silence()
			}()
			var told time.Time
			w.Is(<-Visit(ctx, p.Mutex("n"), func(ctx context.Context) { <-ctx.Done(); told = time.Now() }), ErrLost)
			w.That(told.Sub(sent) <= 900*time.Millisecond, "told %v after the request", told.Sub(sent))
		})
	}
}

func TestALateGrantIsNotUsed(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, rival := w.Process(WithTTL(500*time.Millisecond)), w.Process().Mutex("n")
		grant := p.Link.Tap(store.Acquire, Reply)
		attempt := Async(func() error { return Try(ctx, p.Mutex("n")) })
		<-grant.Caught
		rival.Lock()
		grant.Pass()
		w.Is(<-attempt, ErrUnavailable)
		w.OK(p.Close())
		w.OK(rival.UnlockContext(ctx))
	})
}

func TestALateHandOverMessageIsNotUsed(t *testing.T) {
	InFakeTime(t, func(w *World) {
		mu, p := w.Process().Mutex("n"), w.Process(WithTTL(MinTTL), WithBackOff(everyHour))
		mu.Lock()
		entered := false
		waiter := Visit(ctx, p.Mutex("n"), func(context.Context) { entered = true })
		w.AwaitSubscribers(1)
		synctest.Wait()
		handOver := p.Link.Tap(0, Message)
		mu.Unlock()
		mu.Lock() // once the hand-over has expired
		// The waiter asks again meanwhile, which must not make the message look fresh.
		w.AwaitWaiters("n", 1)
		handOver.Pass()
		synctest.Wait()
		Equal(w, entered, false)
		mu.Unlock()
		w.OK(<-waiter)
	})
}

func TestLossIsNeverSilent(t *testing.T) {
	Everywhere(t, func(w *World) {
		p, rival := w.Process(), w.Process().Mutex("n")
		mu := p.Mutex("n", WithTTL(time.Second))
		mu.Lock()
		mu.Lock()
		held, shared := mu.Context(ctx), mu.Share(ctx)
		w.Erase("n")
		rival.Lock()
		<-held.Done()
		<-shared.Done()
		w.Is(context.Cause(held), ErrLost)
		w.Is(context.Cause(mu.Context(ctx)), ErrLost)
		w.Is(mu.LockContext(held), ErrLost)
		w.Is(<-Visit(shared, mu, nil), ErrLost)
		w.Is(PanicOf(mu.Lock), ErrLost)
		Equal(w, mu.TryLock(), false)
		w.Is(PanicOf(mu.Unlock), ErrLost)
		Equal(w, p.Log.Count("lock lost"), 1)

		w.OK(rival.UnlockContext(ctx))
		w.Busy(mu) // until the lost hold is unlocked
		rival.Lock()
		w.Is(mu.UnlockContext(ctx), ErrLost)
		w.OK(rival.UnlockContext(ctx))
		w.Free(mu)
	})
}

func TestDoReportsLossAndNotCancellation(t *testing.T) {
	Everywhere(t, func(w *World) {
		p, failure := w.Process(), errors.New("failure")
		// With a short TTL a slow release is soon repeated, and then proves no loss. Only a renewal needs one.
		ttls := []time.Duration{DefaultTTL, time.Second, DefaultTTL}
		for i, work := range []func(context.Context) error{
			func(context.Context) error { return nil }, // the release finds the loss
			func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
			func(context.Context) error { return failure },
		} {
			var workErr error
			err := p.Mutex("n", WithTTL(ttls[i])).Do(ctx, func(ctx context.Context) error {
				w.Erase("n")
				workErr = work(ctx)
				return workErr
			})
			w.Is(err, ErrLost)
			w.IsNot(err, context.Canceled)
			Equal(w, errors.Is(err, failure), errors.Is(workErr, failure))
		}
	})
}

func TestOnLostIsCalledOnceInPlaceOfThePanic(t *testing.T) {
	InFakeTime(t, func(w *World) {
		calls := make(chan error, 10)
		mu := w.Process().Mutex("n", WithOnLost(func(name string, err error) {
			if name == "n" {
				calls <- err
			}
		}))
		mu.Lock()
		w.Admin.Del(ctx, "remutex:n")
		w.Is(<-calls, ErrLost)
		w.OK(PanicOf(func() { mu.Lock(); mu.Unlock(); mu.Unlock() }))
		synctest.Wait()
		Equal(w, len(calls), 0)
		w.Free(mu)
	})
}

func TestFencingTokensOnlyRise(t *testing.T) {
	Everywhere(t, func(w *World) {
		a, b := w.Process(), w.Process()
		var latest int64
		hold := func(after string, mu *Mutex) {
			w.OK(mu.LockContext(w.Patiently()))
			fence := FenceOf(mu)
			w.That(fence > latest && fence < 1<<53, "after %s, %d follows %d", after, fence, latest)
			latest = fence
		}
		visit := func(after string, p Process) { hold(after, p.Mutex("n")); p.Mutex("n").Unlock() }
		visit("nothing", a)
		visit("a release", b)
		awaitClock := func() { w.Eventually("the clock", func() bool { return w.Admin.Time(ctx).Val().UnixMicro() > latest }) }
		for range 2 {
			awaitClock()
			hold("the same key under another prefix", a.Mutex("x:n", WithPrefix("remute")))
			a.Mutex("n").Unlock()
			awaitClock()
			visit("its own prefix", b)
		}
		awaitClock()
		w.Admin.FlushAll(ctx)
		visit("data loss", a)

		// A mark ahead of the clock is what a clock set back leaves. It has 16 digits.
		latest = 8_000_000_000_000_123
		w.Admin.HSet(ctx, w.Ledger("n"), "mark", latest)
		visit("a clock set back", b)
		visit("a release behind the clock", a)
		hold("another", a.Mutex("n", WithTTL(time.Second)))
		a.Link.Refuse()
		visit("an expiry", b)
		a.Link.Heal()
	})
}

func TestTokensOfLocalHandOversSurviveACrashAndAClockSetBack(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p, rival := w.Process(), w.Process().Mutex("n")
		time.Sleep(time.Second)
		mu, granted := p.Mutex("n"), time.Now()
		mu.Lock()
		fences := make(chan int64, 2)
		Visit(ctx, mu, func(context.Context) { fences <- FenceOf(mu); p.Link.Refuse() })
		synctest.Wait()
		Visit(ctx, mu, func(ctx context.Context) { fences <- FenceOf(mu); <-ctx.Done() })
		time.Sleep(time.Second)
		mu.Unlock()
		first, second := <-fences, <-fences
		Equal(w, second, first+1)
		time.Sleep(DefaultTTL + time.Second)
		Equal(w, w.Exists("n"), false)
		w.Mini.SetTime(granted.Add(-time.Hour))
		rival.Lock()
		w.That(FenceOf(rival) > second, "%d follows %d", FenceOf(rival), second)
		rival.Unlock()
	})
}

func TestCloseEndsWaitsButFreesNoHeldLock(t *testing.T) {
	Everywhere(t, func(w *World) {
		p, rival := w.Process(), w.Process()
		mine, theirs := p.Mutex("mine"), rival.Mutex("theirs")
		mine.Lock()
		theirs.Lock()
		defer theirs.Unlock()
		held := mine.Context(ctx)
		waits := []<-chan error{Visit(ctx, mine, nil), Visit(ctx, p.Mutex("theirs"), nil), Visit(ctx, p.Mutex("theirs"), nil)}
		w.AwaitWaiters("theirs", 1)
		w.OK(p.Close())
		w.OK(p.Close())
		for _, wait := range waits {
			w.Is(<-wait, ErrClosed)
		}
		Equal(w, p.Idle(), true)
		w.AwaitWaiters("theirs", 0)
		w.Is(context.Cause(held), ErrClosed)
		w.Is(PanicOf(p.Mutex("other").Lock), ErrClosed)
		w.Busy(rival.Mutex("mine"))
		w.OK(mine.UnlockContext(ctx))
		w.Free(rival.Mutex("mine"))
	})
}

func TestCloseFinishesReleasesAndStopsRenewal(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		p.Mutex("held").Lock()
		p.Mutex("released").Lock()
		p.Link.Refuse()
		p.Mutex("released").Unlock()
		time.AfterFunc(time.Second, p.Link.Heal)
		w.OK(p.Close())
		Equal(w, w.Exists("released"), false)
		time.Sleep(DefaultTTL)
		Equal(w, w.Exists("held"), false)
		w.Is(p.Mutex("held").UnlockContext(ctx), ErrLost)

		p = w.Process()
		p.Mutex("n").Lock()
		p.Link.Refuse()
		p.Mutex("n").Unlock()
		w.Is(p.Close(), ErrUnavailable)
	})
}

func TestAnIdleClientGivesUpItsGoroutinesAndItsSubscription(t *testing.T) {
	InFakeTime(t, func(w *World) {
		mu, p := w.Process().Mutex("n"), w.Process()
		mu.Lock()
		waiter := Visit(ctx, p.Mutex("n"), nil)
		w.AwaitSubscribers(1)
		mu.Unlock()
		w.OK(<-waiter)
		time.Sleep(5 * time.Second)
		Equal(w, len(w.Admin.PubSubChannels(ctx, "*").Val()), 0)
		stacks := make([]byte, 1<<20)
		stacks = stacks[:runtime.Stack(stacks, true)]
		w.That(p.Idle() && !strings.Contains(string(stacks), "internal/alarm"), "goroutines are left:\n%s", stacks)
	})
}

func TestAHandOverSurvivesAStallOfSixSeconds(t *testing.T) {
	InFakeTime(t, func(w *World) {
		mu, p := w.Process().Mutex("n"), w.Process()
		mu.Lock()
		waiter := Visit(ctx, p.Mutex("n"), func(context.Context) {
			p.Link.Silence()
			time.Sleep(6 * time.Second)
			p.Link.Heal()
			time.Sleep(time.Minute)
		})
		time.Sleep(1500 * time.Millisecond)
		mu.Unlock()
		w.OK(<-waiter)
	})
}

func TestASilentServerIsNotBuriedUnderConnections(t *testing.T) {
	// This test needs a pool that fills up, so it runs alone and shares no timer; see AmplePool.
	dropPooledTimers := func() { runtime.GC(); runtime.GC() } // a sync.Pool keeps them through one collection
	dropPooledTimers()
	defer dropPooledTimers()
	InFakeTime(t, func(w *World) {
		p, waiting := w.ColdProcess(&redis.Options{PoolSize: 20}), w.Within(4*time.Second)
		w.Free(p.Mutex("first"))
		p.Link.Silence()
		var waiters []<-chan error
		for i := range 500 {
			waiters = append(waiters, Visit(waiting, p.Mutex("n", WithPrefix(fmt.Sprint(i, ":"))), nil))
		}
		time.Sleep(3900 * time.Millisecond)
		w.That(p.Link.Connections() < 150, "it has opened %d", p.Link.Connections())
		for _, waiter := range waiters {
			w.Is(<-waiter, ErrUnavailable)
		}
	})
}

// What waits in the store is bounded by the number of locks, not by the length of the outage.
func TestAnOutageQueuesNothingTwice(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.ColdProcess(&redis.Options{ReadTimeout: -1}, WithTTL(3*time.Second), NonReentrant())
		var wg sync.WaitGroup
		for i := range 3000 { // more than leave in the time between two attempts
			wg.Go(p.Mutex(fmt.Sprint(i)).Lock)
		}
		wg.Wait()
		p.Link.Silence()
		for range 35 {
			time.Sleep(70 * time.Millisecond)
			w.That(p.LongestBacklog() <= 1, "a lease has %d requests in the queue", p.LongestBacklog())
		}
	})
}
