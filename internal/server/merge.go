package server

import (
	"cmp"
	"strings"
)

// A client has one record of a server, but each prefix stores its own. So a stored record may be
// that of a prefix which has been idle for long. And the newer of two may know less, because its
// prefix was first used just now, when the signs of a fault were gone.

// merge joins the client's record with what a ledger holds.
func (s *Server) merge(rep *Report) {
	mine, r := s.record, &s.record
	if rep.OnRecord() {
		*r = mergeRecords(mine, s.now, rep)
	} else {
		*r = withEarlierLedger(mine, *rep)
	}
	if r.Stamp == mine.Stamp && *r != mine && *r != rep.Record {
		r.Stamp++ // so that the client's other prefixes get the news
	}
	// If there are machines that the client did not know of, those that have confirmed this server may have been too few.
	replicaMissing := r.Replicas > len(rep.Replicas)
	switch st := &s.sentinels; {
	case replicaMissing && r.Replicas > mine.Replicas:
		st.withoutHellos = 0
		st.forgetVouching()
	case r.Sentinels > max(mine.Sentinels, mine.Listeners) && (replicaMissing || r.Sentinels > rep.Sentinels):
		st.forgetVouching()
	}
}

// mergeRecords is for two records of one server. The client's was last brought up to date at checked.
func mergeRecords(mine Record, checked Time, rep *Report) Record {
	theirs := rep.Record
	// A client that has slept must not bring back machines that have left meanwhile.
	current := rep.Now.sub(earliest(checked, mine.FewerSince)) < replicaMemory
	r := theirs
	switch {
	case mine.Stamp > theirs.Stamp:
		r = mine
		theirs.countListeners(rep.Now)
		r.keepCounts(&theirs, rep.Now)
		r.dropEarlierLag(rep)
	case current && theirs.Replicas < mine.Replicas:
		r = mine
		r.keepCounts(&theirs, rep.Now)
	case current:
		r.keepCounts(&mine, rep.Now)
	}
	switch {
	case theirs.missedPromotion(&mine):
		r.datePromotionBy(&mine)
	case mine.missedPromotion(&theirs):
		r.datePromotionBy(&theirs)
	default:
		r.Seen, r.Settled = min(mine.Seen, theirs.Seen), mine.Settled || theirs.Settled
		r.ParentUntil = max(mine.ParentUntil, theirs.ParentUntil)
	}
	r.ReplicaLeft, r.SentinelLeft = max(mine.ReplicaLeft, theirs.ReplicaLeft), max(mine.SentinelLeft, theirs.SentinelLeft)
	r.Name = cmp.Or(r.Name, mine.Name, theirs.Name)
	r.Boot, r.Inherited = min(mine.Boot, theirs.Boot), mine.Inherited || theirs.Inherited
	r.Forgot, r.LongestMS = earliest(mine.Forgot, theirs.Forgot), max(mine.LongestMS, theirs.LongestMS)
	r.Closed, r.Switched = max(mine.Closed, theirs.Closed), max(mine.Switched, theirs.Switched)
	return r
}

// withEarlierLedger adds to r what is shown by a ledger that has no record of this server.
// It may be the first to show that the server has lost locks.
func withEarlierLedger(r Record, rep Report) Record {
	if rep.History != "" && rep.Parent == "" {
		rep.Parent = r.Parent // which Redis drops in time
	}
	if rep.Cluster && rep.Record.Run == "" && !rep.JustLoaded && !rep.Promoted() {
		return r // without a record, nothing tells a ledger that was loaded from one that came with its slot
	}
	shown := firstRecord(rep)
	if r.missedPromotion(&shown) {
		r.datePromotionBy(&shown)
	}
	if shown.Inherited && !r.Inherited && rep.Promoted() && rep.Now.sub(r.Seen) < replicaMemory {
		r.Replicas, r.Sentinels = max(r.Replicas, shown.Replicas), max(r.Sentinels, shown.Sentinels)
	}
	r.Inherited = r.Inherited || shown.Inherited
	r.Forgot, r.LongestMS = earliest(r.Forgot, shown.Forgot), max(r.LongestMS, shown.LongestMS)
	return r
}

// keepCounts keeps the replicas and Sentinels that only other counts, unless r has seen some leave since.
func (r *Record) keepCounts(other *Record, now Time) {
	sentinels := other.Sentinels > r.Sentinels && r.SentinelLeft <= other.Stamp
	// It takes the Sentinels' word to give up a replica, which r has not had if it did not know them.
	replicas := other.Replicas > r.Replicas && (r.ReplicaLeft <= other.Stamp || sentinels)
	if sentinels {
		r.Sentinels, r.ListenersSince = other.Sentinels, now
	}
	if replicas {
		r.Replicas, r.FewerSince, r.Syncs = other.Replicas, other.FewerSince, other.Syncs
	}
	if sentinels || replicas {
		r.Addresses = withAddresses(other.Addresses, strings.Fields(r.Addresses))
		r.InOffice, r.Unvouched = other.InOffice, r.Unvouched || other.Unvouched
	}
}

// dropEarlierLag forgets a lag that the ledger of rep shows to have ended. An idle prefix keeps
// its last one on record, and with that date a new lag would get no pause.
func (r *Record) dropEarlierLag(rep *Report) {
	theirs := &rep.Record
	noLagUntil := theirs.LagBegan
	if noLagUntil == 0 {
		noLagUntil = max(theirs.Stamp, rep.GrantedAt)
	}
	if r.LagBegan != 0 && noLagUntil.sub(r.LagBegan) > lagMemory {
		r.LagBegan, r.LagSeen = theirs.LagBegan, theirs.LagSeen
	}
}

// missedPromotion reports that r knows nothing of other's promotion, and so cannot say when the closure
// after it began, or that it is over. Without replication ids, only some ledgers may show a promotion,
// and two promotions from the same server have the same parent.
func (r *Record) missedPromotion(other *Record) bool {
	return r.Parent == "" && other.Parent != "" || max(r.Seen, r.ParentUntil) < other.ParentUntil
}

func (r *Record) datePromotionBy(other *Record) {
	r.Parent, r.ParentUntil, r.Seen, r.Settled = other.Parent, other.ParentUntil, other.Seen, other.Settled
}
