package lease

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// This test plays one lease against a model of Redis, through every order of the
// events below up to a bound. Requests run late, twice or never, and the process is paused.

const (
	ttl        = 40 * time.Second
	handOver   = 10 * time.Second
	shortGrant = 8 * time.Second
	// inFlight is how many requests are followed at once. Any more are lost.
	inFlight = 2
	linger   = 20 * time.Second
)

var errAnswer = errors.New("an answer")

type kind uint8

const (
	acquire kind = iota + 1
	renew
	release
)

type request struct {
	kind   kind
	sent   Instant
	seq    int
	ran    bool
	answer Answer // of its latest run
	failed bool   // the lease was told so, and gets no other answer
}

// world is comparable, so that orders which meet in one state are followed only once.
type world struct {
	lease    Lease
	now      Instant
	requests [inFlight]request

	// In Redis: until when the lock is this lease's.
	expires Instant

	// What the lease has been told, worked out apart from it.
	allowedUntil Instant       // the latest end of a confirmed grant, less its notice
	limit        Instant       // of the latest hold, or zero
	mayFreeAt    Instant       // when a holder that has lost the lock has had its time to stop
	lastFence    int64         // of the latest hold
	wasHeld      bool          // ever
	isOver       bool          // it has stopped being held, or was given up
	unlocked     bool          // Release was called
	idle         bool          // it has no holder, because Linger was called
	lossReports  int           // how often
	owesRelease  bool          // Redis may have the lock for nobody
	notice       time.Duration // the least that any confirmed grant promises
}

func (w *world) send(k kind) {
	if i := slices.Index(w.requests[:], request{}); i >= 0 {
		w.requests[i] = request{kind: k, sent: w.now, seq: w.lease.Record().Seq}
	}
}

// run is what the scripts do. length is that of an acquire's or a renewal's grant.
func (w *world) run(r *request, length time.Duration) {
	r.ran, r.answer = true, Answer{Outcome: NotOwner, Err: errAnswer}
	switch {
	case r.kind != acquire && w.now >= w.expires:
	case r.kind == release:
		w.expires, r.answer = 0, Answer{}
	default:
		// A hand-over starts a lock's expiry, and never cuts it short.
		w.expires = max(w.expires, w.now+length)
		r.answer = Answer{Seq: r.seq, Grant: Grant{Start: r.sent, Length: length, Short: length == shortGrant, FirstFence: 1, LastFence: 2}}
	}
}

func (w *world) deliver(r request, a Answer) {
	if g := a.Grant; g.Length != 0 {
		notice := ttl / 10
		if g.Short {
			notice = 3 * time.Second
		}
		w.allowedUntil, w.notice = max(w.allowedUntil, g.Start+g.Length-notice), min(w.notice, notice)
	}
	w.owesRelease = w.owesRelease || w.unlocked && r.kind != release && (a.Outcome == Done || a.Outcome == Failed)
	switch r.kind {
	case acquire:
		if w.lease.AcquireMayHaveRun(w.now); a.Outcome == Done {
			w.lease.Offer(w.now, a.Grant)
		}
	case renew:
		w.lease.RenewalAnswered(w.now, a)
	case release:
		w.lease.ReleaseAnswered(w.now, a)
	}
}

// An event reports false if it cannot happen. After one that is silent, the lease is not asked what to do.
type event struct {
	name   string
	happen func(*world) bool
	silent bool
}

func events() []event {
	held := func(w *world) bool { return w.wasHeld && !w.unlocked && !w.idle }
	all := []event{
		{"ask", func(w *world) bool { w.send(acquire); return !w.wasHeld && !w.unlocked }, false},
		{"alarm", func(w *world) bool { at := w.lease.WakeAt(); w.now = max(w.now, at); return at != 0 }, false},
		{"pause of 7 s", func(w *world) bool { w.now += 7 * time.Second; return true }, true},
		{"pause until just before the deadline", func(w *world) bool { was := w.now; w.now = w.lease.deadline - 1; return w.now > was }, true},
		{"unlock", func(w *world) bool { was := w.unlocked; w.unlocked = true; w.lease.Release(w.now); return !was }, false},
		{"nest or come back", func(w *world) bool { w.lease.SetCount(w.now, 3-w.lease.Record().Count, false); return held(w) }, false},
		{"pass on", func(w *world) bool {
			w.limit, w.idle = 0, false
			return w.wasHeld && !w.unlocked && w.lease.PassOn(w.now)
		}, false},
		{"linger", func(w *world) bool {
			can := held(w) && w.lease.linger != 0 && w.lease.IsHeld(w.now)
			w.lease.Linger(w.now)
			w.limit, w.idle = w.lease.granted+linger, true
			return can
		}, false},
		{"doubt", func(w *world) bool { w.lease.Doubt(w.now, w.now); return held(w) }, false},
		{"limit", func(w *world) bool {
			was := w.limit
			w.limit = w.now + 5*time.Second
			w.lease.Limit(w.limit)
			return held(w) && was == 0
		}, false},
		{"close", func(w *world) bool { w.lease.Close(); return held(w) }, false},
	}
	for i := range inFlight {
		on := func(name string, silent bool, happen func(*world, *request) bool) {
			all = append(all, event{fmt.Sprintf("request %d %s", i, name), func(w *world) bool {
				return w.requests[i].kind != 0 && happen(w, &w.requests[i])
			}, silent})
		}
		on("runs", true, func(w *world, r *request) bool { w.run(r, ttl); return true })
		on("runs, and a replica lags", true, func(w *world, r *request) bool { w.run(r, shortGrant); return r.kind != release })
		on("is handed the lock", true, func(w *world, r *request) bool { w.run(r, handOver); return r.kind == acquire })
		on("is answered", false, func(w *world, r *request) bool {
			was := *r
			*r = request{}
			w.deliver(was, was.answer)
			return was.ran && !was.failed
		})
		on("finds the lease revoked", false, func(w *world, r *request) bool {
			was := *r
			*r = request{}
			w.deliver(was, Answer{Outcome: Revoked, Err: errAnswer})
			return was.kind != acquire && !was.failed
		})
		on("times out", false, func(w *world, r *request) bool {
			was := *r
			r.failed = true
			w.deliver(was, Answer{Outcome: Failed, Err: errAnswer})
			return !was.failed
		})
	}
	return all
}

// act does what the lease asks for.
func (w *world) act() string {
	for {
		switch w.lease.Next(w.now, false) {
		case SendRenewal, SendNestedUnlock:
			if w.send(renew); w.isOver || w.unlocked {
				return "it renews a lease that is over"
			}
		case SendRelease:
			w.owesRelease = false
			if w.send(release); !w.unlocked && !w.idle {
				return "it releases a lock that is in use"
			}
			w.unlocked = true
		case ReportLoss:
			// One that was paused past its lease, or whose lock is gone, has no time to stop.
			if w.lossReports++; w.now < w.expires {
				w.mayFreeAt = min(w.now+w.notice, w.allowedUntil+w.notice)
			}
		case ReportFree:
			if w.unlocked = true; w.now < w.mayFreeAt {
				return "it frees the lock before its holder has had its notice"
			}
		case Wait:
			switch at := w.lease.WakeAt(); {
			case at != 0 && at <= w.now:
				return "its alarm would ring without end"
			case w.lease.State() == Held && (at == 0 || at > w.allowedUntil || w.limit != 0 && at > w.limit):
				return "its alarm is too late to report a loss"
			case w.lossReports > 1, w.lossReports == 0 && w.wasHeld && !w.unlocked && w.lease.State() != Held:
				return "a loss is not reported exactly once"
			case w.owesRelease:
				return "it may have left the lock taken for nobody"
			}
			return ""
		}
	}
}

// check asks copies of the lease, since asking can change it.
func (w *world) check() string {
	now, later := w.lease, w.lease
	held, fence := now.IsHeld(w.now), now.Record().Fence
	switch {
	case later.IsHeld(max(w.now, w.allowedUntil)):
		return "it is trusted past what was confirmed"
	case held && w.expires < w.now+w.notice:
		return "Redis may let another in before this holder has had its notice"
	case held && w.limit != 0 && w.now >= w.limit:
		return "it is held past its limit"
	case held && (w.isOver || w.unlocked):
		return "it has come back"
	case held && (fence < w.lastFence || fence > 2):
		return "it uses a fencing token that is not its own"
	}
	w.isOver, w.wasHeld, w.lastFence = w.wasHeld && !held, w.wasHeld || held, fence
	return ""
}

// explore follows every order of up to depth events from start, and returns the worlds that it reached.
func explore(t *testing.T, start world, depth int) map[world]bool {
	type path struct {
		world
		before *path
		event  string
	}
	all, seen, frontier := events(), map[world]bool{start: true}, []*path{{world: start}}
	for range depth {
		var next []*path
		for _, p := range frontier {
			for _, e := range all {
				w, wrong := p.world, ""
				if !e.happen(&w) {
					continue
				}
				if wrong = w.check(); wrong == "" && !e.silent {
					wrong = w.act()
				}
				if wrong != "" {
					story := []string{e.name}
					for ; p.before != nil; p = p.before {
						story = slices.Insert(story, 0, p.event)
					}
					t.Fatalf("%s, after: %s", wrong, strings.Join(story, "; "))
				}
				if !seen[w] {
					seen[w], next = true, append(next, &path{w, p, e.name})
				}
			}
		}
		frontier = next
	}
	return seen
}

func TestNoOrderOfEventsTrustsALeasePastWhatWasConfirmed(t *testing.T) {
	seen, states := explore(t, world{lease: New(ttl, 0, 0), now: time.Hour, notice: ttl}, 8), map[State]int{}
	renewed := 0
	for w := range seen {
		if states[w.lease.State()]++; w.lease.State() == Held && w.now > w.lease.granted+shortGrant && w.lease.record.Confirmed > w.lease.granted {
			renewed++
		}
	}
	if t.Logf("%d worlds, by state %v", len(seen), states); len(states) != int(Released)+1 || renewed == 0 {
		t.Errorf("the bound is too low to show anything: %d leases live on a renewal", renewed)
	}
}

func TestNorDoesAnyWhileItLingers(t *testing.T) {
	start := world{lease: New(ttl, 0, linger), now: time.Hour, notice: ttl}
	start.send(acquire)
	start.run(&start.requests[0], ttl)
	start.deliver(start.requests[0], start.requests[0].answer)
	start.requests[0], start.wasHeld = request{}, true
	reused, releasedItself := false, false
	for w := range explore(t, start, 6) {
		reused = reused || w.lease.State() == Held && w.lastFence == 2 && w.now > w.lease.granted+Turn
		releasedItself = releasedItself || w.lease.idle && w.lease.State() == Released
		if w.lease.idle && w.lossReports > 0 {
			t.Fatal("it reports a loss although it has no holder")
		}
	}
	if !reused || !releasedItself {
		t.Error("the bound is too low to show anything")
	}
}
