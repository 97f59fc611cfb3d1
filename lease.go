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
// lease, less a margin. trustedUntil states it, beginLocked and renewedLocked
// alone write the deadline, and checkLocked enforces it.

const (
	// turn is how long after its grant a lease may pass from goroutine to
	// goroutine, if its fencing tokens last. Then it goes back through Redis,
	// where other processes wait.
	turn = 2 * time.Millisecond
	// answerWait is how long an unlock or a nested lock waits for Redis.
	answerWait = time.Second
	// soon is when a lease is renewed that Redis knows only in part: one that
	// was handed over with a short expiry, or has passed to another goroutine.
	soon = 10 * time.Millisecond
)

// instant is a time on the monotonic clock of [store.Store.Now]. Zero is none.
type instant = store.Instant

type leaseState uint8

const (
	wanted    leaseState = iota // not granted yet; a bid asks for it
	held                        // the watchdog renews it
	lost                        // its holder has been told, and has yet to unlock
	releasing                   // its token is spent; the watchdog repeats the release
	released
)

// lease is one owner token's life in Redis. It never returns to wanted or held.
type lease struct {
	client *Client
	name   string
	key    string
	token  string
	alarm  alarm // guarded by the watchdog

	lossLogged sync.Once

	mu       sync.Mutex
	cfg      *config // the current holder's; all of them agree on sameLease
	state    leaseState
	view     store.LeaseState
	written  int     // the greatest view.Seq that Redis has confirmed
	granted  instant // none if it never was
	deadline instant
	due      instant // when the watchdog sends the next request
	failures int     // in a row
	fault    error   // the latest of them
	releases int     // how many were sent
	loss     error
	contexts []*holdContext
	sleepers *sleeper
}

// trustedUntil returns when a holder must let go unless a later request is
// confirmed. Others can enter at g.Start + g.Lease at the earliest. The holder
// is promised a tenth of its TTL in which to stop; the rest of the margin is for
// late timers and clocks that run at different rates.
func trustedUntil(g store.Grant, ttl time.Duration) instant {
	return g.Start + g.Lease - ttl/10 - g.Lease/20 - 10*time.Millisecond
}

// beginLocked makes the lease held, unless g leaves too little time to renew it.
func (l *lease) beginLocked(g store.Grant) bool {
	now, deadline := l.now(), trustedUntil(g, l.cfg.ttl)
	if deadline-now < g.Lease/5 {
		return false
	}
	l.state, l.granted, l.deadline = held, now, deadline
	l.view = store.LeaseState{Count: 1, Fence: g.FirstFence, LastFence: g.LastFence, Heard: g.Start}
	if g.Lease < l.cfg.ttl {
		l.scheduleLocked(now + soon)
	} else {
		l.scheduleLocked(g.Start + g.Lease/3)
	}
	return true
}

func (l *lease) renewedLocked(op *store.Op) (fault error) {
	switch {
	case l.state >= releasing && !isRefusal(op.Err) && !store.NeverSent(op.Err):
		l.dropLocked() // it may have run after the release, and restored the lock for nobody
	case !l.isHeldLocked():
		// An answer after the deadline revives nothing.
	case isRefusal(op.Err):
		l.loseLocked(op.Err.Error())
	case op.Err != nil:
		l.retryLocked(op.Err)
		return op.Err
	default:
		l.deadline = max(l.deadline, trustedUntil(op.Grant, l.cfg.ttl))
		l.failures, l.fault, l.view.Heard = 0, nil, max(l.view.Heard, op.Grant.Start)
		l.notifyLocked()
		if l.written = max(l.written, op.Lease.Seq); l.written == l.view.Seq {
			l.scheduleLocked(op.Grant.Start + op.Grant.Lease/3)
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

func (l *lease) loseLocked(reason string) {
	cfg, loss := l.cfg, lockError(l.name, fmt.Errorf("%w: %s", ErrLost, reason))
	l.loss = loss
	l.endContextsLocked(nil, loss)
	l.notifyLocked()
	if l.state == held {
		l.state = lost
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

// passable reports whether the next goroutine may have this lease as it is.
func (l *lease) passable() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.passableLocked()
}

func (l *lease) passableLocked() bool {
	// A turn is over long before any deadline that beginLocked accepts.
	return l.state == held && l.view.Fence < l.view.LastFence && l.cfg.minHold == 0 &&
		l.now()-l.granted < turn && !l.client.isClosed()
}

// adopt starts the next goroutine's term on this lease, with the next token.
func (l *lease) adopt(cfg *config) (term, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.passableLocked() || !l.cfg.sameLease(cfg) {
		return term{}, false
	}
	if l.written == l.view.Seq {
		l.scheduleLocked(l.granted + soon)
	}
	l.cfg = cfg
	l.view.Count = 1
	l.view.Fence++
	l.view.Seq++
	return l.termLocked(), true
}

func (l *lease) termLocked() term { return term{lease: l, cfg: l.cfg, fence: l.view.Fence} }

// writeCount tells Redis the hold count, and waits a while for its answer.
func (l *lease) writeCount(ctx context.Context, count *atomic.Int64) error {
	l.mu.Lock()
	// Reading the count under mu gives the latest one the greatest Seq. It is 0
	// between two holders, when a release or the next holder's 1 follows.
	if n := int(max(1, count.Load())); l.isHeldLocked() && n != l.view.Count {
		l.view.Count = n
		l.view.Seq++
		l.sendLocked(store.Renew)
	}
	seq := l.view.Seq
	return l.awaitAndUnlock(ctx, func() bool { return l.state != held || l.written >= seq })
}

// awaitAndUnlock waits for done, for answerWait at most, and unlocks mu. It
// returns the loss if there was one, and ErrUnavailable if Redis did not answer.
func (l *lease) awaitAndUnlock(ctx context.Context, done func() bool) error {
	for limit := l.now() + answerWait; !done() && ctx.Err() == nil && l.now() < limit; {
		l.sleepLocked(ctx, limit)
	}
	cfg, loss, fault := l.cfg, l.checkLocked(), l.fault
	answered := done() && (l.state != released || fault == nil)
	l.mu.Unlock()
	switch {
	case loss != nil:
		l.logLoss(cfg, loss) // the caller may be about to panic
		return loss
	case answered || ctx.Err() != nil:
		return nil
	case fault == nil:
		fault = fmt.Errorf("no answer within %v", answerWait)
		l.client.faults.note(cfg, "writing the hold count", l.name, fault)
	}
	return lockError(l.name, fmt.Errorf("%w: %w", ErrUnavailable, fault))
}

// sendLocked sends a renewal or a release, and schedules another in case it hangs.
func (l *lease) sendLocked(kind store.Kind) {
	now, op := l.now(), l.opLocked(kind, l)
	if op.Lease = l.view; l.granted != 0 {
		op.Keep = max(0, l.granted+l.cfg.minHold-now)
	}
	l.client.store.Submit(op)
	l.scheduleLocked(now + l.hedgeLocked())
}

func (l *lease) opLocked(kind store.Kind, done store.Receiver) store.Op {
	return store.Op{Kind: kind, Prefix: l.cfg.prefix, Key: l.key, Token: l.token, Acks: l.cfg.acks, TTL: l.cfg.ttl, Done: done}
}

func (l *lease) hedgeLocked() time.Duration { return min(l.cfg.ttl/8, 750*time.Millisecond) }

func (l *lease) retryLocked(fault error) {
	l.failures, l.fault = l.failures+1, fault
	l.scheduleLocked(l.now() + min(5*time.Millisecond<<min(l.failures, 8), l.hedgeLocked()/2))
}

// Receive takes the answer to a renewal or a release.
func (l *lease) Receive(op *store.Op) {
	action, receive := "releasing", (*lease).releasedLocked
	if op.Kind == store.Renew {
		action, receive = "renewing", (*lease).renewedLocked
	}
	l.mu.Lock()
	cfg, fault := l.cfg, receive(l, op)
	l.mu.Unlock()
	if fault == nil {
		return
	}
	l.client.faults.note(cfg, action, l.name, fault)
	if op.Kind == store.Renew {
		cfg.observe(context.Background(), Event{Kind: EventRenewalError, Name: l.name, Err: lockError(l.name, publicError(fault))})
	}
}

func isRefusal(err error) bool {
	return errors.Is(err, store.ErrNotOwner) || errors.Is(err, store.ErrRevoked)
}

func (l *lease) now() instant { return l.client.store.Now() }
