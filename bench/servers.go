package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

type topology int

const (
	standalone topology = iota
	delayed             // standalone, behind a relay that adds 2 ms to the round trip
	evicting            // standalone, with the eviction policy of most hosted servers
	replicated
	cluster
)

// start returns where clients connect, and a function that stops the servers.
func (on topology) start() (target, func(), error) {
	group, err := on.servers()
	if err != nil {
		return target{}, nil, err
	}
	addr, stopRelay := group.Addrs()[0], func() {}
	if err = pinServers(group.Servers...); err == nil && on == delayed {
		addr, stopRelay, err = startRelay(addr, time.Millisecond)
	}
	if err == nil {
		err = awaitOpen(group)
	}
	if err != nil {
		group.Close()
		return target{}, nil, err
	}
	return target{addrs: []string{addr}, cluster: on == cluster, evicts: on == evicting}, func() { stopRelay(); group.Close() }, nil
}

// awaitOpen lets the wait for a new server pass, which a program has only once.
func awaitOpen(group *redistest.Group) error {
	rdb := redis.NewUniversalClient(group.Options())
	locks, err := remutex.New(rdb)
	if err != nil {
		return err
	}
	err = redistest.Await("the servers to open", func() bool {
		statuses, err := locks.Status(context.Background())
		return err == nil && !slices.ContainsFunc(statuses, func(s remutex.ServerStatus) bool { return s.ClosedFor > 0 })
	})
	return errors.Join(err, locks.Close(), rdb.ConfigResetStat(context.Background()).Err(), rdb.Close())
}

func (on topology) servers() (*redistest.Group, error) {
	var args []string
	switch on {
	case replicated:
		return redistest.StartPair()
	case cluster:
		return redistest.StartCluster()
	case evicting:
		args = []string{"--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"}
	case standalone, delayed:
	}
	server, err := redistest.Start(args...)
	return &redistest.Group{Servers: []*redistest.Server{server}}, err
}

// pinServers carries out -server-cpus.
func pinServers(servers ...*redistest.Server) error {
	if *pin == "" {
		return nil
	}
	for _, s := range servers {
		if out, err := exec.Command("taskset", "-acp", "--", *pin, s.Info("server", "process_id")).CombinedOutput(); err != nil {
			return fmt.Errorf("-server-cpus %s: %w: %s", *pin, err, out)
		}
	}
	return nil
}
