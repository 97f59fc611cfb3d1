package remutex

import (
	"context"
	"slices"

	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/store"
)

// This file is WithLinger. A lease can always pass from one hold to the next within a turn of its
// grant. Lingering makes that turn longer, and lets the lease wait for the next hold if none is there yet.
//
// The lock's entry in owners keeps such a lease until it is released, and the next caller takes it out.
// That one must use it, or release it, since it would otherwise wait for its own process.

// letGo ends the last hold on l, which nobody in this process can join any more.
// leave must take that hold out of the owners. letGo returns what the unlock is to wait for.
func (o *owners) letGo(l *ownedLease, h *hold, leave func()) answer {
	if h.cfg.linger == 0 || !l.linger() {
		l.release()
		leave()
		return released
	}
	if h.exported.Load() {
		l.release() // the Export may not have written its loan yet; see pass
	}
	if leave(); !o.keep(h.lock.key, l) {
		l.release()
	}
	return noAnswer
}

// keep leaves l for the lock's next caller, unless others in this process already use that lock.
func (o *owners) keep(key string, l *ownedLease) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if l.gone {
		return false
	}
	if o.locks[key] != nil {
		if o.leaving == nil {
			o.leaving = map[string][]*ownedLease{}
		}
		o.leaving[key] = append(o.leaving[key], l)
		return false
	}
	o.lockLocked(key).lingering.Store(l)
	return true
}

// leaseReleased forgets a lease that has lingered.
func (l *ownedLease) leaseReleased() {
	o := l.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	l.gone = true
	if rest := slices.DeleteFunc(o.leaving[l.key], func(other *ownedLease) bool { return other == l }); len(rest) > 0 {
		o.leaving[l.key] = rest
	} else {
		delete(o.leaving, l.key)
	}
	if lock := o.locks[l.key]; lock != nil && lock.lingering.CompareAndSwap(l, nil) {
		o.doneLocked(lock, 0)
	}
}

// takeLingering returns the lease that the lock's latest holder has left, if there is one.
func (l *localLock) takeLingering() *ownedLease {
	if l.lingering.Load() == nil {
		return nil
	}
	return l.lingering.Swap(nil)
}

// dismiss releases a lease that the caller cannot use. A try must wait for that, or it could find the lock busy.
func (l *ownedLease) dismiss(ctx context.Context, p patience) {
	if l.abandon(); p == tryOnce {
		_ = l.awaitRelease(ctx) // if Redis does not answer, the try finds that out
	}
}

// awaitOwnReleases keeps tries from overtaking releases that no unlock has waited for.
// It first starts those of the leases that linger and are of no use to them.
func (s lockSet) awaitOwnReleases(ctx context.Context) {
	var leases []*ownedLease
	client := s[0].mutex.client
	client.store.Together(func() {
		for _, c := range s {
			if c.arrival != contender && c.arrival != inParty {
				continue
			}
			lock := c.hold.lock
			l := lock.lingering.Load()
			if l != nil && (c.hold.role == reading || c.hold.role == writing && !l.canPassOn()) && lock.lingering.CompareAndSwap(l, nil) {
				l.abandon()
				leases = append(leases, l)
			}
			client.owners.mu.Lock()
			leases = append(leases, client.owners.leaving[lock.key]...)
			client.owners.mu.Unlock()
		}
	})
	if len(leases) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, answerWait)
	defer cancel()
	for _, l := range leases {
		_ = l.awaitRelease(ctx) // if Redis does not answer, the try finds that out
	}
}

// linger starts the wait for another hold, or else the release. It does neither, and
// returns false, if the unlock must go the usual way.
func (l *liveLease) linger() bool {
	now := l.lock()
	defer l.advanceAndUnlock(now)
	switch {
	case l.lossLocked(now) != nil, l.dog.draining.Load(), l.extra != nil && l.extra.Detaches != "":
		return false
	case l.isPlainLocked() && l.cfg.minHold == 0 && (l.extra != nil || l.rule.CanPassOn(now)):
		l.rule.Linger(now)
	default:
		l.rule.Release(now)
	}
	return true
}

// isPlainLocked reports whether nothing in Redis ties the lease to one hold, as a note or a loan does.
func (l *liveLease) isPlainLocked() bool {
	return l.extra == nil || *l.extra == store.Extra{Seat: l.extra.Seat}
}

// turn is for how long after its grant a lease may start new holds.
func (c *config) turn() instant { return max(lease.Turn, c.linger) }
