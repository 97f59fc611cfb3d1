// Package server decides what may have happened to a Redis primary, and what
// follows for its locks. It does no I/O and reads no clock: the store tells it
// what Redis said, and when.
//
// Three rules keep a lock from having two holders when Redis forgets it:
//
//  1. Holders watch. The store checks each server on which it holds a lock, and
//     after a change renews every lock there, which puts it back.
//  2. A server that may have forgotten locks is closed: it grants none for a
//     while. The first client to notice writes a [Record] on the server, so that
//     all clients wait for the same moment. See record.go, merge.go and closure.go.
//  3. A write that some replica may lack counts as a short lease, which the
//     closure after a promotion outlasts. See replicas.go and sentinels.go.
//
// Hosted servers and proxies refuse commands, and leave facts out of INFO. What
// one refuses is in abilities.go, and what follows from that in gaps.go.
package server

import (
	"cmp"
	"time"
)

// Instant is a time on the client's monotonic clock. Zero means none.
type Instant = time.Duration

// Time is a time on the server's clock, in microseconds. Zero means none.
type Time int64

func (t Time) add(d time.Duration) Time { return t + Time(d.Microseconds()) }
func (t Time) sub(u Time) time.Duration { return time.Duration(t-u) * time.Microsecond }

// Report is one reading of a server and of one of its ledgers.
type Report struct {
	Facts
	Now Time
	// Sentinels is how many connections listen to the Sentinels' channel, if the server says.
	Sentinels int
	// Record is what the ledger held, perhaps about an earlier server; zero if nothing.
	Record Record
	// GrantRun is the run in which the ledger last saw a grant, and GrantedAt when.
	GrantRun  string
	GrantedAt Time
	// Longest is the longest TTL that the ledger shows to have been in use.
	Longest time.Duration
	// Born is a time since which the ledger has existed, or zero.
	Born Time
	// Settled says that some client has seen this server outlive its first
	// closure, although the ledger has lost the record of it.
	Settled bool

	// SameAddress says that the earlier server of [Meet] is known to have had this one's address.
	SameAddress bool

	Sent, Received Instant
}

// OnRecord reports whether the ledger's record is about this server.
func (r *Report) OnRecord() bool { return r.Record.describes(&r.Facts) }

// DeduceParent finds a promotion on a server that has no replication id to show
// one. A ledger from another run came from a replica's primary or from disk, and
// unless it can only have been the disk, the server counts as promoted too.
func (r *Report) DeduceParent() {
	old := &r.Record
	earlier := cmp.Or(old.Run, r.GrantRun, r.Run)
	switch {
	case r.Run == "" || r.History != "":
	case earlier == r.Run:
		r.Parent = old.Parent
	case old.Replicas > 0 || r.Followers < 0 || r.HidesRestarts() || r.Boot < max(old.Stamp, r.GrantedAt):
		r.Parent = earlier
	}
}

// Server is one client's knowledge of one primary, from its start or promotion
// to its end or demotion. It is not safe for concurrent use.
type Server struct {
	facts *Facts // replaced, never changed
	can   *Abilities
	// record stays with this client if the server has no run id to file it under.
	record Record

	// The latest report, which also ties the server's clock to the client's.
	now            Time
	sent, received Instant
	// heard is when the latest request was sent that this server answered.
	heard Instant

	succeeds bool
	// The server had evicted so many keys by then.
	evictions   int64
	evictionsBy Time

	replicas  replicaState
	sentinels sentinelState
}

// Meet starts the knowledge of the server that gave r. earlier is the server
// that had these locks before it, if the client knew one, and longest the
// longest TTL that the client has lately heard of. Call Learn next.
func Meet(r Report, earlier *Server, longest time.Duration, can *Abilities) *Server {
	s := &Server{facts: &r.Facts, can: can}
	if r.Run == "" {
		return s
	}
	if s.record = r.Record; !r.OnRecord() {
		s.record = firstRecord(r)
	}
	if earlier == nil || earlier.facts.Run == "" {
		return s
	}
	promoted := r.Promoted() && r.Parent == earlier.facts.History
	heard := r.Now.add(earlier.heard - r.Received)
	// A Cluster node keeps its id through a restart. With another, it is a new node that has been given a slot.
	sameNode := r.SameAddress || r.NodeID == earlier.facts.NodeID || r.NodeID == "" || earlier.facts.NodeID == ""
	restarted := r.Run != earlier.facts.Run && (!r.Promoted() || r.History == "") && r.Boot > heard && sameNode
	if s.succeeds = promoted || restarted; s.succeeds {
		// No replica of this server can have been promoted before that moment either.
		s.sentinels.inOffice, s.sentinels.withoutHellos = earlier.sentinels.inOffice, earlier.sentinels.inOffice
	}
	before := s.record
	switch {
	case restarted:
		s.record.forget(longest)
	case promoted || r.Promoted() && s.record.Inherited, r.Cluster:
		// It has the data, through any number of failovers. In a Cluster, a slot has moved.
	case r.Now.sub(heard) < max(longest, othersTTL), s.record.Seen > heard && !s.record.Inherited:
		s.record.switchTo(heard, r.Now, longest)
	}
	s.record.stampIfChanged(before, r.Now)
	return s
}

// Is reports whether f describes this server, and not its successor.
func (s *Server) Is(f *Facts) bool {
	return f.Run == "" && s.facts.Run == "" || s.record.describes(f)
}

// Learn takes in a report of this server. The ledger that it came from is up to
// date if it holds [Server.Record] afterwards.
func (s *Server) Learn(r Report) {
	if r.Run != "" {
		s.merge(&r)
	}
	before, latest := s.record, r.Sent >= s.sent // or else a later report has overtaken it
	if latest {
		s.facts, s.now, s.sent, s.received = &r.Facts, r.Now, r.Sent, r.Received
		s.Heard(r.Sent)
		s.followSentinels(r)
		s.followReplicas(r)
		s.followEvictions(r)
	}
	if r.Run == "" {
		s.record.Boot, s.record.Seen = s.facts.Boot, s.facts.Boot
		return
	}
	if latest {
		s.followClosure(r.Now)
		s.record.stampIfChanged(before, r.Now)
	}
	if s.record != r.Record && s.record.Stamp <= r.Record.Stamp {
		s.record.Stamp = r.Record.Stamp + 1 // or other clients would not see that it has changed
	}
}

// Succeeds reports that the server has taken over all that the earlier one of Meet had.
func (s *Server) Succeeds() bool { return s.succeeds }

// LostBy dates a ledger that was found missing before asOf: if it
// ever held a lock, it was gone by then. Zero says that it cannot have been lost.
// born is that of the ledger that keeps the record, and stands for all the others
// where the server does not say what it has lost.
func (s *Server) LostBy(born Time) (by, asOf Time) {
	switch f := s.facts; {
	case !f.EvictsAnyKey():
	case f.Evictions > 0:
		by = s.evictionsBy
	case f.Evictions < 0 && f.Policy != UnknownPolicy:
		by = s.now
	}
	if s.facts.NeedsBorn() {
		by = max(by, born)
	}
	return by, s.now
}

// NeedsBorn reports whether [Server.LostBy] uses its argument.
func (f *Facts) NeedsBorn() bool { return f.HidesRestarts() || f.HidesEvictions() }

// followEvictions lets a Cluster node wait once for all its slots. A single server
// keeps the count off its record, each change of which makes all clients survey it.
func (s *Server) followEvictions(rep Report) {
	if !rep.EvictsAnyKey() || rep.Evictions < 0 {
		return
	}
	if s.evictions != rep.Evictions {
		s.evictions, s.evictionsBy = rep.Evictions, rep.Now
	}
	if r := &s.record; rep.Cluster {
		if r.Evictions == s.evictions {
			s.evictionsBy = earliest(s.evictionsBy, r.EvictionsBy)
		}
		r.Evictions, r.EvictionsBy = s.evictions, s.evictionsBy
	}
}

// Heard records that the server answered a request that was sent at sent.
func (s *Server) Heard(sent Instant) { s.heard = max(s.heard, sent) }

// LastHeard returns the latest time given to Heard.
func (s *Server) LastHeard() Instant { return s.heard }

// Surveyed returns when the latest report was asked for.
func (s *Server) Surveyed() Instant { return s.sent }

// Facts returns what the latest report said. The caller must not change it.
func (s *Server) Facts() *Facts { return s.facts }

// Record returns what the server's ledgers should hold.
func (s *Server) Record() *Record { return &s.record }

// Outdated reports that no request may rely on this knowledge until there is a new report.
func (s *Server) Outdated(now Instant) bool {
	// A holder may have prolonged the closure. And what this client has found out must go on record.
	return s.facts.Run != "" && !s.record.Settled && s.clock(now) >= s.record.settles() ||
		s.replicas.unrecorded || s.replicaHasLeft(now) || s.heardNews(now) ||
		now-s.sent >= askAgainAfter && s.isLimited()
}

// Uptime returns for how long the server's process has run, at least; zero if that is not known.
func (s *Server) Uptime(now Instant) time.Duration {
	if s.record.Boot == 0 {
		return 0
	}
	return s.clock(now).sub(s.record.Boot)
}

// clock returns a time that the server's clock has reached by now.
func (s *Server) clock(now Instant) Time { return s.now.add(now - s.received) }
