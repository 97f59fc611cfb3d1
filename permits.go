package remutex

// This file is the part of re-entry that is particular to a semaphore. It does no I/O.
//
// Permits stand aside from the lock's gate, and Redis counts them. Each caller has a lease
// and a place in the line there, so that the callers of all processes are served in order.

// maxPlaces is how many places in one lock's line the permits of a process take, and as a
// rule how many its readers do. Each costs a request a second. Further callers queue in the process.
const maxPlaces = 256

// permitLine is those who wait for a semaphore. It is guarded by owners.mu.
type permitLine struct {
	asking int  // they have, or are about to have, a place in Redis
	queue  gate // the others; it admits none
}

// arriveForPermits is arrive for a semaphore.
func (o *owners) arriveForPermits(key string, from *source, wait bool) (*hold, arrival) {
	o.mu.Lock()
	defer o.mu.Unlock()
	h := &hold{lock: o.lockLocked(key), goroutine: nobody, role: permitted}
	if h.borrowFrom(from); h.lender != nil || from.secret != "" {
		return h, o.enterLocked(h, from, wait)
	}
	if h.lock.permits == nil {
		h.lock.permits = new(permitLine)
	}
	if line := h.lock.permits; wait && line.asking >= maxPlaces {
		return h, line.queue.join(h)
	}
	o.startAskingLocked(h)
	return h, contender
}

func (o *owners) startAskingLocked(h *hold) {
	o.standAsideLocked(h)
	h.asking = true
	h.lock.permits.asking++
}

// stopAskingLocked gives h's place, if it has one, to the next caller.
func (o *owners) stopAskingLocked(h *hold) {
	if !h.asking {
		return
	}
	line := h.lock.permits
	h.asking = false
	if line.asking--; line.queue.head != nil && line.asking < maxPlaces {
		next := line.queue.head
		o.startAskingLocked(next)
		line.queue.dismiss(next)
	}
}
