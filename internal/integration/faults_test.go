package integration

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestALostRequestOrReplyChangesNoCount(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]Stage{"request": Request, "reply": Reply} {
		t.Run(name, func(t *testing.T) {
			Everywhere(t, func(w *World) {
				p := w.Process()
				mu := p.Mutex("n")
				for _, step := range []struct {
					kind  store.Kind
					call  func(context.Context) error
					count string
				}{
					{store.Acquire, mu.LockContext, "1"},
					{store.Renew, mu.LockContext, "2"},
					{store.Release, mu.UnlockContext, "1"},
					{store.Release, mu.UnlockContext, ""},
				} {
					lost := p.Link.Tap(step.kind, s)
					lost.Cut()
					w.OK(step.call(ctx))
					<-lost.Caught
					Equal(w, w.Field("n", "count"), step.count)
				}
				Equal(w, p.Log.Count("lock lost"), 0)
			})
		})
	}
}

func TestReplayedRequestsLeaveEveryHoldAlone(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n")
		w.Free(mu) // the requests of a slot's first use are not for the server as it is later
		p.Link.Forget()
		for i := 0; w.Kvrocks && i < int(store.Check); i++ {
			w.OK(w.Admin.ScriptLoad(ctx, Scripts[i].Source).Err()) // its EVAL tells only one of its threads
		}
		replayAll := func() {
			var all [][]byte
			for _, kind := range []store.Kind{store.Acquire, store.Renew, store.Release} {
				all = append(all, p.Link.Sent(kind)...)
			}
			rand.New(rand.NewPCG(1, 2)).Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
			for _, request := range all {
				w.Replay(request)
			}
		}
		for range 2 { // the second hold also meets the first one's release
			mu.Lock()
			mu.Lock()
			mu.Lock()
			mu.Unlock()
			owner, fence := w.Field("n", "owner"), w.Field("n", "fence")
			replayAll()
			Equal(w, w.Field("n", "owner")+w.Field("n", "fence")+w.Field("n", "count"), owner+fence+"2")
			w.OK(mu.UnlockContext(ctx))
			w.OK(mu.UnlockContext(ctx))
			w.Erase("n") // a replayed acquire may have queued, and been served
		}
	})
}

// handOverPastARetry has p wait for a lock, and hands it the lock while one of its requests is held back.
func handOverPastARetry(w *World, p Process) (mu *Mutex, waiter <-chan error, retry *Tap) {
	mu = w.Process().Mutex("n")
	mu.Lock()
	waiter = Visit(ctx, p.Mutex("n"), nil)
	time.Sleep(time.Second)
	retry = p.Link.Tap(store.Acquire, Request)
	<-retry.Caught
	mu.Unlock()
	return mu, waiter, retry
}

func TestARetryThatRunsAfterTheReleaseLeavesNoLock(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		_, waiter, retry := handOverPastARetry(w, p)
		w.OK(<-waiter)
		retry.Pass()
		w.OK(p.Close())
		Equal(w, w.Exists("n"), false)
	})
}

func TestAnUnlockOutwaitsARetryThatItsReleaseHasOvertaken(t *testing.T) {
	for _, late := range []time.Duration{100 * time.Millisecond, time.Minute} {
		t.Run(late.String(), func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				p := w.Process()
				mu, waiter, retry := handOverPastARetry(w, p)
				synctest.Sleep(time.Millisecond) // the waiter has been and gone
				Equal(w, w.Exists("n"), false)

				// The retry takes the lock again, and the release that follows it is slow.
				second := p.Link.Tap(store.Release, Request)
				began := time.Now()
				go func() {
					time.Sleep(late / 2)
					retry.Pass()
					time.Sleep(late / 2)
					second.Pass()
				}()
				w.OK(<-waiter)
				Equal(w, time.Since(began).Round(10*time.Millisecond), min(late, 250*time.Millisecond))
				w.Free(mu)
				time.Sleep(late)
			})
		})
	}
}

func TestDoAllOutwaitsAllItsOvertakenRequestsAtOnce(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.Process()
		p.Link.Tap(store.Acquire, Request) // so both locks are got with a second request
		var done time.Time
		w.OK(DoAll(ctx, []*Mutex{p.Mutex("a"), p.Mutex("b")}, func(context.Context) error { done = time.Now(); return nil }))
		Equal(w, time.Since(done).Round(10*time.Millisecond), 250*time.Millisecond)
	})
}

func TestAnAcquireThatRunsAfterItsReleasesFailedIsReleasedAgain(t *testing.T) {
	InFakeTime(t, func(w *World) {
		mu, p := w.Process().Mutex("n"), w.Process()
		mu.Lock()
		waiting, cancel := context.WithCancel(ctx)
		waiter := Visit(waiting, p.Mutex("n"), nil)
		time.Sleep(time.Second)
		retry := p.Link.Tap(store.Acquire, Request)
		<-retry.Caught
		for range 3 /* the tries of a lease that was never held */ + 1 {
			p.Link.Tap(store.Release, Request).Cut()
		}
		cancel()
		w.Is(<-waiter, context.Canceled)
		time.Sleep(time.Second)
		mu.Unlock()
		retry.Pass()
		time.Sleep(time.Second)
		Equal(w, w.Exists("n"), false)
	})
}

func TestOneLocksErrorFailsNoOther(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		w.Admin.RPush(ctx, "remutex:list", "x")
		// A line that is broken makes the script raise an error for that lock.
		w.Admin.HSet(ctx, "remutex:broken", "owner", "x", "count", 1, "fence", 1, "since", 1, "next:", "nobody")
		var wg sync.WaitGroup
		for _, name := range []string{"a", "list", "b", "broken", "c"} {
			wg.Go(func() {
				for range 50 {
					bad := len(name) > 1
					if err := Try(ctx, p.Mutex(name)); (err != nil) != bad {
						w.Errorf("%s: %v", name, err)
					}
					if name == "broken" {
						_ = p.Mutex(name).LockContext(w.Within(time.Millisecond))
					}
				}
			})
		}
		wg.Wait()
	})
}

func TestScriptFlush(t *testing.T) {
	Everywhere(t, func(w *World) {
		mu := w.Process().Mutex("n")
		for _, call := range []func(context.Context) error{mu.LockContext, mu.LockContext, mu.UnlockContext, mu.UnlockContext} {
			w.OK(w.Admin.ScriptFlush(ctx).Err())
			w.OK(call(ctx))
		}
		Equal(w, w.Exists("n"), false)
	})
}
