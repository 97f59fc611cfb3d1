package main

import (
	"fmt"
	"os/exec"
	"time"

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
	if err != nil {
		group.Close()
		return target{}, nil, err
	}
	return target{addrs: []string{addr}, cluster: on == cluster}, func() { stopRelay(); group.Close() }, nil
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
