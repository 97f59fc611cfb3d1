package server

import (
	"strings"
	"testing"
	"time"
)

// reading returns what a new client knows once it has read these ledgers, in turn.
func reading(reports ...Report) *Server {
	s := Meet(reports[0], nil, 0, new(Abilities))
	for _, r := range reports {
		s.Learn(r)
	}
	return s
}

func at(d time.Duration) Time { return Time(0).add(d) }

func TestARecordMadeInIgnoranceDoesNotShrinkTheDeployment(t *testing.T) {
	const later = time.Hour + time.Minute
	whole, cutOff := sight(time.Hour, Record{}, 3, "h:2", "h:3"), sight(later, Record{}, 1, "h:2")
	stored := func(r Report) Report { return sight(later, *reading(r).Record(), 1, "h:2") }
	// One that never knew of Sentinels gives up a replica without their word.
	gaveUp := reading(sight(later, Record{Run: "a", Stamp: at(later), ReplicaLeft: at(later)}, 0))
	gaveUp.Learn(sight(later, *reading(whole).Record(), 0))
	for name, s := range map[string]*Server{
		"one that has given up":           gaveUp,
		"the ledger's, with all replicas": reading(whole, sight(later, *reading(sight(later, Record{}, 1, "h:2", "h:3")).Record(), 1, "h:2", "h:3")),
		"the ledger's":                    reading(whole, stored(cutOff)),
		"the client's":                    reading(cutOff, stored(whole)),
	} {
		if s.Replicas() != 2 || s.Sentinels() != 3 {
			t.Errorf("%s: got %+v", name, s.Record())
		}
	}
}

func TestTheWordOfTooFewSentinelsDoesNotCountOnceTheOthersAreKnown(t *testing.T) {
	const cut = time.Hour
	closed := *reading(sight(cut-time.Minute, Record{}, 3, "h:2"), sight(cut, Record{}, 1)).Record()
	uncounted := closed
	uncounted.Sentinels, uncounted.Listeners, uncounted.ListenersSince = 1, 3, at(cut-deadConnectionTime)
	for name, c := range map[string]struct {
		since     time.Duration
		other     Record
		listeners int
	}{
		"soon":                           {time.Minute, closed, 1},
		"once a replica may be given up": {2 * replicaMemory, closed, 1},
		"as the partition heals":         {time.Minute, closed, 3},
		"known only as listeners":        {time.Minute, uncounted, 1},
	} {
		now := cut + c.since
		first := sight(now, Record{}, 1)
		first.HadReplica = true
		s := reading(first)
		s.Listen(now)
		for range 3 {
			now += helloEvery
			s.Hear("ip,1,a,0,name,h,1,0", now)
		}
		if !s.inOfficeAt(0, now) {
			t.Fatal("one Sentinel has not confirmed it")
		}
		s.Learn(sight(now, c.other, c.listeners))
		if s.Closure(byDefault, now).Cause == 0 || s.Replicas() != 1 || s.inOfficeAt(0, now) {
			t.Errorf("%s: %+v", name, s.Record())
		}
	}
}

// A Sentinel reconnects as it switches, so a holder that follows it at once may count none.
func TestASentinelThatIsCountedLateCostsNoRenewalAfterAFailover(t *testing.T) {
	const before, now = time.Hour, time.Hour + time.Second
	old := reading(sight(before, Record{}, 1, "h:2"))
	old.Judge(old.Plan(AutoAcks, false, before), 1, true, before)
	promoted := func(at time.Duration, record Record, sentinels int) Report {
		r := sight(at, record, sentinels)
		r.Run, r.History, r.Parent = "b", "i", "h"
		return r
	}
	first := promoted(now, *old.Record(), 0)
	s := Meet(first, old, 0, new(Abilities))
	s.Learn(first)
	later := now + time.Second
	other := reading(promoted(later, *s.Record(), 1))
	s.Learn(promoted(later, *other.Record(), 1))
	if err := s.Judge(s.Plan(AutoAcks, false, later), 0, true, later).RenewalErr; err != nil || s.Sentinels() != 1 {
		t.Errorf("got %v, with %+v", err, s.Record())
	}
}

func TestSentinelsThatWereCountedAsListenersCostNoConfirmation(t *testing.T) {
	const met, now = time.Hour, 2 * time.Hour
	s := reading(sight(met-time.Second, Record{}, 3, "h:2"), sight(met, Record{}, 4, "h:2"))
	s.Judge(s.Plan(AutoAcks, false, now), 1, true, now)
	other := reading(sight(now, *s.Record(), 3))
	if s.Learn(sight(now, *other.Record(), 3)); !s.inOfficeAt(now, now) {
		t.Errorf("got %+v", s.Record())
	}
}

func TestAnIdlePrefixDoesNotReplaceTheAddressesOfReplicas(t *testing.T) {
	idle := Record{Run: "a", Stamp: 1, Replicas: 2, Addresses: "old:1 old:2"}
	if s := reading(sight(time.Hour, Record{}, 3, "h:2"), sight(time.Hour, idle, 3)); !strings.Contains(s.Record().Addresses, "h:2") {
		t.Errorf("got %+v", s.Record())
	}
}

func TestALedgerThatMovesToANewClusterNodeIsNoRestart(t *testing.T) {
	const now = 10 * time.Second
	first := sight(time.Second, Record{}, 0)
	moved := sight(now, Record{}, 0)
	first.Cluster, moved.Cluster, moved.GrantRun = true, true, "another node's"
	if c := reading(first, moved).Closure(Caller{30 * time.Second, AutoGrace, AutoAcks}, now); c.Cause != 0 {
		t.Error(c)
	}
}

func TestARecordMadeInIgnoranceKeepsTheNameThatSentinelsUse(t *testing.T) {
	named := sight(time.Hour, Record{Run: "a", Stamp: 1, Name: "h:1"}, 3, "h:2")
	if s := reading(sight(time.Hour, Record{}, 3, "h:2"), named); s.Record().Name != "h:1" {
		t.Errorf("got %+v", s.Record())
	}
}

func TestTheRecordOfAnIdlePrefixDoesNotUndoAShrinking(t *testing.T) {
	idle := *reading(sight(time.Hour, Record{}, 3, "h:2", "h:3")).Record()
	s, now := reading(sight(time.Hour, idle, 3, "h:2", "h:3")), time.Hour
	s.Listen(now)
	for _, sentinels := range []int{3, 1} { // first a replica leaves, and then two Sentinels
		for end := now + 2*replicaMemory; now < end; now += helloEvery {
			s.Learn(sight(now, *s.Record(), sentinels, "h:2"))
			s.Judge(s.Plan(AutoAcks, true, now), 1, true, now)
			for id := range sentinels {
				s.Hear("ip,1,"+string(rune('a'+id))+",0,name,h,1,0", now)
			}
		}
	}
	now += time.Second
	s.Learn(sight(now, *reading(sight(now, Record{}, 1, "h:2")).Record(), 1, "h:2")) // a new prefix, which has seen none leave
	if s.Learn(sight(now, idle, 1, "h:2")); s.Replicas() != 1 || s.Sentinels() != 1 {
		t.Errorf("got %+v", s.Record())
	}
}

func TestALedgerThatIsReadSecondStillShowsWhatHappened(t *testing.T) {
	const now = 5 * time.Second
	newPrefix, old := sight(now, Record{}, 1), sight(now, Record{Run: "earlier", Replicas: 2, Sentinels: 3}, 1)
	old.Longest = 20 * time.Second
	if c := reading(newPrefix, old).Closure(byDefault, now); c.Cause != Restarted || c.Left.Round(time.Second) != old.Longest-now {
		t.Errorf("after a restart: %v", c)
	}
	newPrefix.Parent, old.Parent = "p", "p"
	if s := reading(newPrefix, old); s.Replicas() != 2 || s.Sentinels() != 3 {
		t.Errorf("after a promotion: %+v", s.Record())
	}
}

func TestWithoutReplicationIDsOnlyThisPromotionsRecordEndsItsClosure(t *testing.T) {
	const now = time.Hour
	ledger := func(record Record) Report {
		r := sight(now, record, 0)
		r.History = ""
		r.DeduceParent()
		return r
	}
	promoted := ledger(Record{Run: "b", Replicas: 1, Stamp: at(now - time.Minute)})
	marked := promoted
	marked.Settled = true
	newPrefix := ledger(Record{Run: "a", Boot: 1, Seen: 1, Settled: true})
	earlierTerm := ledger(Record{Run: "a", Parent: "b", ParentUntil: at(time.Minute), Boot: 1, Seen: at(2 * time.Minute), Settled: true})
	for name, s := range map[string]*Server{
		"a prefix that does not show it":             reading(promoted, newPrefix),
		"the mark of an earlier one":                 reading(marked),
		"the record of an earlier one":               reading(promoted, earlierTerm),
		"the same, read first":                       reading(earlierTerm, promoted),
		"the same, and then another client's record": reading(earlierTerm, ledger(*reading(promoted).Record())),
	} {
		if c := s.Closure(byDefault, now); c != (Closure{Promoted, PromotionTime}) {
			t.Errorf("%s: %+v", name, s.Record())
		}
	}
}

func TestOnlyANewLagGetsANewPause(t *testing.T) {
	const began, now = time.Hour, 2 * time.Hour
	record := Record{Run: "a", Boot: 1, Seen: 1, Settled: true, Replicas: 1, Stamp: 1}
	lagging := record
	lagging.LagBegan, lagging.LagSeen, lagging.Stamp = at(began), at(began), at(began)
	for granted, pause := range map[time.Duration]time.Duration{began - time.Second: 0, now - time.Second: pauseTime} {
		other := sight(now, record, 0)
		other.GrantedAt = at(granted)
		if c := reading(sight(now, lagging, 0), other).Closure(byDefault, now); c.Left != pause {
			t.Errorf("another prefix knew of no lag at %v: the pause is %v", granted, c.Left)
		}
	}
}
