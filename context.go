package remutex

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/remutex/remutex/internal/store"
	"github.com/remutex/remutex/internal/ticket"
)

// Context derives a context that carries the caller's hold. It ends when the
// hold is released or lost, or the Client closed; [context.Cause] then matches
// [ErrNotHeld], [ErrLost] or [ErrClosed]. If the caller may not unlock m, it has
// ended already, with ErrNotHeld. It lets no other goroutine in.
func (m *Mutex) Context(parent context.Context) context.Context { return m.derive(parent, false) }

// Share is [Mutex.Context], and also lends the hold: another goroutine that
// locks with the context enters it. Borrowers enter one at a time, unless the hold is
// a reader's. The lender is not excluded, and should only wait for them. While one is inside, the lock
// stays held even if the lender unlocks; from then on the context lends nothing.
func (m *Mutex) Share(parent context.Context) context.Context { return m.derive(parent, true) }

// Fence returns the fencing token of the hold on this lock that ctx carries.
// Each writer's token is greater than those of all holders before it. Fence still
// answers after the lock was lost or released: only the context's end tells of that.
//
// To keep out a holder that was paused past its lease, stamp the token on the
// data before reading it, unless a greater one is there, and write only while
// that stamp is still there. Checking at the write alone can lose an update.
func (m *Mutex) Fence(ctx context.Context) (int64, bool) {
	if c, ok := ctx.Value(holdKey{client: m.client, key: m.key, side: m.role}).(*holdContext); ok {
		return c.hold.outermost.fence, true
	}
	return 0, false
}

// holdKey asks a context for the holdContext that carries a hold on one lock, or that lends one.
type holdKey struct {
	client *Client
	key    string
	lent   bool
	side   role // unless lent. Only the read side asks for a reader's token
}

// census asks a context for all the holdContexts of one client, innermost first.
type census struct {
	client *Client
	found  []*holdContext
}

// holdContext carries a hold of this process, or a ticket for those of another.
type holdContext struct {
	context.Context
	client *Client
	lends  bool

	cancel context.CancelCauseFunc
	hold   *hold // nil if the caller had none
	mutex  *Mutex
	// In a DoAll, the contexts of all its locks share Context and cancel, and each leads to the one before it.
	previous *holdContext

	imported ticket.Ticket
}

func (c *holdContext) Value(key any) any {
	switch k := key.(type) {
	case holdKey:
		for at := c; at != nil && k.client == c.client; at = at.previous {
			if at.answers(k) {
				return at
			}
		}
	case *census:
		for at := c; at != nil && k.client == c.client; at = at.previous {
			k.found = append(k.found, at)
		}
	}
	return c.Context.Value(key)
}

func (c *holdContext) answers(k holdKey) bool {
	carries := c.hold != nil && k.key == c.mutex.key
	if k.lent {
		return carries && c.lends || c.imported != "" && c.imported.Secret(k.key) != ""
	}
	return carries && (c.hold.role != reading || k.side == reading)
}

func (c *Client) contextsIn(ctx context.Context) []*holdContext {
	all := &census{client: c}
	ctx.Value(all)
	return all.found
}

// sourceIn returns where ctx lets caller borrow m's lock from. It asks ctx only if there
// can be an answer, or each call in a nest would search all the contexts around it.
func (m *Mutex) sourceIn(ctx context.Context, caller int64) source {
	if ctx == context.Background() || caller == anyone {
		return source{}
	}
	if inUse, held := m.client.owners.use(m.key, caller); held || !inUse && !m.client.imports.Load() {
		return source{}
	}
	c, ok := ctx.Value(holdKey{client: m.client, key: m.key, lent: true}).(*holdContext)
	// Permits are lent only as permits, and no more of them than the lender has.
	switch wantsPermits := m.role == permitted; {
	case !ok:
	case c.hold == nil:
		if secret := c.imported.Secret(m.key); wantsPermits == (secret[0] == ticket.Permit) {
			return source{secret: secret}
		}
	case wantsPermits != (c.hold.role == permitted):
	case !wantsPermits || m.seat.Seat.Weight <= c.mutex.seat.Seat.Weight:
		return source{lender: c.hold}
	}
	return source{}
}

func (m *Mutex) derive(parent context.Context, lends bool) *holdContext {
	if m.usable() != nil {
		return newHoldContext(parent, nil, nil, false)
	}
	return newHoldContext(parent, m, m.client.owners.holdOf(m.key, m.caller(), m.role), lends && !m.cfg.nonReentrant)
}

// newHoldContext returns one that has ended already if h is nil.
func newHoldContext(parent context.Context, m *Mutex, h *hold, lends bool) *holdContext {
	c := &holdContext{lends: lends && h != nil}
	if c.Context, c.cancel = context.WithCancelCause(parent); h == nil {
		c.cancel(errReleased)
	} else {
		c.carry(m, h)
	}
	return c
}

// carry has c end with h.
func (c *holdContext) carry(m *Mutex, h *hold) {
	c.client, c.mutex, c.hold = m.client, m, h
	l := h.outermost.lease
	_ = l.checkLoss() // which tells the set, if the deadline has passed unnoticed
	l.contextSet().add(c)
	// If the hold is no goroutine's own, another may just have ended it.
	if h.goroutine <= anyone && m.client.owners.hasLeft(h) {
		c.cancel(errReleased)
	}
}

// endContexts ends those of a hold that is over.
func (h *hold) endContexts() {
	if set := h.outermost.lease.contexts.Load(); set != nil {
		_ = h.outermost.lease.checkLoss() // if the deadline has passed unnoticed, the loss is their cause
		set.end(h, errReleased)
	}
}

// ownedLease is a lease, and the contexts that must end with it.
type ownedLease struct {
	acquisition
	contexts atomic.Pointer[contextSet] // most locks never need one

	owners *owners
	// Guarded by owners.mu.
	holder *hold // the latest outermost one that is not a reader
	party  *party
	freed  bool
	gone   bool // it has been released, and must not be kept for the next caller
}

// newLease starts one for h, whose cfg is set. Unless it is to wait, it is for a single try.
func (o *owners) newLease(h *hold, reason *waitReason, extra *store.Extra, wait bool) *ownedLease {
	l := &ownedLease{reason: reason, inLine: wait, crowded: h.ready != nil, owners: o}
	l.start(o.dog, h.cfg, h.lock.key, extra, l)
	return l
}

func (l *ownedLease) leaseFreed() { l.owners.free(l) }

func (l *ownedLease) contextSet() *contextSet {
	if l.contexts.Load() == nil {
		l.contexts.CompareAndSwap(nil, new(contextSet))
	}
	return l.contexts.Load()
}

func (l *ownedLease) leaseEnded(cause error) { l.contextSet().end(nil, cause) }

type contextSet struct {
	mu    sync.Mutex
	live  []*holdContext
	first [1]*holdContext // spares a set of one a slice of its own
	ended error           // why the lease has
}

func (s *contextSet) add(c *holdContext) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended != nil {
		c.cancel(s.ended)
		return
	}
	if s.live == nil {
		s.live = s.first[:0]
	} else if len(s.live) == cap(s.live) {
		// A long hold may see any number of contexts end through their parents.
		s.live = slices.DeleteFunc(s.live, func(c *holdContext) bool { return c.Err() != nil })
		s.live = slices.Grow(s.live, len(s.live))
	}
	s.live = append(s.live, c)
}

// end ends the contexts of h. With a nil h it ends all of them, and any that come later.
func (s *contextSet) end(h *hold, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h == nil {
		s.ended = cause
	}
	s.live = slices.DeleteFunc(s.live, func(c *holdContext) bool {
		ends := h == nil || c.hold == h
		if ends {
			c.cancel(cause)
		}
		return ends
	})
}
