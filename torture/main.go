// Command torture runs remutex in real processes on real servers, all on
// loopback, injects faults, and checks that no lock ever has holders that it
// should keep apart, and that none is lost or waited for without a reason.
package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/sync/errgroup"
)

var (
	faultCount     = flag.Int("faults", 90, "how many faults to inject, at least")
	faultsPerRound = flag.Int("round", 15, "how many of them each set of servers gets")
	seed           = flag.Uint64("seed", 0, "seed of the first round; 0 picks one")
	parallel       = flag.Int("parallel", 6, "how many rounds run at a time")
	historyDir     = flag.String("histories", os.TempDir(), "`folder` for the history of a round that fails")
	prove          = flag.Bool("prove", false, "show instead that the checker fails with each protection turned off")
)

func main() {
	logging.Disable()
	var err error
	if spec := os.Getenv(workerEnv); spec != "" {
		err = work(spec)
	} else if flag.Parse(); *prove {
		err = proveChecker()
	} else {
		err = torture()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "torture:", err)
		os.Exit(1)
	}
}

func torture() error {
	if *faultCount < 1 || *faultsPerRound < 1 || *parallel < 1 {
		return errors.New("-faults, -round and -parallel must be at least 1")
	}
	if *seed == 0 {
		*seed = 1 + rand.Uint64N(1e9)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	fmt.Println("seed", *seed)
	var (
		rounds errgroup.Group
		mu     sync.Mutex
		total  = map[string]int{}
		start  = time.Now()
	)
	rounds.SetLimit(*parallel)
	for i := range (*faultCount + *faultsPerRound - 1) / *faultsPerRound {
		rounds.Go(func() error {
			r := randomRound(*seed+uint64(i), self)
			err := r.play(r.injectAtRandom)
			mu.Lock()
			defer mu.Unlock()
			counts := r.history.counts()
			for what, n := range counts {
				total[what] += n
			}
			if err != nil {
				err = errors.Join(err, r.history.save(*historyDir, r.seed))
				fmt.Printf("FAIL %s\n%v\nrepeat it with -seed %d -faults %d -round %[4]d\n", r, err, r.seed, *faultsPerRound)
				return errors.New("a round failed")
			}
			fmt.Printf("ok   %s: %d faults, %d holds (%d of readers, %d of permits), %d borrowers, %d resumes, %d losses\n",
				r, counts["faults"], counts["holds"], counts["holds: readers"], counts["holds: permits"], counts["borrowers"], counts["resumes"], counts["losses"])
			return nil
		})
	}
	err = rounds.Wait()
	fmt.Println("in", time.Since(start).Round(time.Second))
	for _, what := range slices.Sorted(maps.Keys(total)) {
		fmt.Printf("%8d %s\n", total[what], what)
	}
	return err
}
