package remutextest_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/remutextest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestLoseLetsTheRivalInAtOnce(t *testing.T) {
	c := remutextest.New(t, remutex.WithPrefix("app:"))
	rival := remutextest.Rival(t, c).Mutex("job")
	err := c.Mutex("job").Do(t.Context(), func(ctx context.Context) error {
		if rival.TryLock() {
			t.Error("the rival got a held lock")
		}
		if !remutextest.New(t, remutex.WithPrefix("app:")).Mutex("job").TryLock() {
			t.Error("two servers share a lock")
		}
		remutextest.Lose(t, c, "job")
		if !errors.Is(context.Cause(ctx), remutex.ErrLost) || !rival.TryLock() {
			t.Errorf("after Lose the context has %v, or the rival is kept out", context.Cause(ctx))
		}
		return nil
	})
	if !errors.Is(err, remutex.ErrLost) {
		t.Errorf("Do returned %v", err)
	}
	rival.Unlock()
}

func TestLeasesRunOnTheFakeClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := remutextest.New(t)
		crashed, start := remutextest.Rival(t, c, remutex.WithTTL(time.Minute)), time.Now()
		crashed.Mutex("job").Lock()
		if err := crashed.Close(); err != nil {
			t.Fatal(err)
		}
		c.Mutex("job").Lock()
		if waited := time.Since(start).Round(time.Second); waited != time.Minute {
			t.Errorf("waited %v", waited)
		}
	})
}

// The pipes to the server have no buffer, so large requests must not wedge them.
func TestManyLocksAtOnce(t *testing.T) { synctest.Test(t, lockMany) }

func lockMany(t *testing.T) {
	c := remutextest.New(t)
	var wg sync.WaitGroup
	for i := range 3000 {
		wg.Go(func() {
			mu := c.Mutex(fmt.Sprint(i))
			if err := errors.Join(mu.LockContext(t.Context()), mu.UnlockContext(t.Context())); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}

// A wait for go-redis's pool would leave the next bubble a timer of this one, which is fatal.
func TestManyPrefixesInOneBubbleAfterAnother(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection would drop that timer
	for range 2 {
		synctest.Test(t, func(t *testing.T) {
			c := remutextest.New(t)
			remutextest.Outage(t, c) // so that each request takes a while
			var wg sync.WaitGroup
			for i := range 300 {
				wg.Go(func() {
					_, err := c.Mutex("job", remutex.WithPrefix(fmt.Sprint(i, ":"))).TryLockContext(t.Context())
					expect(t, "TryLockContext", err, remutex.ErrUnavailable)
				})
			}
			wg.Wait()
		})
	}
}

func acquire(ctx context.Context, t *testing.T, m *remutex.Mutex) *remutex.Hold {
	t.Helper()
	h, err := m.TryAcquire(ctx)
	if err != nil {
		t.Fatal(err)
	}
	return h
}

func expect(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// failures runs f with a testing.TB of its own, and returns what f reported to it.
func failures(t *testing.T, f func(testing.TB)) string {
	fake := &fakeTB{TB: t}
	var wg sync.WaitGroup
	wg.Go(func() { f(fake) })
	wg.Wait()
	return fake.reported
}

type fakeTB struct {
	testing.TB
	reported string
}

func (f *fakeTB) Errorf(format string, args ...any) { f.reported += fmt.Sprintf(format, args...) }
func (f *fakeTB) Fatalf(format string, args ...any) { f.Errorf(format, args...); runtime.Goexit() }
func (f *fakeTB) Fatal(args ...any)                 { f.Fatalf("%s", fmt.Sprint(args...)) }

func TestLoseEndsAHoldAndItsBorrowers(t *testing.T) {
	for _, through := range []string{"the lender", "the far borrower", "a bystander"} {
		t.Run(through, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, c := t.Context(), remutextest.New(t)
				other, rival := remutextest.Rival(t, c), remutextest.Rival(t, c)
				expect(t, "closing a rival", remutextest.Rival(t, c).Close(), nil)
				lender := acquire(ctx, t, c.Mutex("job"))
				near := acquire(lender.Share(ctx), t, c.Mutex("job"))
				ticket, err := c.Export(near.Share(ctx))
				expect(t, "Export", err, nil)
				far := acquire(other.Import(ctx, ticket), t, other.Mutex("job"))
				contexts := []context.Context{lender.Context(ctx), near.Context(ctx), far.Context(ctx)}

				clients := map[string]*remutex.Client{"the lender": c, "the far borrower": other, "a bystander": rival}
				remutextest.Lose(t, clients[through], "job")
				for i, held := range contexts {
					expect(t, fmt.Sprint("the context at level ", i), context.Cause(held), remutex.ErrLost)
				}
				next := acquire(ctx, t, rival.Mutex("job"))
				for i, h := range []*remutex.Hold{lender, near, far} {
					expect(t, fmt.Sprint("Release at level ", i), h.Release(), remutex.ErrLost)
				}
				expect(t, "the rival's Release", next.Release(), nil)
				remutextest.VerifyNoneHeld(t, c)
			})
		})
	}
}

func TestLoseVoidsADetachedHold(t *testing.T) {
	ctx, c := t.Context(), remutextest.New(t)
	ticket, err := acquire(ctx, t, c.Mutex("job")).Detach(ctx, time.Hour)
	expect(t, "Detach", err, nil)
	remutextest.Lose(t, c, "job")
	_, err = c.Mutex("job").Resume(ctx, ticket)
	expect(t, "Resume", err, remutex.ErrNotHeld)
	remutextest.VerifyNoneHeld(t, c)
}

func TestLoseFailsTheTestIfItCannotWork(t *testing.T) {
	c := remutextest.New(t)
	lose := func(t testing.TB) { remutextest.Lose(t, c, "job") }
	if got := failures(t, lose); !strings.Contains(got, "not held") {
		t.Errorf("on a free lock it reported %q", got)
	}
	c.Mutex("job").Lock()
	remutextest.Outage(t, c)
	if got := failures(t, lose); !strings.Contains(got, "Outage") {
		t.Errorf("in an outage it reported %q", got)
	}
}

func TestALongOutageCostsOneClientItsLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, c := t.Context(), remutextest.New(t)
		rival := remutextest.Rival(t, c)
		h := acquire(ctx, t, c.Mutex("job"))
		held, end := h.Context(ctx), remutextest.Outage(t, c)

		expect(t, "a wait", c.Mutex("other", remutex.WithMaxWait(time.Second)).LockContext(ctx), remutex.ErrUnavailable)
		expect(t, "the rival's Do", rival.Mutex("job").Do(ctx, func(context.Context) error {
			expect(t, "the old holder's context", context.Cause(held), remutex.ErrLost)
			return nil
		}), nil)
		expect(t, "Release", h.Release(), remutex.ErrLost)

		end()
		expect(t, "Release after the outage", acquire(ctx, t, c.Mutex("job")).Release(), nil)
	})
}

func TestAHoldOutlastsAShortOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := remutextest.New(t)
		h := acquire(t.Context(), t, c.Mutex("job"))
		time.AfterFunc(15*time.Second, remutextest.Outage(t, c))
		time.Sleep(time.Minute)
		expect(t, "Release", h.Release(), nil)
	})
}

func TestAWaitOutlastsOverlappingOutages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, start := remutextest.New(t), time.Now()
		first := remutextest.Outage(t, c)
		time.AfterFunc(time.Minute, remutextest.Outage(t, c))
		first()
		first()
		c.Mutex("job").Lock()
		if waited := time.Since(start); waited < time.Minute || waited > time.Minute+2*time.Second {
			t.Errorf("waited %v", waited)
		}
	})
}

func TestAnOutageOnTheRealClock(t *testing.T) {
	c := remutextest.New(t)
	h := acquire(t.Context(), t, c.Mutex("job"))
	end := remutextest.Outage(t, c)
	_, err := c.Inspect(t.Context(), "job")
	expect(t, "Inspect", err, remutex.ErrUnavailable)
	end()
	expect(t, "Release", h.Release(), nil)
	remutextest.VerifyNoneHeld(t, c)
}

// Otherwise the client's Close would fail the test, for a release that it could not finish.
func TestAnOutageEndsWithTheTest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := remutextest.New(t)
		h := acquire(t.Context(), t, c.Mutex("job"))
		remutextest.Outage(t, c)
		expect(t, "Release", h.Release(), remutex.ErrUnavailable)
	})
}

func TestVerifyNoneHeldNamesEachLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, c := t.Context(), remutextest.New(t)
		verify := func(t testing.TB) { remutextest.VerifyNoneHeld(t, c) }
		expect(t, "Release", acquire(ctx, t, c.Mutex("done")).Release(), nil)
		expect(t, "Release", acquire(ctx, t, c.Mutex("cron", remutex.WithMinHold(time.Hour))).Release(), nil)
		if got := failures(t, verify); got != "" {
			t.Errorf("with nothing held it reported %q", got)
		}

		c.Mutex("job", remutex.WithNote("order 7")).Lock()
		acquire(ctx, t, remutextest.Rival(t, c, remutex.WithPrefix("app:")).Mutex("other"))
		_, err := acquire(ctx, t, c.Mutex("seat", remutex.WithNote("for Ada"))).Detach(ctx, time.Hour)
		expect(t, "Detach", err, nil)
		const want = `remutextest: locks are still held:
	"app:other"
	"remutex:job", with the note "order 7"
	"remutex:seat", detached, with the note "for Ada"`
		check := func(when string) {
			if got := failures(t, verify); got != want {
				t.Errorf("%s it reported:\n%s", when, got)
			}
		}
		check("at first")
		remutextest.Outage(t, c)
		check("in an outage")
		expect(t, "Close", c.Close(), nil)
		check("after Close")
	})
}

func TestLoseAndVerifyNoneHeldKnowReadersAndPermits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, c := t.Context(), remutextest.New(t)
		rival := remutextest.Rival(t, c)
		permit := func(s *remutex.Semaphore) *remutex.Hold {
			h, err := s.Acquire(ctx, 1)
			expect(t, "Acquire", err, nil)
			return h
		}
		expect(t, "Release", permit(c.Semaphore("rate", 2, remutex.WithMinHold(time.Hour))).Release(), nil)
		holds := []*remutex.Hold{
			acquire(ctx, t, c.RWMutex("cache").Reader()), acquire(ctx, t, rival.RWMutex("cache").Reader()),
			permit(c.Semaphore("calls", 2, remutex.WithNote("export"))), permit(rival.Semaphore("calls", 2)),
		}
		const want = `remutextest: locks are still held:
	"remutex:cache", as a reader
	"remutex:calls", as a semaphore, with the note "export"`
		if got := failures(t, func(t testing.TB) { remutextest.VerifyNoneHeld(t, c) }); got != want {
			t.Errorf("it reported:\n%s", got)
		}

		remutextest.Lose(t, c, "cache")
		remutextest.Lose(t, c, "calls")
		for _, h := range holds {
			expect(t, "a context", context.Cause(h.Context(ctx)), remutex.ErrLost)
		}
		remutextest.VerifyNoneHeld(t, c)
	})
}
