package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

func TestMain(m *testing.M) {
	logging.Disable()
	goleak.VerifyTestMain(m)
}

// rig is one benchmark's server. The benchmarks report metrics of their own;
// run them with -benchtime 1x.
type rig struct {
	*testing.B
	*redistest.Server
}

func newRig(b *testing.B) rig {
	return rigWith(b, "--slowlog-log-slower-than", "100", "--slowlog-max-len", "100000")
}

func rigWith(b *testing.B, args ...string) rig {
	server := redistest.Run(b, redistest.Start, args...)
	if err := errors.Join(pinServers(server), awaitOpen(&redistest.Group{Servers: []*redistest.Server{server}})); err != nil {
		b.Fatal(err)
	}
	return rig{b, server}
}

func (r rig) client(opts ...remutex.Option) *remutex.Client {
	rdb := redis.NewClient(&redis.Options{Addr: r.Addr})
	locks, err := remutex.New(rdb, opts...)
	if err != nil {
		r.Fatal(err)
	}
	r.Cleanup(func() { _, _ = locks.Close(), rdb.Close() })
	return locks
}

// scripts returns how many calls there have been, and their time in microseconds.
func (r rig) scripts() (calls, micros float64) {
	_, _ = fmt.Sscanf(strings.ReplaceAll(r.Info("commandstats", "cmdstat_evalsha"), ",", " "), "calls=%f usec=%f", &calls, &micros)
	return calls, micros
}

// reportSlowest gives wall times, so they include any time that Redis waited for a core.
func (r rig) reportSlowest() {
	var slowest time.Duration
	var over float64
	for _, entry := range r.Admin.SlowLogGet(context.Background(), 100000).Val() {
		if entry.Args[0] == "evalsha" {
			if slowest = max(slowest, entry.Duration); entry.Duration > 2*time.Millisecond {
				over++
			}
		}
	}
	calls, micros := r.scripts()
	r.ReportMetric(micros/calls, "mean-call-µs")
	r.ReportMetric(float64(slowest.Microseconds()), "slowest-call-µs")
	r.ReportMetric(100*over/calls, "%calls-over-2ms")
}

// lockMany holds n NonReentrant locks until the benchmark ends.
func (r rig) lockMany(n int, opts ...remutex.Option) {
	locks, mutexes := r.client(append(opts, remutex.NonReentrant())...), make([]*remutex.Mutex, n)
	each := func(do func(i int)) {
		var wg sync.WaitGroup
		for g := range 100 {
			wg.Go(func() {
				for i := g; i < n; i += 100 {
					do(i)
				}
			})
		}
		wg.Wait()
	}
	each(func(i int) {
		mutexes[i] = locks.Mutex("order:" + strconv.Itoa(i))
		mutexes[i].Lock()
	})
	r.Cleanup(func() { each(func(i int) { mutexes[i].Unlock() }) })
}

func liveHeap() float64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func BenchmarkHold100000Locks(b *testing.B) {
	const n, ttl = 100_000, 6 * time.Second
	r := newRig(b)
	var lost atomic.Int64
	before := liveHeap()
	r.lockMany(n, remutex.WithTTL(ttl), remutex.WithOnLost(func(string, error) { lost.Add(1) }))
	var goroutines int
	for start := time.Now(); time.Since(start) < 2*ttl; time.Sleep(time.Millisecond) {
		goroutines = max(goroutines, runtime.NumGoroutine())
	}
	b.ReportMetric((liveHeap()-before)/n, "B/lock")
	b.ReportMetric(float64(goroutines), "goroutines")
	r.reportSlowest()
	if keys := r.Admin.DBSize(b.Context()).Val(); lost.Load() > 0 || keys != n+1 {
		b.Fatalf("%d locks were lost, and there are %d keys", lost.Load(), keys)
	}
}

// park has goroutines wait for held locks while measure runs.
func (r rig) park(goroutines, names int, measure func()) {
	r.lockMany(names, remutex.WithTTL(time.Hour))
	locks := r.client()
	waiting, cancel := context.WithCancel(r.Context())
	var wg sync.WaitGroup
	for i := range goroutines {
		wg.Go(func() {
			if locks.Mutex("order:"+strconv.Itoa(i%names)).LockContext(waiting) == nil {
				r.Error("two holders")
			}
		})
	}
	measure()
	cancel()
	wg.Wait()
}

// BenchmarkOutage freezes Redis, and shows that the heap stops growing.
func BenchmarkOutage(b *testing.B) {
	quiet := remutex.WithLogger(slog.New(slog.DiscardHandler))
	freeze := func(r rig, n float64) {
		before := liveHeap()
		if err := r.Freeze(); err != nil {
			r.Fatal(err)
		}
		for _, seconds := range []string{"25", "50", "75"} {
			time.Sleep(25 * time.Second)
			r.ReportMetric((liveHeap()-before)/n, "more-B/lock-after-"+seconds+"s")
		}
		if err := r.Thaw(); err != nil {
			r.Fatal(err)
		}
	}
	b.Run("100000 holders", func(b *testing.B) {
		r := rigWith(b)
		r.lockMany(100_000, quiet, remutex.WithTTL(3*time.Minute))
		time.Sleep(55 * time.Second) // until their renewals are due
		freeze(r, 100_000)
	})
	b.Run("20000 waiters", func(b *testing.B) {
		r := rigWith(b)
		r.park(20_000, 20_000, func() {
			time.Sleep(3 * time.Second)
			freeze(r, 20_000)
		})
	})
}

func BenchmarkPark5000Goroutines(b *testing.B) {
	r := newRig(b)
	r.park(5000, 1, func() {
		time.Sleep(5 * time.Second)
		calls, _ := r.scripts()
		b.ReportMetric(calls/5, "calls/s")
	})
}

func BenchmarkAwaitNames(b *testing.B) {
	for _, names := range []int{100, 1000, 10_000} {
		b.Run(strconv.Itoa(names), func(b *testing.B) {
			r := newRig(b)
			r.park(names, names, func() {
				connections := func() float64 {
					n, _ := strconv.ParseFloat(r.Info("clients", "connected_clients"), 64)
					return n
				}
				time.Sleep(3 * time.Second)
				b.ReportMetric(connections()-1, "connections-of-holder-and-waiter")
			})
			r.reportSlowest()
		})
	}
}

func BenchmarkHandOver(b *testing.B) {
	for _, processes := range []int{5, 50, 500} {
		b.Run(strconv.Itoa(processes), func(b *testing.B) {
			r := newRig(b)
			var holds atomic.Int64
			var stop atomic.Bool
			var wg sync.WaitGroup
			for range processes {
				mu := r.client().Mutex("n")
				wg.Go(func() {
					for !stop.Load() {
						mu.Lock()
						holds.Add(1)
						mu.Unlock()
					}
				})
			}
			time.Sleep(2 * time.Second) // until all have subscribed
			r.Admin.ConfigResetStat(b.Context())
			r.Admin.Do(b.Context(), "slowlog", "reset")
			holds.Store(0)
			time.Sleep(3 * time.Second)
			calls, _ := r.scripts()
			b.ReportMetric(3e6/float64(holds.Load()), "µs/hand-over")
			b.ReportMetric(calls/float64(holds.Load()), "calls/hand-over")
			r.reportSlowest()
			stop.Store(true)
			wg.Wait()
		})
	}
}

// BenchmarkPrefixes locks under 1,000 prefixes on a Cluster, and shows what the client keeps.
func BenchmarkPrefixes(b *testing.B) {
	group := redistest.Run(b, redistest.StartCluster)
	rdb := redis.NewUniversalClient(group.Options())
	locks, err := remutex.New(rdb, remutex.WithRestartGrace(0))
	if err != nil {
		b.Fatal(err)
	}
	defer func() { _, _ = locks.Close(), rdb.Close() }()
	before := liveHeap()
	for i := range 1000 {
		for name := range 10 {
			mu := locks.Mutex(strconv.Itoa(name), remutex.WithPrefix(fmt.Sprint("tenant", i, ":")))
			mu.Lock()
			mu.Unlock()
		}
	}
	b.ReportMetric((liveHeap()-before)/1e6, "MB")
}

// BenchmarkSeats times a reader and a permit beside so many others, each with a lease of its own.
// The oldest leaves when a new one comes.
func BenchmarkSeats(b *testing.B) {
	ctx := context.Background()
	for _, kind := range []string{"readers", "permits"} {
		for _, held := range []int{10, 10_000} {
			b.Run(fmt.Sprint(held, " ", kind), func(b *testing.B) {
				const visits = 3000
				r := rigWith(b)
				locks := r.client(remutex.WithMaxHold(time.Hour), remutex.WithTTL(time.Hour)) // so that no reader shares a lease
				acquire := func() *remutex.Hold {
					var h *remutex.Hold
					var err error
					if kind == "readers" {
						h, err = locks.RWMutex("n").Reader().Acquire(ctx)
					} else {
						h, err = locks.Semaphore("n", 20_000).Acquire(ctx, 1)
					}
					if err != nil {
						b.Fatal(err)
					}
					return h
				}
				var holds []*remutex.Hold
				for range held {
					holds = append(holds, acquire())
				}
				_, before := r.scripts()
				start := time.Now()
				for i := range visits {
					if err := holds[i%held].Release(); err != nil {
						b.Fatal(err)
					}
					holds[i%held] = acquire()
				}
				b.ReportMetric(float64(time.Since(start).Nanoseconds())/visits, "ns/op")
				_, after := r.scripts()
				b.ReportMetric((after-before)/visits, "in-scripts-µs")
			})
		}
	}
}
