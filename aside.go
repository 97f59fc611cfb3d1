package remutex

import (
	"strings"

	"github.com/remutex/remutex/internal/ticket"
)

// Some holds stand aside from their lock's gate, and Redis alone keeps them apart. One
// that comes with a ticket does, or it could queue behind a goroutine that waits
// for that very ticket's hold to end. So does one that was lost and never unlocked.

// free records that l was lost, and that other processes can have its lock by now.
func (o *owners) free(l *ownedLease) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if l.freed = true; l.holder != nil && !l.holder.isOver() {
		o.oustLocked(l.holder)
	}
	if l.party != nil {
		for h := l.party.members.head; h != nil; h = h.next {
			o.oustReaderLocked(h)
		}
	}
}

// canBeOusted reports whether this process's goroutines may pass h once it is lost. A plain
// Lock may guard memory of this process, so it keeps them out until it is unlocked. And
// the late unlock of a NonReentrant hold could not be told from that of its successor.
func (h *hold) canBeOusted() bool {
	return h.goroutine == nobody || h.goroutine != anyone && h.cfg.maxHold > 0
}

// oustLocked lets this process's goroutines past the lost hold h, if that is safe.
func (o *owners) oustLocked(h *hold) {
	if !h.canBeOusted() {
		return
	}
	for at := h; at != nil; at = at.borrowers.admitted {
		o.stopLendingLocked(at)
		at.noteAside()
	}
	o.vacateLocked(h)
	h.aside, h.ousted = true, true
}

// export gives h, its lenders and its borrowers a loan each, and returns h's, or "" if h
// lends nothing. All are needed: a borrower from another process must find out from
// Redis which of them is inside, and may still be there when its own lender has left.
//
// It also returns the outermost hold whose state has changed. lockOwner is that of h's lease.
func (o *owners) export(h *hold, lockOwner string) (loan string, changed *hold) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case !h.lends():
		return "", nil
	case h.role != reading:
		return h.exportStack(lockOwner), h.outermost
	case h.cover != nil:
		return ticket.ForReading(h.cover.exportStack(lockOwner)), h.cover.outermost
	case h.loan == "":
		h.loan, h.lease.party.exported = ticket.NewLoan(ticket.Reader, lockOwner), true
		h.exported.Store(true)
	}
	return h.loan, h
}

func (h *hold) exportStack(lockOwner string) string {
	lends := byte(ticket.Writer)
	if h.role == permitted {
		lends = ticket.Permit
	}
	for at := h.outermost; at != nil && at.loan == ""; at = at.borrowers.admitted {
		at.loan = ticket.NewLoan(lends, lockOwner)
		for w := at.borrowers.head; w != nil; w = at.borrowers.head {
			w.rerouted = true
			at.borrowers.dismiss(w)
		}
	}
	h.outermost.exported.Store(true)
	return h.loan
}

// loans lists those of an exported hold and its borrowers, as lua/borrow.lua wants them.
func (o *owners) loans(outermost *hold) string {
	o.mu.Lock()
	defer o.mu.Unlock()
	var words []string
	for at := outermost; at != nil; at = at.borrowers.admitted {
		switch {
		case at.depth > 0:
			words = append(words, at.loan)
		case at.covered > 0:
			words = append(words, ticket.ForReading(at.loan))
		default:
			words = append(words, "-")
		}
	}
	return strings.Join(words, ",")
}

// noteAside keeps the lock's asideHolds up to date with h.
func (h *hold) noteAside() {
	switch lock := h.lock; {
	case h.goroutine == nobody:
	case h.depth > 0 && lock.asideHolds == nil:
		lock.asideHolds = map[int64]*hold{h.goroutine: h}
	case h.depth > 0:
		lock.asideHolds[h.goroutine] = h
	case lock.asideHolds[h.goroutine] == h:
		delete(lock.asideHolds, h.goroutine)
	}
}
