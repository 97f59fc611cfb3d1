package remutex

// gate admits one hold at a time, and keeps the others in order. It is guarded by owners.mu.
type gate struct {
	admitted   *hold
	head, tail *hold
}

// admit lets h through. A borrower has the lock at once, on its lender's lease.
func (g *gate) admit(h *hold) {
	g.admitted = h
	if h.lender != nil {
		h.outermost = h.lender.outermost
		h.deepen(1)
	}
}

func (g *gate) admitNext(left *ownedLease) bool {
	h := g.head
	if h == nil {
		g.admitted = nil
		return false
	}
	h.lease = left
	g.admit(h)
	g.dismiss(h)
	return true
}

// join puts h at the end of the queue.
func (g *gate) join(h *hold) arrival {
	h.ready = make(chan struct{})
	g.push(h)
	return queued
}

// dismiss ends h's time in the queue.
func (g *gate) dismiss(h *hold) {
	g.remove(h)
	close(h.ready)
}

func (g *gate) push(h *hold) {
	if h.prev = g.tail; g.tail == nil {
		g.head = h
	} else {
		g.tail.next = h
	}
	g.tail = h
}

func (g *gate) remove(h *hold) {
	if h.prev == nil {
		g.head = h.next
	} else {
		h.prev.next = h.next
	}
	if h.next == nil {
		g.tail = h.prev
	} else {
		h.next.prev = h.prev
	}
	h.prev, h.next = nil, nil
}
