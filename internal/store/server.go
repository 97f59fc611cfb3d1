package store

import (
	"errors"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// policyCheckEvery bounds how long a changed eviction policy goes unnoticed.
	policyCheckEvery = time.Second
	// settleTime covers a manual failover, in which the old primary loses its
	// replica but takes writes until Sentinel has sent the clients away.
	settleTime = 3 * time.Second
	// longAgo is before any lease. A promoted replica counts as started then, so
	// that its own recent start is not taken for a restart that lost the locks.
	longAgo = 10 * 365 * 24 * time.Hour
	// none stands in the script's arguments for a fact that INFO did not give.
	none = "-"
)

// facts is what INFO said of one run of one server. It never changes: every
// call checks it, and a call that finds it wrong brings back a new INFO.
type facts struct {
	run        string
	history    string // the replication id
	parent     string // the history that it was a replica of, if it was promoted
	replicated bool
	standalone bool
	policy     string  // the eviction policy, or "" for none
	boot       Instant // no earlier than the server's start; long ago if it was promoted
	met        Instant // when this client first reached this run
}

// unsurveyed matches no server, so the first call to a node asks for INFO.
var unsurveyed = &facts{run: none, history: "?"}

// node is one primary as this client addresses it. Another server may come to
// answer there.
type node struct {
	facts         *facts
	heard         Instant // the latest request that found facts true
	policyChecked Instant
	// After the node has lost its locks, an acquire waits for two TTLs to pass:
	// its own, counted from forgot (see holdBack), and the longest lately in use,
	// which runs out at graceEnds and is told to other clients through the ledger.
	forgot, graceEnds Instant
	settles           Instant // settleTime after its latest sign of a failover
}

// servers is the client's memory of the deployment, which is what remains when
// Redis has forgotten.
type servers struct {
	mu         sync.Mutex
	nodes      map[string]*node
	firstHeard Instant
	// longest is the longest TTL that any node has lately reported.
	longest     time.Duration
	longestEnds Instant
}

// belief is what one request assumes about its node.
type belief struct {
	*facts
	recheck   bool          // the eviction policy is due for a check
	heardOf   time.Duration // the longest TTL lately in use
	forgot    Instant
	closeFor  time.Duration // how long nothing may be granted
	unsettled bool          // a failover may be under way
}

func (s *servers) believe(name string, acks int, now Instant) belief {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.nodes[name]
	if n == nil {
		if s.nodes == nil {
			s.nodes = map[string]*node{}
		}
		n = &node{facts: unsurveyed}
		s.nodes[name] = n
	}
	b := belief{facts: n.facts, heardOf: s.longest, forgot: n.forgot, recheck: now-n.policyChecked > policyCheckEvery}
	b.closeFor = max(0, n.graceEnds-now)
	if acks == AutoAcks && now < n.settles {
		b.unsettled = true
		b.closeFor = max(b.closeFor, n.settles-now)
	}
	return b
}

// confirm records that r checked its belief and found it true.
func (s *servers) confirm(r *request, longest time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, b, sent := s.nodes[r.node], r.belief, r.sent
	if n.facts != b.facts {
		return
	}
	n.heard = sent
	if b.recheck {
		n.policyChecked = sent
	}
	if longest >= s.longest || sent > s.longestEnds {
		s.longest, s.longestEnds = longest, sent+longest
	}
}

// learn replaces the facts that r assumed with what info says, and decides
// whether locks may have been forgotten on the way.
func (s *servers) learn(r *request, info string, now Instant) *facts {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, old := s.nodes[r.node], r.facts
	if n.facts != old {
		return n.facts // another call has learnt it first
	}
	f := parseFacts(info, now)
	lastHeard := n.heard
	if old == unsurveyed {
		// A restarted or promoted server may have an address of its own.
		lastHeard = s.firstHeard
		for _, other := range s.nodes {
			if f.parent != "" && other.facts.history == f.parent {
				old = other.facts
			}
		}
	}
	switch {
	case f.run == old.run && old != unsurveyed:
		f.met = old.met // the same run, with other replicas or another policy
	case f.run == none || lastHeard == 0:
		// There is nothing to compare.
	case f.boot > lastHeard:
		// It has restarted.
		n.forgot, n.graceEnds = f.boot, max(n.graceEnds, f.boot+s.longest)
	case old.standalone && f.history != old.history && f.parent != old.history:
		// Neither a restart nor a promoted replica: it has none of the locks.
		n.forgot, n.graceEnds = now, now+s.longest
	}
	if old.replicated && (!f.replicated || f.run != old.run) {
		n.settles = now + settleTime
	}
	if s.firstHeard == 0 {
		s.firstHeard = r.sent
	}
	n.facts, n.heard, n.policyChecked = f, r.sent, r.sent
	return f
}

func parseFacts(info string, now Instant) *facts {
	f := &facts{run: field(info, "run_id"), history: field(info, "master_replid"), boot: now, met: now}
	if f.run == "" || f.history == "" {
		f.run, f.history = none, none
		if !isEmbedded(info) {
			f.policy = "unknown" // guard the leases rather than hope
		}
		return f
	}
	f.replicated = strings.Contains(info, "state=online")
	f.standalone = field(info, "cluster_enabled") == "0"
	if policy := field(info, "maxmemory_policy"); policy != "noeviction" {
		f.policy = policy
	}
	// From Redis 7 on, a primary that loads its own snapshot has a second id too.
	if parent := field(info, "master_replid2"); strings.Trim(parent, "0") != "" && field(info, "total_net_repl_input_bytes") != "0" {
		f.parent, f.boot = parent, now-longAgo
		return f
	}
	// The uptime is a difference of whole seconds: the start may lie anywhere
	// in its second.
	seconds, _ := strconv.ParseInt(field(info, "uptime_in_seconds"), 10, 64)
	micros, _ := strconv.ParseInt(field(info, "server_time_usec"), 10, 64)
	f.boot = now - max(0, time.Duration((seconds-1)*1e6+micros%1e6)*time.Microsecond)
	return f
}

// survey takes in the INFO that a call brought back, and says what is missing.
func (s *Store) survey(r *request, info string) {
	f := s.servers.learn(r, info, s.Now())
	switch {
	case f.run == none && !isEmbedded(info):
		reason, _, _ := strings.Cut(info, "\r")
		s.warnOnce("remutex: INFO is not available, so locks are not protected against a restart, "+
			"allkeys eviction or, without WithReplicaAcks, a failover", errors.New(reason))
	case strings.HasPrefix(f.policy, "allkeys"):
		s.warnOnce("remutex: the server may evict any key, so a lock may have to wait one TTL after an eviction",
			errors.New("maxmemory-policy is "+f.policy))
	}
}

// isEmbedded recognises miniredis, which answers INFO but is no server that
// could restart, fail over or evict.
func isEmbedded(info string) bool { return strings.HasPrefix(info, "# Clients") }

func field(info, name string) string {
	_, rest, _ := strings.Cut(info, "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}
