package remutex

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/remutex/remutex/internal/store"
)

// This file sends a lease's renewals and releases, and waits for their answers.

// answerWait is how long an unlock or a nested lock waits for Redis.
const answerWait = time.Second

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
	return l.awaitAndUnlock(ctx, "writing the hold count", func() bool { return l.state != held || l.written >= seq })
}

// awaitAndUnlock waits for done, for answerWait at most, and unlocks mu. It
// returns the loss if there was one, and ErrUnavailable if Redis did not answer.
func (l *lease) awaitAndUnlock(ctx context.Context, action string, done func() bool) error {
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
		l.client.faults.note(cfg, action, l.name, fault)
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
	l.scheduleLocked(now + l.resendAfterLocked())
}

func (l *lease) opLocked(kind store.Kind, done store.Receiver) store.Op {
	return store.Op{
		Kind: kind, Prefix: l.cfg.prefix, Key: l.key, Token: l.token, Acks: l.cfg.acks, Grace: l.cfg.grace, TTL: l.cfg.ttl,
		Unsent: &l.unsent, Done: done,
	}
}

// resendAfterLocked is how long a request may hang. It fits four times between a
// renewal and the deadline, and leaves an unlock time for a second answer.
func (l *lease) resendAfterLocked() time.Duration { return min(l.cfg.ttl/8, answerWait*3/4) }

// retryLocked repeats a request that failed: after 10 ms, and then ever later.
func (l *lease) retryLocked(fault error) {
	l.failures, l.fault = l.failures+1, fault
	l.scheduleLocked(l.now() + min(5*time.Millisecond<<min(l.failures, 8), l.resendAfterLocked()/2))
}

// Receive takes the answer to a renewal or a release.
func (l *lease) Receive(op *store.Op) {
	var fault error
	l.mu.Lock()
	cfg := l.cfg
	if op.Kind == store.Renew {
		fault = l.receiveRenewalLocked(op)
	} else {
		fault = l.receiveReleaseLocked(op)
	}
	l.mu.Unlock()
	switch {
	case fault == nil:
	case op.Kind == store.Renew:
		l.client.faults.note(cfg, "renewing", l.name, fault)
		cfg.observe(context.Background(), Event{Kind: EventRenewalError, Name: l.name, Err: lockError(l.name, publicError(fault))})
	default:
		l.client.faults.note(cfg, "releasing", l.name, fault)
	}
}
