package store

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// The watch checks each server on which this client holds a lock, so that a
// holder learns of a restart, a failover or an eviction while the server is
// still closed to others, and of a revocation. It also asks replicas that lagged whether they have
// caught up, and repeats releases that a failover has lost.

const (
	// WatchAfter is how long a lock may be held before it needs watching.
	WatchAfter = 250 * time.Millisecond
	watchTick  = 250 * time.Millisecond
	// checkEvery is how old the news of a server may get. It is a little under two ticks.
	checkEvery = 450 * time.Millisecond
	// ledgerCheckEvery lets a holder hear of a revocation within a second. With over manyLedgers
	// in use that would be much traffic, and slowLedgerCheckEvery only finds a slot that has
	// moved before its new node could restart and open.
	ledgerCheckEvery     = 700 * time.Millisecond
	manyLedgers          = 1000
	slowLedgerCheckEvery = 2 * time.Second
	// surveyEvery keeps the record of replicas and Sentinels current.
	surveyEvery = 5 * time.Second
	// activeFor is how long after its last use a server with replicas is looked after.
	activeFor = 2 * time.Second
)

// Watcher is a held lock.
type Watcher interface {
	// Reclaim asks for a renewal now, unless one that was sent after since has
	// been confirmed. It must not block.
	Reclaim(since Instant)
}

// Watched is the held locks of one ledger.
type Watched struct {
	lockName // one of them
	id       ledgerID
	unsent   atomic.Int32 // its checks that wait in a lane

	// Guarded by watch.mu.
	watchers map[Watcher]struct{}
	// All of them were confirmed, or were asked to reclaim, after this time.
	reclaimed Instant
	evicted   Instant // no earlier than the ledger's latest loss or revocation
	checked   Instant
	asking    bool // its latest check is unanswered
}

type ledgerID struct {
	prefix string
	slot   uint16
}

type watch struct {
	mu      sync.Mutex
	ledgers map[ledgerID]*Watched
	running bool
	again   bool // there has been new work since the latest round began
	poked   chan struct{}
}

// Watch has w reclaim its lock after each event, until Unwatch. heard is when
// its latest confirmed request was sent.
func (s *Store) Watch(prefix, key string, heard Instant, w Watcher) *Watched {
	id := ledgerID{prefix: prefix}
	if s.cluster != nil || s.sharded.Load() {
		id.slot = slotOf(key)
	}
	s.watch.mu.Lock()
	defer s.watch.mu.Unlock()
	group := s.watch.ledgers[id]
	if group == nil {
		group = &Watched{lockName: lockName{prefix, key}, id: id, watchers: map[Watcher]struct{}{}, reclaimed: heard, checked: heard}
		s.watch.ledgers[id] = group
	}
	group.watchers[w], group.reclaimed = struct{}{}, min(group.reclaimed, heard)
	s.startWatchLocked()
	return group
}

// Unwatch undoes Watch.
func (s *Store) Unwatch(group *Watched, w Watcher) {
	s.watch.mu.Lock()
	defer s.watch.mu.Unlock()
	if delete(group.watchers, w); len(group.watchers) == 0 {
		delete(s.watch.ledgers, group.id)
	}
}

func (s *Store) startWatch() {
	s.watch.mu.Lock()
	defer s.watch.mu.Unlock()
	s.startWatchLocked()
}

func (s *Store) startWatchLocked() {
	if s.watch.again = true; !s.watch.running && s.ctx.Err() == nil {
		s.watch.running = true
		s.spawn(s.keepWatch)
	}
}

// poke starts the next round now, because there is news.
func (w *watch) poke() {
	select {
	case w.poked <- struct{}{}:
	default:
	}
}

func (s *Store) keepWatch() {
	ticker := time.NewTicker(watchTick)
	defer ticker.Stop()
	for busy := true; ; {
		s.watch.mu.Lock()
		groups := slices.Collect(maps.Values(s.watch.ledgers))
		running := s.ctx.Err() == nil && (busy || s.watch.again || len(groups) > 0)
		s.watch.running, s.watch.again = running, false
		s.watch.mu.Unlock()
		if !running {
			return
		}
		for _, group := range groups {
			s.watchLedger(group, len(groups))
		}
		busy = s.watchActive()
		select {
		case <-ticker.C:
		case <-s.watch.poked:
		case <-s.ctx.Done():
		}
	}
}

// watchLedger passes on what has been learnt of group's server, and asks for more.
func (s *Store) watchLedger(group *Watched, ledgers int) {
	now := s.Now()
	s.watch.mu.Lock()
	// A second check would only queue behind one that has not left. Behind a
	// wrapper each slot has its own lane, so no lane bounds the checks that hang.
	unchecked := now - group.checked
	if group.unsent.Load() > 0 || group.asking && unchecked < maxQueueTime && s.hidesNodes() {
		unchecked = 0
	}
	s.watch.mu.Unlock()
	overdue := unchecked >= slowLedgerCheckEvery || unchecked >= ledgerCheckEvery && ledgers <= manyLedgers
	changed := s.checkIfDue(group.lockName, group, unchecked, overdue)

	var watchers []Watcher
	s.watch.mu.Lock()
	if changed = max(changed, group.evicted); changed > group.reclaimed {
		watchers, group.reclaimed = slices.Collect(maps.Keys(group.watchers)), changed
	}
	s.watch.mu.Unlock()
	for _, w := range watchers {
		w.Reclaim(changed)
	}
}

// watchActive looks after the primaries that were lately used, and reports whether any is left.
func (s *Store) watchActive() bool {
	s.nodes.mu.Lock()
	active := slices.Collect(maps.Keys(s.nodes.active))
	s.nodes.mu.Unlock()
	for _, p := range active {
		s.repeatLostReleases(p)
		s.nodes.mu.Lock()
		sample, used := p.sample, s.Now()-p.used < activeFor
		if len(p.releases) > 0 {
			sample, used = p.releases[0].lockName, true
		}
		if !used {
			delete(s.nodes.active, p)
		}
		s.nodes.mu.Unlock()
		if used {
			s.checkIfDue(sample, nil, checkEvery, false)
		}
	}
	return len(active) > 0
}

// checkIfDue sends a check to the node of lock, unless other requests have lately
// told the same. group is nil if no lock is held. unchecked is how long ago the
// ledger itself was asked, and overdue says that this is too long. It returns when the node last changed.
func (s *Store) checkIfDue(lock lockName, group *Watched, unchecked time.Duration, overdue bool) (changed Instant) {
	answer := &checkAnswer{store: s, group: group}
	op := checkOf(lock, answer)
	lane, err := s.laneOf(&op)
	if err != nil {
		return 0
	}
	var asked bool
	now := s.Now()
	s.nodes.mu.Lock()
	n := s.nodes.byName[lane.nodeName()]
	if n == nil || n.heard < n.primary.left {
		asked = unchecked >= checkEvery // nothing tells what is there
	}
	if n != nil {
		p := n.primary
		changed, answer.primary = max(n.met, p.policyChanged), p
		op.probe = now-p.probed >= checkEvery && (p.InDoubt(now) || p.hasOldRelease(now) || s.settling.Load() && len(p.releases) > 0)
		op.survey = now-p.checked >= checkEvery && now-p.Surveyed() >= surveyEvery && (p.Replicas() > 0 || p.Sentinels() > 0)
		held := group != nil && (now-max(p.LastHeard(), p.checked) >= checkEvery ||
			unchecked >= checkEvery && p.Facts().MayLoseLedgers() || overdue)
		if asked = asked || held || op.probe || op.survey; asked {
			// After many failed dials go-redis tries only once a second, which is too
			// slow. And a new connection makes it ask a Sentinel where the primary is.
			op.fresh, p.checkFailed, p.checked = p.checkFailed || p.Replaced(), false, now
		}
		if op.probe {
			p.probed = now
		}
	}
	s.nodes.mu.Unlock()
	if asked && group != nil {
		s.watch.mu.Lock()
		group.checked, group.asking, op.Unsent = now, true, &group.unsent
		s.watch.mu.Unlock()
	}
	if asked {
		s.Submit(op)
	}
	return changed
}

func checkOf(lock lockName, done *checkAnswer) Op {
	return Op{Kind: Check, Prefix: lock.prefix, Key: lock.key, Acks: AutoAcks, Grace: AutoGrace, Done: done}
}

// checkAnswer receives the answer to one of the watch's checks. Most of what a
// check finds has reached the node's primary by then, as with any request.
type checkAnswer struct {
	store   *Store
	group   *Watched
	primary *primary
}

func (a *checkAnswer) Receive(op *Op) {
	s := a.store
	if op.Err != nil && a.primary != nil {
		s.nodes.mu.Lock()
		a.primary.checkFailed = true
		s.nodes.mu.Unlock()
	}
	if g := a.group; g != nil {
		s.watch.mu.Lock()
		defer s.watch.mu.Unlock()
		if g.asking, g.evicted = false, cmp.Or(op.evicted, g.evicted); g.evicted > g.reclaimed {
			s.watch.poke()
		}
	}
}
