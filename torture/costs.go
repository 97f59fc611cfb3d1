package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"
)

// This file says what faults may cost, as docs/failures.md does, and checks that
// nothing else was lost or waited for.

const (
	// What the library may make a free lock wait.
	replicaWait   = 4 * time.Second
	promotionWait = 12 * time.Second
	sentinelWait  = 4500 * time.Millisecond // for a process that has not been hearing them
	evictionWait  = 2500 * time.Millisecond

	// What go-redis needs to find a server again: after a refused connection, after
	// a planned failover, and after an unplanned one.
	redialTime    = 1500 * time.Millisecond
	switchTime    = 2 * time.Second
	discoveryTime = 5 * time.Second

	// noise is what a busy machine may add to an outage, and slowWait to a wait,
	// with a waiter's pause between two attempts.
	noise    = 600 * time.Millisecond
	slowWait = 2 * time.Second
)

var (
	errNeedlessLoss = errors.New("a lock was lost for no reason")
	errLongWait     = errors.New("a free lock was waited for too long")
)

// step is the faults that strike at once, and what they have done.
type step struct {
	began int64

	mu            sync.Mutex
	down          time.Duration // for how long nobody could renew
	impaired      *process
	impairedFor   time.Duration
	lagging       bool
	evictedLedger bool
	forgot        bool // Redis may have lost writes
	// strays may be on a server that is no longer the primary, until the step ends.
	strays []*process
}

func (s *step) note(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

// mayWait lets p, or with nil everybody, wait from a time until d from now.
func (b blow) mayWait(p *process, from int64, d time.Duration) {
	e := event{Kind: mayWaitEvent, From: from, At: now() + int64(d)}
	if p != nil {
		e.Slot = p.slot
	}
	b.history.add(e)
}

// outage runs a fault during which, and for extra after which, no worker can reach the primary.
func (b blow) outage(extra time.Duration, fault func() error) error {
	began := now()
	err := fault()
	b.note(func() { b.down += time.Duration(now()-began) + extra })
	b.mayWait(nil, began, extra)
	return err
}

// impair runs a fault that keeps one worker from its servers.
func (b blow) impair(p *process, fault func() error) error {
	began := now()
	err := fault()
	b.note(func() { b.impaired, b.impairedFor = p, time.Duration(now()-began)+redialTime })
	b.mayWait(p, began, redialTime)
	return err
}

// finish waits for the servers to recover, and records who may have lost a lock.
func (b blow) finish() (err error) {
	switch b.topology {
	case sentinel, sentinels:
		_, err = b.group.AwaitSentinels()
	case cluster:
		err = b.group.AwaitCluster()
	case standalone, byHand:
	}
	// A holder is sure to outlast half its TTL, less just after a hand-over or on a short lease.
	outlasts := b.ttl / 2
	if b.lagging {
		outlasts = min(outlasts, 3*time.Second)
	} else if b.topology == standalone {
		outlasts = min(outlasts, 6*time.Second)
	}
	for _, p := range b.workers {
		outage, stray := b.down, slices.Contains(b.strays, p)
		if p == b.impaired {
			if outage += b.impairedFor; b.lagging && b.group.Sentinels > 0 {
				b.mayWait(p, b.began, time.Until(time.Unix(0, b.began).Add(b.impairedFor+sentinelWait)))
			}
		}
		if stray {
			b.mayWait(p, b.began, discoveryTime)
		}
		if stray || b.evictedLedger || outage > 0 && outage+noise > outlasts {
			b.history.add(event{Kind: mayLoseEvent, Slot: p.slot, From: b.began, At: now() + int64(discoveryTime+b.ttl/3)})
		}
	}
	if b.forgot {
		b.history.add(event{Kind: mayForgetEvent, From: b.began, At: now() + int64(discoveryTime)})
	}
	// The stated limit: its lock and its ledger are evicted while a holder cannot reach the server.
	if b.evictedLedger && b.impaired != nil && b.impairedFor > redialTime+time.Second {
		b.history.add(event{Kind: haltEvent, From: b.began, At: now(), Worker: b.impaired.id, Fault: "evicted while out of reach"})
	}
	return err
}

// checkCosts fails on a loss, or on a wait for a lock that nobody else wanted, that no fault accounts for.
// Each wait may take limit without one.
func (h *history) checkCosts(limit time.Duration) error {
	for _, e := range h.events {
		excuses := func(kind eventKind) []event {
			return slices.DeleteFunc(slices.Clone(h.excuses), func(x event) bool { return x.Kind != kind || x.Slot != 0 && x.Slot != e.Slot })
		}
		switch e.Kind {
		case lossEvent:
			if !slices.ContainsFunc(excuses(mayLoseEvent), func(x event) bool { return x.From <= e.At && e.At <= x.At }) {
				return fmt.Errorf("%w: %s, %s", errNeedlessLoss, e.Fault, h.when(e))
			}
		case waitEvent:
			if e.At-e.From-covered(excuses(mayWaitEvent), e.From, e.At) > int64(limit) {
				return fmt.Errorf("%w: %v for %s, %s", errLongWait, time.Duration(e.At-e.From).Round(time.Millisecond), e.Lock, h.when(e))
			}
		default:
		}
	}
	return nil
}

// waitLimit is the longest wait for a free lock that needs no fault.
func (r *round) waitLimit() time.Duration {
	if r.topology == cluster && strings.HasPrefix(r.policy, "allkeys") {
		return slowWait + evictionWait // it may be the first to find an evicted ledger
	}
	return slowWait
}

// covered returns how much of the time from from to to lies within any of spans.
func covered(spans []event, from, to int64) (total int64) {
	slices.SortFunc(spans, func(a, b event) int { return cmp.Compare(a.From, b.From) })
	for _, s := range spans {
		if begin, end := max(from, s.From), min(to, s.At); begin < end {
			total, from = total+end-begin, end
		}
	}
	return total
}

// when places e after the latest faults.
func (h *history) when(e event) string {
	var faults []string
	for _, f := range h.events {
		if f.Kind == faultEvent && f.At <= e.At {
			faults = append(faults, fmt.Sprintf("%v after %q (slot %d)", time.Duration(e.At-f.At).Round(100*time.Millisecond), f.Fault, f.Slot))
		}
	}
	return strings.Join(append([]string{fmt.Sprint("in slot ", e.Slot)}, faults[max(0, len(faults)-3):]...), ", ")
}
