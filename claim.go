package remutex

import (
	"context"
	"time"

	"github.com/remutex/remutex/internal/ticket"
)

// This file is a lock in two steps, arriving and waiting, so that DoAll can arrive at many before it waits.

// claim is one call's way to a lock.
type claim struct {
	mutex    *Mutex
	caller   int64
	patience patience
	from     source
	hold     *hold
	arrival  arrival
	isPutOff bool // a DoAll has given its lock back, and must claim it anew
	asked    bool // ask has sent its request, and complete is yet to be called
}

// claim arrives at the lock, and does not block. complete must follow.
func (m *Mutex) claim(ctx context.Context, caller int64, p patience) claim {
	c := claim{mutex: m, caller: caller, patience: p, from: m.sourceIn(ctx, caller)}
	c.arrive()
	return c
}

func (c *claim) arrive() {
	m, wait := c.mutex, c.patience != tryOnce
	switch owners := &m.client.owners; {
	case m.role == permitted:
		c.hold, c.arrival = owners.arriveForPermits(m.key, &c.from, wait)
	case c.upgradesByTicket():
		c.hold, c.arrival = owners.arriveToRead(m.key, nobody, &c.from, m.cfg, wait)
	case m.role == reading:
		c.hold, c.arrival = owners.arriveToRead(m.key, c.caller, &c.from, m.cfg, wait)
	default:
		c.hold, c.arrival = owners.arrive(m.key, c.caller, &c.from, wait)
	}
}

// upgradesByTicket reports a writer with a reader's ticket. Only by entering as a
// reader can it find out whether that hold is over, or it would wait for its own lender.
func (c *claim) upgradesByTicket() bool {
	secret := c.from.secret
	return c.mutex.role == writing && secret != "" && (secret[0] == ticket.Reader || secret[0] == ticket.Covered)
}

// ask sends the first request of a try now, where complete would send it.
func (c *claim) ask() {
	if c.arrival != contender && c.arrival != inParty || c.hold.lock.lingering.Load() != nil {
		return
	}
	if h := c.hold; c.arrival == contender {
		h.cfg = c.mutex.cfg
		h.lease = c.mutex.client.owners.newLease(h, &h.lock.reason, c.mutex.seat, false)
	}
	c.asked = true
	c.hold.lease.askIfNew()
}

// complete waits until c.hold has the lock. If it fails, that has left the lock.
func (c *claim) complete(ctx context.Context) error {
	m := c.mutex
	c.asked = false
	err := m.wait(ctx, c.hold, c.arrival, c.from, c.patience)
	for err == errRerouted || err == errVoidTicket { //nolint:errorlint // never wrapped
		if err == errVoidTicket { //nolint:errorlint // never wrapped
			c.from.secret = ""
			if err = m.awaitLoan(ctx, c.from.lender, c.patience); err != nil {
				return err
			}
		}
		c.arrive()
		err = m.wait(ctx, c.hold, c.arrival, c.from, c.patience)
	}
	switch {
	case err != nil:
	case c.upgradesByTicket():
		m.giveBack(ctx, c.hold)
		return lockError(m.name(), errUpgrade)
	case c.hold.role == covering:
		cover := c.hold
		c.hold = m.client.owners.readUnder(cover, c.caller)
		m.giveBack(ctx, cover) // it lasts as long as its reader
	}
	return err
}

// wasHeld reports whether the caller held the lock before, or its lender does.
func (c claim) wasHeld() bool {
	lender := c.from.lender
	return c.arrival == entered || c.from.secret != "" || lender != nil && c.mutex.client.owners.lends(lender)
}

// gotLease reports whether the claim's hold has its lease for its own sake, and not a lender's or a writer's.
func (c claim) gotLease() bool {
	h := c.hold
	return c.arrival != entered && h.outermost == h && (h.role != reading || c.arrival == inParty || c.from.lender == nil)
}

// report tells the observer of the wait, unless there was none.
func (c *claim) report(ctx context.Context, start time.Time, err error) {
	if m := c.mutex; c.arrival != entered && m.cfg.observer != nil {
		m.cfg.observe(ctx, Event{Kind: EventWait, Name: m.name(), Lock: m.role.kind(), Start: start, Err: err})
	}
}
