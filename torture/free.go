package main

import (
	"context"
	"fmt"
	"time"

	"github.com/remutex/remutex"
)

// This file times a worker's waits for locks that nobody keeps it out of.

// ample is a capacity that the workers cannot use up, even with the permits of those that were killed.
const ample = 1 << 20

// takeFreeLocks takes each kind in turn.
func (w *worker) takeFreeLocks() error {
	for i := 0; w.ending.Err() == nil; i++ {
		name := fmt.Sprint("free:", w.Seed, ":", i)
		mu := w.locks.Mutex(name)
		kinds := []struct {
			what string
			lock locker
		}{
			{"a mutex", mu},
			{"a reader", w.locks.RWMutex(name).Reader()},
			{"permits", permits{w.locks.Semaphore(name, capacity), capacity}},
			{"a mutex", mu},
			{"DoAll", both{mu, w.locks.RWMutex(name + ":too").Reader()}},
			{"a reader among others", w.locks.RWMutex("free to read").Reader()},
			{"permits among others", permits{w.locks.Semaphore("free permits", ample), 2}},
		}
		if w.OnlySlow {
			kinds = kinds[:1]
		}
		kind := kinds[i%len(kinds)]
		if err := w.timeWait(kind.lock, kind.what); err != nil {
			return err
		}
		time.Sleep(100 * time.Millisecond)
	}
	return nil
}

func (w *worker) timeWait(l locker, what string) error {
	asked := now()
	// A second goroutine is told at once why the first one waits.
	why := time.AfterFunc(slowWait*3/4, func() {
		h, err := l.TryAcquire(context.Background())
		if _ = h.Release(); err != nil {
			w.report(event{Kind: delayEvent, Fault: err.Error()})
		}
	})
	defer why.Stop()
	return unexpected(l.Do(context.Background(), func(context.Context) error {
		why.Stop()
		w.report(event{Kind: waitEvent, From: asked, Lock: what})
		return nil
	}), remutex.ErrLost)
}

// both is a Mutex whose Do takes another with it.
type both struct {
	*remutex.Mutex
	other *remutex.Mutex
}

func (b both) Do(ctx context.Context, fn func(context.Context) error) error {
	return remutex.DoAll(ctx, []*remutex.Mutex{b.Mutex, b.other}, fn)
}
