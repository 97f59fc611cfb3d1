package remutex

import (
	"context"
	"fmt"
	"time"

	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/store"
)

// This file is how a holder waits for the answer to a request that watchdog.go has sent.

// answerWait is how long an unlock or a nested lock waits for Redis.
const answerWait = time.Second

func (l *liveLease) awaitUpdateAndUnlock(ctx context.Context, now instant) error {
	seq := l.rule.Record().Seq
	return l.awaitAndUnlock(ctx, now, "updating the hold", func() bool { return l.state != lease.Held || l.rule.WrittenSeq() >= seq })
}

// awaitUpdate waits for the answer to startUpdate until ctx ends, or the lease does.
func (l *liveLease) awaitUpdate(ctx context.Context) error {
	now := l.lock()
	defer l.mu.Unlock()
	for seq := l.rule.Record().Seq; l.lossLocked(now) == nil && l.state == lease.Held && l.rule.WrittenSeq() < seq; now = l.now() {
		if ctx.Err() != nil {
			why := errNoAnswer
			if fault := l.rule.Fault(); fault != nil {
				why = publicError(fault)
			}
			return lockError(l.cfg.nameOf(l.key), fmt.Errorf("%w: %w", why, context.Cause(ctx)))
		}
		l.alarm.Sleep(ctx, &l.mu, now+answerWait)
	}
	return l.loss
}

// confirmDetached follows an awaitRelease that has reported nothing.
func (l *liveLease) confirmDetached(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch name := l.cfg.nameOf(l.key); {
	case l.unowned: // which an earlier try cannot explain: that would have left the lock this lease's
		return lockError(name, fmt.Errorf("%w: %w", ErrLost, store.ErrNotOwner))
	case ctx.Err() != nil && (l.state != lease.Released || l.rule.Fault() != nil):
		return lockError(name, fmt.Errorf("%w: %w", errNoAnswer, ctx.Err()))
	}
	return nil
}

// awaitRelease waits a while for Redis to confirm what release started.
func (l *liveLease) awaitRelease(ctx context.Context) error {
	err := l.awaitAndUnlock(ctx, l.lock(), "releasing", func() bool { return l.state == lease.Released })
	if err == nil {
		l.awaitOvertaken(ctx)
	}
	return err
}

// awaitOvertaken waits for the answer to a waiter's second acquire, and for the release that then follows.
// An acquire that runs after the first release takes the lock again, so a try made after the unlock
// would fail. The wait is short, since the acquire may never be answered.
func (l *liveLease) awaitOvertaken(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.extra != nil && l.extra.DetachedUntil != 0 {
		return // the lock stays taken anyway
	}
	for limit := l.releaseBegan + suspectSilence; l.pending > 0 && ctx.Err() == nil && l.now() < limit; {
		l.alarm.Sleep(ctx, &l.mu, limit)
	}
}

// awaitNothing ends an unlock that has sent no request.
func (l *liveLease) awaitNothing() error {
	now := l.lock()
	if l.lossLocked(now) == nil {
		l.mu.Unlock()
		return nil
	}
	return l.awaitAndUnlock(context.Background(), now, "", func() bool { return true })
}

// awaitAndUnlock waits for done, for answerWait at most, and unlocks mu. It
// returns the loss if there was one, and ErrUnavailable if Redis did not answer.
func (l *liveLease) awaitAndUnlock(ctx context.Context, now instant, action string, done func() bool) error {
	for limit := now + answerWait; !done() && ctx.Err() == nil && now < limit; now = l.now() {
		l.alarm.Sleep(ctx, &l.mu, limit)
	}
	cfg, kind, loss, fault := l.cfg, kindOf(l.extra), l.lossLocked(now), l.rule.Fault()
	answered := done() && (l.state != lease.Released || fault == nil)
	l.mu.Unlock()
	switch {
	case loss != nil:
		l.logLoss(cfg, kind, loss) // the caller may be about to panic
		return loss
	case answered || ctx.Err() != nil:
		return nil
	case fault == nil:
		fault = fmt.Errorf("no answer within %v", answerWait)
		l.dog.faults.note(cfg, action, cfg.nameOf(l.key), fault)
	}
	return lockError(cfg.nameOf(l.key), fmt.Errorf("%w: %w", ErrUnavailable, fault))
}
