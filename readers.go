package remutex

import (
	"strings"

	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/store"
	"github.com/remutex/remutex/internal/ticket"
)

// This file is the part of re-entry that is particular to readers. It does no I/O.
//
// Readers queue at the lock's gate like writers, but walk through without taking it. Those
// that come within one turn form a party, which has one lease: one place in the line in Redis,
// and then one seat in the lock. The last to leave releases it. So a process that reads
// without a break still has to ask again after each turn, and then waits behind any writer.
//
// A reader inside a write hold needs no seat. That hold covers it, and lasts until it has left.
// If a writer unlocks and only such readers remain, its lease becomes their seat.

// maxParty keeps the cost of an unlock from growing with the number of readers.
const maxParty = 64

// readers are those of one lock in this process. They are guarded by owners.mu.
type readers struct {
	byGoroutine map[int64]*hold
	anonymous   anonymousReaders
	count       int         // of all that are in a party
	inside      int         // of those that keep this process's writers out: they have a seat, and are not ousted
	latest      *ownedLease // whose party a new reader may be able to join
	waiting     int         // parties that have not been granted their lease
}

// party is the readers on one lease. It is guarded by owners.mu.
type party struct {
	members  gate // it admits none
	size     int
	cfg      *config // of its first member
	since    instant // when it began to wait, and then when it was granted its lease
	waiting  bool
	borrows  bool // from another process, so nobody else may join
	exported bool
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

// seatLocked puts h, which has passed the gate, in the latest party or in a new one.
func (o *owners) seatLocked(h *hold, wait bool) {
	r, now := h.lock.readersLocked(), o.dog.store.Now()
	if l := h.lock.lingering.Load(); l != nil && l.party != nil && l.party.cfg != nil && l.party.admits(h.cfg, now) {
		if h.lock.lingering.CompareAndSwap(l, nil) {
			r.latest = l
		}
	}
	l := r.latest
	if l == nil || !r.latestAdmits(h.cfg, now, wait) {
		if l = o.newPartyLocked(h, readerSeat, wait); wait {
			r.latest = l
		}
	}
	o.joinLocked(h, l)
}

// latestAdmits reports whether a reader can join the latest party without getting ahead of a
// writer in another process by more than a turn. Only a great crowd gets further ahead.
// A party that waits has one backoff between its members, so that must not be one that can stop.
func (r *readers) latestAdmits(cfg *config, now instant, wait bool) bool {
	p := r.latest.party
	if !p.waiting {
		return p.admits(cfg, now)
	}
	inTime := now-p.since < lease.Turn || r.waiting >= maxPlaces
	return inTime && wait && cfg.backOff == nil && p.hasRoomFor(cfg)
}

// admits is for a party that has been granted its lease.
func (p *party) admits(cfg *config, now instant) bool {
	return now-p.since < cfg.turn() && !p.borrows && p.hasRoomFor(cfg)
}

func (p *party) hasRoomFor(cfg *config) bool { return p.size < maxParty && p.cfg.sharesLeaseWith(cfg) }

func (o *owners) newPartyLocked(first *hold, extra *store.Extra, wait bool) *ownedLease {
	l := o.newLease(first, new(waitReason), extra, wait)
	l.party = &party{cfg: first.cfg, since: o.dog.store.Now(), waiting: true, borrows: extra.Borrows != ""}
	first.lock.readersLocked().waiting++
	return l
}

func (o *owners) joinLocked(h *hold, l *ownedLease) {
	if l.party == nil {
		l.party = new(party) // a writer's lease
	}
	h.lease = l
	l.party.members.push(h)
	l.party.size++
	h.lock.readersLocked().count++
	o.busy++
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

// departure is what follows from a reader's leaving its party.
type departure struct {
	cover, ended *hold // its cover, if it had one, and what leaveLocked would return for that
	last         bool  // the lease is done with
}

// leaveParty follows a reader's last unlock, or the end of its wait.
func (o *owners) leaveParty(h *hold) (d departure) {
	o.mu.Lock()
	defer o.mu.Unlock()
	r, l := h.lock.readersLocked(), h.lease
	l.party.members.remove(h)
	if l.party.size--; !h.ousted || h.goroutine != nobody {
		r.count--
	}
	switch {
	case h.cover != nil:
		h.cover.covered--
		d.cover, d.ended = h.cover, h.cover.endIfOver()
	case h.outermost != nil && !h.ousted:
		r.inside--
	}
	if d.last = l.party.size == 0 && h.cover == nil; d.last && l.party.waiting {
		r.waiting--
	}
	// If h could not enter on a lease that has been granted, that may be lost.
	if r.latest == l && (d.last || h.outermost == nil && !l.party.waiting) {
		r.latest = nil
	}
	if h.ousted {
		o.doneLocked(h.lock, 0)
	} else {
		o.doneLocked(h.lock, 1)
	}
	return d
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
	for at := h; at != nil; at, at.borrowers.admitted = at.borrowers.admitted, nil {
		at.covered, ended = 0, append(ended, at)
	}
	return ended
}

// partyAhead returns the latest party's lease, if that has not been granted.
func (o *owners) partyAhead(lock *localLock) *ownedLease {
	r := lock.readers.Load()
	if r == nil {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if r.latest == nil || !r.latest.party.waiting {
		return nil
	}
	return r.latest
}

// hasReaders reports whether any keeps this process's writers out.
func (o *owners) hasReaders(lock *localLock) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return lock.hasReaders()
}

// partyLoans is loans for a party. It is "" until one of its readers has been exported.
func (o *owners) partyLoans(l *ownedLease) string {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !l.party.exported {
		return ""
	}
	words := []string{"-"}
	for h := l.party.members.head; h != nil; h = h.next {
		if h.loan != "" && h.depth > 0 {
			words = append(words, h.loan)
		}
	}
	return strings.Join(words, ",")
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
