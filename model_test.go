package remutex_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"

	. "github.com/remutex/remutex"
	. "github.com/remutex/remutex/internal/testworld"
)

// These tests make the same random calls on a lock and on its counterparts in the standard
// library and in x/sync, and compare who is inside after each. To x/sync's semaphore, which
// gives the order, a reader is one permit and a writer is all of them.

const modelCapacity = 6

// caller is one goroutine's call, on the lock and on the model.
type caller struct {
	weight       int64
	giveUp       context.CancelFunc
	real, model  <-chan error
	hold         *Hold
	inside, used bool
}

type acquireFunc func(ctx context.Context, caller int, weight int64, wait bool) (*Hold, error)

// compare runs random steps. enter and leave are told of each caller that does.
func compare(w *World, seed uint64, weights []int64, acquire acquireFunc, enter, leave func(weight int64)) {
	random, model := rand.New(rand.NewPCG(seed, 0)), semaphore.NewWeighted(modelCapacity)
	callers := make([]caller, modelCapacity)
	finish := func(c *caller) {
		if c.giveUp(); c.inside {
			leave(c.weight)
			model.Release(c.weight)
			w.OK(c.hold.Release())
		} else {
			w.Is(<-c.real, context.Canceled)
			w.Is(<-c.model, context.Canceled)
		}
		*c = caller{}
	}
	for step := range 120 + modelCapacity {
		i := random.IntN(len(callers))
		if step >= 120 {
			i = step - 120
		}
		switch c, weight := &callers[i], weights[random.IntN(len(weights))]; {
		case c.used:
			finish(c)
		case step >= 120:
		case random.IntN(4) == 0:
			h, err := acquire(ctx, i, weight, false)
			fits := model.TryAcquire(weight)
			w.That(fits == (err == nil) && (fits || errors.Is(err, ErrBusy)), "seed %d, step %d: a try gives %v, and the model's %t", seed, step, err, fits)
			if fits {
				*c = caller{weight: weight, giveUp: func() {}, hold: h, inside: true, used: true}
				enter(weight)
			}
		default:
			waiting, giveUp := context.WithCancel(ctx)
			*c = caller{weight: weight, giveUp: giveUp, used: true}
			c.model = Async(func() error { return model.Acquire(waiting, weight) })
			c.real = Async(func() (err error) {
				c.hold, err = acquire(waiting, i, weight, true)
				return err
			})
		}
		synctest.Sleep(3 * time.Millisecond) // a turn, which is less than any backoff
		for i := range callers {
			if c := &callers[i]; c.used && !c.inside {
				w.That(len(c.real) == len(c.model), "seed %d, step %d: caller %d is inside: %t", seed, step, i, len(c.real) == 1)
				if c.inside = len(c.real) == 1; c.inside {
					w.OK(errors.Join(<-c.real, <-c.model))
					enter(c.weight)
				}
			}
		}
	}
}

// eachLayout runs test with all callers in one process, in several, and each in its own.
// It keeps a core busy, which would upset parallel tests that have short leases.
func eachLayout(t *testing.T, layouts []int, test func(w *World, seed uint64, of func(caller int) Process)) {
	for _, count := range layouts {
		t.Run(fmt.Sprint(count, " processes"), func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				var processes []Process
				for range count {
					processes = append(processes, w.Process())
				}
				for seed := range uint64(3) {
					test(w, seed+uint64(10*count), func(caller int) Process { return processes[caller%count] })
					for _, p := range processes {
						Equal(w, p.LocksAndLeases(), 0)
					}
					Equal(w, w.Exists("n"), false)
				}
			})
		})
	}
}

func TestASemaphoreAgreesWithItsModel(t *testing.T) {
	eachLayout(t, []int{1, 3}, func(w *World, seed uint64, of func(int) Process) {
		acquire := func(ctx context.Context, caller int, weight int64, wait bool) (*Hold, error) {
			s := of(caller).Semaphore("n", modelCapacity)
			if wait {
				return s.Acquire(ctx, weight)
			}
			return s.TryAcquire(ctx, weight)
		}
		compare(w, seed, []int64{1, 1, 2, 3, 4, modelCapacity}, acquire, func(int64) {}, func(int64) {})
	})
}

// The writers of one process take turns with other processes, which no model in one process has.
func TestAnRWMutexAgreesWithItsModels(t *testing.T) {
	eachLayout(t, []int{1, modelCapacity}, func(w *World, seed uint64, of func(int) Process) {
		acquire := func(ctx context.Context, caller int, weight int64, wait bool) (*Hold, error) {
			rw := of(caller).RWMutex("n")
			side := map[bool]*Mutex{true: rw.Reader(), false: &rw.Mutex}[weight == 1]
			if wait {
				return side.Acquire(ctx)
			}
			return side.TryAcquire(ctx)
		}
		var model sync.RWMutex
		enter := func(weight int64) {
			w.That(weight == 1 && model.TryRLock() || weight != 1 && model.TryLock(), "seed %d: sync.RWMutex would not let it in", seed)
		}
		leave := func(weight int64) { map[bool]func(){true: model.RUnlock, false: model.Unlock}[weight == 1]() }
		compare(w, seed, []int64{1, 1, modelCapacity}, acquire, enter, leave)
	})
}

func TestCallersPastTheLimitOfPlacesKeepTheirOrder(t *testing.T) {
	InFakeTime(t, func(w *World) {
		s := w.Process().Semaphore("n", 1)
		first, err := s.Acquire(ctx, 1)
		w.OK(err)
		var order []int
		var calls []<-chan error
		waiting, giveUp := context.WithCancel(ctx)
		for i := range MaxPlaces + 10 {
			from := map[bool]context.Context{true: waiting, false: ctx}[i%MaxPlaces == 5]
			calls = append(calls, Async(func() error {
				return s.Do(from, 1, func(context.Context) error {
					order = append(order, i)
					time.Sleep(time.Microsecond) // in which the caller that has moved up gets its place
					return nil
				})
			}))
			synctest.Wait()
		}
		w.AwaitWaiters("n", MaxPlaces)
		giveUp()
		synctest.Wait()
		w.OK(first.Release())
		for i, done := range calls {
			w.That((<-done == nil) == (i%MaxPlaces != 5), "call %d has the wrong result", i)
		}
		w.That(len(order) == MaxPlaces+8 && slices.IsSorted(order), "got %v", order)
	})
}
