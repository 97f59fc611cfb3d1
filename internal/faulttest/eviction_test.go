package faulttest

import (
	"fmt"
	"testing"
	"time"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

const evictionWait = 2500 * time.Millisecond

var allKeys = []string{"--maxmemory-policy", "allkeys-lru"}

// turnOver has each server evict all that it may.
func (r *rig) turnOver() {
	for _, s := range r.Servers {
		before := s.Info("stats", "evicted_keys")
		s.Admin.Do(ctx, "eval", "for i = 1, 2 do redis.call('SET', KEYS[1], 1, 'EX', 60) end", 1, r.keyOn(s))
		r.ok(s.Admin.ConfigSet(ctx, "maxmemory", "1").Err())
		r.eventually("the evictions", func() bool {
			return s.Info("stats", "evicted_keys") != before && len(s.Admin.Keys(ctx, "remutex:[^r]*").Val()) == 0 &&
				(s.Info("memory", "maxmemory_policy") != allKeys[1] || s.Admin.DBSize(ctx).Val() == 0)
		})
		r.ok(s.Admin.ConfigSet(ctx, "maxmemory", "0").Err())
	}
}

func (r *rig) keyOn(s *redistest.Server) string {
	name := "cached"
	for primary, _ := r.shard(name); primary != s; primary, _ = r.shard(name) {
		name += "x"
	}
	return "remutex:" + name
}

func TestEvictionOfALockAndItsLedger(t *testing.T) {
	each(t, map[string]redistest.Layout{"alone": alone, "Cluster": cluster}, func(t *testing.T, layout redistest.Layout) {
		r := start(t, layout, allKeys...)
		p := r.process()
		p.status() // meets every node
		holds := []*hold{p.hold("a"), p.hold("b"), p.hold("c")}
		for range 2 {
			r.turnOver()
			for _, h := range holds {
				r.within(evictionWait, func() {
					got, err := r.process(remutex.WithTTL(time.Second)).try(h.name)
					r.that(!got && err == nil, "got %v, %v", got, err)
				})
			}
		}
		for _, h := range holds {
			h.keptAndUnlocked()
			r.within(evictionWait, func() { r.process().visit(h.name) })
		}
	})
}

func TestAClusterThatHasEvictedIsWaitedForOnce(t *testing.T) {
	r := start(t, cluster, allKeys...)
	old := r.process()
	old.status()
	r.turnOver()
	for i, p := range []*process{old, r.process()} {
		waits := 0
		for n := range 500 {
			began := time.Now()
			got, err := p.try(fmt.Sprint(i, ":", n))
			r.that(got, "got %v", err)
			r.that(time.Since(began) < evictionWait+slack, "it took %v", time.Since(began))
			if time.Since(began) > 1500*time.Millisecond {
				waits++
			}
		}
		r.that(waits <= []int{3, 0}[i], "%d tries had to wait", waits) // once for each node
	}
}

func TestACronJobRunsOnACacheThatTurnsOver(t *testing.T) {
	r := start(t, alone, allKeys...)
	daemon := r.process()
	for _, p := range []*process{daemon, daemon, r.process(), r.process()} {
		r.turnOver()
		r.within(evictionWait, func() {
			got, err := p.try("job")
			r.that(got, "got %v", err)
		})
		r.within(0, func() { r.process().visit("job") })
	}
	r.within(evictionWait, func() {
		for _, prefix := range []string{"a:", "b:", "c:"} {
			daemon.visit("job", remutex.WithPrefix(prefix))
		}
	})
}

func TestAHolderNoticesThatEvictionWasTurnedOn(t *testing.T) {
	r := start(t, alone)
	h := r.process().hold("n")
	r.ok(r.Servers[0].Admin.ConfigSet(ctx, "maxmemory-policy", "volatile-lru").Err())
	r.within(time.Second, func() {
		r.eventually("the guard", func() bool { return r.Servers[0].Admin.HExists(ctx, ledger, "guard:remutex:n").Val() })
	})
	r.turnOver()
	got, err := r.process().try("n")
	r.that(!got && err == nil, "got %v, %v", got, err)
	h.keptAndUnlocked()
}
