// Package lease decides when a process may rely on a lock. It does no I/O and
// reads no clock: the caller reports each event with the time, and then asks
// [Lease.Next] what to send.
//
// # The rule
//
// A holder may work only until the time at which it sent its latest request that
// Redis confirmed, plus the length that Redis granted, less a margin.
//
// # Why that gives no second holder
//
//  1. Redis ran the request after it was sent, so the lock expires no sooner than
//     the send time plus the length. How long the answer took does not matter.
//  2. Only [Lease.Offer] and [Lease.RenewalAnswered] move the deadline, and both
//     take it from trustedUntil. A request that fails or hangs moves nothing.
//  3. Every method that says or assumes that the lock is held first compares the
//     time with the deadline. So a process that was paused finds its lock lost even
//     if its timers have not run yet. For one that runs, [Lease.WakeAt] is never
//     later than the deadline.
//  4. No arrow below leads back to Held. So an answer that comes late revives
//     nothing, and a release that runs late can free only this lease: the next one
//     has another owner id.
//
// That Redis keeps what it has confirmed is the business of internal/server.
//
// # States
//
//	         Offer    the deadline or the limit passes, Redis refuses a renewal, or Revoke
//	Wanted ────────► Held ──────────────────────────────────────────────────► Lost
//	 │  │             │ Release                                                │
//	 │  │ Release     ▼          Release, or the holder's time to stop is over │
//	 │  └───────► Releasing ◄──────────────────────────────────────────────────┘
//	 │                │   ▲
//	 │    answered,   │   │ an acquire or a renewal is answered
//	 │    or given up ▼   │ that may have run after the release
//	 └──────────► Released
//	  Release, if no request can have written anything
package lease

import (
	"cmp"
	"errors"
	"time"
)

const (
	// Turn is how long after its grant a lease may pass from goroutine to goroutine.
	// Then it goes back through Redis, where other processes wait. A lease that lingers has a longer one.
	Turn = 2 * time.Millisecond
	// soon is when a lease is renewed that Redis knows only in part: one that was
	// handed over with a short expiry, or has passed to another goroutine.
	soon = 10 * time.Millisecond
	// shortNotice is the most time to stop that a holder gets from a short grant.
	shortNotice = 3 * time.Second
	// longestHang is the most that a request may be out before it is sent again.
	// It leaves an unlock, which waits for a second, time for another answer.
	longestHang = 750 * time.Millisecond
	// unusedReleases is how often a lease that was never held is released.
	unusedReleases = 3
)

var (
	// ErrExpired is the loss of a lease whose deadline has passed.
	ErrExpired  = errors.New("it could not be renewed in time")
	errLimit    = errors.New("it was held for as long as WithMaxHold allows")
	errNoAnswer = errors.New("no answer before the lease ran out")
)

// Instant is a time on the process's monotonic clock. Zero means none.
type Instant = time.Duration

// State is one of those in the package's diagram.
type State uint8

// The states.
const (
	Wanted State = iota
	Held
	Lost // its holder has time to stop
	Releasing
	Released
)

// Grant says that Redis keeps everybody else out for Length from Start, at least.
type Grant struct {
	Start  Instant
	Length time.Duration
	// Short says that Length is less than the TTL because a replica may lack the lock.
	Short bool
	// The fencing tokens that the lease may use. A renewal has none.
	FirstFence, LastFence int64
}

// Record is what Redis should hold for a lease. Requests may be repeated and
// overtake each other, so it has the count itself, and not a change to it.
type Record struct {
	Seq              int // rises with each change of Count or Fence
	Count            int
	Fence, LastFence int64
	// Confirmed is the Start of the latest grant; zero if there has been none.
	Confirmed Instant
}

// Outcome is what became of a request.
type Outcome uint8

// The outcomes. The first three come from Redis.
const (
	Done     Outcome = iota
	NotOwner         // the lock is free, or another's
	Revoked
	Failed  // it may have run, or may still
	NotSent // it cannot have run
	Denied  // as Failed, and sending it again will not help
)

// Answer is the end of one renewal or release.
type Answer struct {
	Outcome Outcome
	Err     error // nil only if it is Done
	// Of a renewal that is Done: what Redis granted, and the Seq that it was sent.
	Grant Grant
	Seq   int
}

// Action is what the caller of [Lease.Next] must do.
type Action uint8

// The actions.
const (
	Wait             Action = iota // until WakeAt, or the next event
	ReportLoss                     // stop the holder; this comes at most once
	ReportFree                     // a lost lock is open to others now, although its holder has not unlocked
	SendRenewal                    // which also writes the count
	SendNestedUnlock               // a renewal that lowers the count
	SendRelease
)

// Lease is the life of one owner id in Redis. It is not safe for concurrent use.
type Lease struct {
	ttl, minHold, linger time.Duration

	// What the holder may rely on.
	granted  Instant       // zero if it never was
	deadline Instant       // the greatest trustedUntil so far
	limit    Instant       // when the hold or the lingering ends, whatever Redis says; zero for never
	notice   time.Duration // for how long after the deadline others stay out, at least
	loss     error         // set once, perhaps only by the answer to the release

	// What Redis has.
	record     Record
	writtenSeq int     // the greatest record.Seq that Redis has confirmed
	doubted    Instant // Redis may have forgotten what it confirmed before then

	due   Instant // when to send the next request
	fault error   // why the latest failed; once Released, why the release was given up

	// The small fields stand together, since each lock allocates a Lease.
	state    State
	closed   bool  // the client is, so the lease is not renewed or passed on
	idle     bool  // it lingers, or has: there is no holder to tell of a loss
	reported bool  // the loss has been
	inRedis  bool  // an acquire may have left the lock, or a place in its line
	urgent   bool  // a goroutine waits for the next request
	lowered  bool  // that request is a nested unlock
	failures uint8 // in a row, counted up to 8
	releases uint8 // how many were sent, counted up to unusedReleases
}

// New returns a lease that is Wanted.
func New(ttl, minHold, linger time.Duration) Lease {
	return Lease{ttl: ttl, minHold: minHold, linger: linger}
}

// trustedUntil is the rule. Others can enter at g.Start + g.Length at the earliest.
// The holder is promised its notice in which to stop; the rest of the margin is
// for late timers, and for clocks that run at different rates.
func (l *Lease) trustedUntil(g Grant) (deadline Instant, notice time.Duration) {
	if notice = l.ttl / 10; g.Short {
		notice = min(notice, shortNotice)
	}
	return g.Start + g.Length - notice - g.Length/20 - 10*time.Millisecond, notice
}

// IsHeld reports whether the holder may rely on the lock now.
func (l *Lease) IsHeld(now Instant) bool {
	switch {
	case l.state != Held:
	case now >= l.deadline:
		l.lose(ErrExpired, now+l.notice+l.ttl/20) // by then it has expired
	case now >= l.limit && l.limit != 0:
		l.lose(errLimit, now+l.notice)
	}
	return l.state == Held
}

// lose ends the hold. If its holder has not unlocked by freeAt, the lease releases itself.
func (l *Lease) lose(why error, freeAt Instant) {
	if l.idle {
		if l.state == Held {
			l.state, l.due, l.urgent, l.failures, l.fault = Releasing, 1, true, 0, nil
		}
		return
	}
	if l.loss = why; l.state == Held {
		l.state, l.due, l.urgent = Lost, freeAt, false
	}
}

// Limit ends the hold at that time, unless it has an earlier limit.
func (l *Lease) Limit(at Instant) { l.limit = min(at, cmp.Or(l.limit, at)) }

// Use is what a waiter should make of a grant.
type Use uint8

// The uses.
const (
	Taken    Use = iota // the lease is Held
	AskAgain            // the lock is this lease's, and another acquire will extend it
	TooLate             // Redis answers too slowly for this TTL
)

// Offer gives a Wanted lease the grant of an acquire, or of a hand-over. A hand-over
// comes as a message and lasts less than the TTL, since its receiver may have died.
func (l *Lease) Offer(now Instant, g Grant) Use {
	deadline, notice := l.trustedUntil(g)
	handedOver := g.Length < l.ttl && !g.Short
	switch late := deadline-now < g.Length/5; {
	case l.state != Wanted, late && !handedOver:
		return TooLate
	case handedOver && (late || g.Length < l.ttl/4): // it may last only 0.9 s, so a short pause would lose it
		return AskAgain
	}
	l.state, l.granted, l.deadline, l.notice = Held, now, deadline, notice
	l.record = Record{Count: 1, Fence: g.FirstFence, LastFence: g.LastFence, Confirmed: g.Start}
	if l.due = renewalDue(g); handedOver {
		l.due = now + soon
	}
	return Taken
}

// renewalDue leaves half of g for retries before the deadline. The notice takes much
// of a short grant, so that is renewed early enough to get through a stall of 3 s.
func renewalDue(g Grant) Instant {
	if g.Short {
		return g.Start + max(g.Length/10, 100*time.Millisecond)
	}
	return g.Start + g.Length/3
}

// AcquireMayHaveRun reports that an acquire has perhaps won the lock or joined its line.
func (l *Lease) AcquireMayHaveRun(now Instant) {
	if l.inRedis = true; l.state >= Releasing {
		l.Release(now) // it may have run after the release, and won the lock for nobody
	}
}

// RenewalAnswered takes the answer to a SendRenewal or a SendNestedUnlock.
func (l *Lease) RenewalAnswered(now Instant, a Answer) {
	refused := a.Outcome == NotOwner || a.Outcome == Revoked
	switch {
	case l.state >= Releasing && !refused && a.Outcome != NotSent:
		l.Release(now) // it may have run after the release and a restart, and put the lock back for nobody
	case !l.IsHeld(now):
	case a.Outcome == Revoked:
		l.lose(a.Err, now+l.notice)
	case refused:
		l.lose(a.Err, now) // others can enter already
	case a.Outcome != Done:
		l.retry(now, a.Err)
	default:
		if deadline, notice := l.trustedUntil(a.Grant); deadline > l.deadline {
			l.deadline, l.notice = deadline, notice
		}
		l.failures, l.fault = 0, nil
		l.writtenSeq, l.record.Confirmed = max(l.writtenSeq, a.Seq), max(l.record.Confirmed, a.Grant.Start)
		// A renewal sent before a nested lock or a restart may be answered after it. Keep the earlier
		// due time then, or the new count or the renewal that restores the lock would wait a third of the TTL.
		if l.writtenSeq == l.record.Seq && l.record.Confirmed >= l.doubted {
			l.due = renewalDue(a.Grant)
		}
	}
}

// retry repeats a request that failed: after 10 ms, and then ever later.
func (l *Lease) retry(now Instant, fault error) {
	l.failures, l.fault = min(l.failures+1, 8), fault
	l.due = now + min(5*time.Millisecond<<l.failures, l.hangLimit()/2)
}

// hangLimit is how long a request may be out. It fits four times between a renewal and the deadline.
func (l *Lease) hangLimit() time.Duration { return min(l.ttl/8, longestHang) }

// Doubt has the lease renewed now, because Redis may have forgotten what it confirmed before since.
func (l *Lease) Doubt(now, since Instant) {
	if l.IsHeld(now) && l.record.Confirmed < since {
		l.doubted, l.due = max(l.doubted, since), now
	}
}

// Revoke ends the hold for a reason that did not come with an answer.
func (l *Lease) Revoke(now Instant, why error) {
	if l.IsHeld(now) {
		l.lose(why, now+l.notice)
	}
}

// SetCount has the hold count written, if it is news. changed says that something
// else is, which the caller adds to each request.
func (l *Lease) SetCount(now Instant, count int, changed bool) {
	if l.IsHeld(now) && (changed || count != l.record.Count) {
		l.lowered, l.record.Count = count < l.record.Count, count
		l.record.Seq++
		l.due, l.urgent = now, true
	}
}

// InTurn reports whether a new hold may start on the lease without asking Redis. One
// that has lingered through failing renewals may not, since it would be lost at once.
func (l *Lease) InTurn(now Instant) bool {
	return l.IsHeld(now) && now-l.granted < max(Turn, l.linger) && l.minHold == 0 && !l.closed &&
		(l.linger == 0 || l.deadline-now >= l.notice)
}

// CanPassOn reports whether that hold may be a writer's, which needs a fencing token of its own.
func (l *Lease) CanPassOn(now Instant) bool { return l.InTurn(now) && l.HasFencesLeft() }

// HasFencesLeft reports whether the grant has a fencing token that no hold has had.
func (l *Lease) HasFencesLeft() bool { return l.record.Fence < l.record.LastFence }

// PassOn starts another goroutine's hold with the next fencing token, if it can.
func (l *Lease) PassOn(now Instant) bool {
	if !l.CanPassOn(now) {
		return false
	}
	// Tell Redis the new token soon. If an earlier change is unconfirmed, its request will carry this one.
	// Lingering is for saving requests, so there the token waits for the next renewal.
	if l.writtenSeq == l.record.Seq && l.linger == 0 {
		l.due = l.granted + soon
	}
	l.record.Count, l.limit, l.idle = 1, 0, false
	l.record.Fence++
	l.record.Seq++
	return true
}

// Linger ends a hold, and keeps the lease for another until its time to linger is over. Whatever would
// make it Lost meanwhile releases it. That time counts from the grant, so that no use can prolong it.
func (l *Lease) Linger(now Instant) {
	if l.InTurn(now) && now < l.granted+l.linger {
		l.idle, l.limit = true, l.granted+l.linger
	} else {
		l.Release(now)
	}
}

// Reuse ends the lingering, if any, for a reader or a permit. It reports whether the lease is Held.
func (l *Lease) Reuse(now Instant) bool {
	switch {
	case !l.IsHeld(now) || !l.idle:
	case l.deadline-now < l.notice: // its renewals fail
		l.Release(now)
	default:
		l.idle, l.limit = false, 0
	}
	return l.state == Held
}

// StopLingering releases the lease if it has no holder.
func (l *Lease) StopLingering(now Instant) {
	if l.idle && l.state == Held {
		l.Release(now)
	}
}

// Release gives up the lock, or the wait for it.
func (l *Lease) Release(now Instant) {
	if !l.IsHeld(now) && l.granted == 0 && !l.inRedis {
		l.state = Released
		return
	}
	if l.state != Releasing {
		l.state, l.failures, l.fault = Releasing, 0, nil
		if l.granted == 0 {
			l.releases = 0 // an acquire that is answered after we gave up may have won the lock, so try anew
		}
	}
	l.due, l.urgent = now, true
}

// ReleaseAnswered takes the answer to a SendRelease.
func (l *Lease) ReleaseAnswered(now Instant, a Answer) {
	switch {
	case l.state != Releasing:
	case a.Outcome == Failed || a.Outcome == NotSent:
		l.retry(now, a.Err)
	case a.Outcome == Denied:
		l.GiveUp(a.Err)
	default:
		// The lock's absence proves no loss if an earlier try may have freed it,
		// or if it may have expired only after the unlock.
		gone := a.Outcome == NotOwner && l.releases == 1 && now < l.deadline
		if l.loss == nil && l.granted != 0 && (gone || a.Outcome == Revoked) {
			l.lose(a.Err, now)
		}
		l.state, l.due, l.fault = Released, 0, nil
	}
}

// GiveUp leaves a lease that is Releasing to its expiry.
func (l *Lease) GiveUp(why error) {
	if l.state == Releasing {
		l.state, l.due, l.fault = Released, 0, why
	}
}

// Close stops the renewals. A holder keeps the lock until its deadline.
func (l *Lease) Close() { l.closed = true }

// Next returns what to do now; ask again until it is Wait. backlog says that an
// earlier request has not left the process yet, so another would only queue behind it.
func (l *Lease) Next(now Instant, backlog bool) Action {
	held := l.IsHeld(now)
	switch {
	case l.loss != nil && !l.reported:
		l.reported = true
		return ReportLoss
	case l.due == 0 || l.due > now:
		return Wait
	case l.state == Lost:
		l.Release(now)
		return ReportFree
	case l.urgent:
	case backlog:
		l.due = now + l.hangLimit()
		return Wait
	case held && l.closed:
		l.due = l.deadline
		return Wait
	case !held && !l.releaseCanHelp(now):
		if l.GiveUp(l.fault); l.fault == nil {
			l.fault = errNoAnswer
		}
		return Wait
	}
	lowered := l.lowered
	l.due, l.urgent, l.lowered = now+l.hangLimit(), false, false
	switch {
	case !held:
		l.releases = min(l.releases+1, unusedReleases)
		return SendRelease
	case lowered:
		return SendNestedUnlock
	}
	return SendRenewal
}

// releaseCanHelp reports whether another try could free the lock before it expires.
func (l *Lease) releaseCanHelp(now Instant) bool {
	if l.granted == 0 {
		return l.releases < unusedReleases
	}
	return now < l.record.Confirmed+l.ttl
}

// WakeAt returns when to call Next if nothing happens before; zero for never.
func (l *Lease) WakeAt() Instant {
	if l.state == Held {
		return min(l.due, l.deadline, cmp.Or(l.limit, l.deadline))
	}
	return l.due
}

// State does not look at the time. Use IsHeld to decide whether a holder may go on.
func (l *Lease) State() State { return l.state }

// WasGranted reports whether the lease has ever been Held.
func (l *Lease) WasGranted() bool { return l.granted != 0 }

// Closed reports whether Close was called.
func (l *Lease) Closed() bool { return l.closed }

// Record returns what the next request should send.
func (l *Lease) Record() Record { return l.record }

// WrittenSeq returns the greatest [Record.Seq] that Redis has confirmed.
func (l *Lease) WrittenSeq() int { return l.writtenSeq }

// MinHoldLeft returns for how long after a release at now the lock must stay taken.
func (l *Lease) MinHoldLeft(now Instant) time.Duration {
	if l.granted == 0 {
		return 0
	}
	return max(0, l.granted+l.minHold-now)
}

// Forgo is for a lease that is to be given back unused. It then has no minimum hold, and does not linger.
func (l *Lease) Forgo() { l.minHold, l.linger = 0, 0 }

// LimitLeft returns for how long the hold may still go on, or zero if it has no limit.
func (l *Lease) LimitLeft(now Instant) time.Duration {
	if l.limit == 0 {
		return 0
	}
	return max(1, l.limit-now)
}

// Loss returns why the lease was lost, if it was, and how long its holder has to stop.
func (l *Lease) Loss() (notice time.Duration, why error) { return l.notice, l.loss }

// Fault returns why the latest request failed, if it did.
func (l *Lease) Fault() error { return l.fault }
