package remutex

import (
	"strings"

	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/store"
)

// This file is how readers share a lease. It does no I/O.
//
// Those that come within one turn form a party, which has one lease: one place in the line in Redis,
// and then one seat in the lock. The last to leave releases it. So a process that reads without
// a break still has to ask again after each turn, and then waits behind any writer.

// maxParty keeps the cost of an unlock from growing with the number of readers.
const maxParty = 64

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
