package server

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	// ShortLease is the most that a grant or renewal counts for if a replica may lack it.
	ShortLease = 8 * time.Second
	// AckTimeout is the longest wait for replicas. One that takes longer lags.
	AckTimeout = 500 * time.Millisecond
	// replicaMemory is how long a replica that has left could still be promoted,
	// under the default settings of Sentinel and Cluster.
	replicaMemory = 5 * time.Minute
	// lagMemory is how long replicas must keep up before their next lag is a new
	// event, so that one which comes and goes causes a single pause.
	lagMemory = time.Minute
	// missMemory is how long a missed acknowledgement stops the client from waiting for more.
	missMemory = 10 * time.Second
	// awakeFor is how long a Cluster primary is taken at its word after it was seen running.
	awakeFor = 2 * time.Second
	// wakeTime is longer than one that was frozen takes to read that it has been replaced.
	wakeTime     = 25 * time.Millisecond
	maxAddresses = 16
)

// replicaState is what this client has seen of the replicas by waiting for them.
// Each Instant is when a request was sent.
type replicaState struct {
	acked     Instant // the latest that all acknowledged
	missed    Instant // the latest that they did not, within AckTimeout
	firstMiss Instant // the first since acked that they did not, however briefly it waited
	awake     Instant // the latest that showed that the server had not been frozen and replaced
	woken     Instant // without WAIT: the first answer since the server was last silent or left alone

	unrecorded bool // the record does not show the lag yet
}

// Replicas returns how many replicas could be promoted, attached or not.
func (s *Server) Replicas() int {
	// Without a run id no promotion is seen, so it would gain nothing to assume one.
	untold := s.facts.Followers < 0 && s.facts.Run != ""
	if untold || s.record.Sentinels > 0 && s.now.sub(s.record.Boot) < replicaMemory { // after a restart they have yet to come back
		return max(1, s.record.Replicas)
	}
	return s.record.Replicas
}

// Unwaitable reports that there may be a replica, and no way to wait for it.
func (s *Server) Unwaitable(now Instant) bool {
	return s.Replicas() > 0 && (s.facts.Followers < 0 || s.can.Lacks(Wait, now))
}

// Lagging reports whether a replica that could be promoted is not known to keep up.
func (s *Server) Lagging(now Instant) bool {
	r := &s.replicas
	return s.Unwaitable(now) || len(s.facts.Replicas) < s.Replicas() || s.facts.Behind && r.acked < s.sent ||
		s.Replicas() > 0 && r.missed > r.acked && now-r.missed < missMemory
}

// LongLagging reports a lag that has outlasted its pause.
func (s *Server) LongLagging(now Instant) bool {
	return s.Unwaitable(now) || s.Lagging(now) && s.record.LagBegan != 0 && s.clock(now).sub(s.record.LagBegan) >= pauseTime
}

// InDoubt reports whether it is worth asking the replicas again, although no lock needs it.
func (s *Server) InDoubt(now Instant) bool {
	r := &s.replicas
	heardOfLag := s.record.LagBegan != 0 && (r.acked == 0 || s.clock(r.acked) < s.record.LagSeen)
	return s.Lagging(now) || s.Replicas() > 0 && (r.firstMiss != 0 || heardOfLag)
}

// Acknowledged returns a time before which all replicas have every write that had been answered.
func (s *Server) Acknowledged() Instant { return s.replicas.acked }

func (s *Server) followReplicas(rep Report) {
	r, attached := &s.record, len(rep.Replicas)
	if rep.Syncs != r.Syncs {
		// More have attached than are new. One may have come and gone while nobody looked.
		if rep.Syncs-r.Syncs > int64(max(0, attached-r.Replicas)) && rep.HadReplica {
			r.Replicas, r.Unvouched = max(r.Replicas, 1), r.Unvouched || rep.Sentinels > 0 && r.LagBegan == 0 && attached > 0
		}
		r.Syncs, r.FewerSince = rep.Syncs, 0
	}
	switch {
	case attached >= r.Replicas:
		r.Replicas, r.FewerSince = attached, 0
	case r.FewerSince == 0:
		r.FewerSince = rep.Now
	case s.replicaHasLeft(rep.Received):
		r.Replicas, r.FewerSince, r.ReplicaLeft = attached, 0, rep.Now
	}
	r.Addresses = withAddresses(r.Addresses, rep.Replicas)

	// A client that can never wait gives each lock the longer expiry, and so needs no pause.
	lagging := s.Lagging(rep.Received) && !s.Unwaitable(rep.Received)
	switch {
	case lagging && r.LagBegan == 0:
		r.LagBegan, r.LagSeen = rep.Now, rep.Now
		if miss := s.replicas.firstMiss; miss != 0 && rep.Received-miss < pauseTime {
			r.LagBegan = rep.Now.add(miss - rep.Sent)
		}
	case lagging && rep.Now.sub(r.LagSeen) > lagMemory/4:
		r.LagSeen = rep.Now
	case !lagging && (s.Replicas() == 0 || rep.Now.sub(r.LagSeen) > lagMemory && s.replicas.firstMiss == 0 && rep.Silence <= 2*time.Second):
		r.LagBegan, r.LagSeen = 0, 0
	}
	s.replicas.unrecorded = false
	s.recordVouching(rep)
}

// replicaHasLeft reports that one has been missing for too long to be promoted.
// Without the Sentinels' word, it is this server that may be cut off.
func (s *Server) replicaHasLeft(now Instant) bool {
	return s.record.FewerSince != 0 && s.clock(now).sub(s.record.FewerSince) >= replicaMemory && s.sentinelsAgree(now)
}

// withAddresses adds to a list of addresses, and drops the oldest from a long one.
func withAddresses(list string, more []string) string {
	known := strings.Fields(list)
	for _, address := range more {
		if !slices.Contains(known, address) {
			known = append(known, address)
		}
	}
	return strings.Join(known[max(0, len(known)-max(maxAddresses, len(more))):], " ")
}

// Plan is how one request treats the replicas.
type Plan struct {
	Sent Instant
	// Wait is how many replicas the request waits for.
	Wait int
	// Replicas is how many must have a write for it to count in full.
	Replicas int

	fixed      bool // the user chose Replicas
	unwaitable bool
	deaf       bool
	lagging    bool // the record shows that replicas lag, or lately did
	cluster    bool
}

// Plan prepares a request that is sent now. A probe waits for all replicas, to
// learn whether they keep up.
func (s *Server) Plan(acks int, probe bool, now Instant) Plan {
	if acks != AutoAcks {
		return Plan{Sent: now, Wait: acks, Replicas: acks, fixed: true}
	}
	p := Plan{Sent: now, Wait: s.Replicas(), Replicas: s.Replicas(), lagging: s.record.LagBegan != 0, cluster: s.facts.Cluster}
	if s.Unwaitable(now) {
		p.Wait, p.unwaitable, p.lagging = 0, true, true
		return p
	}
	switch p.deaf = s.Deaf(now); {
	case probe || !s.Lagging(now):
	case p.deaf:
		p.Wait = min(1, s.facts.Online)
	case p.cluster && now-s.replicas.awake > awakeFor:
		// A Cluster primary that was frozen and replaced takes writes when it wakes. Only WAIT fails.
	default:
		p.Wait = 0
	}
	return p
}

// CountsUnacknowledged reports whether a renewal is worth something although no replica has it.
func (p Plan) CountsUnacknowledged() bool { return !p.fixed && !p.deaf }

// Expiry returns how long Redis should keep a lock with this TTL. If a lagging
// replica is promoted, a holder may move there while this server still grants
// locks. Its lock must not expire here until that has stopped.
func (p Plan) Expiry(ttl time.Duration) time.Duration {
	if p.lagging && !p.cluster {
		return max(ttl, min(ttl, ShortLease)+overlapTime)
	}
	return ttl
}

// Trust is what the grants and renewals of one request are worth.
type Trust struct {
	// Limit is the longest lease that they give, counted from Plan.Sent; zero if there is none.
	Limit time.Duration
	// Why they do not count at all, if they don't.
	GrantErr, RenewalErr error
}

// Judge takes the outcome of a request that wrote something: acked replicas had
// it in time. patient says that it waited for as long as any request does.
func (s *Server) Judge(p Plan, acked int, patient bool, now Instant) Trust {
	r := &s.replicas
	if p.Replicas > 0 && acked >= s.Replicas() {
		if r.acked = max(r.acked, p.Sent); r.firstMiss < r.acked {
			r.firstMiss = 0
		}
		r.awake = max(r.awake, p.Sent)
		s.sentinels.confirm(p.Sent)
	}
	switch {
	case acked >= p.Replicas:
		return Trust{}
	case p.fixed, s.Deaf(now) && acked == 0 && s.facts.Online > 0 && !p.unwaitable:
		err := fmt.Errorf("%d of %d replicas acknowledged the lease in time", acked, p.Wait)
		return Trust{GrantErr: err, RenewalErr: err}
	}

	if p.Wait == p.Replicas && p.Sent > r.acked {
		// A WAIT also runs out if the server itself stalls, so it takes a second one to be sure.
		waited := max(p.Sent, now-AckTimeout)
		if patient && r.firstMiss != 0 && p.Sent > r.firstMiss {
			r.missed = max(r.missed, waited)
			r.unrecorded = r.unrecorded || s.record.LagBegan == 0
		}
		if r.firstMiss == 0 {
			r.firstMiss = waited
		}
	}
	// A slow answer without a WAIT may come from a server that was frozen meanwhile.
	awake := p.Wait == p.Replicas || now-p.Sent < AckTimeout
	if !awake || p.Sent-r.awake > awakeFor || r.awake == 0 {
		r.woken = now
	}
	if r.awake = max(r.awake, p.Sent); !awake {
		r.awake = 0
	}

	t := Trust{Limit: ShortLease}
	if s.underSentinels(now) {
		// No replica was promoted before inOffice, and a promoted one grants nothing for PromotionTime. End the lease before it could.
		t.Limit = min(t.Limit, s.sentinels.inOffice+PromotionTime-p.Sent)
	}
	unconfirmed := Closure{Unconfirmed, askAgain}
	switch {
	case t.Limit <= 0 || !s.inOfficeAt(0, now):
		return Trust{GrantErr: unconfirmed, RenewalErr: unconfirmed}
	case p.cluster && p.unwaitable && s.facts.Run != "" && p.Sent < r.woken+wakeTime:
		t.GrantErr = Closure{Idle, wakeTime}
	case p.cluster && !awake && !p.unwaitable, !p.cluster && !p.lagging:
		t.GrantErr = Closure{ReplicaLags, askAgain} // the next request waits, or finds that the pause has begun
	case !s.inOfficeAt(p.Sent-pauseTime, now):
		t.GrantErr = unconfirmed
	}
	return t
}
