package remutex

import "cmp"

// This file answers questions about who holds what in this process. It changes nothing.

// holdOf returns goroutine's hold on that side of key, or nil.
func (o *owners) holdOf(key string, goroutine int64, side role) *hold {
	o.mu.Lock()
	defer o.mu.Unlock()
	if side == reading {
		return o.locks[key].readBy(goroutine)
	}
	return o.locks[key].heldBy(goroutine)
}

// holderOf returns the outermost hold at the lock's gate, if that has the lock.
func (o *owners) holderOf(key string) *hold {
	o.mu.Lock()
	defer o.mu.Unlock()
	if lock := o.locks[key]; lock != nil && lock.gate.admitted != nil {
		return lock.gate.admitted.outermost
	}
	return nil
}

// use reports whether the lock is in use in this process, and whether goroutine holds it.
func (o *owners) use(key string, goroutine int64) (inUse, held bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	lock := o.locks[key]
	return lock != nil, lock.heldBy(goroutine) != nil || lock.readBy(goroutine) != nil
}

// isHeld reports whether anybody in this process holds the lock.
func (o *owners) isHeld(key string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	lock := o.locks[key]
	return lock != nil && (lock.asideHeld > 0 || lock.hasReaders() || lock.gate.admitted != nil && lock.gate.admitted.outermost != nil)
}

// holdsAny reports whether goroutine holds any lock.
func (o *owners) holdsAny(goroutine int64) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, lock := range o.locks {
		if h := cmp.Or(lock.heldBy(goroutine), lock.readBy(goroutine)); h != nil && !h.outermost.ousted && !h.unused.Load() {
			return true
		}
	}
	return false
}

// hasLeft reports whether h has been unlocked, and all its borrowers' holds have. It may still cover readers.
func (o *owners) hasLeft(h *hold) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return h.hasLeft()
}

// lends reports whether a borrower may still enter h.
func (o *owners) lends(h *hold) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return h.lends()
}
