// Command bench times remutex beside other Redis locks, on servers that it
// starts on loopback. It prints a Markdown table and draws a chart.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/remutex/remutex"
)

var (
	rounds  = flag.Int("rounds", 5, "rounds in which everyone runs once")
	length  = flag.Duration("length", 400*time.Millisecond, "length of one run")
	only    = flag.String("only", "", "run the workloads that match this `regexp`, and draw no chart")
	against = flag.String("against", "", "run the peers that match this `regexp`")
	chart   = flag.String("chart", "../docs/benchmark.svg", "`file` for the chart; empty for none")
	pin     = flag.String("server-cpus", "", "keep the servers on this `list` of CPUs, with taskset, and draw no chart")
	ofFloor = flag.Bool("floor", false, "also time the least that remutex's guarantees could cost, and draw no chart; for rows with new names only")
	profile = flag.String("cpuprofile", "", "`file` for a CPU profile")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	workloadFilter, workloadErr := regexp.Compile(*only)
	peerFilter, peerErr := regexp.Compile(*against)
	if err := errors.Join(workloadErr, peerErr); err != nil {
		return err
	}
	rivals := slices.DeleteFunc(peers, func(c contestant) bool { return !peerFilter.MatchString(c.name) })
	chosen := slices.DeleteFunc(workloads, func(w workload) bool { return !workloadFilter.MatchString(w.name) })
	if *rounds < 1 || *length <= 0 || len(rivals) == 0 || len(chosen) == 0 {
		return errors.New("the flags leave nothing to run")
	}
	if *profile != "" {
		file, err := os.Create(*profile)
		if err == nil {
			err = pprof.StartCPUProfile(file)
		}
		if err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}

	var rows []row
	for i, w := range chosen {
		fmt.Fprintf(os.Stderr, "[%d/%d] %s ", i+1, len(chosen), w.name)
		r, err := compete(w, rivals)
		if err != nil {
			return err
		}
		rows = append(rows, r)
	}
	printTable(rows)
	if *chart == "" || *only != "" || *against != "" || *pin != "" || *ofFloor {
		return nil
	}
	return drawChart(*chart, rows)
}

// compete runs everyone in turn, round after round, so that a noisy moment hits all alike.
func compete(w workload, rivals []contestant) (row, error) {
	t, stop, err := w.on.start()
	if err != nil {
		return row{}, err
	}
	defer stop()
	if w.style == nil {
		w.style = plainLock
	}
	own := []contestant{ours(w.style, remutex.WithLinger(w.linger))}
	if *ofFloor {
		own = append(own, floors...)
	}
	if w.peersUnlockApart {
		rivals = []contestant{unlockingApart}
	}
	everyone := slices.Concat(own, rivals)
	results := make([]result, len(everyone))
	for range *rounds {
		for i, c := range everyone {
			runtime.GC()
			s, err := w.run(c, t, *length)
			if err != nil {
				return row{}, fmt.Errorf("%s: %w", c.name, err)
			}
			results[i] = result{c.name, append(results[i].scores, s)}
		}
		fmt.Fprint(os.Stderr, ".")
	}
	fmt.Fprintln(os.Stderr)
	for _, r := range results {
		fmt.Fprintf(os.Stderr, "  %-36s %9.0f/s  longest wait %v\n", r.name, r.rate(), r.wait().Round(100*time.Microsecond))
	}
	if w.on == delayed {
		fmt.Fprintf(os.Stderr, "  a PING takes %v\n", pingTime(t).Round(10*time.Microsecond))
	}
	return row{w, results[0], results[1:len(own)], results[len(own):]}, nil
}

func pingTime(t target) time.Duration {
	rdb := t.dial()
	defer func() { _ = rdb.Close() }()
	times := make([]time.Duration, 51)
	for i := range times {
		start := time.Now()
		rdb.Ping(context.Background())
		times[i] = time.Since(start)
	}
	return median(times)
}

func median[T cmp.Ordered](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}
