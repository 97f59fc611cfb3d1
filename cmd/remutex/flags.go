package main

import (
	"errors"
	"math"
	"strconv"
	"time"

	"github.com/spf13/pflag"

	"github.com/remutex/remutex"
)

// seconds is a flag that takes seconds, as flock does, or a duration.
type seconds time.Duration

func (*seconds) Type() string { return "time" }

func (s *seconds) String() string {
	if *s == 0 {
		return "0"
	}
	return time.Duration(*s).String()
}

func (s *seconds) Set(text string) error {
	const century = 100 * 365 * 24 * time.Hour // as good as for ever, and far from an overflow
	if n, err := strconv.ParseFloat(text, 64); err == nil && n >= 0 {
		*s = seconds(math.Round(min(n, century.Seconds()) * float64(time.Second)))
		return nil
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return errors.New("give seconds, or a duration such as 90s or 2m")
	}
	*s = seconds(min(d, century))
	return nil
}

// leaseFlags are those that decide what protects a lock, so both run and status have them.
type leaseFlags struct {
	ttl, restartGrace time.Duration
	replicaAcks       int
	given             func(name string) bool
}

func (l *leaseFlags) addTo(flags *pflag.FlagSet) {
	l.ttl, l.given = 30*time.Second, flags.Changed
	flags.Var((*seconds)(&l.ttl), "ttl", "how long the lock outlives a crash")
	flags.IntVar(&l.replicaAcks, "replica-acks", 0, "count a lock only once `N` replicas have it (default: all that keep up)")
	flags.Var((*seconds)(&l.restartGrace), "restart-grace", "take no lock until the server has been up this long (default 2s, or a TTL if it lost locks)")
}

// options leaves out what was not given, since 0 is not the library's default.
func (l *leaseFlags) options() []remutex.Option {
	options := []remutex.Option{remutex.WithTTL(l.ttl)}
	if l.given("replica-acks") {
		options = append(options, remutex.WithReplicaAcks(l.replicaAcks))
	}
	if l.given("restart-grace") {
		options = append(options, remutex.WithRestartGrace(l.restartGrace))
	}
	return options
}
