package remutex

import "cmp"

// What the tests in package remutex_test may see of the inside.

const (
	AskEvery   = askEvery
	FirstPause = firstPause
	MaxPlaces  = maxPlaces
	ListPage   = listPage
)

var DefaultBackOff = defaultBackOff

// Idle reports whether the client has no goroutine left.
func (c *Client) Idle() bool { return c.store.Idle() }

// LocksAndLeases counts those that the client remembers.
func (c *Client) LocksAndLeases() (n int) {
	c.watchdog.each(func(*liveLease, instant) { n++ })
	c.owners.mu.Lock()
	defer c.owners.mu.Unlock()
	return n + len(c.owners.locks)
}

// LongestBacklog returns the most requests that one lease has in the store's queue.
func (c *Client) LongestBacklog() (n int32) {
	for _, l := range c.watchdog.all() {
		n = max(n, l.unsent.Load())
	}
	return n
}

// Queued counts the goroutines that wait behind another for the lock called name.
func (c *Client) Queued(name string) (n int) {
	c.owners.mu.Lock()
	defer c.owners.mu.Unlock()
	if lock := c.owners.locks[c.cfg.prefix+name]; lock != nil {
		for h := cmp.Or(lock.permits, &permitLine{}).queue.head; h != nil; h = h.next {
			n++
		}
		for g := &lock.gate; g.admitted != nil; g = &g.admitted.borrowers {
			for h := g.head; h != nil; h = h.next {
				n++
			}
		}
	}
	return n
}

// KeptContexts counts those that the caller's lease keeps.
func (m *Mutex) KeptContexts() int {
	return len(m.client.owners.holdOf(m.key, m.caller(), m.role).outermost.lease.contextSet().live)
}

// MarkExported is the first step of an Export.
func (h *Hold) MarkExported() { h.hold.exported.Store(true) }
