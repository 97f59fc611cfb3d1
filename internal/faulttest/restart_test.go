package faulttest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

// hidden is a wrapper that shows nothing of the client inside.
type hidden struct{ redis.UniversalClient }

func (r *rig) restartEmpty(s *redistest.Server) {
	s.Kill()
	r.ok(errors.Join(s.DropSnapshot(), s.Revive()))
}

func TestARestartCostsNoHoldAndLetsNobodyIn(t *testing.T) {
	type restart struct {
		layout   redistest.Layout
		snapshot bool
		args     []string
	}
	each(t, map[string]restart{
		"empty":                  {layout: alone},
		"from an older snapshot": {layout: alone, snapshot: true},
		"from its AOF":           {layout: alone, args: []string{"--appendonly", "yes"}},
		"under Sentinel":         {layout: watched},
		"in a Cluster":           {layout: cluster},
	}, func(t *testing.T, c restart) {
		const ttl = 8 * time.Second
		r := start(t, c.layout, c.args...)
		primary, _ := r.shard("{n}")
		p, earlier := r.process(remutex.WithTTL(ttl)), r.process(remutex.WithTTL(ttl)).hold("{n}")
		if c.snapshot {
			r.ok(primary.Admin.Save(ctx).Err()) // with another holder in it
		}
		earlier.keptAndUnlocked()
		h := p.hold("{n}")
		r.ok(primary.Restart())
		// They are new, so they cannot know of the restart, and one has a shorter TTL.
		waiters := []*waiter{h.rival(r.process(remutex.WithTTL(ttl))), h.rival(r.process(remutex.WithTTL(2 * time.Second)))}
		r.within(ttl+time.Second, func() { r.process(remutex.WithTTL(ttl)).visit("{n}free") }) // the uptime is in whole seconds
		h.keptAndUnlocked()
		for range waiters {
			select {
			case err := <-waiters[0].result:
				r.ok(errors.Join(err, waiters[0].hold.mu.UnlockContext(ctx)))
			case err := <-waiters[1].result:
				r.ok(errors.Join(err, waiters[1].hold.mu.UnlockContext(ctx)))
			}
		}
	})
}

func TestAHolderReclaimsThousandsOfLocksInTime(t *testing.T) {
	type setUp struct {
		layout  redistest.Layout
		wrapped bool
	}
	slow(t)
	apart(t, map[string]setUp{"alone": {alone, false}, "Cluster": {cluster, false}, "wrapped": {cluster, true}}, func(t *testing.T, s setUp) {
		r := start(t, s.layout)
		p := r.process()
		if s.wrapped {
			p.Client = p.newClient(hidden{p.rdb})
		}
		holds := make([]*hold, 2000)
		done := make(chan error)
		for i := range holds {
			go func() {
				var err error
				holds[i], err = p.lock(ctx, fmt.Sprint(i))
				done <- err
			}()
		}
		for range holds {
			r.ok(<-done)
		}
		before := r.Servers[0].Admin.Keys(ctx, "remutex:[0-9]*").Val()
		r.restartEmpty(r.Servers[0])
		r.within(4*time.Second, func() { // a Cluster node refuses scripts for its first 2 s
			r.eventually("the locks", func() bool { return len(r.Servers[0].Admin.Keys(ctx, "remutex:[0-9]*").Val()) == len(before) })
		})
		for _, h := range holds {
			r.ok(context.Cause(h.ctx))
		}
	})
}

func TestAHolderThatCannotReachARestartedServerIsToldFirst(t *testing.T) {
	const ttl = 5 * time.Second
	each(t, map[string]func(*rig) *process{
		"the rival knew the server": func(r *rig) *process {
			p := r.process(remutex.WithTTL(time.Second))
			p.visit("other")
			return p
		},
		"the rival has a restart grace": func(r *rig) *process { return r.process(remutex.WithRestartGrace(ttl)) },
	}, func(t *testing.T, newRival func(*rig) *process) {
		r := start(t, alone)
		h := r.process(remutex.WithTTL(ttl)).hold("n")
		rival := newRival(r)
		r.Network.Cut(h.machine)
		r.restartEmpty(r.Servers[0])
		h.rival(rival).enters()
	})
}

// The rival is new, and the ledger that it reads first shows too little of the restart.
func TestAHolderOutOfReachIsToldFirstAfterARestartFromASnapshot(t *testing.T) {
	const ttl = 8 * time.Second
	type restart struct {
		layout       redistest.Layout
		beforeSaving func(*rig, *process)
		rival        func(*rig) *process
		needsRedis7  bool
	}
	usesTheLock := func(_ *rig, p *process) { p.visit("{n}") }
	stranger := func(r *rig) *process { return r.process(remutex.WithTTL(ttl)) }
	each(t, map[string]restart{
		"another prefix first": {layout: alone, beforeSaving: usesTheLock, rival: func(r *rig) *process {
			p := r.process(remutex.WithTTL(time.Second))
			p.visit("{n}", remutex.WithPrefix("new:"))
			return p
		}},
		"a shorter TTL in a Cluster": {layout: cluster, beforeSaving: usesTheLock, rival: func(r *rig) *process {
			return r.process(remutex.WithTTL(time.Second))
		}},
		"a snapshot without a ledger": {layout: alone, rival: stranger, needsRedis7: true, beforeSaving: func(r *rig, _ *process) {
			r.ok(r.Servers[0].Admin.Set(ctx, "the user's", "data", 0).Err())
		}},
		"the record's slot has moved": {layout: cluster, rival: stranger, needsRedis7: true, beforeSaving: func(r *rig, p *process) {
			p.visit("{n}")
			primary, _ := r.shard("{n}")
			for _, key := range primary.Admin.Keys(ctx, "*").Val() {
				if primary.Admin.HExists(ctx, key, "server").Val() {
					r.ok(r.MoveSlot(key, func() {}))
				}
			}
		}},
	}, func(t *testing.T, c restart) {
		r := start(t, c.layout)
		primary, _ := r.shard("{n}")
		if c.needsRedis7 && primary.Info("persistence", "rdb_last_load_keys_loaded") == "" {
			t.Skip("needs Redis 7")
		}
		p := r.process(remutex.WithTTL(ttl))
		c.beforeSaving(r, p)
		r.ok(primary.Admin.Save(ctx).Err())
		h := p.hold("{n}")
		r.Network.Cut(h.machine)
		r.ok(primary.Restart())
		h.rival(c.rival(r)).enters()
	})
}

func TestSomebodyElsesTTLClosesARestartedServerForThirtySecondsAtMost(t *testing.T) {
	r := start(t, alone)
	p := r.process(remutex.WithTTL(time.Second))
	p.visit("daily", remutex.WithTTL(24*time.Hour))
	r.ok(r.Servers[0].Admin.Save(ctx).Err())
	r.ok(r.Servers[0].Restart())
	for _, p := range []*process{r.process(), p} {
		status := p.status()
		r.that(status.ClosedFor > 25*time.Second && status.ClosedFor <= 30*time.Second, "got %+v", status)
		_, err := p.try("n")
		r.that(errors.Is(err, remutex.ErrUnavailable), "got %v", err)
		for _, part := range []string{"in a restart", "for another 2", "WithRestartGrace"} { // why, how long, which setting
			r.that(strings.Contains(strings.Replace(err.Error(), "another 30s", "another 29s", 1), part), "no %q in %q", part, err)
		}
	}
	r.that(r.process(remutex.WithTTL(time.Hour)).status().ClosedFor > 59*time.Minute, "its own TTL is not waited for")
	r.within(0, func() { r.process(remutex.WithRestartGrace(0)).visit("n") })
	if *withSlow {
		r.within(30*time.Second, func() { p.visit("n") })
	}
}

func TestANewServerIsWaitedForOnce(t *testing.T) {
	each(t, map[string]redistest.Layout{"alone": alone, "Cluster": cluster}, func(t *testing.T, layout redistest.Layout) {
		r := start(t, layout)
		r.within(0, func() { r.process(remutex.WithRestartGrace(0)).visit("{n}") })
		first := r.process()
		r.within(2500*time.Millisecond, func() {
			began := time.Now()
			for _, name := range []string{"a", "b", "c"} { // in a Cluster, one on each node
				got, err := first.try(name)
				r.that(got, "got %v", err)
			}
			r.that(time.Since(began) > time.Second, "it did not wait")
		})
		r.within(0, func() { r.process().visit("d") })

		for _, flush := range []string{"flushall", "flushdb"} {
			old := r.process()
			old.visit("n")
			for _, s := range r.Servers {
				r.ok(s.Admin.Do(ctx, flush).Err())
			}
			r.within(0, func() { r.process().visit("n"); old.visit("n") })
		}
	})
}

// Each prefix has its own record of a node, and one that is first used later dates the node's start later.
func TestALaterDateForAStartClosesNoOtherPrefix(t *testing.T) {
	r := start(t, cluster)
	first, late := r.process(remutex.WithRestartGrace(0)), r.process(remutex.WithRestartGrace(0))
	first.visit("{n}")
	late.visit("{n}", remutex.WithPrefix("other:"))
	late.visit("{n}")
	r.within(0, func() { first.visit("{n}") })
	r.that(first.log.String() == "", "it has logged a fault")
}

func TestASlotThatHasMovedIsNotWaitedFor(t *testing.T) {
	r := start(t, cluster)
	old := r.process()
	old.status() // meets every node
	for _, name := range []string{"{a}", "{b}", "{c}", "{" + ledger + "}"} {
		old.visit(name)
	}
	for _, name := range []string{"{a}", "{" + ledger + "}"} { // the second takes a node's record along
		h := old.hold(name + "held")
		r.ok(r.MoveSlot("remutex:"+name, func() {}))
		r.within(0, func() { r.process().visit(name); old.visit(name); r.process().visit("{b}") })
		h.keptAndUnlocked()
	}
}

func TestASlotThatMovesToANewNodeIsNoRestart(t *testing.T) {
	r := start(t, cluster)
	idle := r.process()
	const name = "{" + ledger + "}"
	idle.visit(name)
	slot, from, _ := r.Shard(ledger)
	r.eventually("a second to pass", func() bool { return from.Info("server", "uptime_in_seconds") >= "4" })
	added, err := r.AddServer()
	r.ok(errors.Join(err, added.Admin.ClusterMeet(ctx, "127.0.0.1", from.PublicPort).Err()))
	r.eventually("it to join", func() bool {
		return !slices.ContainsFunc(r.Servers, func(s *redistest.Server) bool {
			nodes := s.Admin.ClusterNodes(ctx).Val()
			return strings.Count(nodes, "master") < 4 || !strings.Contains(s.Admin.ClusterInfo(ctx).Val(), "state:ok")
		})
	})
	// A holder follows its lock there before the ledger does, which must still be able to.
	h := r.process(remutex.WithTTL(time.Second)).hold(name + "held")
	r.ok(r.MoveSlotTo(slot, from, added, func() {
		from.Admin.Do(ctx, "migrate", "127.0.0.1", added.Port, "remutex:"+h.name, 0, 5000)
		h.lasts(500 * time.Millisecond)
	}))
	r.within(2500*time.Millisecond, func() { r.process().visit(name) })
	r.within(0, func() { idle.visit(name); idle.visit(name); r.process().visit(name) })
}

func TestAHolderKeepsItsLockWhileItsSlotIsHalfMoved(t *testing.T) {
	r := start(t, cluster)
	direct, wrapped := r.process(remutex.WithTTL(2*time.Second)), r.process()
	wrapped.Client = wrapped.newClient(hidden{wrapped.rdb}, remutex.WithTTL(2*time.Second))
	holds := []*hold{direct.hold("{n}direct"), wrapped.hold("{n}wrapped")}
	r.ok(r.MoveSlot("{n}", func() { holds[0].lasts(2500 * time.Millisecond) }))
	for _, h := range holds {
		h.keptAndUnlocked()
	}
}

func TestARestartOfTheNodeThatASlotHasJustMovedTo(t *testing.T) {
	r := start(t, cluster)
	p := r.process()
	h := p.hold("{a}held")
	from, _ := r.shard("{a}")
	p.hold(strings.TrimPrefix(r.keyOn(from), "remutex:"), remutex.WithTTL(900*time.Millisecond)) // so it keeps hearing from the old node
	r.ok(r.MoveSlot("{a}", func() {}))
	to, _ := r.shard("{a}")
	r.restartEmpty(to)
	waiter := h.rival(r.process(remutex.WithTTL(time.Second)))
	r.within(4*time.Second, func() { h.isOn(to) })
	select {
	case err := <-waiter.result:
		r.Fatalf("its wait ended: %v", err)
	default:
	}
}

func TestBehindAWrapperARestartIsKnownInSlotsThatWereNeverUsed(t *testing.T) {
	r := start(t, cluster)
	p := r.process()
	p.Client = p.newClient(hidden{p.rdb})
	primary, _ := r.shard("{a}")
	p.visit(strings.TrimPrefix(r.keyOn(primary), "remutex:"))
	r.restartEmpty(primary)
	r.ok(r.AwaitCluster())
	_, err := p.try("{a}")
	r.that(err != nil && strings.Contains(err.Error(), "in a restart"), "got %v", err)
}

func TestANewPrefixKnowsOfARestart(t *testing.T) {
	r := start(t, alone)
	p := r.process()
	p.visit("n")
	r.restartEmpty(r.Servers[0])
	_, err := p.try("n", remutex.WithPrefix("new:"))
	r.that(err != nil && strings.Contains(err.Error(), "in a restart"), "got %v", err)
}
