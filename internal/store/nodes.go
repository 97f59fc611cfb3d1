package store

import (
	"cmp"
	"sync"
	"time"

	"github.com/remutex/remutex/internal/server"
)

// policyCheckEvery bounds how long a changed eviction policy goes unnoticed.
const policyCheckEvery = time.Second

// nodes is the client's memory of the deployment.
type nodes struct {
	mu     sync.Mutex // guards each node and primary too
	byName map[string]*node
	// active has the primaries that the watch must look after although no lock is held there.
	active map[*primary]struct{}

	// longest is the longest TTL that any ledger has lately reported.
	longest     time.Duration
	longestEnds Instant
}

// node is a place that requests go to: an address, the one server of a plain
// client, or a Cluster slot behind a wrapper. Another primary may come to answer there.
type node struct {
	primary *primary
	met     Instant // when it did
	heard   Instant // the latest request that found it there
	ledger  string  // one that was there, by which to tell its successor at another address
}

// primary is what the client knows of one server, and has still to do for it.
type primary struct {
	*server.Server
	// stored says, for each prefix, which version of the record was last written
	// to its ledger, and which the ledger then had.
	stored map[string]stamps

	policyChecked, policyChanged Instant
	left                         Instant // when a node last turned out to have another primary

	// For the watch.
	sample          lockName // the latest lock that was asked for here
	used            Instant
	checked, probed Instant
	checkFailed     bool
	releases        []release
}

type stamps struct{ offered, held server.Time }

type lockName struct{ prefix, key string }

// belief is what one request assumes about its node. Its scripts check it.
type belief struct {
	*server.Facts
	known *primary // nil until the node has been surveyed
	met   Instant
	plan  server.Plan

	parent      string
	stamp       server.Time
	replicated  bool
	recheck     bool // the eviction policy is due for a check
	closed      bool // even to a lock with the shortest TTL
	opens       server.Time
	evictions   int64
	evictionsBy server.Time
}

// unsurveyed matches no server.
var unsurveyed = &server.Facts{History: "?"}

// believe returns what ops may assume now, and sets the closure of each acquire.
// It reports false if the node should be surveyed first.
func (ns *nodes) believe(t trip, ops []*Op, now Instant) (b belief, current bool) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n := ns.byName[t.node]
	if n == nil {
		return belief{Facts: unsurveyed, plan: server.Plan{Sent: now}}, false
	}
	p := n.primary
	record, stored := p.Record(), p.stored[t.prefix]
	b = belief{
		Facts: p.Facts(), known: p, met: n.met, plan: p.Plan(t.acks, t.class == probes, now),
		stamp: stored.held, replicated: p.Replicas() > 0, recheck: t.class >= checks || now-p.policyChecked > policyCheckEvery,
		parent: record.Parent, opens: p.Opens(now),
	}
	b.evictions, b.evictionsBy = p.Evictions()
	caller := server.Caller{Grace: t.grace, Acks: t.acks}
	closure := p.Closure(caller, now)
	b.closed = closure.Cause != 0
	for _, op := range ops {
		if op.Kind == Acquire {
			if op.TTL != caller.TTL {
				caller.TTL = op.TTL
				closure = p.Closure(caller, now)
			}
			op.closure = closure
		}
	}
	return b, stored.offered == record.Stamp && !p.Outdated(now)
}

// knows reports whether the client has met the server of f.
func (ns *nodes) knows(f *server.Facts) bool {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	return ns.findLocked(f) != nil
}

func (ns *nodes) findLocked(f *server.Facts) *primary {
	for _, n := range ns.byName {
		if n.primary.Is(f) {
			return n.primary
		}
	}
	return nil
}

// ledgers returns a ledger of each node, by the node's name.
func (ns *nodes) ledgers() map[string]string {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	ledgers := map[string]string{}
	for name, n := range ns.byName {
		ledgers[name] = n.ledger
	}
	return ledgers
}

// learn takes in a report from ledger on t's node. If that node is new, before
// names the one that had its locks, if any did. It returns the node's primary,
// and the record that the ledger should hold.
func (ns *nodes) learn(t trip, before, ledger string, r server.Report) (*primary, server.Record, server.Time) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n := ns.byName[t.node]
	if n == nil || !n.primary.Is(&r.Facts) {
		p := ns.findLocked(&r.Facts)
		if p == nil {
			r.SameAddress = n != nil && t.primary != nil
			earlier := cmp.Or(ns.withIDLocked(r.NodeID), n)
			if earlier == nil && before != "" {
				earlier = ns.byName[before]
			}
			p = ns.meetLocked(r, earlier)
		}
		n = ns.pointLocked(t.node, p, r.Received)
	}
	p := n.primary
	policy := p.Facts().Policy
	if p.Learn(r); p.Facts().Policy != policy {
		p.policyChanged = r.Received
	}
	n.ledger, n.heard, p.policyChecked = ledger, max(n.heard, r.Sent), max(p.policyChecked, r.Sent)
	return p, *p.Record(), p.Opens(r.Received)
}

// withIDLocked returns a node whose primary was the Cluster node with this id, if there is one.
func (ns *nodes) withIDLocked(id string) *node {
	for _, n := range ns.byName {
		if id != "" && n.primary.Facts().NodeID == id {
			return n
		}
	}
	return nil
}

// meetLocked makes the primary that gave r, and that may have had its locks from before.
func (ns *nodes) meetLocked(r server.Report, before *node) *primary {
	p := &primary{stored: map[string]stamps{}}
	if before == nil {
		p.Server = server.Meet(r, nil, ns.longest)
		return p
	}
	earlier := before.primary
	if p.Server = server.Meet(r, earlier.Server, ns.longest); p.Succeeds() {
		// Behind a wrapper thousands of slots have just changed hands, and need no survey each.
		for name, n := range ns.byName {
			if n.primary == earlier {
				ns.pointLocked(name, p, r.Received)
			}
		}
	}
	return p
}

func (ns *nodes) pointLocked(name string, p *primary, now Instant) *node {
	n := ns.byName[name]
	if n == nil {
		n = &node{}
		ns.byName[name] = n
	} else if n.primary != p {
		n.primary.left = now
	}
	n.primary, n.met = p, now
	return n
}

// adopt reports whether r is from a primary that is new to t's node, but well
// known by other nodes. If so, it is that node's primary from now on.
func (ns *nodes) adopt(t trip, r *server.Report) bool {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n, p := ns.byName[t.node], ns.findLocked(&r.Facts)
	if p == nil || n != nil && n.primary == p || p.Outdated(r.Received) || p.stored[t.prefix].offered != p.Record().Stamp {
		return false
	}
	ns.pointLocked(t.node, p, r.Received).heard = r.Sent
	return true
}

// noteStored records what became of an attempt to write p's record under prefix.
func (ns *nodes) noteStored(p *primary, prefix string, s stamps) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if s.offered >= p.stored[prefix].offered {
		p.stored[prefix] = s
	}
}

// confirmLocked records that r's scripts found its belief true.
func (ns *nodes) confirmLocked(r *request) {
	p, sent := r.known, r.plan.Sent
	p.Heard(sent)
	if n := ns.byName[r.node]; n.primary == p {
		n.heard = max(n.heard, sent)
	}
	if r.recheck {
		p.policyChecked = max(p.policyChecked, sent)
	}
	if r.longest > 0 && (r.longest >= ns.longest || sent > ns.longestEnds) {
		ns.longest, ns.longestEnds = r.longest, sent+r.longest
	}
}
