package store

import (
	"cmp"
	"sync"
	"time"

	"github.com/remutex/remutex/internal/server"
)

// policyCheckEvery bounds how long a changed eviction policy goes unnoticed.
const policyCheckEvery = time.Second

// maxRemembered bounds each table that has an entry for each prefix or slot in
// use. What falls out costs a survey when it is needed again.
const maxRemembered = 20_000

// remember sets an entry of such a table.
func remember[K comparable, V any](table map[K]V, key K, value V) {
	if _, has := table[key]; !has && len(table) >= maxRemembered {
		for other := range table {
			delete(table, other)
			break
		}
	}
	table[key] = value
}

// nodes is the client's memory of the deployment.
type nodes struct {
	mu     sync.Mutex // guards each node and primary too
	byName map[nodeName]*node
	can    server.Abilities
	// marks has the greatest seen in each ledger, on servers that hide their restarts.
	marks map[string]int64
	// active has the primaries that the watch must look after although no lock is held there.
	active map[*primary]struct{}

	// longest is the longest TTL that any ledger has lately reported.
	longest     time.Duration
	longestEnds Instant
}

// nodeName is a Cluster node's address, or a slot behind a wrapper or a proxy.
// Without slots it is a prefix: a proxy may send each ledger's scripts to another server.
type nodeName struct{ shard, prefix string }

// node is a place that requests go to. Another primary may come to answer there.
type node struct {
	primary *primary
	met     Instant // when it did
	heard   Instant // the latest request that found it there
	ledger  string  // one that was there, by which to tell its successor at another address
	// presumed says that it was given its primary because another prefix found that one.
	presumed bool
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

// assumptions is what one request assumes about its node. Its scripts check it.
type assumptions struct {
	*server.Facts
	known *primary // nil until the node has been surveyed
	met   Instant
	plan  server.Plan

	parent        string
	stamp         server.Time
	replicated    bool
	recheck       bool // the eviction policy is due for a check
	closed        bool // even to a lock with the shortest TTL
	ledgerClosure server.LedgerClosure
	dating        dating // zero unless the request follows a survey
	lacks         [server.Subscribe + 1]bool
}

// unsurveyed matches no server.
var unsurveyed = &server.Facts{History: "?"}

// assume returns what ops may assume now, and sets the closure of each acquire.
// It reports false if the node should be surveyed first.
func (ns *nodes) assume(t sendMode, ops []*Op, now Instant) (b assumptions, current bool) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	var lacks [len(b.lacks)]bool
	for c := range lacks {
		lacks[c] = ns.can.Lacks(server.Command(c), now)
	}
	n := ns.byName[t.nodeName()]
	if n == nil {
		return assumptions{Facts: unsurveyed, plan: server.Plan{Sent: now}, lacks: lacks}, false
	}
	p := n.primary
	record, stored := p.Record(), p.stored[t.prefix]
	b = assumptions{
		Facts: p.Facts(), known: p, met: n.met, plan: p.Plan(t.acks, t.class == probes, now), lacks: lacks,
		stamp: stored.held, replicated: p.Replicas() > 0, parent: record.Parent, ledgerClosure: p.LedgerClosure(t.grace, now),
		recheck: (t.class >= checks || now-p.policyChecked > policyCheckEvery) && p.Facts().Policy != server.UnknownPolicy,
	}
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

// dating says by when a ledger was lost, if it was found missing before the server was asked.
type dating struct{ asked, lostBy server.Time }

func (ns *nodes) date(p *primary, r *server.Report) dating {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	lostBy, asOf := p.LostBy(cmp.Or(r.Born, r.Now))
	return dating{min(r.Now, asOf), lostBy}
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

// others returns a ledger on each primary but that of the node called name, by the name of its node.
func (ns *nodes) others(name nodeName) map[nodeName]string {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	ledgers, listed := map[nodeName]string{}, map[*primary]bool{}
	for other, n := range ns.byName {
		if other != name && (other.shard != "" || !listed[n.primary]) {
			ledgers[other], listed[n.primary] = n.ledger, true
		}
	}
	return ledgers
}

// learn takes in a report from ledger on t's node. If that node is new, before
// names the one that had its locks, if any did. It returns the node's primary,
// and the record that the ledger should hold.
func (ns *nodes) learn(t sendMode, before *nodeName, ledger string, r server.Report) (*primary, server.Record, server.Time) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n := ns.byName[t.nodeName()]
	if n == nil || !n.primary.Is(&r.Facts) {
		p := ns.findLocked(&r.Facts)
		// Without run ids, only their addresses tell the nodes of a Cluster apart.
		if p == nil || r.Run == "" && t.primary != nil {
			r.SameAddress = n != nil && t.primary != nil
			earlier := cmp.Or(ns.withIDLocked(r.NodeID), n)
			if earlier == nil && before != nil {
				earlier = ns.byName[*before]
			}
			p = ns.meetLocked(r, earlier)
		}
		n = ns.pointLocked(t.nodeName(), p, r.Received)
	}
	n.presumed = false
	p := n.primary
	policy := p.Facts().Policy
	if p.Learn(r); p.Facts().Policy != policy {
		p.policyChanged = r.Received
	}
	n.ledger, n.heard, p.policyChecked = ledger, max(n.heard, r.Sent), max(p.policyChecked, r.Sent)
	return p, *p.Record(), p.LedgerClosure(t.grace, r.Received).Opens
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
		p.Server = server.Meet(r, nil, ns.longest, &ns.can)
		return p
	}
	earlier, presumed := before.primary, before.presumed
	p.Server = server.Meet(r, earlier.Server, ns.longest, &ns.can)
	// Thousands of slots may have changed hands, and need no survey each. All prefixes
	// always have: one that is idle must not vouch for the earlier server if that comes back.
	// But a prefix that turns out to have stayed must not pull the others back, for ever in turn.
	for name, n := range ns.byName {
		if n.primary == earlier && (p.Succeeds() || name.shard == "" && r.Run != earlier.Facts().Run && !presumed) {
			ns.pointLocked(name, p, r.Received).presumed = true
		}
	}
	return p
}

func (ns *nodes) pointLocked(name nodeName, p *primary, now Instant) *node {
	n := ns.byName[name]
	if n == nil {
		n = &node{}
		remember(ns.byName, name, n)
	} else if n.primary != p {
		n.primary.left = now
	}
	n.primary, n.met = p, now
	return n
}

// adopt reports whether r is from a primary that is new to t's node, but well
// known by other nodes. If so, it is that node's primary from now on.
func (ns *nodes) adopt(t sendMode, r *server.Report) bool {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n, p := ns.byName[t.nodeName()], ns.findLocked(&r.Facts)
	if p == nil || n != nil && n.primary == p || p.Outdated(r.Received) || p.stored[t.prefix].offered != p.Record().Stamp {
		return false
	}
	ns.pointLocked(t.nodeName(), p, r.Received).heard = r.Sent
	return true
}

// noteStored records what became of an attempt to write p's record under prefix.
func (ns *nodes) noteStored(p *primary, prefix string, s stamps) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if s.offered >= p.stored[prefix].offered {
		remember(p.stored, prefix, s)
	}
}

// confirmLocked records that r's scripts found its assumptions true.
func (ns *nodes) confirmLocked(r *request) {
	p, sent := r.known, r.plan.Sent
	p.Heard(sent)
	if n := ns.byName[r.nodeName()]; n != nil && n.primary == p {
		n.heard = max(n.heard, sent)
	}
	if r.recheck {
		p.policyChecked = max(p.policyChecked, sent)
	}
	if r.longest > 0 && (r.longest >= ns.longest || sent > ns.longestEnds) {
		ns.longest, ns.longestEnds = r.longest, sent+r.longest
	}
}
