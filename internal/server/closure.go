package server

import (
	"fmt"
	"time"
)

const (
	// ReclaimTime is how long holders have to put their locks back on a server
	// that may have lost them. lua/lib/ledger.lua has the same for an evicted ledger.
	ReclaimTime = 2 * time.Second
	// PromotionTime outlasts every short lease of the old primary, even one that
	// it granted as late as it could.
	PromotionTime = ShortLease + overlapTime
	// overlapTime is how long a primary may go on after its replica was promoted.
	overlapTime = 4 * time.Second
	// othersTTL is the most that a client waits for a TTL other than its own. lua/lib/ledger.lua has it too.
	othersTTL = 30 * time.Second
	// pauseTime is how long a primary grants nothing after it loses a replica, in
	// case that one was promoted. Holders may have moved there, and their locks
	// here expire. See also [Plan.Expiry].
	pauseTime = 3500 * time.Millisecond
	// askAgain is the length given to a closure whose end is not known.
	askAgain = 200 * time.Millisecond
)

// The values of a [Caller] that leave the choice to this package.
const (
	AutoAcks  = -1
	AutoGrace = -1
)

// Caller is the settings of a lock that decide how long it waits.
type Caller struct {
	TTL   time.Duration
	Grace time.Duration
	Acks  int
}

// byDefault has the default settings and the shortest TTL.
var byDefault = Caller{Grace: AutoGrace, Acks: AutoAcks}

// Cause is why a server is closed.
type Cause uint8

// The causes. Those from Evicted on are found by the scripts, and Restarted may be.
const (
	Started Cause = iota + 1
	Restarted
	Grace
	Promoted
	ReplicaLags
	Unconfirmed
	Idle
	Evicted
	NewLedger
	LostGrants
	ClosedByOther
)

var explanations = [...]string{
	Started:   "it started a moment ago, and holders from before a restart must be able to reclaim their locks (WithRestartGrace sets this wait)",
	Restarted: "it lost its locks in a restart or a switch of servers, and their leases must run out (the wait is a TTL; WithRestartGrace replaces it)",
	Grace:     "it has not been up for the time that WithRestartGrace asks for",
	Promoted:  "it was promoted from a replica, and leases that it never received must run out (no setting shortens this wait)",
	ReplicaLags: "a replica stopped keeping up and may have been promoted " +
		"(with WithReplicaAcks, a fixed number of acknowledgements decides instead)",
	Unconfirmed: "a replica is missing or lags, and too few Sentinels confirm that this server is still the primary " +
		"(with WithReplicaAcks, a fixed number of acknowledgements decides instead)",
	Idle: "it may have been frozen and replaced, which without WAIT only a second request can tell (allow WAIT to avoid this wait)",
	NewLedger: "its ledger is new, which is all that would show a restart here, and holders must be able to reclaim their locks " +
		"(WithRestartGrace sets this wait)",
	LostGrants: "it has forgotten locks that it granted, in a restart, a failover or a flush, and their leases must run out " +
		"(the wait is a TTL; WithRestartGrace replaces it)",
	Evicted: "it may have evicted locks, and their holders must be able to reclaim them " +
		"(a maxmemory-policy other than allkeys-* avoids this wait)",
	ClosedByOther: "another client found that it may have lost locks (that client's WithTTL sets this wait)",
}

// Closure is a time in which a server grants no lock. The zero Closure is none.
type Closure struct {
	Cause Cause
	Left  time.Duration
}

// Why explains the cause, and names the setting that governs it.
func (c Closure) Why() string { return explanations[c.Cause] }

// Routine reports a moment's wait that is no sign of a fault.
func (c Closure) Routine() bool { return c.Cause == Started || c.Cause == NewLedger || c.Cause == Idle }

func (c Closure) Error() string {
	if c.Cause == Unconfirmed {
		return "the server grants no lock until that changes: " + c.Why()
	}
	return fmt.Sprintf("the server grants no lock for another %v: %s", c.Left.Round(time.Millisecond), c.Why())
}

// Closure returns the longest closure that keeps c from being granted a lock now.
func (s *Server) Closure(c Caller, now Instant) Closure {
	if s.facts.Source == Embedded {
		return Closure{}
	}
	if opens, cause := s.opens(c); opens > s.clock(now) {
		return Closure{cause, opens.sub(s.clock(now))}
	}
	// A Sentinel that has promoted a replica names the old primary until it sees that it worked.
	trusted := now + s.record.LagBegan.add(sentinelDelay).sub(s.clock(now))
	doubted := s.Lagging(now) && !s.inOfficeAt(max(now-pauseTime, trusted), now) || s.record.Unvouched && s.underSentinels(now)
	if c.Acks == AutoAcks && doubted {
		return Closure{Unconfirmed, askAgain}
	}
	return Closure{}
}

// AfterLostGrants returns for how long a ledger that has forgotten grants is closed
// to everybody, given the longest TTL in use. A caller also waits for its own TTL.
func AfterLostGrants(longest time.Duration) time.Duration {
	return max(ReclaimTime, min(longest, othersTTL))
}

// LedgerClosure is what a client tells the ledgers about closures. A time that has passed is zero.
type LedgerClosure struct {
	// Opens is when the server opens for a client with default settings and the
	// shortest TTL. Ledgers show that to clients that have not read the record.
	Opens Time
	// Weighed is the latest such time on record, up to which this client may ignore a ledger.
	// It lies after Opens once an earlier date has been found for the event. It must not be
	// written in its place, or it would close the server to those who know only the earlier date.
	Weighed Time
	// Forgot is when the server lost its locks, while a ledger may yet show that a longer TTL was in use
	// than the record does. With slots, each ledger knows only the TTLs of its own.
	Forgot Time
}

// LedgerClosure returns the one that applies now to a caller with this grace.
func (s *Server) LedgerClosure(grace time.Duration, now Instant) (c LedgerClosure) {
	r, clock := &s.record, s.clock(now)
	if r.Closed > clock {
		c.Weighed = r.Closed
		if opens, _ := s.opens(byDefault); opens > clock {
			c.Opens = min(opens, r.Closed)
		}
	}
	if grace == AutoGrace && r.Forgot != 0 && clock.sub(r.Forgot) < othersTTL {
		c.Forgot = r.Forgot
	}
	return c
}

func (s *Server) opens(c Caller) (opens Time, cause Cause) {
	r := &s.record
	closeUntil := func(t Time, why Cause) {
		if t > opens {
			opens, cause = t, why
		}
	}
	forgot, longest := max(r.Forgot, r.Switched), time.Duration(r.LongestMS)*time.Millisecond
	switch {
	case c.Grace == 0:
	case c.Grace != AutoGrace:
		closeUntil(max(r.Boot, forgot).add(c.Grace), Grace)
	default:
		if forgot != 0 {
			closeUntil(forgot.add(max(c.TTL, min(longest, othersTTL))), Restarted)
		}
		// An empty server cannot show that it has restarted, so any young one may have.
		// And one may take longer to load its data than its closure lasts, so holders get their time from when a client first reaches it.
		if !r.Settled && (forgot != 0 || r.Seen.sub(r.Boot) < max(c.TTL, othersTTL)) {
			closeUntil(r.Seen.add(ReclaimTime), Started)
		}
	}
	if !r.Settled && r.Parent != "" {
		closeUntil(r.Seen.add(PromotionTime), Promoted)
	}
	if r.LagBegan != 0 && c.Acks == AutoAcks && !s.facts.Cluster {
		closeUntil(r.LagBegan.add(pauseTime), ReplicaLags)
	}
	return opens, cause
}

// settles is when the closures that count from the first sight of the server end.
func (r *Record) settles() Time {
	if r.Parent != "" {
		return r.Seen.add(PromotionTime)
	}
	return r.Seen.add(ReclaimTime)
}

// followClosure notes the end of the first closure, and keeps a clock that was
// set back by an hour from closing the server for that hour.
func (s *Server) followClosure(now Time) {
	r := &s.record
	r.Boot, r.Seen, r.Forgot, r.LagBegan = min(r.Boot, now), min(r.Seen, now), min(r.Forgot, now), min(r.LagBegan, now)
	r.Switched = min(r.Switched, now)
	r.Settled = r.Settled || now >= r.settles()
	r.Closed = min(r.Closed, now.add(othersTTL))
	if opens, _ := s.opens(byDefault); opens > now {
		r.Closed = max(r.Closed, opens)
	}
}
