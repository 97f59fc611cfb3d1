package remutex

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/remutex/remutex/internal/store"
	"github.com/remutex/remutex/internal/ticket"
)

// This file passes holds between processes.

var errBorrowerInside = fmt.Errorf("%w: a borrower is inside the hold", ErrBusy)

// Detach ends this process's part in the hold, its contexts first, and keeps the
// lock taken for d with nobody renewing it. Until then any process may pass the
// ticket to [Mutex.Resume], once.
//
// It returns [ErrBusy] while a borrower is inside, and [ErrInvalid] for a hold that is
// itself borrowed, a reader or a permit; the hold then goes on. With [ErrUnavailable] it has ended, and
// the ticket is returned all the same, because it may work.
func (h *Hold) Detach(ctx context.Context, d time.Duration) (ticket string, err error) {
	switch {
	case h.isZero():
		return "", errNoHold
	case ctx == nil:
		return "", invalid("the context is nil")
	case d <= 0 || d > maxLease:
		return "", invalid("Detach for %v: must be more than 0, and at most a year", d)
	case h.hold.role != writing:
		return "", invalid("a reader or a permit cannot be detached")
	case h.hold.lender != nil || h.hold.lease.borrows():
		return "", invalid("a borrowed hold cannot be detached")
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if ticket, err = h.detachLocked(ctx, d); err != nil && ticket == "" && !errors.Is(err, ErrLost) {
		err = lockError(h.mutex.name(), err)
	}
	return ticket, err
}

func (h *Hold) detachLocked(ctx context.Context, d time.Duration) (string, error) {
	m, l := h.mutex, h.hold.lease
	if h.over {
		return "", ErrNotHeld
	}
	// If a borrower enters just after this look, Redis makes Resume wait for it.
	if h.hold.exported.Load() {
		asking, cancel := context.WithTimeout(context.WithoutCancel(ctx), answerWait)
		defer cancel()
		if op, err := m.client.ask(asking, m, store.Inspect, ""); err == nil && op.Holder.Owner == l.owner && op.Holder.Borrowers > 0 {
			return "", errBorrowerInside
		}
	}
	ended, alone := m.client.owners.leaveHold(h.hold, true)
	if !alone {
		return "", errBorrowerInside
	}
	for _, carrier := range m.client.contextsIn(ctx) {
		if carrier.hold == h.hold { // it is about to end, and answerWait bounds the wait
			ctx = context.WithoutCancel(ctx)
		}
	}
	secret := ticket.NewSecret()
	l.keepAfterRelease(secret, d)
	h.over, h.result = true, lockError(m.name(), fmt.Errorf("%w: it was detached", ErrNotHeld))
	err := m.afterLeaving(h.hold, ended).await(ctx)
	if err == nil {
		err = l.confirmDetached(ctx)
	}
	if errors.Is(err, ErrLost) {
		h.result = err
		return "", err
	}
	return string(ticket.New(ticket.Detached, m.key, secret)), err
}

// Resume takes over the hold that [Hold.Detach] gave this ticket for. The lock is
// never free in between. The new hold has m's options, a greater fencing token, and
// the old one's note. It waits for Redis as [Mutex.LockContext] does.
//
// A ticket that is used up, expired or revoked, or that Redis has forgotten, gives
// [ErrNotHeld]. One that is malformed, or for another lock, gives [ErrInvalid].
func (m *Mutex) Resume(ctx context.Context, text string) (*Hold, error) {
	if err := m.admits(ctx); err != nil {
		return nil, err
	}
	// The text may come from anybody, so no error repeats it.
	parsed := ticket.Parse(text, ticket.Detached)
	secret := parsed.Secret(m.key)
	switch {
	case m.role != writing:
		return nil, invalid("only the write side of a lock can be resumed")
	case parsed == "":
		return nil, invalid("the ticket does not come from Detach")
	case secret == "":
		return nil, invalid("the ticket is not for the lock %q under the prefix %q", m.name(), m.cfg.prefix)
	}
	start := m.cfg.observedNow()
	waiting, cancel := within(ctx, m.cfg.maxWait)
	defer cancel()
	h := m.client.owners.arriveToResume(m.key)
	h.cfg = m.cfg
	h.lease = m.client.owners.newLease(h, new(waitReason), &store.Extra{Resumes: secret}, true)
	err := m.await(waiting, h, untilDone)
	if errors.Is(err, errVoidTicket) {
		err = lockError(m.name(), fmt.Errorf("%w: the ticket is used up, or its hold has expired or was revoked", ErrNotHeld))
	}
	m.cfg.observe(ctx, Event{Kind: EventWait, Name: m.name(), Start: start, Err: err})
	return m.wrap(h, err)
}

// Export is Share for another process. It records in Redis the loan of each hold that
// ctx lends, and returns a ticket for [Client.Import], or "" if ctx lends none. ctx lends
// a hold if it derives from Share, or from Import. From then on all borrowers of
// those holds enter through Redis, one at a time, except that a reader's enter together.
//
// It waits for Redis until ctx ends, and returns [ErrLost] if a hold was lost. A
// ticket is safe in an HTTP header, a URL and an environment variable. Whoever has it can
// enter the holds for as long as they last. It has room for 128 locks.
func (c *Client) Export(ctx context.Context) (string, error) {
	if ctx == nil {
		return "", invalid("the context is nil")
	}
	if c.isClosed() {
		return "", fmt.Errorf("remutex: exporting: %w", ErrClosed)
	}
	var all ticket.Ticket
	var holds []*hold
	for _, lent := range c.contextsIn(ctx) {
		switch {
		case !lent.lends:
		case lent.hold == nil:
			all = all.Join(lent.imported)
		case all.Secret(lent.mutex.key) == "" && all.Locks() <= ticket.MaxLocks: // the innermost counts, as in a lock
			l := lent.hold.outermost.lease
			if secret, changed := c.owners.export(lent.hold, l.lockOwner()); secret != "" {
				all, holds = all.Join(ticket.New(ticket.Lent, lent.mutex.key, secret)), append(holds, changed)
				l.startUpdate(changed) // so that all share one round trip
			} else if err := l.checkLoss(); err != nil {
				return "", err
			}
		}
	}
	if all.Locks() > ticket.MaxLocks {
		return "", invalid("a ticket has room for %d locks", ticket.MaxLocks)
	}
	for _, h := range holds {
		if err := h.lease.awaitUpdate(ctx); err != nil {
			return "", err
		}
	}
	return string(all), nil
}

// Import returns a context with which a call that locks one of the ticket's holds enters
// it as a borrower, and has the lender's fencing token. While a borrower is inside, the
// lock stays taken even if the lender unlocks or crashes.
//
// It does no I/O, and text may come from anybody. If it is malformed, or its hold
// is over, it lends nothing, and the call waits like any other.
func (c *Client) Import(ctx context.Context, text string) context.Context {
	parsed := ticket.Parse(text, ticket.Lent)
	if parsed == "" || ctx == nil {
		return ctx
	}
	c.imports.Store(true)
	return &holdContext{Context: ctx, client: c, lends: true, imported: parsed}
}
