package remutex

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remutex/remutex/internal/store"
)

// This file keeps the rule that everything rests on: a goroutine holds a lock
// only until the send time of its latest request that Redis confirmed, plus the
// lease, less a margin. trustedUntil states it, beginLocked and
// receiveRenewalLocked alone write the deadline, checkLocked enforces it, and
// scheduleLocked sees to it that checkLocked runs on time.

// soon is when a lease is renewed that Redis knows only in part: one that was
// handed over with a short expiry, or has passed to another goroutine.
const soon = 10 * time.Millisecond

// shortNotice is the most time to stop that a holder gets on a short lease.
const shortNotice = 3 * time.Second

// instant is a time on the monotonic clock of [store.Store.Now]. Zero is none.
type instant = store.Instant

// leaseState moves down this list, and may skip steps: an unlock takes held to
// releasing, and a wait that is given up takes wanted there, or to released if
// Redis has nothing of it. The one step back is from released to releasing,
// for a request that may have run after the release.
type leaseState uint8

const (
	wanted    leaseState = iota // not granted yet; a bid asks for it
	held                        // the watchdog renews it
	lost                        // its holder has been told, and has yet to unlock
	releasing                   // its token is spent; the watchdog repeats the release
	released
)

// spent reports whether the token must never hold the lock again.
func (s leaseState) spent() bool { return s == releasing || s == released }

// lease is one owner token's life in Redis. It never returns to wanted or held.
type lease struct {
	client *Client
	name   string
	key    string
	token  string
	alarm  alarm // guarded by the watchdog

	lossLogged sync.Once
	unsent     atomic.Int32 // its requests that wait in the store

	mu       sync.Mutex
	cfg      *config // the current holder's; all of them agree on sameLease
	state    leaseState
	view     store.LeaseState // what Redis should hold; Seq rises with each change
	written  int              // the greatest view.Seq that Redis has confirmed
	granted  instant          // none if it never was
	deadline instant          // the greatest trustedUntil so far
	notice   time.Duration    // how long after the deadline others stay out, at least
	watchAt  instant          // when to have the store watch its server; none once it does
	watched  *store.Watched
	doubted  instant // Redis may have forgotten what it confirmed before then
	due      instant // when the watchdog sends the next request
	failures int     // in a row
	fault    error   // the latest of them; once released, why the release was given up
	releases int     // how many were sent
	loss     error   // set once, perhaps only by the release
	contexts []*holdContext
	sleepers *sleeper
}

// trustedUntil returns when a holder must let go unless a later request is
// confirmed. Others can enter at g.Start + g.Lease at the earliest. The holder
// is promised its notice in which to stop; the rest of the margin is for late
// timers and clocks that run at different rates.
func trustedUntil(g store.Grant, ttl time.Duration) instant {
	return g.Start + g.Lease - noticeOf(g, ttl) - g.Lease/20 - 10*time.Millisecond
}

func noticeOf(g store.Grant, ttl time.Duration) time.Duration {
	if g.Short {
		return min(ttl/10, shortNotice)
	}
	return ttl / 10
}

// renewalDue leaves half of g for retries before the deadline. Notice takes much
// of a short lease, so that is renewed early enough to outlast a stall of 3 s.
func renewalDue(g store.Grant) instant {
	if g.Short {
		return g.Start + max(g.Lease/10, 100*time.Millisecond)
	}
	return g.Start + g.Lease/3
}

// beginLocked makes the lease held, unless less than a fifth of g is left in
// which to renew it.
func (l *lease) beginLocked(g store.Grant) bool {
	now, deadline := l.now(), trustedUntil(g, l.cfg.ttl)
	if deadline-now < g.Lease/5 {
		return false
	}
	l.state, l.granted, l.deadline, l.notice, l.watchAt = held, now, deadline, noticeOf(g, l.cfg.ttl), now+store.WatchAfter
	l.view = store.LeaseState{Count: 1, Fence: g.FirstFence, LastFence: g.LastFence, Heard: g.Start}
	if g.Lease < l.cfg.ttl && !g.Short {
		l.scheduleLocked(now + soon)
	} else {
		l.scheduleLocked(renewalDue(g))
	}
	return true
}

// receiveRenewalLocked takes the answer to a renewal, and returns any fault to log.
func (l *lease) receiveRenewalLocked(op *store.Op) (fault error) {
	switch {
	case l.state.spent() && !store.IsRefusal(op.Err) && !store.NeverSent(op.Err):
		l.dropLocked() // it may have run after the release, and restored the lock for nobody
	case !l.isHeldLocked():
		// An answer after the deadline revives nothing.
	case store.IsRefusal(op.Err):
		l.loseLocked(op.Err.Error())
	case op.Err != nil:
		l.retryLocked(op.Err)
		return op.Err
	default:
		if deadline := trustedUntil(op.Grant, l.cfg.ttl); deadline > l.deadline {
			l.deadline, l.notice = deadline, noticeOf(op.Grant, l.cfg.ttl)
		}
		l.failures, l.fault, l.view.Heard = 0, nil, max(l.view.Heard, op.Grant.Start)
		l.notifyLocked()
		// A newer Seq has a request scheduled already, which must not be put off.
		// Nor must the one that reclaims the lock, by an answer from before the event.
		if l.written = max(l.written, op.Lease.Seq); l.written == l.view.Seq && l.view.Heard >= l.doubted {
			l.scheduleLocked(renewalDue(op.Grant))
		}
	}
	return nil
}

// checkLocked returns the loss, if there has been one. It reads the clock
// itself: after a pause of the whole process, the holder may run before the
// watchdog does.
func (l *lease) checkLocked() error {
	if l.state == held && l.now() >= l.deadline {
		reason := "it could not be renewed in time"
		if l.fault != nil {
			reason += ": " + l.fault.Error()
		}
		l.loseLocked(reason)
	}
	return l.loss
}

func (l *lease) check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.checkLocked()
}

func (l *lease) isHeldLocked() bool { return l.checkLocked() == nil && l.state == held }

// wake is the watchdog's call. It finds a deadline passed, or sends what is due.
func (l *lease) wake() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.notifyLocked()
	_ = l.checkLocked() // a loss leaves nothing due
	now := l.now()
	if l.state == held && l.watchAt != 0 && l.watchAt <= now {
		l.watchAt, l.watched = 0, l.client.store.Watch(l.cfg.prefix, l.key, l.view.Heard, l)
	}
	switch {
	case l.due == 0 || l.due > now:
		l.scheduleLocked(l.due)
	case l.unsent.Load() > 0:
		l.scheduleLocked(now + l.resendAfterLocked()) // a second request would only queue behind the first
	case l.state == releasing:
		l.repeatReleaseLocked()
	case l.client.isClosed():
		l.scheduleLocked(l.deadline)
	default:
		l.sendLocked(store.Renew)
	}
}

// scheduleLocked sets when the next request is due, or with 0 that none is. The
// alarm of a held lease is never later than its deadline.
func (l *lease) scheduleLocked(due instant) {
	if l.due = due; l.state == held {
		if due = min(due, l.deadline); l.watchAt != 0 {
			due = min(due, l.watchAt)
		}
	}
	for s := l.sleepers; s != nil; s = s.next {
		if due == 0 || s.until < due {
			due = s.until
		}
	}
	if due != l.alarm.at {
		l.client.watchdog.set(l, due)
	}
}

// Reclaim renews the lease now, because Redis may have forgotten it.
func (l *lease) Reclaim(since instant) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state == held && l.view.Heard < since {
		l.doubted = max(l.doubted, since)
		l.scheduleLocked(l.now())
	}
}

func (l *lease) unwatchLocked() {
	if l.watched != nil {
		l.client.store.Unwatch(l.watched, l)
		l.watched = nil
	}
}

// revoke tells a holder in this process at once, rather than at its next renewal.
func (l *lease) revoke() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state == held {
		l.loseLocked(store.ErrRevoked.Error())
	}
}

// interrupt tells the lease's waiter or holder of Close.
func (l *lease) interrupt() {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.checkLocked() // a loss that is due comes first, and keeps its cause
	l.endContextsLocked(nil, lockError(l.name, ErrClosed))
	l.notifyLocked()
}

func (l *lease) loseLocked(reason string) {
	cfg, loss := l.cfg, lockError(l.name, lossError{fmt.Errorf("%w: %s", ErrLost, reason), l.notice})
	l.loss = loss
	l.endContextsLocked(nil, loss)
	l.notifyLocked()
	if l.state == held {
		l.state = lost
		l.unwatchLocked()
		l.scheduleLocked(0)
	}
	// The user's code runs apart, so that it cannot delay the next lock's loss.
	go func() {
		l.logLoss(cfg, loss)
		if cfg.onLost != nil {
			cfg.onLost(l.name, loss)
		}
	}()
}

func (l *lease) logLoss(cfg *config, loss error) {
	l.lossLogged.Do(func() {
		cfg.log().Error("remutex: lock lost", "lock", l.name, "error", loss)
		cfg.observe(context.Background(), Event{Kind: EventLoss, Name: l.name, Err: loss})
	})
}

func (l *lease) now() instant { return l.client.store.Now() }
