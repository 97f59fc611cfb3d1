package server

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
)

// fault is one thing that goes wrong, and its repair. other is the replica.
type fault struct {
	name   string
	strike func(w *world, other *machine)
	// The longest closure that it may cause, and whether a holder at the default TTL must keep its lock.
	closure time.Duration
	keeps   bool
}

func restart(w *world, other *machine, from data) {
	m := w.primary
	w.send(nil, 1)
	w.run(w.between(0, 3*time.Second))
	w.boot(m, from)
	for range 10 { // a holder may need up to 1.5 s longer than its rival
		w.send(m, 3)
		w.run(step)
	}
	w.send(m, 1)
	w.run(w.between(0, time.Second))
	w.attach(m, other)
}

var faults = []fault{
	{"empty restart", func(w *world, other *machine) { restart(w, other, data{}) }, othersTTL, true},
	{"restart from a snapshot", func(w *world, other *machine) {
		saved := w.primary.data
		w.run(w.between(0, time.Minute))
		restart(w, other, saved)
	}, othersTTL, true},
	{"the ledger loses its record", func(w *world, _ *machine) { w.primary.record = Record{} }, 0, true},
	{"sick replica", func(w *world, other *machine) {
		sicken(w)
		w.run(w.between(0, 7*time.Minute))
		w.attach(w.primary, other)
	}, pauseTime, true},
	{"failover to a sick replica", func(w *world, other *machine) {
		old := w.primary
		sicken(w)
		w.run(w.between(0, time.Minute))
		w.send(nil, 1)
		w.promote(other)
		w.send(other, 2) // the others cannot follow
		w.run(time.Minute)
		w.boot(old, data{})
		w.attach(other, old)
	}, PromotionTime, false},
	{"planned failover", func(w *world, other *machine) {
		old := w.primary
		if w.IntN(2) == 0 { // so that the loss of the replica causes no new pause
			sicken(w)
			w.run(5 * time.Second)
			w.attach(old, other)
			w.run(5 * time.Second)
		}
		w.promote(other)
		// Sentinel names the old primary for a second more, is then silent for two, and
		// demotes it after ten. Any other tool must be quicker.
		for i := range 30 {
			if w.send(other, 20); i == 10 {
				old.hears = 0
			}
			w.run(step)
		}
		for _, c := range w.clients {
			if c.owner != 0 {
				c.at = other // a holder keeps its lock only if it finds the new primary
			}
		}
		if old.hears, old.names = w.sentinels, other.names; w.sentinels > 0 {
			w.run(7 * time.Second)
		}
		w.attach(other, old)
	}, PromotionTime, true},
	{"partition", func(w *world, other *machine) {
		old := w.primary
		if w.sentinels == 0 {
			return // nothing would fail over
		}
		old.stalled, old.hears = true, w.IntN(2)
		var away []*client
		for _, c := range w.clients {
			if w.IntN(2) == 0 {
				c.at, away = nil, append(away, c)
			}
		}
		w.run(w.between(time.Second, 30*time.Second))
		w.promote(other)
		if other.hears -= old.hears; w.IntN(2) == 0 {
			old.replica = &machine{address: other.address} // it is listed for another minute
		}
		for _, c := range away {
			c.at = other
		}
		w.run(w.between(0, 8*time.Minute))
		other.hears, old.hears, old.names = w.sentinels, w.sentinels, other.names
		w.run(10 * time.Second)
		w.attach(other, old)
	}, PromotionTime, false},
}

func sicken(w *world) {
	if w.primary.stalled = true; w.IntN(2) == 0 {
		w.primary.replica = nil
	}
}

func TestNoOrderOfSingleFaultsGivesTwoHoldersOrANeedlessCost(t *testing.T) {
	for seed := range uint64(500) {
		w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Hour, sentinels: int(seed % 2 * 3)}
		w.noWait, w.noReplicationID = seed >= 300 && seed < 450, seed >= 400
		w.twoPrefixes = seed/8%2 == 1
		ttl := []time.Duration{30 * time.Second, 30 * time.Second, 2 * time.Second, 6 * time.Second}[seed/2%4]
		machines := []*machine{{address: "host:1"}, {address: "host:2"}}
		for _, m := range machines {
			m.hears, m.names = w.sentinels, view{0, "host:1"}
			w.boot(m, data{})
		}
		w.primary = machines[0]
		w.attach(machines[0], machines[1])
		for id := range 4 {
			w.clients = append(w.clients, &client{id: id, ttl: ttl, at: w.primary})
		}
		w.run(w.between(3*time.Second, time.Minute))

		var story []string
		for range 6 {
			f := faults[w.IntN(len(faults))]
			if story = append(story, f.name); w.noReplicationID && f.closure == PromotionTime {
				f.closure = othersTTL // a promotion looks like a restart too
			}
			w.losses, w.longestClosure = 0, 0
			f.strike(w, machines[1-slices.Index(machines, w.primary)])
			w.send(w.primary, 1)
			w.run(31 * time.Second)
			closure := w.longestClosure
			// What anybody has seen closes nothing any more, not even to a client that wakes up now.
			seen := w.report(w.primary, &w.primary.record)
			old := seen.OnRecord() && seen.Now.sub(seen.Record.Seen) > PromotionTime
			// Without replication ids, a prefix that was idle shows the promotion anew.
			old = old && (!w.noReplicationID || !w.twoPrefixes)
			w.longestClosure = 0
			for _, c := range w.clients {
				c.sleeps = 0
			}
			w.run(w.between(time.Second, 2*time.Minute))

			fail := func(format string, args ...any) {
				t.Fatalf("seed %d, TTL %v, %d Sentinels, after %s: "+format, append([]any{seed, ttl, w.sentinels, strings.Join(story, ", ")}, args...)...)
			}
			switch {
			case w.err != nil:
				fail("%v", w.err)
			case closure > max(f.closure, askAgain):
				fail("closed for %v", closure)
			case old && w.longestClosure > askAgain:
				fail("still closed for %v", w.longestClosure)
			case f.keeps && ttl == 30*time.Second && w.losses > 0:
				fail("a lock was lost")
			}
		}
	}
}

// sight is a report of a server with no lock on it, at a time of both clocks.
func sight(at time.Duration, record Record, sentinels int, replicas ...string) Report {
	f := Facts{Run: "a", History: "h", Boot: 1, Replicas: replicas, Online: len(replicas), Followers: len(replicas)}
	return Report{Facts: f, Now: Time(0).add(at), Sentinels: sentinels, Record: record, Sent: at, Received: at}
}

func TestTheCountsFollowADeploymentThatShrinks(t *testing.T) {
	now := time.Hour
	s := Meet(sight(now, Record{}, 3, "h:2", "h:3"), nil, 0, new(Abilities))
	live := func(d time.Duration, sentinels, heard int, replicas ...string) {
		s.Listen(now)
		for end := now + d; now < end; now += helloEvery {
			s.Learn(sight(now, *s.Record(), sentinels, replicas...))
			s.Judge(s.Plan(AutoAcks, true, now), len(replicas), true, now)
			for id := range heard {
				s.Hear("ip,1,"+string(rune('a'+id))+",0,name,h,1,0", now)
			}
		}
	}
	expect := func(when string, replicas, sentinels int) {
		t.Helper()
		if s.Replicas() != replicas || s.Sentinels() != sentinels {
			t.Fatalf("%s: %d replicas and %d Sentinels, want %d and %d", when, s.Replicas(), s.Sentinels(), replicas, sentinels)
		}
	}
	live(time.Minute, 3, 3, "h:2", "h:3")
	live(10*time.Minute, 9, 3, "h:2", "h:3")
	live(helloEvery, 3, 3, "h:2", "h:3")
	expect("after stale connections were counted", 2, 3)
	live(time.Hour, 1, 1, "h:2")
	expect("on the losing side of a partition", 2, 3)
	live(time.Minute, 3, 3, "h:2", "h:3")
	live(4*time.Minute, 3, 3, "h:2")
	expect("soon after a replica has left", 2, 3)
	live(2*time.Minute, 3, 3, "h:2")
	expect("long after", 1, 3)
	live(6*time.Minute, 1, 1, "h:2")
	expect("long after two Sentinels have left", 1, 1)
	live(2*helloEvery, 3, 3, "h:2")
	live(helloEvery, 1, 1)
	expect("when they have just come back, and are cut off", 1, 3)
}

func TestWhichHellosKeepAPrimaryInOffice(t *testing.T) {
	type hello struct {
		names  string
		after  time.Duration
		counts bool
	}
	const self, replica = "10.0.0.1,1,", "10.0.0.2,1,"
	rhythm := func(n int, names string, counts bool) []hello {
		return slices.Repeat([]hello{{names, helloEvery, counts}}, n)
	}
	for name, c := range map[string]struct {
		replica string // that was on record, and has left
		hellos  []hello
	}{
		"a frozen server wakes": {"10.0.0.2:1", []hello{
			{self + "0", 0, false}, {self + "0", helloEvery, true},
			{self + "0", 20 * time.Second, false}, {self + "0", time.Millisecond, false}, {self + "0", helloEvery, true},
		}},
		"its replica is named": {"10.0.0.2:1", rhythm(20, replica+"1", false)},
		"an old hello comes after a new one": {"10.0.0.2:1", []hello{
			{self + "0", 0, false}, {self + "0", helloEvery, true}, {replica + "1", helloEvery, false}, {self + "0", time.Millisecond, false},
			{self + "0", helloEvery, false},
		}},
		"a stranger is named in a later epoch": {"10.0.0.2:1", []hello{
			{self + "0", 0, false}, {self + "0", helloEvery, true}, {"10.0.0.9,1,1", helloEvery, false},
		}},
		"it came back empty, and is not demoted": {"", append(rhythm(14, self+"1", false), rhythm(1, self+"1", true)...)},
		"its replica has a host name":            {"replica:1", rhythm(10, replica+"1", false)},
	} {
		now := time.Hour
		first := sight(now, Record{}, 1, strings.Fields(c.replica)...)
		first.HadReplica = true
		s := Meet(first, nil, 0, new(Abilities))
		s.Learn(first)
		s.Learn(sight(now, *s.Record(), 1))
		s.Listen(now)
		for i, h := range c.hellos {
			now += h.after
			if s.Hear("ip,1,id,0,name,"+h.names, now); s.Outdated(now) {
				s.Learn(sight(now, *s.Record(), 1))
			}
			if counts := s.Judge(s.Plan(AutoAcks, false, now), 0, true, now).RenewalErr == nil; counts != h.counts {
				t.Errorf("%s: after hello %d, a renewal counts: %v", name, i, counts)
			}
		}
	}
}

func TestAServerThatHasBeenUpForLongCanStillBeClosed(t *testing.T) {
	closure := func(r Report, earlier *Server) Closure {
		s := Meet(r, earlier, time.Minute, new(Abilities))
		s.Learn(r)
		return s.Closure(Caller{30 * time.Second, AutoGrace, AutoAcks}, r.Received)
	}
	loaded := sight(time.Hour, Record{Run: "earlier"}, 0)
	if c := closure(loaded, nil); c.Left != ReclaimTime {
		t.Errorf("after it has loaded for an hour: %v", c.Left)
	}

	other := sight(2*time.Hour, Record{}, 0)
	other.Run = "other"
	before := Meet(other, nil, 0, new(Abilities))
	before.Learn(other)
	usedLongAgo := Record{Run: "a", Boot: 1, Seen: 2, Settled: true}
	if c := closure(sight(2*time.Hour+time.Second, usedLongAgo, 0), before); c.Left != 30*time.Second {
		t.Errorf("after it has taken the place of another: %v", c.Left)
	}
	if c := closure(sight(3*time.Hour, Record{}, 0), before); c.Left != 30*time.Second {
		t.Errorf("when an idle client is the first to find it in the place of another: %v", c.Left)
	}
	if c := closure(sight(3*time.Hour, usedLongAgo, 0), before); c.Left != 0 {
		t.Errorf("to a client that slept through that: %v", c.Left)
	}
}

func TestAClusterPrimaryThatMayHaveBeenFrozenMustWait(t *testing.T) {
	now, r := time.Hour, sight(time.Hour, Record{}, -1)
	r.Cluster, r.HadReplica = true, true
	s := Meet(r, nil, 0, new(Abilities))
	s.Learn(r)
	request := func(after, takes time.Duration) (waits, granted bool) {
		p := s.Plan(AutoAcks, false, now+after)
		now += after + takes
		return p.Wait > 0, s.Judge(p, 0, true, now).GrantErr == nil
	}
	for i, c := range []struct {
		after, takes   time.Duration
		waits, granted bool
	}{
		{0, AckTimeout, true, true},
		{step, time.Millisecond, false, true},
		{5 * time.Second, AckTimeout, true, true},
		{step, 5 * time.Second, false, false},
		{0, AckTimeout, true, true},
	} {
		if waits, granted := request(c.after, c.takes); waits != c.waits || granted != c.granted {
			t.Errorf("request %d: it waits: %v, and is granted: %v", i, waits, granted)
		}
	}
}

func TestWithoutWAITAClusterPrimaryThatWasLeftAloneMustAnswerTwice(t *testing.T) {
	now, r, can := time.Hour, sight(time.Hour, Record{}, -1, "h:2"), new(Abilities)
	r.Cluster = true
	can.Refuse(Wait, "no", now)
	s := Meet(r, nil, 0, can)
	s.Learn(r)
	for i, c := range []struct {
		after, takes time.Duration
		granted      bool
	}{
		{0, time.Millisecond, false},
		{0, time.Millisecond, false},
		{wakeTime, time.Millisecond, true},
		{time.Second, time.Millisecond, true},
		{5 * time.Second, time.Millisecond, false},
		{wakeTime, 5 * time.Second, false}, // frozen while it had the request
		{wakeTime, time.Millisecond, false},
		{wakeTime, time.Millisecond, true},
	} {
		p := s.Plan(AutoAcks, false, now+c.after)
		now += c.after + c.takes
		if trust := s.Judge(p, 0, false, now); p.Wait != 0 || trust.Limit != ShortLease || (trust.GrantErr == nil) != c.granted {
			t.Errorf("request %d: got %+v after %+v", i, trust, p)
		}
	}
}
