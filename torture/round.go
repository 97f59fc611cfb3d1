package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/remutex/remutex/internal/redistest"
	"github.com/remutex/remutex/internal/store"
)

type topology string

const (
	standalone topology = "standalone"
	sentinel   topology = "Sentinel"
	cluster    topology = "Cluster"
)

const (
	workersPerRound = 4
	// drainTime is how long the waiters have to get through once the faults stop.
	drainTime = 90 * time.Second
)

var ctx = context.Background()

// round is one set of servers and workers, and what happened to them.
type round struct {
	seed     uint64
	topology topology
	ttl      time.Duration
	policy   string
	binary   string // the workers'
	squatter bool   // the first worker keeps the slow lock

	group   *redistest.Group
	workers []*process
	started int
	history history
}

// process is a worker as its round sees it.
type process struct {
	id      int
	network *network
	cmd     *exec.Cmd
	stdin   io.Closer
	done    chan struct{}
	err     error // set before done is closed
}

func randomRound(seed uint64, binary string) *round {
	random := rand.New(rand.NewPCG(seed, 0))
	return &round{
		seed: seed, binary: binary,
		topology: []topology{standalone, sentinel, cluster}[seed%3],
		ttl:      pick(random, time.Second, 3*time.Second, 6*time.Second),
		policy:   pick(random, "noeviction", "noeviction", "volatile-lru", "allkeys-lru"),
	}
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (r *round) String() string {
	return fmt.Sprintf("seed %d, %s, TTL %v, %s", r.seed, r.topology, r.ttl, r.policy)
}

// play runs the workers through inject's faults, lets them finish, and checks the history.
func (r *round) play(inject func() error) (err error) {
	r.history.greatest = map[string]int64{}
	if r.group, err = r.startServers(); err != nil {
		return err
	}
	defer r.group.Close()
	defer func() {
		for _, s := range r.group.Servers {
			if err != nil && s.Admin.Ping(ctx).Err() != nil {
				err = fmt.Errorf("%w\nthe server at %s does not answer:\n%s", err, s.Addr, s.Log())
			}
		}
	}()
	defer func() {
		for _, p := range r.workers {
			p.kill()
			p.network.close()
		}
	}()
	for i := range workersPerRound {
		network, err := newNetwork(r.group)
		if err != nil {
			return err
		}
		p := &process{network: network}
		r.workers = append(r.workers, p)
		if err := r.start(p, r.squatter && i == 0); err != nil {
			return err
		}
	}
	if err := inject(); err != nil {
		return errors.Join(fmt.Errorf("injecting faults: %w", err), r.failedWorkers())
	}
	if err := r.drain(); err != nil {
		return err
	}
	return errors.Join(r.history.check(), r.awaitNoKeys())
}

func (r *round) startServers() (*redistest.Group, error) {
	args := []string{"--maxmemory-policy", r.policy}
	switch r.topology {
	case sentinel:
		return redistest.StartSentinel(args...)
	case cluster:
		return redistest.StartReplicatedCluster(args...)
	default:
		server, err := redistest.Start(args...)
		return &redistest.Group{Servers: []*redistest.Server{server}}, err
	}
}

// start runs a new worker on p's network, and waits until it has met the server.
func (r *round) start(p *process, squat bool) error {
	r.started++
	id, addrs := r.started, r.group.Addrs()
	if r.topology == sentinel {
		addrs = []string{r.group.SentinelNodes[0].Addr}
	}
	encoded, err := json.Marshal(spec{r.seed<<8 + uint64(id), r.topology, addrs, p.network.routes, r.ttl, squat})
	if err != nil {
		return err
	}
	cmd, stderr := exec.Command(r.binary), &strings.Builder{}
	cmd.Env, cmd.Stderr = append(os.Environ(), workerEnv+"="+string(encoded)), stderr
	redistest.DieWithParent(cmd)
	stdin, stdinErr := cmd.StdinPipe()
	stdout, stdoutErr := cmd.StdoutPipe()
	if err := errors.Join(stdinErr, stdoutErr, cmd.Start()); err != nil {
		return err
	}
	p.id, p.cmd, p.stdin, p.done, p.err = id, cmd, stdin, make(chan struct{}), nil
	go func() {
		defer close(p.done)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			e := event{Worker: id}
			if json.Unmarshal(lines.Bytes(), &e) == nil {
				r.history.add(e)
			}
		}
		if err := cmd.Wait(); err != nil {
			p.err = fmt.Errorf("worker %d: %w\n%s", id, err, stderr)
		}
	}()
	awaited := readyEvent
	if squat {
		awaited = enterEvent
	}
	return redistest.Await("a worker to start", func() bool { return r.history.has(awaited, id) })
}

func (p *process) kill() {
	if p.cmd != nil {
		_ = p.cmd.Process.Kill() // it may have ended
		<-p.done
	}
}

func (r *round) failedWorkers() (err error) {
	for _, p := range r.workers {
		select {
		case <-p.done:
			if p.cmd != nil { // not killed on purpose
				err = errors.Join(err, p.err)
			}
		default:
		}
	}
	return err
}

// drain lets each goroutine finish the wait that it is in. A worker then checks
// that it has no goroutine left.
func (r *round) drain() error {
	for _, p := range r.workers {
		_ = p.stdin.Close() // Wait has closed it if the worker has failed
	}
	limit := time.After(drainTime)
	for _, p := range r.workers {
		select {
		case <-p.done:
		case <-limit:
			_ = redistest.Signal(p.cmd.Process, "QUIT") // for its stacks
			<-p.done
			return fmt.Errorf("a waiter never got through: %w", p.err)
		}
	}
	return r.failedWorkers()
}

func (r *round) awaitNoKeys() error {
	return redistest.Await("the last lock to go", func() bool {
		for _, s := range r.group.Servers {
			keys, err := s.Admin.Keys(ctx, "*").Result()
			if err != nil || len(slices.DeleteFunc(keys, store.IsLedger)) > 0 {
				return false
			}
		}
		return true
	})
}
