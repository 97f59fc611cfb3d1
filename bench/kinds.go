package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

// The workloads in this file use what the peers lack. Each peer does what its users
// would have to: it takes its plain lock to read, one of several locks for a permit,
// and several locks one after another, unless it has a call for that.

const (
	permits    = 5
	permitWork = time.Millisecond
	manyNames  = 10
)

// withFallbacks returns c with all of its functions.
func (c client) withFallbacks() client {
	if c.read == nil {
		c.read = c.with
	}
	if c.permit == nil {
		c.permit = func(name string, inside func()) error { return c.with(name+strconv.Itoa(rand.N(permits)), inside) }
	}
	if c.all == nil {
		c.all = c.oneByOne
	}
	return c
}

func (c client) oneByOne(names []string, inside func()) error {
	if len(names) == 0 {
		inside()
		return nil
	}
	var innerErr error
	err := c.with(names[0], func() { innerErr = c.oneByOne(names[1:], inside) })
	return errors.Join(err, innerErr)
}

// A visit is one goroutine's n-th hold. It returns how long it waited, if that is of interest.
type visit func(c client, n int64) (time.Duration, error)

// crowd runs a visit of its own in each goroutine, over and over for length.
func (w workload) crowd(clients []client, length time.Duration, newVisit func() (visit, error)) (score, error) {
	var inTime atomic.Int64
	var stop atomic.Bool
	var wg sync.WaitGroup
	waits, errs := make([]time.Duration, w.clients*w.goroutines), make([]error, w.clients*w.goroutines)
	start := time.Now()
	for i := range waits {
		wg.Go(func() {
			visit, err := newVisit()
			var n int64
			var waited, longest time.Duration
			for ; !stop.Load() && err == nil; n++ {
				waited, err = visit(clients[i%w.clients], n)
				longest = max(longest, waited)
			}
			waits[i], errs[i] = longest, err
			inTime.Add(max(0, n-1)) // the last hold ends after the clock has stopped
		})
	}
	time.Sleep(length)
	stop.Store(true)
	elapsed := time.Since(start)
	wg.Wait()
	return score{perSecond: float64(inTime.Load()) / elapsed.Seconds(), longestWait: slices.Max(waits)}, errors.Join(errs...)
}

// readMostly has one visit in writeEvery write, or none if that is 0. The longest wait is a writer's.
func readMostly(writeEvery int) func(workload, []client, time.Duration) (score, error) {
	return func(w workload, clients []client, length time.Duration) (score, error) {
		const writer = 1 << 32
		var inside, overlaps atomic.Int64
		name := newName()
		s, err := w.crowd(clients, length, func() (visit, error) {
			read := func() {
				if inside.Add(1) > writer {
					overlaps.Add(1)
				}
				inside.Add(-1)
			}
			return func(c client, _ int64) (waited time.Duration, err error) {
				if writeEvery == 0 || rand.N(writeEvery) > 0 {
					return 0, c.read(name, read)
				}
				asked := time.Now()
				err = c.with(name, func() {
					if waited = time.Since(asked); inside.Add(writer) != writer {
						overlaps.Add(1)
					}
					inside.Add(-writer)
				})
				return waited, err
			}, nil
		})
		if overlaps.Load() > 0 {
			err = errors.Join(err, fmt.Errorf("a writer was not alone, %d times", overlaps.Load()))
		}
		return s, err
	}
}

// usePermits also measures for how much of the time they are in use.
func usePermits(w workload, clients []client, length time.Duration) (score, error) {
	var inside, overlaps, busy atomic.Int64
	name, end := newName(), time.Now().Add(length)
	s, err := w.crowd(clients, length, func() (visit, error) {
		sleep, err := newSleeper()
		return func(c client, _ int64) (waited time.Duration, err error) {
			asked := time.Now()
			err = c.permit(name, func() {
				entered := time.Now()
				if waited = entered.Sub(asked); inside.Add(1) > permits {
					overlaps.Add(1)
				}
				sleep(permitWork)
				inside.Add(-1)
				busy.Add(int64(max(0, min(time.Since(entered), end.Sub(entered)))))
			})
			return waited, err
		}, err
	})
	if overlaps.Load() > 0 {
		err = errors.Join(err, fmt.Errorf("too many permits, %d times", overlaps.Load()))
	}
	s.busy = float64(busy.Load()) / float64(permits*length)
	return s, err
}

// lockMany takes manyNames new names at once.
func lockMany(w workload, clients []client, length time.Duration) (score, error) {
	return w.crowd(clients, length, func() (visit, error) {
		stem, names := newName(), make([]string, manyNames)
		return func(c client, n int64) (time.Duration, error) {
			for i := range names {
				names[i] = stem + strconv.FormatInt(n*manyNames+int64(i), 10)
			}
			return 0, c.all(names, func() {})
		}, nil
	})
}

func runInside(inside func()) func(context.Context) error {
	return func(context.Context) error { inside(); return nil }
}
