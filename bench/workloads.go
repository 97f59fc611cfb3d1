package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

type workload struct {
	name                string
	on                  topology
	clients, goroutines int
	oneName             bool
	getAndSet           bool
	handOver            bool // time single hand-overs instead of throughput
	nameBytes           int
	style               style // nil for Lock and Unlock
	linger              time.Duration
	peersUnlockApart    bool
	// instead, if set, replaces the plain lock and unlock; see kinds.go.
	instead  func(workload, []client, time.Duration) (score, error)
	headline bool // in the chart
}

const linger = 5 * time.Millisecond

var workloads = []workload{
	{name: "1 goroutine, new names", clients: 1, goroutines: 1, headline: true},
	{name: "200 goroutines, distinct names", clients: 1, goroutines: 200, headline: true},
	{name: "200 goroutines, distinct names, +2 ms", on: delayed, clients: 1, goroutines: 200, headline: true},
	{name: "5 clients x 12 goroutines, one name", clients: 5, goroutines: 12, oneName: true, headline: true},
	{name: "5 x 12, one name, GET and SET inside", clients: 5, goroutines: 12, oneName: true, getAndSet: true, headline: true},
	{name: "12 clients, one name, +2 ms", on: delayed, clients: 12, goroutines: 1, oneName: true, headline: true},
	{name: "unlock to a parked waiter's return, +2 ms", on: delayed, clients: 2, goroutines: 1, handOver: true, headline: true},
	{name: "5 x 12 readers, one name", clients: 5, goroutines: 12, instead: readMostly(0), headline: true},
	{name: "5 x 12, one name, 1 in 100 writes", clients: 5, goroutines: 12, instead: readMostly(100), headline: true},

	{name: "5 x 12, 5 permits, 1 ms of work", clients: 5, goroutines: 12, instead: usePermits},
	{name: "1 x 60, 5 permits, 1 ms of work", clients: 1, goroutines: 60, instead: usePermits},
	{name: "10 names at once, 1 goroutine", clients: 1, goroutines: 1, instead: lockMany},
	{name: "10 names at once, 1 goroutine, +2 ms", on: delayed, clients: 1, goroutines: 1, instead: lockMany},
	{name: "10 names at once, 1 goroutine, Cluster", on: cluster, clients: 1, goroutines: 1, instead: lockMany},
	{name: "linger, 1 goroutine, one name", clients: 1, goroutines: 1, oneName: true, linger: linger},
	{name: "linger, 1 goroutine, new names, +2 ms", on: delayed, clients: 1, goroutines: 1, linger: linger},
	{name: "linger, 1 goroutine, new names, +2 ms, peer does not wait", on: delayed, clients: 1, goroutines: 1, linger: linger, peersUnlockApart: true},
	{name: "linger, 200 goroutines, distinct names", clients: 1, goroutines: 200, linger: linger},
	{name: "Do, 1 goroutine", clients: 1, goroutines: 1, style: do},
	{name: "Do, 200 goroutines", clients: 1, goroutines: 200, style: do},
	{name: "nested twice (peers lock once), 1 goroutine", clients: 1, goroutines: 1, style: nested},
	{name: "nested twice (peers lock once), 200 goroutines", clients: 1, goroutines: 200, style: nested},
	{name: "1 goroutine, +2 ms", on: delayed, clients: 1, goroutines: 1},
	{name: "8 goroutines", clients: 1, goroutines: 8},
	{name: "2,000 goroutines", clients: 1, goroutines: 2000},
	{name: "1,000-byte names, 200 goroutines", clients: 1, goroutines: 200, nameBytes: 1000},
	{name: "volatile-lru, 1 goroutine", on: evicting, clients: 1, goroutines: 1},
	{name: "volatile-lru, 200 goroutines", on: evicting, clients: 1, goroutines: 200},
	{name: "Cluster, 1 goroutine", on: cluster, clients: 1, goroutines: 1},
	{name: "Cluster, 200 goroutines", on: cluster, clients: 1, goroutines: 200},
	{name: "Cluster, 5 x 12, one name", on: cluster, clients: 5, goroutines: 12, oneName: true},
	{name: "replica (peers do not wait for it), 1 goroutine", on: replicated, clients: 1, goroutines: 1},
	{name: "replica (peers do not wait for it), 200 goroutines", on: replicated, clients: 1, goroutines: 200},
	{name: "replica (peers do not wait for it), 5 x 12, one name", on: replicated, clients: 5, goroutines: 12, oneName: true},
}

// score is one contestant's result in one round.
type score struct {
	perSecond   float64 // holds; for a hand-over, the inverse of its median time
	longestWait time.Duration
	busy        float64 // the share of the time in which a semaphore's permits are in use
}

// runs gives each run names of its own.
var runs atomic.Int64

func (w workload) run(c contestant, t target, length time.Duration) (score, error) {
	t.conns = min(w.goroutines, 1000) + 1
	var clients []client
	for range w.clients {
		connected, err := c.connect(t)
		if err != nil {
			return score{}, err
		}
		defer connected.close()
		clients = append(clients, connected.withFallbacks())
	}
	if w.handOver {
		return timeHandOvers(clients[0], clients[1], length)
	}
	// The first pass opens the connections and loads the scripts.
	warmUp := w
	warmUp.oneName, warmUp.getAndSet = false, false
	if _, err := warmUp.hammer(clients, t, length/5); err != nil {
		return score{}, err
	}
	if w.instead != nil {
		return w.instead(w, clients, length)
	}
	return w.hammer(clients, t, length)
}

func newName() string { return "run" + strconv.FormatInt(runs.Add(1), 10) + ":" }

// hammer has every goroutine lock and unlock for length, and checks that no two are inside at once.
func (w workload) hammer(clients []client, t target, length time.Duration) (score, error) {
	ctx, data := context.Background(), t.dial()
	defer func() { _ = data.Close() }()
	shared, counter := newName(), newName()
	var (
		inside, overlaps, total, inTime atomic.Int64
		stop                            atomic.Bool
		wg                              sync.WaitGroup
	)
	waits, errs := make([]time.Duration, w.clients*w.goroutines), make([]error, w.clients*w.goroutines)
	start := time.Now()
	for i := range waits {
		wg.Go(func() {
			stem := shared + strings.Repeat("x", max(0, w.nameBytes-20)) + strconv.Itoa(i) + ":"
			var asked, longest time.Duration
			work := func() {
				longest = max(longest, time.Since(start)-asked)
				if w.oneName && inside.Add(1) != 1 {
					overlaps.Add(1)
				}
				if w.getAndSet {
					n, _ := data.Get(ctx, counter).Int() // missing at first; the total shows any other error
					data.Set(ctx, counter, n+1, time.Minute)
				}
				if w.oneName {
					inside.Add(-1)
				}
			}
			var n int64
			for ; !stop.Load() && errs[i] == nil; n++ {
				name := shared
				if !w.oneName {
					name = stem + strconv.FormatInt(n, 10)
				}
				asked = time.Since(start)
				errs[i] = clients[i%w.clients].with(name, work)
			}
			// Each goroutine's last hold ends after the clock has stopped.
			waits[i] = longest
			total.Add(n)
			inTime.Add(max(0, n-1))
		})
	}
	time.Sleep(length)
	stop.Store(true)
	elapsed := time.Since(start)
	wg.Wait()

	if overlaps.Load() > 0 {
		errs = append(errs, fmt.Errorf("two holders at once, %d times", overlaps.Load()))
	}
	if counted, _ := data.Get(ctx, counter).Int64(); w.getAndSet && counted != total.Load() {
		errs = append(errs, fmt.Errorf("the counter is %d after %d holds", counted, total.Load()))
	}
	return score{perSecond: float64(inTime.Load()) / elapsed.Seconds(), longestWait: slices.Max(waits)}, errors.Join(errs...)
}

func timeHandOvers(holder, waiter client, length time.Duration) (score, error) {
	var times []time.Duration
	// A poller's time is spread over its whole cycle, so its median needs many samples.
	for start := time.Now(); time.Since(start) < length || len(times) < 30; {
		name, done := newName(), make(chan error, 1)
		var unlocked, entered time.Time
		err := holder.with(name, func() {
			go func() { done <- waiter.with(name, func() { entered = time.Now() }) }()
			// Long enough to park, and at no fixed phase of a poller's cycle.
			time.Sleep(20*time.Millisecond + rand.N(10*time.Millisecond))
			unlocked = time.Now()
		})
		if err != nil {
			return score{}, err
		}
		if err := <-done; err != nil {
			return score{}, err
		}
		if entered.Before(unlocked) {
			return score{}, errors.New("two holders at once")
		}
		times = append(times, entered.Sub(unlocked))
	}
	return score{perSecond: 1 / median(times).Seconds()}, nil
}
