package remutex

import (
	"context"
	"fmt"
)

// This file has the steps of an unlock, which all kinds of hold share.

// unlock undoes one lock, and returns the caller's hold if it has one. own is the hold
// that the caller took, if it knows.
func (m *Mutex) unlock(own *hold) (*hold, error) {
	u := m.startUnlock(own)
	return u.hold, u.await(context.Background())
}

// unlocking is an unlock that has been done in this process, and whose request is on its way.
type unlocking struct {
	mutex *Mutex
	hold  *hold // nil if the caller had none
	err   error // why not

	lease  *ownedLease
	awaits answer
	ended  *hold // the outermost hold that has, for the observer
}

// answer is what an unlock waits for.
type answer uint8

const (
	noAnswer answer = iota
	onlyLoss        // nothing was sent, but a loss must be reported
	updated
	released
)

// startUnlock does not block, and runs no code of the user's.
func (m *Mutex) startUnlock(own *hold) unlocking {
	if err := m.usable(); err != nil {
		return unlocking{err: err}
	}
	var h, ended *hold
	switch owners := &m.client.owners; m.role {
	case permitted:
		h = own
		ended, _ = owners.leaveHold(h, false)
	case reading:
		h, ended = owners.leaveToRead(m.key, m.caller(), own)
	default:
		h, ended = owners.leave(m.key, m.caller())
	}
	if h == nil {
		return unlocking{err: lockError(m.name(), m.notHolder())}
	}
	return m.afterLeaving(h, ended)
}

// notHolder says how the lock could be unlocked, given who has it.
func (m *Mutex) notHolder() error {
	if m.role == reading {
		return fmt.Errorf("%w for reading by this goroutine (to unlock in another goroutine, use Acquire, or lock and unlock with NonReentrant)", ErrNotHeld)
	}
	hint := "by this process (to release a lock in another process than took it, use Hold.Detach and Mutex.Resume)"
	switch holder := m.client.owners.holderOf(m.key); {
	case m.client.owners.holdOf(m.key, m.caller(), reading) != nil:
		hint = "for writing (it was locked for reading, so use RUnlock)"
	case holder == nil:
	case holder.goroutine == nobody:
		hint = "through Lock (it was taken as a Hold, which only Hold.Release frees)"
	case holder.goroutine == anyone:
		hint = "by this goroutine (it was locked with NonReentrant, so unlock it with NonReentrant)"
	default:
		hint = "by this goroutine (to unlock in another goroutine, use Acquire, or lock and unlock with NonReentrant)"
	}
	return fmt.Errorf("%w %s", ErrNotHeld, hint)
}

// afterLeaving follows h's leaving the owners, which has ended the holds up to ended.
func (m *Mutex) afterLeaving(h, ended *hold) unlocking {
	for at := h; ended != nil && at != ended.lender; at = at.lender {
		at.endContexts()
	}
	outermost, owners := h.outermost, &m.client.owners
	u := unlocking{mutex: m, hold: h, lease: outermost.lease}
	switch l := u.lease; {
	case h.role == reading:
		return m.afterReading(u, ended != nil)
	case ended == outermost:
		// The lock is done with: the lease goes to the next goroutine, or back to Redis.
		if u.ended = outermost; !l.canPassOn() || !owners.pass(outermost) {
			u.awaits = owners.letGo(l, outermost, func() { owners.vacate(outermost) })
		}
	case outermost.role == writing && outermost.count.Load() == 0 && downgrade(outermost):
		u.ended, u.awaits = outermost, updated
	default: // an outer lock, a lender or a reader still holds it
		if owners.hasLeft(h) {
			h.endContexts()
		}
		l.startUpdate(outermost)
		u.awaits = updated
	}
	return u
}

// downgrade lets other readers in beside those that are all that is left of a write hold, if it can.
func downgrade(outermost *hold) bool {
	var ended []*hold
	l := outermost.lease
	l.becomeSeat(readerSeat.Seat, func() bool {
		ended = l.owners.uncover(outermost)
		return ended != nil
	})
	if ended == nil {
		return false
	}
	for _, h := range ended {
		h.endContexts()
	}
	l.owners.vacate(outermost)
	return true
}

func (m *Mutex) afterReading(u unlocking, over bool) unlocking {
	h := u.hold
	if u.awaits = onlyLoss; !over {
		return u
	}
	switch d := m.client.owners.leaveParty(h); {
	case d.cover != nil:
		u = m.afterLeaving(d.cover, d.ended)
		u.hold = h
		return u
	case d.last:
		u.awaits = m.client.owners.letGo(u.lease, h, func() {})
	case h.exported.Load():
		u.lease.startUpdate(h)
		u.awaits = updated
	}
	if !h.since.IsZero() { // which it is if h has entered another's hold
		u.ended = h
	}
	return u
}

// await returns the result of the unlock. The end of ctx only cuts short the wait for Redis's answer.
func (u unlocking) await(ctx context.Context) error {
	if h := u.ended; h != nil && h.cfg.observer != nil {
		defer h.cfg.observe(context.Background(), Event{Kind: EventHold, Name: u.mutex.name(), Lock: h.role.kind(), Start: h.since})
	}
	switch u.awaits {
	case onlyLoss:
		return u.lease.awaitNothing()
	case updated:
		if u.hold.outermost.cfg.linger != 0 {
			return u.lease.awaitNothing()
		}
		return u.lease.awaitUpdateAndUnlock(ctx, u.lease.lock())
	case released:
		return u.lease.awaitRelease(ctx)
	default:
		return u.err
	}
}
