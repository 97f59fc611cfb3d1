package main

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remutex/remutex/internal/redistest"
)

// blow is one injection of a fault. The fault undoes itself before it returns,
// and says on the way what it may cost; see costs.go.
type blow struct {
	*round
	*step
	length  time.Duration
	worker  *process
	key     string
	primary *redistest.Server // of key
	replica *redistest.Server // one of its replicas
	coin    bool
}

type fault struct {
	name   string
	inject func(blow) error
	on     []topology // nil for all
}

var (
	replicated = []topology{sentinel, sentinels, cluster}
	unsharded  = []topology{standalone, sentinel, sentinels}
)

var clientFaults = []fault{
	{"requests lost", func(b blow) error { return b.disturb("timeout", "", requests) }, nil},
	{"replies lost", func(b blow) error { return b.disturb("timeout", "", replies) }, nil},
	{"requests late", func(b blow) error { return b.delay(requests) }, nil},
	{"replies and messages late", func(b blow) error { return b.delay(replies) }, nil},
	{"requests repeated", blow.repeatRequests, nil},
	{"client partitioned", func(b blow) error { return b.disturb("timeout", "", requests, replies) }, nil},
	{"client frozen", blow.freezeWorker, nil},
	{"client killed", func(b blow) error { return b.replace(b.worker) }, nil},
}

var serverFaults = []fault{
	{"hand-over messages repeated", blow.repeatMessages, nil},
	{"SCRIPT FLUSH", func(b blow) error { return b.primary.Admin.ScriptFlush(ctx).Err() }, nil},
	{"memory pressure", blow.squeeze, nil},
	{"primary stalled", blow.stall, nil},
	{"primary restarted empty", blow.restartEmpty, nil},
	{"primary restarted from a snapshot", blow.restartFromSnapshot, nil},
	{"a tool follows the primary", blow.followWithTool, unsharded},
	{"replica frozen", blow.freezeReplica, replicated},
	{"replica gone, then loading", blow.restartReplica, replicated},
	{"primary killed, failover", blow.killPrimary, replicated},
	{"replication stalled, then failover", blow.stallAndKillPrimary, replicated},
	{"planned failover", blow.failOver, replicated},
	{"primary cut off with clients, failover", blow.partition, replicated},
	{"primary frozen, failover, and it wakes", blow.freezeUntilReplaced, replicated},
	{"slot moved", blow.moveSlot, []topology{cluster}},
}

// injectAtRandom hits a client, the servers, or both at once, and lets the
// servers recover before the next step. Meanwhile a process may be replaced by a
// new one, at any moment.
func (r *round) injectAtRandom() error {
	random := rand.New(rand.NewPCG(r.seed, 1))
	upTo := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	possible := slices.DeleteFunc(slices.Clone(serverFaults), func(f fault) bool { return f.on != nil && !slices.Contains(f.on, r.topology) })
	for injected := 0; injected < *faultsPerRound; {
		// Mostly the server is open again by then, so that there are holders to hit.
		if random.IntN(4) > 0 {
			r.history.awaitFreeLock()
		}
		time.Sleep(200*time.Millisecond + upTo(min(r.ttl, 3*time.Second)))
		client, server := pick(random, clientFaults...), pick(random, possible...)
		victim, holder := pick(random, r.workers...), r.history.latestHolder(slowLock)
		if random.IntN(3) > 0 && holder != 0 {
			victim = r.workers[holder-1]
		}
		aimed, err := r.aim(victim, pick(random, slowLock, busyLock), random.IntN(2))
		if err != nil {
			return err
		}
		var blows errgroup.Group
		for _, f := range pick(random, []fault{client}, []fault{server}, []fault{server}, []fault{client, server}) {
			b := aimed
			b.length, b.coin = upTo(min(2*r.ttl, 12*time.Second)), random.IntN(2) == 0
			injected++
			r.history.add(event{Kind: faultEvent, At: now(), Fault: f.name, Slot: victim.slot})
			blows.Go(func() error { return f.inject(b) })
		}
		if newcomer, after := pick(random, r.workers...), upTo(2*time.Second); newcomer != victim && random.IntN(2) == 0 {
			blows.Go(func() error { time.Sleep(after); return aimed.replace(newcomer) })
		}
		if err := errors.Join(blows.Wait(), aimed.finish()); err != nil {
			return fmt.Errorf("%s or %s: %w", client.name, server.name, err)
		}
	}
	return nil
}

// aim starts a step against worker, the primary of lock, and its nth replica.
func (r *round) aim(worker *process, lock string, nth int) (b blow, err error) {
	b = blow{round: r, step: &step{began: now()}, worker: worker, key: "remutex:" + lock, primary: r.group.Servers[0]}
	switch r.topology {
	case cluster:
		_, b.primary, b.replica = r.group.Shard(b.key)
		return b, nil
	case sentinel, sentinels:
		b.primary, err = r.group.AwaitSentinels()
	case standalone, byHand:
	}
	if others := b.replicas(); len(others) > 0 {
		b.replica = others[nth%len(others)]
	}
	return b, err
}

// replicas returns those of the blow's primary.
func (b blow) replicas() []*redistest.Server {
	if b.topology == cluster {
		return []*redistest.Server{b.replica}
	}
	return slices.DeleteFunc(slices.Clone(b.group.Servers), func(s *redistest.Server) bool { return s == b.primary })
}

func (b blow) wait() error {
	time.Sleep(b.length)
	return nil
}

func (b blow) disturb(toxic, attributes string, directions ...string) error {
	return b.impair(b.worker, func() error { return b.worker.network.poison(nil, toxic, attributes, b.wait, directions...) })
}

func (b blow) delay(direction string) error {
	return b.disturb("latency", fmt.Sprintf(`"latency":%d,"jitter":%[1]d`, b.length.Milliseconds()/2+1), direction)
}

func (b blow) repeatRequests() error {
	within := min(b.ttl, 6*time.Second)
	return b.worker.network.poison(nil, "repeat", fmt.Sprintf(`"Server":"SERVER","Within":%d`, within), b.wait, requests)
}

// repeatMessages overhears hand-overs, and publishes them again when they are stale.
func (b blow) repeatMessages() error {
	sub := b.primary.Admin.PSubscribe(ctx, "remutex:wake:*")
	time.AfterFunc(b.length, func() { _ = sub.Close() })
	for message := range sub.Channel() {
		time.AfterFunc(rand.N(min(2*b.ttl, 15*time.Second)), func() { b.primary.Admin.Publish(ctx, message.Channel, message.Payload) })
	}
	return nil
}

func (b blow) halt(p *process, stop func() error) error {
	from := now()
	err := stop()
	b.history.add(event{Kind: haltEvent, From: from, At: now(), Worker: p.id})
	return err
}

func (b blow) freezeWorker() error {
	process := b.worker.cmd.Process
	return b.impair(b.worker, func() error {
		return errors.Join(b.halt(b.worker, func() error { return redistest.Signal(process, "STOP") }), b.wait(), redistest.Signal(process, "CONT"))
	})
}

// replace kills p, and starts a new process in its place at once.
func (b blow) replace(p *process) error {
	select {
	case <-p.done:
		return cmp.Or(p.err, errors.New("a worker has ended")) // killing it would hide that
	default:
	}
	return errors.Join(b.halt(p, func() error { p.kill(); return nil }), b.start(p, false))
}
