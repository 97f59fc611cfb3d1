package server

import "time"

// Record is what all clients together know of one primary. It is kept in a
// ledger on that primary, so that a process that has just started knows as much
// as an old one, and one that slept does not take old news for new.
// docs/data-format.md describes each field.
type Record struct {
	Run    string `json:"run"`
	Parent string `json:"parent,omitempty"`
	Node   string `json:"node,omitempty"`
	// ParentUntil is a time at which a parent that was deduced from a ledger was still the primary.
	ParentUntil Time `json:"parent_until,omitempty"`
	// Stamp rises with each change.
	Stamp Time `json:"stamp"`

	// Its start. These only ever move toward the earliest date and the longest closure.
	Boot      Time  `json:"boot"`
	Seen      Time  `json:"seen"`
	Inherited bool  `json:"inherited,omitempty"`
	Forgot    Time  `json:"forgot,omitempty"`
	Switched  Time  `json:"switched,omitempty"`
	LongestMS int64 `json:"longest_ms,omitempty"`
	Settled   bool  `json:"settled,omitempty"`
	// Closed is the latest end of a closure that has been written to any ledger.
	Closed Time `json:"closed,omitempty"`

	// Its replicas; see replicas.go.
	Replicas    int    `json:"replicas,omitempty"`
	Addresses   string `json:"addresses,omitempty"`
	Syncs       int64  `json:"syncs,omitempty"`
	FewerSince  Time   `json:"fewer_since,omitempty"`
	ReplicaLeft Time   `json:"replica_left,omitempty"`
	LagBegan    Time   `json:"lag_began,omitempty"`
	LagSeen     Time   `json:"lag_seen,omitempty"`

	// Its Sentinels; see sentinels.go.
	Sentinels      int    `json:"sentinels,omitempty"`
	Listeners      int    `json:"listeners,omitempty"`
	ListenersSince Time   `json:"listeners_since,omitempty"`
	SentinelLeft   Time   `json:"sentinel_left,omitempty"`
	Name           string `json:"name,omitempty"`
	Unclear        string `json:"unclear,omitempty"`
	UnclearSince   Time   `json:"unclear_since,omitempty"`
	InOffice       Time   `json:"in_office,omitempty"`
	Unvouched      bool   `json:"unvouched,omitempty"`

	// See [Server.Evictions].
	Evictions   int64 `json:"evictions,omitempty"`
	EvictionsBy Time  `json:"evictions_by,omitempty"`
}

// describes reports whether r is about the server of f. Redis drops its second
// replication id after an hour without replicas, which is no new promotion.
func (r *Record) describes(f *Facts) bool {
	return r.Run != "" && r.Run == f.Run && (f.Parent == "" || f.Parent == r.Parent)
}

// firstRecord judges a server of which its ledger has no record.
func firstRecord(rep Report) Record {
	// The mark of a settled server cannot tell two promotions apart that have the same parent.
	deduced := rep.Promoted() && rep.History == ""
	rep.Settled = rep.Settled && !deduced
	r := Record{
		Run: rep.Run, Parent: rep.Parent, Node: rep.NodeID, Stamp: rep.Now,
		Boot: rep.Boot, Seen: rep.Now, Settled: rep.Settled, Syncs: rep.Syncs,
	}
	if rep.Settled {
		r.Seen = rep.Boot
	}
	old := rep.Record
	// A backlog also comes from a snapshot, where a tool may have left it. The earlier run's record tells.
	onlyLoaded := rep.JustLoaded && !rep.Promoted() && rep.Syncs == 0 && old.Run != "" && old.Replicas == 0
	if rep.HadReplica && !onlyLoaded {
		r.Replicas = 1 // one may have left a moment ago
	}
	// Some replicas stayed and one has left, or merely reconnected. If it was cut
	// off and promoted, the acknowledgements of the others prove nothing.
	r.Unvouched = rep.Sentinels > 0 && len(rep.Replicas) > 0 && rep.Syncs > int64(len(rep.Replicas))
	r.Inherited = old.Run != "" || rep.GrantRun != "" && rep.GrantRun != rep.Run
	// In a Cluster another node's ledger also arrives with its slot, which loses nothing.
	moved := rep.Cluster && (rep.StartedEmpty || max(old.Stamp, rep.GrantedAt) > rep.Boot)
	if old.Node != "" && rep.NodeID != "" {
		moved = old.Node != rep.NodeID
	}
	switch {
	case rep.Promoted():
		if r.Replicas = max(r.Replicas, old.Replicas); rep.Sentinels > 0 {
			r.Sentinels = max(old.Sentinels, rep.Sentinels)
		}
		if deduced {
			r.ParentUntil = max(old.Stamp, rep.GrantedAt)
			r.forget(rep.Longest) // the promotion is only a guess
		}
	case r.Inherited && !moved, rep.JustLoaded:
		r.forget(rep.Longest) // loaded from disk, without what was granted after the last save
	}
	return r
}

// forget records proof that the server lost its locks as it started.
func (r *Record) forget(longest time.Duration) {
	r.Forgot, r.LongestMS = r.Boot, max(r.LongestMS, longest.Milliseconds())
}

// switchTo records that the server has taken the place of an unrelated one,
// which last answered at heard.
func (r *Record) switchTo(heard, now Time, longest time.Duration) {
	switch r.LongestMS = max(r.LongestMS, longest.Milliseconds()); {
	case r.Switched > heard: // somebody else has dated it
	case r.Seen > heard:
		r.Switched = r.Seen
	default:
		r.Switched = now
	}
}

func (r *Record) stampIfChanged(before Record, now Time) {
	if *r != before {
		r.Stamp = max(now, r.Stamp+1)
	}
}

func earliest(a, b Time) Time {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
