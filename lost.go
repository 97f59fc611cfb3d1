package remutex

import (
	"context"
	"fmt"
	"time"
)

// This file keeps callers out while a goroutine of their own process has lost the lock and not unlocked it
// yet. The gate does that for most. These are the cases that Redis has let in, or that do not pass the gate.

// awaitLostHolder keeps a caller with a ticket, who does not pass the gate, from entering
// beside a goroutine of this process that has lost the lock and not unlocked it yet.
func (m *Mutex) awaitLostHolder(ctx context.Context, p patience) (err error) {
	for err == nil && m.isBehindLoss() && !m.client.isClosed() {
		if p == tryOnce {
			return ErrBusy
		}
		err = pause(ctx)
	}
	return err
}

// outwaitLostHolder is for a reader that has been granted the lock while a writer of this
// process has lost it and not unlocked yet, or the reverse. Other processes need not wait for that.
func (m *Mutex) outwaitLostHolder(ctx context.Context, h *hold, p patience) error {
	if h.role == reading {
		m.abandon(h)
		return errRerouted // to the gate, which the writer has
	}
	if !h.aside { // a ticket may not work twice
		h.lease.forgo()
		h.lease.abandon()
	}
	var err error
	for err == nil && m.client.owners.hasReaders(h.lock) {
		switch {
		case p == tryOnce:
			err = ErrBusy
		case m.client.watchdog.draining.Load() && !m.mayFinish(ctx):
			err = lockError(m.name(), ErrClosed)
		case pause(ctx) != nil:
			err = lockError(m.name(), fmt.Errorf("%w: %w", errBehindLoss, ctx.Err()))
		}
	}
	switch {
	case err != nil:
		m.abandon(h)
		return err
	case h.aside:
		return m.begin(ctx, h, p)
	}
	h.lease = nil
	return m.contend(ctx, h, p)
}

func (m *Mutex) isBehindLoss() bool {
	holder := m.client.owners.holderOf(m.key)
	return holder != nil && holder.lease.checkLoss() != nil
}

// pause is for the rare waits that nothing signals the end of.
func pause(ctx context.Context) error {
	select {
	case <-time.After(20 * time.Millisecond):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
