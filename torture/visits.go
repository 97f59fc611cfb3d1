package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remutex/remutex"
)

// This file is a worker's use of locks that belong to a goroutine.

// burst visits many locks of one Cluster slot at once, so that they share script calls.
func (w *worker) burst(random *rand.Rand) error {
	var wishes []event
	for _, name := range burstLocks {
		wishes = append(wishes, wish(random, name))
	}
	return w.visitAtOnce(random, wishes...)
}

func (w *worker) visitAtOnce(random *rand.Rand, wishes ...event) error {
	var visits errgroup.Group
	for _, e := range wishes {
		own := rand.New(rand.NewPCG(random.Uint64(), 0))
		visits.Go(func() error { return w.visit(own, e) })
	}
	return visits.Wait()
}

// visit takes one lock in one of the ways there are, and perhaps gives up.
func (w *worker) visit(random *rand.Rand, entry event) error {
	// A slow lock has few holds, so more of them must have tickets.
	slow := slices.Contains(slowLocks, entry.Lock)
	if entry.Side == permitted || !w.OnlySlow && (random.IntN(8) == 0 || slow && random.IntN(2) == 0) {
		return w.acquire(context.Background(), random, entry)
	}
	length, style := w.someLength(random, entry.Lock), random.IntN(8)
	exports := !w.OnlySlow && (slow || random.IntN(4) == 0)
	if !slow && random.IntN(2) == 0 {
		length = 0 // short enough to pass to the next goroutine
	}
	mu := w.mutex(entry)
	entry.From = now()
	if err := lockSomehow(random, mu); err != nil {
		time.Sleep(10 * time.Millisecond)
		return unexpected(err, remutex.ErrBusy, remutex.ErrUnavailable)
	}
	held, entry := w.entered(mu, entry)
	err := w.hold(held, entry, length, func(held context.Context) error {
		switch {
		case style == 0:
			return mu.Do(held, nothing)
		case style == 1:
			return lend(mu.Share(held), mu, entry.Side)
		case style < 4 && exports:
			return w.export(mu.Share(held), random, entry)
		}
		return nil
	})
	// Not after an export: a far borrower might be writing while its lender reads.
	if style >= 5 && entry.Side == writing && hasReaders(entry.Lock) {
		return errors.Join(err, w.downgrade(random, mu, entry))
	}
	return errors.Join(unexpected(err, remutex.ErrLost), unlock(mu))
}

func lockSomehow(random *rand.Rand, mu *remutex.Mutex) error {
	switch random.IntN(4) {
	case 0:
		got, err := mu.TryLockContext(context.Background())
		if !got && err == nil {
			return remutex.ErrBusy
		}
		return err
	case 1:
		ctx, cancel := context.WithTimeout(context.Background(), time.Duration(random.Int64N(int64(50*time.Millisecond))))
		defer cancel()
		return mu.LockContext(ctx)
	}
	mu.Lock()
	return nil
}

func unlock(mu *remutex.Mutex) error {
	return unexpected(mu.UnlockContext(context.Background()), remutex.ErrLost, remutex.ErrUnavailable)
}

func nothing(context.Context) error { return nil }

// entered returns the context of the caller's hold on mu, and what to report of it.
func (w *worker) entered(mu *remutex.Mutex, entry event) (context.Context, event) {
	held := mu.Context(context.Background())
	fence, _ := mu.Fence(held)
	return held, w.granted(entry, fence)
}

// downgrade has the holder of writer go on as a reader. That is reported before
// the writer unlocks, so a writer that gets in between is among readers.
func (w *worker) downgrade(random *rand.Rand, writer *remutex.Mutex, was event) error {
	entry := event{Lock: was.Lock, Side: reading, From: was.From, Via: "a downgrade"}
	reader := w.mutex(entry)
	if err := reader.LockContext(context.Background()); err != nil {
		return errors.Join(unexpected(err, remutex.ErrLost), unlock(writer))
	}
	held, entry := w.entered(reader, entry)
	err := w.hold(held, entry, w.someLength(random, entry.Lock), func(held context.Context) error {
		switch random.IntN(6) {
		case 0:
			return errors.Join(w.export(reader.Share(held), random, entry), unlock(writer))
		case 1:
			return errors.Join(unlock(writer), w.export(reader.Share(held), random, entry))
		}
		return unlock(writer)
	})
	return errors.Join(err, unlock(reader))
}

// lend has goroutines of this process borrow the hold that shared lends.
func lend(shared context.Context, l locker, s side) error {
	var inside atomic.Int64
	var borrowers errgroup.Group
	for range 3 {
		borrowers.Go(func() error {
			return unexpected(l.Do(shared, func(context.Context) error {
				defer inside.Add(-1)
				if inside.Add(1) > 1 && s != reading {
					return errTwoBorrowers
				}
				time.Sleep(200 * time.Microsecond)
				return nil
			}), remutex.ErrLost)
		})
	}
	return borrowers.Wait()
}
