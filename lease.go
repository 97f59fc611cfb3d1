package remutex

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remutex/remutex/internal/store"
)

// This file keeps the rule that everything rests on: a goroutine holds a lock
// only until the send time of its latest request that Redis confirmed, plus the
// lease, less a margin. trustedUntil states it, begin and renewed are the only
// writers of the deadline, and checkLocked enforces it.

const (
	// turn is how long after its grant a lease may pass from goroutine to
	// goroutine. Then it goes back through Redis, where other processes wait.
	turn = 2 * time.Millisecond
	// answerWait is how long an unlock or a nested lock waits for Redis.
	answerWait = time.Second
	// soon is when a lease is renewed that Redis knows only in part: one that
	// was handed over with a short expiry, or has passed to another goroutine.
	soon = 20 * time.Millisecond
)

// leaseState only moves down this list.
type leaseState uint8

const (
	wanted    leaseState = iota // not granted yet; a bid asks for it
	held                        // the watchdog renews it
	lost                        // its holder has been told, and has yet to unlock
	releasing                   // its token is spent; the watchdog repeats the release
	released
)

// lease is one owner token's life in Redis.
type lease struct {
	client *Client
	key    string
	token  string
	alarm  alarm // guarded by the watchdog

	lossLogged sync.Once

	mu       sync.Mutex
	cfg      *config // the current holder's; all of them agree on sameLease
	state    leaseState
	view     store.LeaseState
	written  int       // the greatest view.Seq that Redis has confirmed
	granted  time.Time // zero if it never was
	deadline time.Time
	failures int   // in a row
	fault    error // the latest of them
	releases int   // how many were sent
	loss     error
	contexts []*holdContext
	changed  chan struct{} // closed and cleared when a waiter should look again
}

// trustedUntil returns when a holder must let go unless a later request is
// confirmed. Others can enter at g.Start + g.Lease at the earliest. The holder
// is promised a tenth of its TTL in which to stop; the rest of the margin is for
// late timers and clocks that run at different rates.
func trustedUntil(g store.Grant, ttl time.Duration) time.Time {
	return g.Start.Add(g.Lease - ttl/10 - g.Lease/20 - 10*time.Millisecond)
}

// begin makes the lease held, unless g leaves too little time to renew it.
func (l *lease) begin(g store.Grant) (term, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now, deadline := time.Now(), trustedUntil(g, l.cfg.ttl)
	if deadline.Sub(now) < g.Lease/5 {
		return term{}, false
	}
	l.state, l.granted, l.deadline = held, now, deadline
	l.view = store.LeaseState{Count: 1, Fence: g.FirstFence, LastFence: g.LastFence, Heard: now}
	if g.Lease < l.cfg.ttl {
		l.wakeAtLocked(now.Add(soon))
	} else {
		l.wakeAtLocked(g.Start.Add(g.Lease / 3))
	}
	return term{lease: l, cfg: l.cfg, fence: l.view.Fence}, true
}

// check returns the loss, if the lease has been lost.
func (l *lease) check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.checkLocked()
}

// checkLocked reads the clock itself: after a pause of the whole process, the
// holder may run before the watchdog does.
func (l *lease) checkLocked() error {
	if l.state == held && time.Until(l.deadline) <= 0 {
		reason := "it could not be renewed in time"
		if l.fault != nil {
			reason += ": " + l.fault.Error()
		}
		l.loseLocked(reason)
	}
	return l.loss
}

func (l *lease) loseLocked(reason string) {
	if l.state == held {
		l.state = lost
		l.client.watchdog.forget(l)
	}
	name, cfg, loss := l.nameLocked(), l.cfg, lockError(l.nameLocked(), fmt.Errorf("%w: %s", ErrLost, reason))
	l.loss = loss
	l.endContextsLocked(nil, loss)
	l.notifyLocked()
	// The user's code runs apart, so that it cannot delay the next lock's loss.
	go func() {
		l.logLoss(cfg, name, loss)
		if cfg.onLost != nil {
			cfg.onLost(name, loss)
		}
	}()
}

func (l *lease) logLoss(cfg *config, name string, loss error) {
	l.lossLogged.Do(func() {
		cfg.log().Error("remutex: lock lost", "lock", name, "error", loss)
		cfg.observe(context.Background(), Event{Kind: EventLoss, Name: name, Err: loss})
	})
}

// passable reports whether the next goroutine may have this lease as it is.
func (l *lease) passable() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.passableLocked()
}

func (l *lease) passableLocked() bool {
	// A turn is over long before the deadline that begin accepts.
	return l.state == held && time.Since(l.granted) < turn &&
		l.view.Fence < l.view.LastFence && l.cfg.minHold == 0 && !l.client.isClosed()
}

// adopt starts the next goroutine's term on this lease, with the next token.
func (l *lease) adopt(cfg *config) (term, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.passableLocked() || !l.cfg.sameLease(cfg) {
		return term{}, false
	}
	if l.written == l.view.Seq {
		l.wakeAtLocked(l.granted.Add(soon))
	}
	l.cfg = cfg
	l.view.Count = 1
	l.view.Fence++
	l.view.Seq++
	return term{lease: l, cfg: cfg, fence: l.view.Fence}, true
}

// writeCount tells Redis the hold count, and waits a while for its answer.
func (l *lease) writeCount(ctx context.Context, count *atomic.Int64) error {
	l.mu.Lock()
	// Reading the count under mu gives the latest one the greatest Seq. It is 0
	// between two holders, when a release or the next holder's 1 follows.
	if n := int(max(1, count.Load())); l.checkLocked() == nil && l.state == held && n != l.view.Count {
		l.view.Count = n
		l.view.Seq++
		l.renewLocked()
	}
	seq := l.view.Seq
	return l.awaitAndUnlock(ctx, func() bool { return l.state != held || l.written >= seq })
}

// wake is the watchdog's call.
func (l *lease) wake() {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.state == releasing:
		l.retryReleaseLocked()
	case l.checkLocked() != nil || l.state != held:
	case l.client.isClosed():
		l.wakeAtLocked(l.deadline)
	default:
		l.renewLocked()
	}
}

func (l *lease) renewLocked() {
	l.submitLocked(store.Renew)
	l.wakeAtLocked(time.Now().Add(l.hedgeLocked()))
}

// Receive takes the answer to a renewal or a release.
func (l *lease) Receive(op *store.Op) {
	l.mu.Lock()
	cfg, name := l.cfg, l.nameLocked()
	var fault error
	if op.Kind == store.Renew {
		fault = l.renewedLocked(op)
	} else {
		fault = l.releasedLocked(op)
	}
	l.mu.Unlock()
	switch {
	case fault == nil:
	case op.Kind == store.Renew:
		l.client.faults.note(cfg, "renewing", name, fault)
		cfg.observe(context.Background(), Event{Kind: EventRenewalError, Name: name, Err: lockError(name, publicError(fault))})
	default:
		l.client.faults.note(cfg, "releasing", name, fault)
	}
}

func (l *lease) renewedLocked(op *store.Op) (fault error) {
	switch {
	case l.checkLocked() != nil || l.state != held:
		// An answer after the deadline revives nothing.
	case isRefusal(op.Err):
		l.loseLocked(op.Err.Error())
	case op.Err != nil:
		l.wakeAtLocked(l.retryAtLocked(op.Err))
		return op.Err
	default:
		if until := trustedUntil(op.Grant, l.cfg.ttl); until.After(l.deadline) {
			l.deadline = until
		}
		l.failures, l.fault, l.view.Heard = 0, nil, time.Now()
		if l.written = max(l.written, op.Lease.Seq); l.written == l.view.Seq {
			l.wakeAtLocked(op.Grant.Start.Add(op.Grant.Lease / 3))
		}
		l.notifyLocked()
	}
	return nil
}

func isRefusal(err error) bool {
	return errors.Is(err, store.ErrNotOwner) || errors.Is(err, store.ErrRevoked)
}

func (l *lease) submitLocked(kind store.Kind) {
	op := l.opLocked(kind, l)
	op.Lease = l.view
	if l.cfg.minHold > 0 && !l.granted.IsZero() {
		op.Keep = l.cfg.minHold - time.Since(l.granted)
	}
	l.client.store.Submit(op)
}

func (l *lease) opLocked(kind store.Kind, done store.Receiver) *store.Op {
	return &store.Op{Kind: kind, Prefix: l.cfg.prefix, Key: l.key, Token: l.token, Acks: l.cfg.acks, TTL: l.cfg.ttl, Done: done}
}

// hedgeLocked is how long a request may hang before another is sent past it.
func (l *lease) hedgeLocked() time.Duration { return min(l.cfg.ttl/8, 750*time.Millisecond) }

func (l *lease) retryAtLocked(fault error) time.Time {
	l.failures, l.fault = l.failures+1, fault
	return time.Now().Add(min(5*time.Millisecond<<min(l.failures, 8), l.hedgeLocked()/2))
}

// wakeAtLocked sets the watchdog's next call, for a held lease no later than its deadline.
func (l *lease) wakeAtLocked(at time.Time) {
	if l.state == held && at.After(l.deadline) {
		at = l.deadline
	}
	l.client.watchdog.set(l, at)
}

func (l *lease) notifyLocked() {
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

// awaitAndUnlock waits for done, for answerWait at most, and unlocks mu. It
// returns the loss if there was one, and ErrUnavailable if it gave up.
func (l *lease) awaitAndUnlock(ctx context.Context, done func() bool) error {
	patience := time.NewTimer(answerWait)
	defer patience.Stop()
	for waiting := true; waiting && !done(); l.mu.Lock() {
		if l.changed == nil {
			l.changed = make(chan struct{})
		}
		changed := l.changed
		l.mu.Unlock()
		select {
		case <-changed:
		case <-patience.C:
			waiting = false
		case <-ctx.Done():
			waiting = false
		}
	}
	cfg, name, loss, fault := l.cfg, l.nameLocked(), l.checkLocked(), l.fault
	answered := done() && (l.state != released || fault == nil)
	l.mu.Unlock()
	switch {
	case loss != nil:
		l.logLoss(cfg, name, loss) // the caller may be about to panic
		return loss
	case answered || ctx.Err() != nil:
		return nil
	case fault == nil:
		fault = fmt.Errorf("no answer within %v", answerWait)
		l.client.faults.note(cfg, "writing the hold count or releasing", name, fault)
	}
	return lockError(name, fmt.Errorf("%w: %w", ErrUnavailable, fault))
}

func (l *lease) name() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.nameLocked()
}

func (l *lease) nameLocked() string { return l.key[len(l.cfg.prefix):] }
