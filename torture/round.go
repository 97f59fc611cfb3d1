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
	"sync/atomic"
	"time"

	"github.com/remutex/remutex/internal/redistest"
	"github.com/remutex/remutex/internal/store"
)

type topology string

const (
	standalone topology = "standalone"
	sentinel   topology = "Sentinel"
	sentinels  topology = "three Sentinels"
	cluster    topology = "Cluster"
	byHand     topology = "a pair" // which only a proof fails over
)

const (
	workersPerRound = 4
	// downAfter is how long a primary may be silent before it is replaced.
	downAfter = 4 * time.Second
	// drainTime is how long the waiters have to get through once the faults stop.
	drainTime = 2 * time.Minute
)

var ctx = context.Background()

// round is one set of servers and workers, and what happened to them.
type round struct {
	seed     uint64
	topology topology
	ttl      time.Duration
	policy   string
	binary   string // the workers'
	// In a proof the first worker keeps the slow lock, and the others only wait for it.
	squatter  bool
	without   string // the protection that is turned off
	side      side   // the squatter's
	lends     bool   // the squatter exports its hold
	downAfter time.Duration

	group   *redistest.Group
	workers []*process
	started atomic.Int64
	history history
	offers  chan event // tickets on their way to any worker
}

// process is a worker as its round sees it.
type process struct {
	id      int
	slot    int // from 1; its successor has the same
	network *network
	cmd     *exec.Cmd
	stdin   io.Closer
	done    chan struct{}
	err     error // set before done is closed
}

func randomRound(seed uint64, binary string) *round {
	random := rand.New(rand.NewPCG(seed, 0))
	return &round{
		seed: seed, binary: binary, downAfter: downAfter,
		topology: []topology{standalone, sentinel, sentinels, cluster}[seed%4],
		ttl:      pick(random, 2*time.Second, 6*time.Second, 30*time.Second),
		policy:   pick(random, "noeviction", "noeviction", "volatile-lru", "allkeys-lru", "allkeys-random"),
	}
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (r *round) String() string {
	return fmt.Sprintf("seed %d, %s, TTL %v, %s", r.seed, r.topology, r.ttl, r.policy)
}

// play runs the workers through inject's faults, lets them finish, and checks the history.
func (r *round) play(inject func() error) (err error) {
	r.history.greatest, r.offers = map[string]int64{}, make(chan event, offersAtOnce)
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
	// The servers have just started, and a Sentinel's replica may be on its way.
	r.history.add(event{Kind: mayWaitEvent, From: now(), At: now() + int64(replicaWait)})
	for i := range workersPerRound {
		network, err := newNetwork(r.group)
		if err != nil {
			return err
		}
		p := &process{network: network, slot: i + 1}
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
	return errors.Join(r.history.check(), r.history.checkResumes(), r.history.checkCosts(r.waitLimit()), r.awaitNoKeys())
}

func (r *round) startServers() (*redistest.Group, error) {
	layout := map[topology]redistest.Layout{
		sentinel: {Replicas: 1, Sentinels: 1}, sentinels: {Replicas: 2, Sentinels: 3}, cluster: {Replicas: 1, Cluster: true}, byHand: {Replicas: 1},
	}[r.topology]
	layout.Wired, layout.DownAfter = true, r.downAfter
	// toxiproxy dials one connection at a time. If a frozen server's backlog is full,
	// all its clients would wait for that one dial's retransmission after the thaw.
	return layout.Start("--maxmemory-policy", r.policy, "--tcp-backlog", "4096")
}

// start runs a new worker on p's network. It locks as soon as it can.
func (r *round) start(p *process, squat bool) error {
	id, options := int(r.started.Add(1)), r.group.Options()
	encoded, err := json.Marshal(spec{
		Seed: r.seed<<8 + uint64(id), Cluster: options.IsClusterMode, MasterName: options.MasterName, Addrs: options.Addrs,
		Proxies: p.network.routes, TTL: r.ttl, Squat: squat, Side: r.side, Lend: r.lends, OnlySlow: r.squatter,
	})
	if err != nil {
		return err
	}
	cmd, stderr := exec.Command(r.binary), &strings.Builder{}
	cmd.Env, cmd.Stderr = append(os.Environ(), workerEnv+"="+string(encoded), withoutEnv+"="+r.without), stderr
	redistest.DieWithParent(cmd)
	stdin, stdinErr := cmd.StdinPipe()
	stdout, stdoutErr := cmd.StdoutPipe()
	if err := errors.Join(stdinErr, stdoutErr, cmd.Start()); err != nil {
		return err
	}
	p.id, p.cmd, p.stdin, p.done, p.err = id, cmd, stdin, make(chan struct{}), nil
	if !squat {
		go r.feed(stdin, p.done)
	}
	go func() {
		defer close(p.done)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			e := event{Worker: id, Slot: p.slot}
			if json.Unmarshal(lines.Bytes(), &e) == nil {
				r.history.add(e)
			}
			if e.Ticket != "" && !r.squatter {
				r.passOn(e)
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
	_, err = r.history.await("a worker to start", func(e event) bool { return e.Kind == awaited && e.Worker == id })
	return err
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
			err = errors.Join(err, p.err)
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
