package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

const (
	workerEnv           = "REMUTEX_TORTURE_WORKER"
	goroutinesPerWorker = 7
)

// spec tells a worker process what to do.
type spec struct {
	Seed       uint64
	Cluster    bool
	MasterName string
	Addrs      []string
	Proxies    map[string]string // the way to each server
	TTL        time.Duration
	// Squat makes it take the slow lock once, and keep it until it is told of a loss.
	Squat bool
	// Side is the one that the squatter takes.
	Side side
	// Lend makes a squatter export its hold.
	Lend bool
	// OnlySlow leaves out the other contended locks. A borrower then waits its turn, and stays.
	OnlySlow bool
}

// worker locks at random, and reports on stdout until its stdin is closed.
type worker struct {
	spec
	locks  *remutex.Client
	ending context.Context
	names  atomic.Int64

	mu  sync.Mutex
	out *json.Encoder
}

func work(encoded string) error {
	w := &worker{out: json.NewEncoder(os.Stdout)}
	if err := json.Unmarshal([]byte(encoded), &w.spec); err != nil {
		return err
	}
	rdb := w.connect()
	var err error
	w.locks, err = remutex.New(rdb, remutex.WithTTL(w.TTL), remutex.WithLinger(w.linger()), remutex.WithLogger(slog.New(slog.DiscardHandler)),
		remutex.WithOnLost(func(name string, err error) { w.report(event{Kind: lossEvent, Lock: name, Fault: err.Error()}) }))
	if err != nil {
		return err
	}
	ending, end := context.WithCancel(context.Background())
	w.ending = ending

	w.report(event{Kind: readyEvent})
	var goroutines errgroup.Group
	// It lasts until the end. A squatter is done while it is still cut off, and could not finish its release.
	goroutines.Go(func() error { return w.takeOffers(end) })
	switch {
	case w.Squat:
		goroutines.Go(w.squat)
	case w.OnlySlow:
		goroutines.Go(w.takeFreeLocks)
		goroutines.Go(w.challenge)
	default:
		goroutines.Go(w.takeFreeLocks)
		for i := range goroutinesPerWorker {
			goroutines.Go(func() error { return w.roam(i) })
		}
	}
	if err := goroutines.Wait(); err != nil {
		return err
	}
	if err := errors.Join(w.locks.Close(), rdb.Close()); err != nil {
		return err
	}
	_ = redistest.Await("the goroutines to end", func() bool { err = goleak.Find(); return err == nil })
	return err
}

// linger is set in about half of the workers, so that they meet others with and without it.
func (w *worker) linger() time.Duration {
	if w.Squat || w.OnlySlow {
		return 0
	}
	return []time.Duration{0, 5 * time.Millisecond, 0, 50 * time.Millisecond}[rand.NewPCG(w.Seed, 0).Uint64()%4]
}

func (w *worker) connect() redis.UniversalClient {
	// The timeout is the one that docs/failures.md advises.
	options := &redis.UniversalOptions{Addrs: w.Addrs, IsClusterMode: w.Cluster, MasterName: w.MasterName, ReadTimeout: time.Second}
	options.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		proxy, known := w.Proxies[addr]
		if !known {
			return nil, fmt.Errorf("%s is not a server of this round", addr)
		}
		return new(net.Dialer).DialContext(ctx, network, proxy)
	}
	return redis.NewUniversalClient(options)
}

func (w *worker) report(e event) {
	e.At = now()
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.out.Encode(e) // fails only when nobody listens any more
}

// roam locks until the end. The first goroutines each have a slow lock.
func (w *worker) roam(goroutine int) (err error) {
	random := rand.New(rand.NewPCG(w.Seed, uint64(goroutine)))
	for err == nil && w.ending.Err() == nil {
		name := fastLocks[random.IntN(1+random.IntN(len(fastLocks)))]
		if goroutine < len(slowLocks) {
			name = slowLocks[goroutine]
		}
		switch e := wish(random, name); {
		case goroutine == len(slowLocks) && random.IntN(4) == 0:
			err = w.burst(random)
		case name == slowRWMutex && random.IntN(4) == 0:
			err = w.doAll(random, []event{e, {Lock: slowPartner}})
		case goroutine >= len(slowLocks) && random.IntN(10) == 0:
			err = w.doAll(random, someFastLocks(random))
		case e.Side == reading && random.IntN(3) == 0:
			err = w.visitAtOnce(random, e, e, e) // so that they share a lease
		default:
			err = w.visit(random, e)
		}
		if random.IntN(4) == 0 {
			time.Sleep(time.Duration(random.Int64N(int64(200 * time.Millisecond)))) // keeps the history small
		}
	}
	return err
}

// hold reports a hold from now until it ends, by choice or by a loss.
func (w *worker) hold(held context.Context, entry event, length time.Duration, inside func(context.Context) error) error {
	defer w.enter(held, entry)()
	err := inside(held)
	w.stay(held, length)
	return err
}

func (w *worker) stay(held context.Context, length time.Duration) {
	select {
	case <-time.After(length):
	case <-held.Done():
	case <-w.ending.Done():
	}
}

// enter reports an entry, and an exit when held ends or leave is called. A writer also writes to the store.
func (w *worker) enter(held context.Context, entry event) (leave func()) {
	report := func(kind eventKind) {
		e := entry
		e.Kind = kind
		w.report(e)
	}
	write := func() {
		if entry.Side == writing {
			w.report(event{Kind: writeEvent, Lock: entry.Lock, Fence: entry.Fence})
		}
	}
	report(enterEvent)
	exit := sync.OnceFunc(func() { report(exitEvent) })
	stop := context.AfterFunc(held, exit)
	write()
	return func() {
		write() // like a holder that was paused after its last look at the context
		stop()
		exit()
	}
}

// granted completes what there is to report of a hold that is not borrowed.
func (w *worker) granted(entry event, fence int64) event {
	if entry.Fence = fence; entry.Side != writing {
		entry.Seat = w.newName()
	}
	return entry
}

// newName returns one that is unique in the round.
func (w *worker) newName() string { return fmt.Sprint(w.Seed, ".", w.names.Add(1)) }

func unexpected(err error, expected ...error) error {
	for _, target := range expected {
		if errors.Is(err, target) {
			return nil
		}
	}
	return err
}
