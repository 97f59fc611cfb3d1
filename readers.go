package remutex

import (
	"github.com/remutex/remutex/internal/store"
	"github.com/remutex/remutex/internal/ticket"
)

// This file is the part of re-entry that is particular to readers. It does no I/O.
//
// Readers queue at the lock's gate like writers, but walk through without taking it, and join a party.
//
// A reader inside a write hold needs no seat. That hold covers it, and lasts until it has left.
// If a writer unlocks and only such readers remain, its lease becomes their seat.

// readers are those of one lock in this process. They are guarded by owners.mu.
type readers struct {
	byGoroutine map[int64]*hold
	anonymous   anonymousReaders
	count       int         // of all that are in a party
	inside      int         // of those that keep this process's writers out: they have a seat, and are not ousted
	latest      *ownedLease // whose party a new reader may be able to join
	waiting     int         // parties that have not been granted their lease
}

// arriveToRead is arrive for a reader. To borrow from a writer it needs a cover,
// and then returns that. Call readUnder once it has the lock.
func (o *owners) arriveToRead(key string, goroutine int64, from *source, cfg *config, wait bool) (*hold, arrival) {
	o.mu.Lock()
	defer o.mu.Unlock()
	lock := o.lockLocked(key)
	if goroutine != anyone {
		if held := lock.readBy(goroutine); held != nil {
			held.deepen(1)
			return held, entered
		}
		if writer := lock.heldBy(goroutine); writer != nil {
			return o.readBesideLocked(writer, goroutine), entered
		}
	}
	lender := from.lenderOf(lock)
	if lender != nil && lender.role == reading {
		if lender.cover == nil || !lender.cover.lends() {
			return o.readBesideLocked(lender, goroutine), entered
		}
		// The writer may still lend its write side, and those borrowers must not be beside this one.
		lender, from.lender = lender.cover, lender.cover
	}
	if lender != nil && lender.loan == "" && lender.borrowers.head == nil {
		if inside := lender.borrowers.admitted; inside != nil && inside.hasLeft() {
			return o.readBesideLocked(inside, goroutine), entered // which only covers other readers
		}
	}
	if lender != nil || from.secret != "" && from.secret[0] != ticket.Reader {
		cover := &hold{lock: lock, goroutine: nobody, role: covering}
		cover.borrowFrom(from)
		return cover, o.enterLocked(cover, from, wait)
	}
	h := &hold{lock: lock, goroutine: goroutine, role: reading, cfg: cfg}
	switch {
	case from.secret != "":
		h.cfg = cfg.forBorrower()
		o.joinLocked(h, o.newPartyLocked(h, &store.Extra{Seat: readerSeat.Seat, Borrows: from.secret}, wait))
	case lock.gate.admitted == nil:
		o.seatLocked(h, wait)
	case wait:
		return h, lock.gate.join(h)
	default:
		return h, refused
	}
	return h, inParty
}

// readBesideLocked returns a new reader inside other, which is a reader or a write hold.
func (o *owners) readBesideLocked(other *hold, goroutine int64) *hold {
	from := other.outermost
	h := &hold{lock: other.lock, goroutine: goroutine, role: reading, cfg: from.cfg, fence: from.fence, cover: other}
	if other.role == reading {
		h.cover = other.cover
	}
	if h.cover != nil {
		h.cover.covered++
	}
	o.joinLocked(h, from.lease)
	o.enterToReadLocked(h)
	return h
}

// readUnder returns a new reader inside cover, which has the lock.
func (o *owners) readUnder(cover *hold, goroutine int64) *hold {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.readBesideLocked(cover, goroutine)
}

// ownSeatLocked is own for a reader.
func (o *owners) ownSeatLocked(h *hold) bool {
	if writer := h.lock.gate.admitted; writer != nil && writer.outermost != nil && !writer.isOver() {
		return false
	}
	if r, l := h.lock.readersLocked(), h.lease; l.party.waiting {
		l.party.waiting, l.party.since = false, o.dog.store.Now()
		if r.waiting--; !l.party.borrows && (r.latest == nil || !r.latest.party.waiting) {
			r.latest = l
		}
	}
	o.enterToReadLocked(h)
	return true
}

func (o *owners) enterToReadLocked(h *hold) {
	r := h.lock.readersLocked()
	h.outermost = h
	h.deepen(1)
	switch h.goroutine {
	case nobody:
	case anyone:
		r.anonymous.add(h)
	default:
		r.byGoroutine[h.goroutine] = h
	}
	if h.cover == nil {
		r.inside++
	}
	if h.lease.freed {
		o.oustReaderLocked(h)
	}
}

// oustReaderLocked is oustLocked for a reader whose lease is lost. A covered one follows its cover.
func (o *owners) oustReaderLocked(h *hold) {
	switch {
	case h.ousted || h.outermost == nil:
		return
	case h.cover != nil && !h.cover.outermost.ousted, h.cover == nil && !h.canBeOusted():
		return
	case h.cover == nil:
		h.lock.readersLocked().inside--
	}
	if h.ousted = true; h.goroutine == nobody {
		h.lock.readersLocked().count-- // its Release needs no entry in owners.locks, and may never come
	}
	o.doneLocked(h.lock, 1)
}

// leaveToRead is leave for a reader. own is the hold that the caller took, if it knows.
func (o *owners) leaveToRead(key string, goroutine int64, own *hold) (h, ended *hold) {
	o.mu.Lock()
	defer o.mu.Unlock()
	lock := o.locks[key]
	switch h = lock.readBy(goroutine); {
	case h == nil:
		return nil, nil
	case goroutine != anyone:
	case own != nil && own.depth > 0:
		h = own
	default:
		h = lock.readersLocked().anonymous.nextToLeave()
	}
	return h, o.leaveLocked(h)
}

// forget follows the last unlock of h.
func (r *readers) forget(h *hold) {
	if h.goroutine == anyone {
		r.anonymous.remove(h)
	} else {
		delete(r.byGoroutine, h.goroutine)
	}
}

// uncover ends the outermost write hold h and its borrowers' if only their readers are left,
// and returns them. Their lease must then become a seat, and h must vacate. A hold that
// was exported is left as it is, since it may have a writer from another process inside.
func (o *owners) uncover(h *hold) (ended []*hold) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if h.count.Load() > 0 || h.isOver() || h.exported.Load() {
		return nil
	}
	for reader := h.lease.party.members.head; reader != nil; reader = reader.next {
		reader.cover = nil
		h.lock.readersLocked().inside++
	}
	for at := h; at != nil; at = at.borrowers.admitted {
		ended = append(ended, at)
	}
	for _, at := range ended {
		at.covered, at.borrowers.admitted = 0, nil
	}
	return ended
}

// hasReaders reports whether any keeps this process's writers out.
func (o *owners) hasReaders(lock *localLock) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return lock.hasReaders()
}

func (l *localLock) readersLocked() *readers {
	if l.readers.Load() == nil {
		l.readers.Store(&readers{byGoroutine: map[int64]*hold{}})
	}
	return l.readers.Load()
}

func (l *localLock) hasReaders() bool {
	r := l.readers.Load()
	return r != nil && r.inside > 0
}

// readBy is heldBy for readers.
func (l *localLock) readBy(goroutine int64) *hold {
	if l == nil {
		return nil
	}
	switch r := l.readers.Load(); {
	case r == nil:
		return nil
	case goroutine == anyone:
		return r.anonymous.latest()
	default:
		return r.byGoroutine[goroutine]
	}
}
