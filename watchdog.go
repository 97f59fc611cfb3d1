package remutex

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remutex/remutex/internal/alarm"
	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/store"
)

// This file renews and releases locks. It decides nothing: internal/lease says
// what to send and when, and this file sends it and reports the answers. It knows
// nothing of goroutines and their holds.

// instant is a time on the monotonic clock of [store.Store.Now]. Zero is none.
type instant = lease.Instant

// liveLease connects one [lease.Lease] to Redis, to the clock and to the
// goroutines that wait for it. None of those blocks in go-redis, which cannot be
// interrupted: they sleep on the alarm, and answers come on the store's goroutines.
type liveLease struct {
	dog        *watchdog
	key, owner string
	place      int          // its index in dog.leases; guarded by dog.mu
	unsent     atomic.Int32 // its requests that wait in the store
	listener   endListener
	lossLogged sync.Once

	mu      sync.Mutex
	rule    lease.Lease
	pending int32        // its acquires and releases that have had no answer
	unowned bool         // a release has found the lock not to be its own
	state   lease.State  // the rule's, when advanceLocked last looked
	cfg     *config      // the current holder's; all of them agree on sameLease
	extra   *store.Extra // replaced, never changed
	alarm   alarm.Alarm
	watchAt instant // when to have the store watch its server; zero once it does
	watched *store.Watched
	loss    error

	releaseBegan instant // when its first release was sent
}

// endListener's methods run under the lease's mutex, and must not block.
type endListener interface {
	// leaseEnded says that it can no longer be relied on, because it is lost or its client closed.
	leaseEnded(cause error)
	// leaseFreed says that a lost lease's holder has had its time to stop, and has not unlocked.
	leaseFreed()
	// leaseReleased says that a lease with WithLinger is done with.
	leaseReleased()
}

// holdState is what the holders of a lease want Redis to hold.
type holdState interface {
	state() (count int, loans string)
}

// lock takes mu and then reads the clock: a time from before a wait for mu could hide a deadline.
func (l *liveLease) lock() (now instant) {
	l.mu.Lock()
	return l.now()
}

func (l *liveLease) now() instant { return l.dog.store.Now() }

func (l *liveLease) advanceAndUnlock(now instant) {
	l.advanceLocked(now)
	l.mu.Unlock()
}

// advanceLocked follows every event. It does what the rule asks for, wakes the
// goroutines that wait for news, and sets the alarm for the next step.
func (l *liveLease) advanceLocked(now instant) {
	for action := lease.ReportLoss; action != lease.Wait; {
		switch action = l.rule.Next(now, l.unsent.Load() > 0); action {
		case lease.SendRenewal, lease.SendNestedUnlock:
			l.sendLocked(store.Renew, now, action == lease.SendNestedUnlock)
		case lease.SendRelease:
			l.pending, l.releaseBegan = l.pending+1, cmp.Or(l.releaseBegan, now)
			l.sendLocked(store.Release, now, false)
		case lease.ReportLoss:
			l.reportLossLocked()
		case lease.ReportFree:
			l.listener.leaseFreed()
		case lease.Wait:
		}
	}
	if from, to := l.state, l.rule.State(); from != to {
		if l.state, l.watchAt = to, 0; to == lease.Held {
			l.watchAt = now + store.WatchAfter
		} else if l.watched != nil {
			l.dog.store.Unwatch(l.watched, l)
			l.watched = nil
		}
		if l.dog.track(l, from, to); to == lease.Released && l.cfg.linger != 0 {
			l.listener.leaseReleased()
		}
	}
	if l.watchAt != 0 && l.watchAt <= now {
		l.watchAt, l.watched = 0, l.dog.store.Watch(l.cfg.prefix, l.key, l.rule.Record().Confirmed, l)
	}
	if l.alarm.Rouse(); l.state == lease.Released {
		l.alarm.Stop()
	}
	l.alarm.Set(min(l.rule.WakeAt(), cmp.Or(l.watchAt, l.rule.WakeAt())))
}

// Ring is the alarm's call: a request may be due, or the deadline may have come.
func (l *liveLease) Ring() {
	now := l.lock()
	l.alarm.Stop()
	l.advanceAndUnlock(now)
}

// Reclaim is the store's call after a restart, a failover or an eviction.
func (l *liveLease) Reclaim(since instant) {
	now := l.lock()
	l.rule.Doubt(now, since)
	l.advanceAndUnlock(now)
}

func (l *liveLease) sendLocked(kind store.Kind, now instant, unlocks bool) {
	op := l.opLocked(kind, l)
	op.Record, op.Unlocks, op.Keep = l.rule.Record(), unlocks, l.rule.MinHoldLeft(now)
	if l.extra != nil {
		op.Limit = l.rule.LimitLeft(now)
		switch {
		case kind != store.Release || l.extra.DetachedUntil == 0:
		case l.extra.Detaches != "":
			op.Keep = max(op.Keep, l.extra.DetachedUntil-now)
		default:
			op.Keep = max(op.Keep, time.Millisecond) // with 0, release_plain.lua would delete the detached hold
		}
	}
	l.dog.store.Submit(op)
}

func (l *liveLease) opLocked(kind store.Kind, done store.Receiver) store.Op {
	return store.Op{
		Kind: kind, Prefix: l.cfg.prefix, Key: l.key, Owner: l.owner, Acks: l.cfg.acks, Grace: l.cfg.grace, TTL: l.cfg.ttl,
		Extra: l.extra, Unsent: &l.unsent, Done: done,
	}
}

// Receive takes the answer to a renewal or a release.
func (l *liveLease) Receive(op *store.Op) {
	answer := op.Answer()
	failed := answer.Outcome >= lease.Failed
	now := l.lock()
	if op.Kind == store.Renew {
		// A writer's renewal may run after the lease has become a reader's, and find the lock not its own.
		if answer.Outcome == lease.NotOwner && kindOf(op.Extra) != kindOf(l.extra) {
			answer.Outcome = lease.Failed
		}
		failed = failed && l.rule.IsHeld(now)
		l.rule.RenewalAnswered(now, answer)
	} else {
		l.pending--
		// If a lease that was never granted is denied its release, the acquire has reported the same.
		failed = failed && l.state == lease.Releasing && (answer.Outcome != lease.Denied || l.rule.WasGranted())
		l.unowned = l.unowned || l.state == lease.Releasing && answer.Outcome == lease.NotOwner
		l.rule.ReleaseAnswered(now, answer)
		// A late copy of the acquire may yet win the lock for nobody, after the ticket was used or
		// revoked. The release that follows must not detach it again, and so revive the ticket.
		if answer.Outcome < lease.Failed && l.extra != nil && l.extra.Detaches != "" {
			l.editExtraLocked().Detaches = ""
		}
	}
	cfg := l.cfg
	l.advanceAndUnlock(now)
	switch name := cfg.nameOf(l.key); {
	case !failed:
	case op.Kind == store.Renew:
		l.dog.faults.note(cfg, "renewing", name, op.Err)
		cfg.observe(context.Background(), Event{Kind: EventRenewalError, Name: name, Lock: kindOf(op.Extra), Err: lockError(name, publicError(op.Err))})
	default:
		l.dog.faults.note(cfg, "releasing", name, op.Err)
	}
}

// checkLoss returns an ErrLost if the lease has been lost.
func (l *liveLease) checkLoss() error {
	now := l.lock()
	defer l.mu.Unlock()
	return l.lossLocked(now)
}

func (l *liveLease) lossLocked(now instant) error {
	if l.state == lease.Held && !l.rule.IsHeld(now) {
		l.advanceLocked(now) // the process was paused, and the alarm has not rung yet
	}
	return l.loss
}

func (l *liveLease) reportLossLocked() {
	notice, why := l.rule.Loss()
	reason := why.Error()
	if !errors.Is(why, lease.ErrExpired) {
		notice -= notice / 10 // the lease releases itself just then, and to end a process takes a moment
	} else if fault := l.rule.Fault(); fault != nil {
		reason += ": " + fault.Error()
	}
	cfg, kind, loss := l.cfg, kindOf(l.extra), lockError(l.cfg.nameOf(l.key), lossError{fmt.Errorf("%w: %s", ErrLost, reason), notice})
	l.loss = loss
	l.listener.leaseEnded(loss)
	// The user's code runs apart, so that it cannot delay the report of the next lock's loss.
	go func() {
		l.logLoss(cfg, kind, loss)
		if cfg.onLost != nil {
			cfg.onLost(cfg.nameOf(l.key), loss)
		}
	}()
}

func (l *liveLease) logLoss(cfg *config, kind LockKind, loss error) {
	l.lossLogged.Do(func() {
		cfg.log().Error("remutex: lock lost", "lock", cfg.nameOf(l.key), "error", loss)
		cfg.observe(context.Background(), Event{Kind: EventLoss, Name: cfg.nameOf(l.key), Lock: kind, Err: loss})
	})
}

// canPassOn reports whether the next goroutine may have this lease as it is.
func (l *liveLease) canPassOn() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.extra != nil || l.cfg.minHold != 0 || !l.rule.HasFencesLeft() {
		return false // as for most locks, and without a look at the clock
	}
	now := l.now()
	return l.lossLocked(now) == nil && l.rule.CanPassOn(now)
}

// passOn starts a hold with cfg on this lease, if it can, and returns its fencing token. seat is nil for a writer.
func (l *liveLease) passOn(cfg *config, seat *store.Extra) (fence int64, ok bool) {
	now := l.lock()
	defer l.advanceAndUnlock(now)
	switch {
	case !l.cfg.sameLease(cfg):
	case seat == nil:
		ok = l.extra == nil && l.rule.PassOn(now)
	default:
		ok = l.extra != nil && *l.extra == *seat && l.rule.InTurn(now) && l.rule.Reuse(now)
	}
	if ok {
		l.cfg = cfg
		l.beginLocked(now)
	}
	return l.rule.Record().Fence, ok
}

// beginLocked applies the options of a hold that starts now.
func (l *liveLease) beginLocked(now instant) {
	if l.cfg.maxHold > 0 {
		l.rule.Limit(now + l.cfg.maxHold)
	}
	if l.cfg.note != "" && (l.extra == nil || l.extra.Note == "") {
		l.editExtraLocked().Note = l.cfg.note
		l.rule.SetCount(now, 1, true)
	}
}

// becomeSeat makes a writer's lease one that shares the lock, if it can and agree returns true.
// While a minimum hold lasts, or once others have a part in the hold, it goes on keeping everybody out.
func (l *liveLease) becomeSeat(seat store.Seat, agree func() bool) {
	now := l.lock()
	defer l.advanceAndUnlock(now)
	if l.rule.IsHeld(now) && l.rule.MinHoldLeft(now) == 0 && (l.extra == nil || l.extra.LockOwner == "") && agree() {
		l.editExtraLocked().Seat = seat
		l.rule.SetCount(now, 1, true)
	}
}

func (l *liveLease) forgo() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rule.Forgo()
}

// editExtraLocked returns a copy to change, since requests that are under way have the old one.
func (l *liveLease) editExtraLocked() *store.Extra {
	extra := *cmp.Or(l.extra, &store.Extra{})
	l.extra = &extra
	return l.extra
}

// lockOwner returns the owner id under which Redis shows the lock.
func (l *liveLease) lockOwner() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lockOwnerLocked()
}

func (l *liveLease) lockOwnerLocked() string {
	if l.extra != nil && l.extra.LockOwner != "" {
		return l.extra.LockOwner
	}
	return l.owner
}

func (l *liveLease) borrows() bool { return l.lockOwner() != l.owner }

// update tells Redis the state of the holds, and waits a while for its answer.
func (l *liveLease) update(ctx context.Context, holds holdState) error {
	now := l.lock()
	l.startUpdateLocked(now, holds)
	return l.awaitUpdateAndUnlock(ctx, now)
}

func (l *liveLease) startUpdate(holds holdState) {
	l.startUpdateLocked(l.lock(), holds)
	l.mu.Unlock()
}

func (l *liveLease) startUpdateLocked(now instant, holds holdState) {
	// Two borrowers may get here in either order, so the state is read under mu. One may even
	// come after the last holder has left. It then sends a count of 1, since Redis reads 0 as unlocked.
	count, loans := holds.state()
	changed := loans != "" && l.rule.IsHeld(now) && (l.extra == nil || l.extra.Loans != loans)
	if changed {
		owner, extra := l.lockOwnerLocked(), l.editExtraLocked()
		extra.LockOwner, extra.Loans = owner, loans
	}
	l.rule.SetCount(now, max(1, count), changed)
	l.advanceLocked(now)
}

// keepAfterRelease has the release leave the lock taken for d, for whoever has the secret.
func (l *liveLease) keepAfterRelease(secret string, d time.Duration) {
	now := l.lock()
	defer l.mu.Unlock()
	if l.lossLocked(now) == nil {
		extra := l.editExtraLocked()
		extra.Detaches, extra.DetachedUntil = secret, now+d
	}
}

// release starts to give up the lease.
func (l *liveLease) release() {
	now := l.lock()
	_ = l.lossLocked(now)          // while the rule still has the fault that caused it
	if l.state < lease.Releasing { // a lost one may have released itself
		l.rule.Release(now)
	}
	l.advanceAndUnlock(now)
}
