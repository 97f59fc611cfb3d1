package remutextest_test

import (
	"context"
	"errors"
	"fmt"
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
