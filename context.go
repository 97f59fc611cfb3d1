package remutex

import (
	"context"
	"slices"
)

// Context derives a context that carries the caller's hold. It ends when the
// hold is released or lost, or the Client closed; [context.Cause] then matches
// [ErrNotHeld], [ErrLost] or [ErrClosed]. If the caller may not unlock m, it has
// ended already, with ErrNotHeld. It lets no other goroutine in.
func (m *Mutex) Context(parent context.Context) context.Context { return m.derive(parent, false) }

// Share is [Mutex.Context], and also lends the hold: another goroutine that
// locks with the context enters it. Borrowers enter one at a time. The lender
// is not excluded, and should only wait for them. While one is inside, the lock
// stays held even if the lender unlocks; from then on the context lends nothing.
func (m *Mutex) Share(parent context.Context) context.Context { return m.derive(parent, true) }

// Fence returns the fencing token of the hold on this lock that ctx carries.
// Each holder's token is greater than those of all holders before it.
//
// To keep out a holder that was paused past its lease, stamp the token on the
// data before reading it, unless a greater one is there, and write only while
// that stamp is still there. Checking at the write alone can lose an update.
func (m *Mutex) Fence(ctx context.Context) (int64, bool) {
	if h, ok := ctx.Value(holdKey{m.client, m.key, false}).(*hold); ok {
		return h.term.fence, true
	}
	return 0, false
}

// holdKey asks a context for its hold on one lock, or for the one that it lends.
type holdKey struct {
	client *Client
	key    string
	lent   bool
}

type holdContext struct {
	context.Context
	cancel context.CancelCauseFunc
	hold   *hold
	lends  bool
}

func (c *holdContext) Value(key any) any {
	if k, ok := key.(holdKey); ok && c.hold != nil &&
		k.client == c.hold.term.lease.client && k.key == c.hold.lock.key && (c.lends || !k.lent) {
		return c.hold
	}
	return c.Context.Value(key)
}

func (m *Mutex) lenderIn(ctx context.Context) *hold {
	if ctx == context.Background() {
		return nil // spares Lock the key's allocation
	}
	h, _ := ctx.Value(holdKey{m.client, m.key, true}).(*hold)
	return h
}

func (m *Mutex) derive(parent context.Context, lends bool) *holdContext {
	c := &holdContext{lends: lends && m.cfg != nil && !m.cfg.nonReentrant}
	c.Context, c.cancel = context.WithCancelCause(parent)
	if m.usable() == nil {
		c.hold = m.client.owners.holdOf(m.key, m.caller())
	}
	if c.hold == nil {
		c.cancel(errReleased)
		return c
	}
	c.hold.term.lease.addContext(c)
	// Another goroutine may just have unlocked a NonReentrant hold.
	if m.cfg.nonReentrant && m.client.owners.isOver(c.hold) {
		c.cancel(errReleased)
	}
	return c
}

// addContext has c end with its hold, or with the lease.
func (l *lease) addContext(c *holdContext) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch err := l.checkLocked(); {
	case err != nil:
		c.cancel(err)
	case l.client.isClosed():
		c.cancel(lockError(l.name, ErrClosed))
	default:
		if len(l.contexts) == cap(l.contexts) {
			// A long hold may see any number of contexts end through their parents.
			l.contexts = slices.DeleteFunc(l.contexts, func(c *holdContext) bool { return c.Err() != nil })
			l.contexts = slices.Grow(l.contexts, len(l.contexts))
		}
		l.contexts = append(l.contexts, c)
	}
}

func (l *lease) endContexts(h *hold) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.contexts) > 0 {
		_ = l.checkLocked() // a loss that is due comes first, and keeps its cause
		l.endContextsLocked(h, errReleased)
	}
}

// endContextsLocked ends the contexts of h, or with a nil h all of them.
func (l *lease) endContextsLocked(h *hold, cause error) {
	l.contexts = slices.DeleteFunc(l.contexts, func(c *holdContext) bool {
		ends := h == nil || c.hold == h
		if ends {
			c.cancel(cause)
		}
		return ends
	})
}
