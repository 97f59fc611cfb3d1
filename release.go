package remutex

import (
	"context"
	"errors"
	"time"

	"github.com/remutex/remutex/internal/store"
)

// abandonedTries is how often the release of a lease that was never used is sent.
const abandonedTries = 3

// drop spends the lease's token and starts its release. A second call sends the
// release again, for an acquire that may have run after the first.
func (l *lease) drop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.checkLocked() // awaitRelease reports the loss
	if l.state != releasing {
		l.state, l.failures, l.fault = releasing, 0, nil
		l.client.unfinished.Add(1)
	}
	l.sendReleaseLocked()
	l.notifyLocked()
}

// awaitRelease waits a while for Redis to confirm what drop started.
func (l *lease) awaitRelease(ctx context.Context) error {
	l.mu.Lock()
	return l.awaitAndUnlock(ctx, func() bool { return l.state == released })
}

func (l *lease) sendReleaseLocked() {
	l.releases++
	l.submitLocked(store.Release)
	l.wakeAtLocked(time.Now().Add(l.hedgeLocked()))
}

// retryReleaseLocked sends the release again while that can still free the lock sooner.
func (l *lease) retryReleaseLocked() {
	if l.granted.IsZero() && l.releases < abandonedTries || time.Since(l.view.Heard) < l.cfg.ttl {
		l.sendReleaseLocked()
		return
	}
	if l.fault == nil {
		l.fault = errors.New("no answer before the lease ran out")
	}
	l.finishReleaseLocked()
}

func (l *lease) releasedLocked(op *store.Op) (fault error) {
	if l.state != releasing {
		return nil
	}
	if op.Err != nil && !isRefusal(op.Err) {
		if l.wakeAtLocked(l.retryAtLocked(op.Err)); store.IsPermanent(op.Err) {
			l.finishReleaseLocked()
		}
		return op.Err
	}
	// Finding another owner proves nothing if an earlier attempt may have run,
	// or if the lease may have run out since the unlock.
	gone := op.Err != nil && l.releases == 1 && time.Now().Before(l.deadline)
	if l.loss == nil && !l.granted.IsZero() && (gone || errors.Is(op.Err, store.ErrRevoked)) {
		l.loseLocked(op.Err.Error())
	}
	l.fault = nil
	l.finishReleaseLocked()
	return nil
}

// giveUpRelease stops a release that is under way, and reports whether that
// leaves a lock that was held.
func (l *lease) giveUpRelease() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != releasing {
		return false
	}
	l.fault = ErrClosed
	l.finishReleaseLocked()
	return !l.granted.IsZero()
}

func (l *lease) finishReleaseLocked() {
	l.state = released
	l.client.watchdog.forget(l)
	l.client.unfinished.Add(-1)
	l.notifyLocked()
}

// spend ends a lease that has left nothing in Redis so far.
func (l *lease) spend() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state = released
}

func (l *lease) isSpent() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state >= releasing
}
