package remutex

import (
	"context"
	"errors"

	"github.com/remutex/remutex/internal/store"
)

// abandonedTries is how often the release of a lease that was never used is sent.
const abandonedTries = 3

// drop spends the lease's token and starts its release.
func (l *lease) drop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropLocked()
}

// dropLocked may come again, for a request that may have run after the release.
func (l *lease) dropLocked() {
	_ = l.checkLocked() // awaitRelease reports the loss
	if l.state != releasing {
		l.state, l.failures, l.fault = releasing, 0, nil
		l.client.unfinished.Add(1)
		if l.granted == 0 {
			l.releases = 0 // each acquire that comes back late gets its abandonedTries
		}
	}
	l.unwatchLocked()
	l.releases++
	l.notifyLocked()
	l.sendLocked(store.Release)
}

// awaitRelease waits a while for Redis to confirm what drop started.
func (l *lease) awaitRelease(ctx context.Context) error {
	l.mu.Lock()
	return l.awaitAndUnlock(ctx, "releasing", func() bool { return l.state == released })
}

// repeatReleaseLocked sends the release again while that can still free the lock sooner.
func (l *lease) repeatReleaseLocked() {
	if l.granted == 0 && l.releases < abandonedTries || l.granted != 0 && l.now() < l.view.Heard+l.cfg.ttl {
		l.releases++
		l.sendLocked(store.Release)
		return
	}
	if l.fault == nil {
		l.fault = errors.New("no answer before the lease ran out")
	}
	l.finishReleaseLocked()
}

// receiveReleaseLocked takes the answer to a release, and returns any fault to log.
func (l *lease) receiveReleaseLocked(op *store.Op) (fault error) {
	if l.state != releasing {
		return nil
	}
	if op.Err != nil && !store.IsRefusal(op.Err) {
		if l.retryLocked(op.Err); store.IsPermanent(op.Err) {
			l.finishReleaseLocked()
			if l.granted == 0 {
				return nil // the acquire has reported the same
			}
		}
		return op.Err
	}
	// Finding another owner proves nothing if another attempt may have run first,
	// or if the lease may have run out since the unlock.
	gone := op.Err != nil && l.releases == 1 && l.now() < l.deadline
	if l.loss == nil && l.granted != 0 && (gone || errors.Is(op.Err, store.ErrRevoked)) {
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
	return l.granted != 0
}

func (l *lease) finishReleaseLocked() {
	l.state = released
	l.notifyLocked()
	l.scheduleLocked(0)
	l.client.unfinished.Add(-1)
}
