//go:build unix

package main

import (
	"context"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"
)

// BenchmarkCost shows where the time of an uncontended lock and unlock goes, for
// remutex and for the peer that is fastest at it.
func BenchmarkCost(b *testing.B) {
	for _, c := range []struct {
		goroutines int
		contestant
	}{
		{1, ours(plainLock)}, {1, peers[2]},
		{8, ours(plainLock)}, {8, peers[4]},
		{200, ours(plainLock)}, {200, peers[3]},
		{2000, ours(plainLock)}, {2000, peers[4]},
	} {
		b.Run(strconv.Itoa(c.goroutines)+"/"+c.name, func(b *testing.B) {
			const length = time.Second
			r, w := newRig(b), workload{clients: 1, goroutines: c.goroutines}
			t := target{addrs: []string{r.Addr}, conns: min(c.goroutines, 1000) + 1}
			connected, err := c.connect(t)
			if err != nil {
				b.Fatal(err)
			}
			defer connected.close()
			r.Admin.ConfigSet(context.Background(), "slowlog-log-slower-than", "-1")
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
