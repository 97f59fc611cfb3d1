package faulttest

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

const promotionWait = 12 * time.Second

var (
	failsOver        = redistest.Layout{Replicas: 1, Sentinels: 1, DownAfter: 2 * time.Second}
	failsOverByVote  = redistest.Layout{Replicas: 2, Sentinels: 3, DownAfter: 2 * time.Second}
	clusterFailsOver = redistest.Layout{Cluster: true, Replicas: 1, DownAfter: 2 * time.Second}
)

// failOver has replica promoted in the way that an operator would, and returns as soon as it is.
func (r *rig) failOver(primary, replica *redistest.Server) {
	r.Helper()
	switch {
	case r.Cluster:
		r.ok(replica.Admin.ClusterFailover(ctx).Err())
	case r.Sentinels > 0:
		r.eventually("the Sentinel to accept", func() bool {
			return r.SentinelNodes[0].Admin.Do(ctx, "sentinel", "failover", redistest.MasterName).Err() == nil
		})
	default:
		r.ok(replica.Promote())
		r.primary.Store(replica)
		r.ok(primary.Follow(replica))
	}
	if err := redistest.Await("the promotion", replica.IsPrimary); err != nil {
		r.Fatalf("%v\n%s", err, replica.Log())
	}
}

// found waits until p talks to a primary that was promoted, which is when a failover is over for it.
func (p *process) found() {
	p.Helper()
	p.eventually("the new primary", func() bool {
		asking, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		statuses, _ := p.Status(asking)
		for _, s := range statuses {
			if strings.Contains(s.ClosedBecause, "was promoted") {
				return true
			}
		}
		return false
	})
}

func TestAPlannedFailover(t *testing.T) {
	each(t, map[string]redistest.Layout{
		"by hand": pair, "Sentinel": watched, "Cluster": {Cluster: true, Replicas: 1, DownAfter: 5 * time.Second},
	}, func(t *testing.T, layout redistest.Layout) {
		r := start(t, layout)
		p, other := r.process(), r.process()
		kept, brief, released := p.hold("{n}kept"), p.hold("{n}brief", remutex.WithTTL(4*time.Second)), p.hold("{n}released")
		defer r.byAddress().hold("{n}second").keptAndUnlocked()
		waiter := kept.rival(other)
		r.failOver(r.shard("{n}"))
		released.keptAndUnlocked() // under Sentinel, on the old primary
		other.found()
		r.within(promotionWait, func() {
			got, err := r.process().try("{n}released")
			r.that(got, "a try after the failover: %v", err)
		})
		brief.keptAndUnlocked()
		kept.keptAndUnlocked()
		r.within(time.Second, func() { waiter.enters() })
	})
}

// For a second after the promotion, Sentinel still sends clients to the old primary.
func TestLockingFromANewProcessJustAfterAPlannedPromotion(t *testing.T) {
	r := start(t, watched)
	old := r.process()
	old.visit("n")
	r.failOver(r.shard("n"))
	// This one never hears of the switch, and stays for as long as the old primary lets it.
	r.stuckOn(r.Servers[0], 0).isRefused("n", 8*time.Second)
	old.visit("n")
}

// stuckOn returns a process that knows of no other server.
func (r *rig) stuckOn(s *redistest.Server, readTimeout time.Duration) *process {
	options := r.Options()
	options.ReadTimeout, options.MasterName, options.Addrs = readTimeout, "", []string{s.Public()}
	return r.processWith(options)
}

// isRefused checks that p does not get a lock on its server within d.
func (p *process) isRefused(name string, d time.Duration) {
	p.Helper()
	waiting, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	_, err := p.lock(waiting, name)
	p.that(errors.Is(err, remutex.ErrUnavailable), "on the old primary: %v", err)
}

func TestAnOldPrimaryThatComesBackEmptyGrantsNothing(t *testing.T) {
	r := start(t, failsOver)
	h := r.prompt().hold("n")
	r.Servers[0].Kill()
	h.found()
	r.ok(r.Servers[0].Revive())
	r.stuckOn(r.Servers[0], 0).isRefused("n", 9*time.Second)
	h.keptAndUnlocked()
}

// No record says how many replicas there were, and the one on this side acknowledges everything.
func TestAPrimaryThatIsFirstUsedWhileItIsCutOffGrantsNothing(t *testing.T) {
	slow(t)
	r := start(t, failsOverByVote)
	primary := r.Servers[0]
	late := r.stuckOn(primary, 0)
	r.Network.Cut(primary.Machine, r.Servers[1].Machine, r.SentinelNodes[0].Machine, late.machine)
	r.ok(primary.Admin.ConfigSet(ctx, "repl-timeout", "3").Err())
	r.ok(primary.AwaitReplicas(1))
	late.isRefused("n", 7*time.Second)
	r.eventually("the promotion", r.Servers[2].IsPrimary)
	r.Network.Heal() // the Sentinels are heard again, and name a replica that is not on record
	late.isRefused("n", 7*time.Second)
}

func TestAReplicaThatOnceReconnectedCostsOneShortWait(t *testing.T) {
	r := start(t, watched)
	r.ok(r.Servers[0].Admin.ClientKillByFilter(ctx, "type", "replica").Err())
	r.ok(r.Servers[0].AwaitReplicas(1))
	r.within(4500*time.Millisecond, func() { r.process().visit("n") })
	r.within(0, func() { r.process().visit("n") })
}

// A holder moves to the new primary, and its lock runs out on the old one, which still takes writes.
func TestTheOldPrimaryDoesNotGrantALockThatHasMoved(t *testing.T) {
	each(t, map[string]bool{"the replica leaves as it is promoted": false, "it had left before": true}, func(t *testing.T, left bool) {
		r := start(t, pair)
		primary, replica := r.shard("n")
		p, stays := r.process(remutex.WithTTL(2*time.Second)), r.process()
		h := p.hold("n")
		stays.visit("other")
		if left {
			r.Network.Cut(replica.Machine)
			stays.visit("other")
			h.lasts(time.Second)
			r.Network.Cut(replica.Machine, p.machine)
		}
		r.ok(replica.Promote())
		r.primary.Store(replica)
		r.Network.Strand(p.machine)
		promoted := time.Now()
		r.eventually("the holder to move", func() bool { return replica.Admin.HExists(ctx, ledger, "server").Val() })
		r.that(primary.IsPrimary(), "the old primary has stopped")
		waiting, cancel := context.WithDeadline(ctx, promoted.Add(3200*time.Millisecond))
		defer cancel()
		_, err := stays.lock(waiting, "n")
		r.that(err != nil, "two holders")
		h.keptAndUnlocked()
	})
}

// byAddress returns a process on go-redis's other Sentinel client, which has a client for each server.
func (r *rig) byAddress() *process {
	if r.Sentinels == 0 {
		return r.prompt()
	}
	options := r.Options()
	options.ReadTimeout, options.IsClusterMode = time.Second, true
	return r.processWith(options)
}

func TestAnUnplannedFailoverThatIsShortCostsNoHold(t *testing.T) {
	type failure struct {
		layout redistest.Layout
		frozen bool
	}
	each(t, map[string]failure{
		"Sentinel": {failsOver, false}, "Sentinel, frozen": {failsOver, true}, "Cluster": {clusterFailsOver, false},
	}, func(t *testing.T, f failure) {
		r := start(t, f.layout)
		h, second, other := r.prompt().hold("{n}held"), r.byAddress().hold("{n}second"), r.prompt()
		defer second.keptAndUnlocked()
		waiter := h.rival(r.byAddress())
		if primary, _ := r.shard("{n}"); f.frozen {
			r.ok(primary.Freeze())
		} else {
			primary.Kill()
		}
		other.found()
		r.within(promotionWait, func() { other.visit("{n}free") })
		h.keptAndUnlocked()
		r.within(time.Second, func() { waiter.enters() })
	})
}

func TestAFailoverToAReplicaThatLacksTheLock(t *testing.T) {
	type scenario struct {
		replicas          int
		holderFollows     bool
		replicaDisconnect bool
	}
	each(t, map[string]scenario{
		"the only replica was disconnected": {replicas: 1, replicaDisconnect: true},
		"one of two was stalled":            {replicas: 2},
		"the holder follows":                {replicas: 1, holderFollows: true},
	}, func(t *testing.T, s scenario) {
		r := start(t, redistest.Layout{Replicas: s.replicas})
		primary, behind := r.shard("n")
		r.Network.Cut(behind.Machine)
		if s.replicaDisconnect {
			r.ok(primary.Admin.ClientKillByFilter(ctx, "type", "replica").Err())
		}
		h := r.process().hold("n") // the first to use this server, so nobody has seen the replica leave
		if !s.holderFollows {
			r.Network.Kill(h.machine)
		}
		for _, server := range r.Servers[:s.replicas] {
			server.Kill()
		}
		r.ok(behind.Promote())
		r.Network.Heal()
		r.primary.Store(behind)
		waiter := h.rival(r.process())
		r.within(promotionWait, func() {
			if s.holderFollows {
				h.isOn(behind)
				h.lasts(9 * time.Second)
				h.keptAndUnlocked()
			}
			waiter.enters()
		})
	})
}

func TestAPrimaryThatIsCutOffWithClients(t *testing.T) {
	type scenario struct {
		layout redistest.Layout
		// with has the others on its side.
		with func(*rig) []*redistest.Machine
	}
	none := func(*rig) []*redistest.Machine { return nil }
	each(t, map[string]scenario{
		"from its replica and Sentinel": {failsOver, none},
		"with a replica and one of three Sentinels": {failsOverByVote, func(r *rig) []*redistest.Machine {
			return []*redistest.Machine{r.Servers[1].Machine, r.SentinelNodes[0].Machine}
		}},
		"in a Cluster": {clusterFailsOver, none},
	}, func(t *testing.T, s scenario) {
		slow(t)
		r := start(t, s.layout)
		h, rival := r.prompt().hold("n"), r.prompt()
		primary, _ := r.shard("n")
		late := r.stuckOn(primary, time.Second)
		r.Network.Cut(append(s.with(r), primary.Machine, h.machine, late.machine)...)
		r.within(30*time.Second, func() { h.rival(rival).enters() })
		got, err := late.try("other") // a new process on the wrong side
		r.that(!got && errors.Is(err, remutex.ErrUnavailable), "it locked on the old primary: %v", err)
	})
}

func TestAPrimaryThatIsCutOffStopsRenewingShortLeases(t *testing.T) {
	slow(t)
	r := start(t, failsOver)
	h := r.prompt(remutex.WithTTL(3 * time.Second)).hold("n")
	r.Network.Cut(r.Servers[0].Machine, h.machine)
	h.rival(r.prompt()).enters()
}

func TestAFrozenPrimaryThatWakesAfterAFailover(t *testing.T) {
	each(t, map[string]redistest.Layout{"Sentinel": failsOver, "Cluster": clusterFailsOver}, func(t *testing.T, layout redistest.Layout) {
		slow(t)
		r := start(t, layout)
		primary, _ := r.shard("n")
		stuck := r.stuckOn(primary, -1) // it waits for an answer, however long
		stuck.visit("n")
		r.ok(primary.Freeze())
		entered := make(chan error, 1)
		go func() {
			_, err := stuck.lock(r.Context(), "n", remutex.WithTTL(time.Minute)) // it runs when the server wakes
			entered <- err
		}()
		h := r.prompt().hold("n")
		r.ok(primary.Thaw())
		r.eventually("its demotion", func() bool { return !primary.IsPrimary() })
		h.lasts(time.Second)
		select {
		case err := <-entered:
			r.Fatalf("its wait ended: %v", err)
		default:
		}
	})
}

func TestAClientThatSleptThroughFailovers(t *testing.T) {
	r := start(t, pair)
	sleeper, busy := r.process(), r.process()
	h := sleeper.hold("n", remutex.WithTTL(time.Minute))
	r.Network.Cut(sleeper.machine)
	for i := range 3 {
		primary, replica := r.Servers[i%2], r.Servers[1-i%2]
		r.ok(primary.AwaitReplicas(1))
		r.failOver(primary, replica)
	}
	busy.visit("free")
	r.Network.Heal()
	r.within(0, func() { sleeper.visit("free") })
	r.within(0, func() { busy.visit("free") })
	h.keptAndUnlocked()
}

func TestWhatIsFirstUsedLongAfterAPromotionDoesNotWait(t *testing.T) {
	r := start(t, redistest.Layout{Cluster: true, Replicas: 1, DownAfter: 5 * time.Second})
	primary, replica := r.shard("{n}")
	r.failOver(primary, replica)
	r.ok(r.AwaitCluster())
	r.process().visit("{n}")
	name := "x"
	for primary, _ = r.shard(name); primary != replica; primary, _ = r.shard(name) {
		name += "x"
	}
	r.within(0, func() { r.process().visit(name) })
	wrapped := r.process()
	wrapped.Client = wrapped.newClient(hidden{wrapped.rdb})
	r.within(0, func() { wrapped.visit(name) })
	r.ok(replica.Admin.FlushAll(ctx).Err())
	r.within(0, func() { r.process().visit(name) })
}

// The server's run is the one that made the latest grant that it knows of, and yet it has missed one.
func TestAHolderReclaimsItsLockOnAServerThatIsThePrimaryAgain(t *testing.T) {
	r := start(t, pair)
	first, second := r.shard("n")
	p := r.process()
	p.visit("n")
	r.failOver(first, second)
	r.ok(second.AwaitReplicas(1))
	r.Network.Cut(first.Machine)
	h := p.hold("n")
	second.Kill()
	r.ok(first.Promote())
	r.Network.Heal()
	r.primary.Store(first)
	h.isOn(first)
}

func TestAProcessThatLocksOnceDuringAPlannedFailover(t *testing.T) {
	// With lingering it is Close that sends the release, which the old primary then takes with it.
	each(t, map[string]time.Duration{"released": 0, "lingering": time.Minute}, func(t *testing.T, linger time.Duration) {
		r := start(t, watched)
		leaving := r.process()
		h := leaving.hold("n", remutex.WithLinger(linger))
		r.failOver(r.shard("n"))
		tried := make(chan error, 1)
		go func() {
			got, err := r.process().try("n") // it meets the old primary's pause, and then the new one's closure
			if !got && err == nil {
				err = errors.New("the lock is still taken")
			}
			tried <- err
		}()
		h.keptAndUnlocked()
		r.ok(leaving.Close())
		r.ok(<-tried)
	})
}
