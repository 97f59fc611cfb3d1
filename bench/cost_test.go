//go:build unix

package main

import (
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"
)

// BenchmarkCost shows where the time of an uncontended lock and unlock goes, for
// remutex and for the peer that is fastest at it.
func BenchmarkCost(b *testing.B) {
	peer := func(name string) contestant {
		return peers[slices.IndexFunc(peers, func(c contestant) bool { return c.name == name })]
	}
	for _, c := range []struct {
		goroutines int
		contestant
	}{
		{1, ours(plainLock)}, {1, floors[1]}, {1, peer("redislock")},
		{200, ours(plainLock)}, {200, floors[2]}, {200, peer("redislock, AutoPipeline")},
	} {
		b.Run(strconv.Itoa(c.goroutines)+"/"+c.name, func(b *testing.B) {
			const length = time.Second
			r, w := rigWith(b), workload{clients: 1, goroutines: c.goroutines}
			t := target{addrs: []string{r.Addr}, conns: c.goroutines + 1}
			connected, err := c.connect(t)
			if err != nil {
				b.Fatal(err)
			}
			defer connected.close()
			before := r.costs()
			s, err := w.hammer([]client{connected}, t, length)
			if err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(1e9/s.perSecond, "ns/op")
			for unit, total := range r.costs() {
				b.ReportMetric((total-before[unit])/s.perSecond/length.Seconds(), unit)
			}
		})
	}
}

// costs returns running totals, by the unit of their share in one lock and unlock.
func (r rig) costs() map[string]float64 {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		r.Fatal(err)
	}
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	serverUser, _ := strconv.ParseFloat(r.Info("cpu", "used_cpu_user"), 64)
	serverSystem, _ := strconv.ParseFloat(r.Info("cpu", "used_cpu_sys"), 64)
	calls, micros := r.scripts()
	return map[string]float64{
		"client-µs":       float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1000,
		"redis-µs":        (serverUser + serverSystem) * 1e6,
		"in-scripts-µs":   micros,
		"calls":           calls,
		"thread-switches": float64(usage.Nvcsw + usage.Nivcsw),
		"allocated-bytes": float64(heap.TotalAlloc),
	}
}
