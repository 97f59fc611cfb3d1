package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remutex/remutex/internal/redistest"
)

// blow is one injection of a fault. The fault undoes itself before it returns.
type blow struct {
	*round
	length           time.Duration
	worker           *process
	key              string
	primary, replica *redistest.Server // of key
}

type fault struct {
	name   string
	inject func(blow) error
	on     []topology // nil for all
}

var replicated = []topology{sentinel, cluster}

var clientFaults = []fault{
	{"requests lost", func(b blow) error { return b.worker.network.poison("timeout", "", b.wait, requests) }, nil},
	{"replies lost", func(b blow) error { return b.worker.network.poison("timeout", "", b.wait, replies) }, nil},
	{"requests late", func(b blow) error { return b.delay(requests) }, nil},
	{"replies and messages late", func(b blow) error { return b.delay(replies) }, nil},
	{"requests repeated", blow.repeatRequests, nil},
	{"client partitioned", func(b blow) error { return b.worker.network.partition(b.wait) }, nil},
	{"client frozen", blow.freezeWorker, nil},
	{"client killed", blow.killWorker, nil},
}

var serverFaults = []fault{
	{"hand-over messages repeated", blow.repeatMessages, nil},
	{"SCRIPT FLUSH", func(b blow) error { return b.primary.Admin.ScriptFlush(ctx).Err() }, nil},
	{"memory pressure", blow.squeeze, nil},
	{"primary frozen", func(b blow) error { return b.freeze(b.primary) }, nil},
	{"primary restarted empty", blow.restartEmpty, nil},
	{"primary restarted from a snapshot", blow.restartFromSnapshot, nil},
	{"replica frozen", func(b blow) error { return b.freeze(b.replica) }, replicated},
	{"replica restarted", func(b blow) error { return b.replica.Restart() }, replicated},
	{"primary killed, failover", blow.killPrimary, replicated},
	{"replication stalled, then failover", blow.stallAndKillPrimary, replicated},
	{"manual failover", blow.failOver, replicated},
	{"slot moved", blow.moveSlot, []topology{cluster}},
}

// injectAtRandom hits a client, the servers, or both at once, and lets the
// servers recover before the next step.
func (r *round) injectAtRandom() error {
	random := rand.New(rand.NewPCG(r.seed, 1))
	possible := slices.DeleteFunc(slices.Clone(serverFaults), func(f fault) bool { return f.on != nil && !slices.Contains(f.on, r.topology) })
	for injected := 0; injected < faultsPerRound; {
		time.Sleep(200*time.Millisecond + time.Duration(random.Int64N(int64(r.ttl))))
		client, server := pick(random, clientFaults...), pick(random, possible...)
		victim, holder := pick(random, r.workers...), r.history.latestHolder(slowLock)
		if i := slices.IndexFunc(r.workers, func(p *process) bool { return p.id == holder }); random.IntN(3) > 0 && i >= 0 {
			victim = r.workers[i]
		}
		aimed, err := r.aim(victim, pick(random, slowLock, "0"))
		if err != nil {
			return err
		}
		var step errgroup.Group
		for _, f := range pick(random, []fault{client}, []fault{server}, []fault{client, server}) {
			b := aimed
			b.length = time.Duration(random.Int64N(int64(2 * r.ttl)))
			injected++
			r.history.add(event{Kind: faultEvent, At: now(), Fault: f.name, Worker: b.worker.id})
			step.Go(func() error { return f.inject(b) })
		}
		if err := errors.Join(step.Wait(), r.recover()); err != nil {
			return fmt.Errorf("%s or %s: %w", client.name, server.name, err)
		}
	}
	return nil
}

func (r *round) aim(worker *process, lock string) (b blow, err error) {
	b = blow{round: r, worker: worker, key: "remutex:" + lock, primary: r.group.Servers[0]}
	switch r.topology {
	case sentinel:
		if b.primary, err = r.group.AwaitSentinels(); err == nil {
			b.replica = r.group.Servers[1-slices.Index(r.group.Servers, b.primary)]
		}
	case cluster:
		_, b.primary, b.replica = r.group.Shard(b.key)
	case standalone:
	}
	return b, err
}

// recover waits for the servers, and replaces the workers that were killed.
func (r *round) recover() (err error) {
	switch r.topology {
	case sentinel:
		_, err = r.group.AwaitSentinels()
	case cluster:
		err = r.group.AwaitCluster()
	case standalone:
	}
	for _, p := range r.workers {
		if p.cmd == nil {
			err = errors.Join(err, r.awaitGraceOver(), r.start(p, false))
		}
	}
	return err
}

// awaitGraceOver keeps a new worker out of the one case that only fencing covers:
// a process that starts right after a restart cannot know of it.
func (r *round) awaitGraceOver() error {
	return redistest.Await("the servers to be up for a TTL", func() bool {
		return !slices.ContainsFunc(r.group.Servers, func(s *redistest.Server) bool {
			uptime, _ := time.ParseDuration(s.Info("server", "uptime_in_seconds") + "s")
			return uptime <= r.ttl
		})
	})
}

func (b blow) wait() error {
	time.Sleep(b.length)
	return nil
}

func (b blow) delay(direction string) error {
	ms := b.length.Milliseconds()/2 + 1
	return b.worker.network.poison("latency", fmt.Sprintf(`"latency":%d,"jitter":%[1]d`, ms), b.wait, direction)
}

func (b blow) repeatRequests() error {
	return b.worker.network.poison("repeat", fmt.Sprintf(`"Server":"SERVER","Within":%d`, b.ttl), b.wait, requests)
}

// repeatMessages overhears hand-overs, and publishes them again when they are stale.
func (b blow) repeatMessages() error {
	sub := b.primary.Admin.PSubscribe(ctx, "remutex:wake:*")
	time.AfterFunc(b.length, func() { _ = sub.Close() })
	for message := range sub.Channel() {
		time.AfterFunc(rand.N(b.ttl*2), func() { b.primary.Admin.Publish(ctx, message.Channel, message.Payload) })
	}
	return nil
}

func (b blow) halt(stop func() error) error {
	from := now()
	err := stop()
	b.history.add(event{Kind: haltEvent, From: from, At: now(), Worker: b.worker.id})
	return err
}

func (b blow) freezeWorker() error {
	process := b.worker.cmd.Process
	return errors.Join(b.halt(func() error { return redistest.Signal(process, "STOP") }), b.wait(), redistest.Signal(process, "CONT"))
}

func (b blow) killWorker() error {
	select {
	case <-b.worker.done:
		return b.worker.err // killing it would hide that
	default:
	}
	return b.halt(func() error {
		b.worker.kill()
		b.worker.cmd = nil
		return nil
	})
}

// squeeze makes the server evict all that its policy allows, and refuse to grow.
func (b blow) squeeze() error {
	admin := b.primary.Admin
	err := admin.ConfigSet(ctx, "maxmemory", "1").Err()
	time.Sleep(min(b.length, 300*time.Millisecond))
	return errors.Join(err, admin.ConfigSet(ctx, "maxmemory", "0").Err())
}

func (b blow) freeze(s *redistest.Server) error { return errors.Join(s.Freeze(), b.wait(), s.Thaw()) }

func (b blow) restartEmpty() error {
	b.primary.Kill()
	return errors.Join(b.primary.DropSnapshot(), b.primary.Revive())
}

func (b blow) restartFromSnapshot() error {
	err := redistest.Await("a snapshot", func() bool { return b.primary.Admin.Save(ctx).Err() == nil })
	time.Sleep(b.length / 3)
	return errors.Join(err, b.primary.Restart())
}

func (b blow) awaitPromotion() error {
	return redistest.Await("a promotion", func() bool { return b.replica.Info("replication", "role") == "master" })
}

func (b blow) killPrimary() error {
	b.primary.Kill()
	// A replica that was stalled drops what it has not applied along with its link.
	err := redistest.Await("the replica to notice", func() bool { return b.replica.Info("replication", "master_link_status") != "up" })
	return errors.Join(err, b.replica.Admin.Do(ctx, "client", "unpause").Err(), b.awaitPromotion(), b.wait(), b.primary.Revive())
}

// stallAndKillPrimary leaves the replica online but behind, for good.
func (b blow) stallAndKillPrimary() error {
	err := b.replica.Admin.Do(ctx, "client", "pause", time.Minute.Milliseconds(), "write").Err()
	return errors.Join(err, b.wait(), b.killPrimary())
}

func (b blow) failOver() error {
	return redistest.Await("a manual failover", func() bool {
		// Either may be refused or dropped while the last failover settles.
		if b.topology == sentinel {
			b.group.SentinelNodes[0].Admin.Do(ctx, "sentinel", "failover", redistest.MasterName)
		} else {
			b.replica.Admin.ClusterFailover(ctx)
		}
		time.Sleep(500 * time.Millisecond)
		return b.replica.Info("replication", "role") == "master"
	})
}

func (b blow) moveSlot() error {
	return b.group.MoveSlot(b.key, func() { time.Sleep(b.length / 4) })
}
