package remutex

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/remutex/remutex/internal/store"
)

// This file has the steps of a lock, which all kinds of hold share.

var (
	errRerouted   = errors.New("the caller must arrive again")
	errVoidTicket = errors.New("the ticket is of no use")
	errUpgrade    = fmt.Errorf("%w: a reader cannot become a writer, since two that tried would wait for each other; "+
		"unlock the read side first", ErrInvalid)
)

// lock takes the lock for caller, which is a goroutine, anyone or nobody. A busy tryOnce gives a bare ErrBusy.
func (m *Mutex) lock(ctx context.Context, caller int64, p patience) (*hold, error) {
	if err := m.admits(ctx); err != nil {
		return nil, err
	}
	start, waiting := m.cfg.observedNow(), ctx
	c := m.claim(ctx, caller, p)
	if p == untilDone && c.arrival != entered {
		var cancel context.CancelFunc
		waiting, cancel = within(ctx, m.cfg.maxWait)
		defer cancel()
	}
	if p == tryOnce && m.client.watchdog.lingers.Load() {
		lockSet{c}.awaitOwnReleases(ctx)
	}
	err := c.complete(waiting)
	if c.report(ctx, start, err); err != nil {
		return nil, err
	}
	return c.hold, nil
}

// admits returns why a call cannot even start.
func (m *Mutex) admits(ctx context.Context) error {
	switch err := m.usable(); {
	case err != nil:
		return err
	case ctx == nil:
		return invalid("the context is nil")
	case m.client.watchdog.draining.Load() && !m.mayFinish(ctx):
		return lockError(m.name(), ErrClosed)
	}
	return nil
}

// within applies WithMaxWait.
func within(ctx context.Context, maxWait time.Duration) (context.Context, context.CancelFunc) {
	if maxWait > 0 {
		return context.WithTimeout(ctx, maxWait)
	}
	return ctx, func() {}
}

// wait takes h from its arrival to the lock.
func (m *Mutex) wait(ctx context.Context, h *hold, arrival arrival, from source, p patience) error {
	if arrival == queued {
		if err := m.awaitAdmission(ctx, h); err != nil {
			return m.failure(ctx, &h.lock.reason, err)
		}
		arrival = h.admission()
	}
	switch arrival {
	case refused:
		return m.failure(ctx, &h.lock.reason, h.lock.reason.at(m.client.store.Now(), ErrBusy))
	case upgrade:
		return lockError(m.name(), errUpgrade)
	case rerouted:
		return errRerouted
	case inParty:
		if left := h.lock.takeLingering(); left != nil {
			left.dismiss(ctx, p)
		}
		return m.await(ctx, h, p)
	case entered:
		return m.reenter(ctx, h, p)
	case byTicket:
		return m.borrow(ctx, h, from, p)
	default:
		return m.contend(ctx, h, p)
	}
}

func (m *Mutex) awaitAdmission(ctx context.Context, h *hold) error {
	for stop := m.client.draining; ; stop = m.client.closed {
		err := ErrClosed
		select {
		case <-h.ready:
			return nil
		case <-ctx.Done():
			err = ctx.Err()
		case <-stop:
			if m.mayFinish(ctx) {
				continue
			}
		}
		if m.client.owners.withdraw(h) {
			return err
		}
		return nil
	}
}

// failure words the error that ended a wait.
func (m *Mutex) failure(ctx context.Context, reason *waitReason, err error) error {
	switch {
	case err == ErrBusy, err == errVoidTicket, err == errRerouted: //nolint:errorlint // only the bare value is a single try's
		return err
	case err == ctx.Err(): //nolint:errorlint // a timeout of go-redis's may wrap the same
		why := reason.at(m.client.store.Now(), errNoAnswer)
		if m.isBehindLoss() {
			why = errBehindLoss
		}
		err = fmt.Errorf("%w: %w", why, err)
		if cause := context.Cause(ctx); errors.Is(cause, ErrLost) {
			err = fmt.Errorf("%w: %w", err, cause)
		}
	}
	return lockError(m.name(), err)
}

// contend gets a lease for h, which is at the lock's gate: the one that the
// goroutine before it left, or one from Redis.
func (m *Mutex) contend(ctx context.Context, h *hold, p patience) error {
	h.cfg = m.cfg
	if h.lease == nil {
		if h.lease = h.lock.takeLingering(); h.lease != nil && ctx.Err() != nil {
			h.lease.abandon() // the next goroutine may get h's place in line, and would wait for it
		}
	}
	if left := h.lease; left != nil {
		if fence, ok := left.passOn(m.cfg, m.seat); ok {
			h.fence = fence
			return m.begin(ctx, h, p)
		}
		if left.takeOver(m.cfg) {
			return m.await(ctx, h, p)
		}
		left.dismiss(ctx, p)
	}
	// Readers that came first have not waited for this one, and must get their place in line first too.
	if ahead := m.client.owners.partyAhead(h.lock); ahead != nil && p != tryOnce {
		ahead.awaitFirstAnswer(ctx)
	}
	h.lease = m.client.owners.newLease(h, &h.lock.reason, m.seat, p != tryOnce)
	return m.await(ctx, h, p)
}

// borrow gets a lease for h inside a hold that has been exported.
func (m *Mutex) borrow(ctx context.Context, h *hold, from source, p patience) error {
	cfg, extra := m.cfg, &store.Extra{Borrows: from.secret}
	if from.lender != nil {
		cfg = from.lender.outermost.cfg // as for any nested lock
	}
	if h.cfg = cfg.forBorrower(); h.role == permitted {
		extra.Seat = m.seat.Seat
	}
	h.lease = m.client.owners.newLease(h, new(waitReason), extra, p != tryOnce)
	return m.await(ctx, h, p)
}

// awaitLoan follows a ticket that Redis does not know. A lender in this process may still
// lend: its Export is on its way, or it has yet to put its loans back after a restart.
func (m *Mutex) awaitLoan(ctx context.Context, lender *hold, p patience) error {
	if lender == nil || !m.client.owners.lends(lender) {
		return nil
	}
	if err := lender.outermost.lease.checkLoss(); err != nil {
		return err
	}
	if p == tryOnce {
		return ErrBusy
	}
	_ = pause(ctx) // the next attempt reports the end of ctx
	return nil
}

// await waits for h's lease. If that fails, h has left the lock.
func (m *Mutex) await(ctx context.Context, h *hold, p patience) (err error) {
	l, owners := h.lease, &m.client.owners
	if h.aside && h.role != permitted || h.role == reading && l.party.borrows {
		err = m.awaitLostHolder(ctx, p)
	}
	if err == nil {
		h.fence, err = l.await(ctx, p, false)
	}
	if err == errDraining { //nolint:errorlint // never wrapped
		if err = ErrClosed; m.mayFinish(ctx) {
			h.fence, err = l.await(ctx, p, true)
		}
	}
	if err == nil {
		return m.begin(ctx, h, p)
	}
	// A wait that merely ran out leaves this process's place in line to the next goroutine.
	if h.role == reading || !l.inLine || ctx.Err() == nil || !owners.pass(h) {
		m.abandon(h)
	}
	return m.failure(ctx, l.reason, err)
}

// abandon has h, which does not have the lock, leave it.
func (m *Mutex) abandon(h *hold) {
	switch owners := &m.client.owners; {
	case h.role != reading:
		h.lease.abandon()
		owners.vacate(h)
	case owners.leaveParty(h).last:
		h.lease.abandon()
	default:
		h.lease.Wake() // h may have taken a refusal that is meant for all of its party
	}
}

// begin makes h the holder of a lease that has been granted.
func (m *Mutex) begin(ctx context.Context, h *hold, p patience) error {
	if h.since = h.cfg.observedNow(); !m.client.owners.own(h) {
		return m.outwaitLostHolder(ctx, h, p)
	}
	if h.cfg.note != "" {
		_ = h.lease.update(ctx, h) // so that Inspect shows the note; renewals repeat it, and a loss ends the contexts
	}
	return nil
}

// reenter completes a lock that h has got without a new lease: as its holder, or as a borrower.
func (m *Mutex) reenter(ctx context.Context, h *hold, p patience) error {
	l := h.outermost.lease
	err := l.checkLoss()
	switch {
	case err != nil:
	case ctx.Err() != nil:
		err = lockError(m.name(), fmt.Errorf("%w: %w", ErrBusy, ctx.Err()))
	case h.role == reading, h.role == covering: // Redis does not count a reader's locks
		return nil
	case h.outermost.cfg.linger != 0:
		l.startUpdate(h.outermost)
		return nil
	default:
		// The lease protects the caller whatever count Redis has, so only a loss stops it.
		if err = l.update(ctx, h.outermost); !errors.Is(err, ErrLost) {
			return nil
		}
	}
	if p == forever && h.outermost.cfg.onLost != nil {
		return nil // the loss has been reported, and the caller is going to unlock
	}
	m.giveBack(ctx, h)
	return err
}

// giveBack undoes one lock of h for a call that is going to fail, which says more than its result would.
func (m *Mutex) giveBack(ctx context.Context, h *hold) {
	ended, _ := m.client.owners.leaveHold(h, false)
	_ = m.afterLeaving(h, ended).await(ctx)
}

// state returns what Redis should hold for an outermost hold.
func (h *hold) state() (count int, loans string) {
	if h.role == reading {
		return 1, h.lease.owners.partyLoans(h.lease)
	}
	if h.exported.Load() {
		loans = h.lease.owners.loans(h)
	}
	return int(h.count.Load()), loans
}
