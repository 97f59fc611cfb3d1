package remutex

import (
	"sync"

	"github.com/remutex/remutex/internal/store"
)

// RWMutex is a lock that any number of readers can hold together, or one writer alone.
// Get one from [Client.RWMutex]. Its embedded Mutex is the write side, and the same lock
// as the [Client.Mutex] of that name.
//
// Readers and writers are served in order of arrival, so neither starves. A reader may
// read-lock again although a writer waits. A writer may read-lock, and is a reader once it
// unlocks the write side, with no writer in between. A goroutine that only reads and asks
// to write gets [ErrInvalid]. With [NonReentrant] none of those three applies, and readers
// are counted as in a [sync.RWMutex].
type RWMutex struct {
	Mutex
	reader Mutex
}

var readerSeat = &store.Extra{Seat: store.Seat{Kind: KindReader.String(), Weight: 1}}

// RWMutex returns the lock called name with both its sides; see [Client.Mutex].
func (c *Client) RWMutex(name string, opts ...Option) *RWMutex {
	m := c.Mutex(name, opts...)
	cfg := m.cfg
	if cfg.minHold != 0 {
		cfg, _ = cfg.with([]Option{WithMinHold(0)}) // which cannot fail
	}
	return &RWMutex{
		Mutex:  Mutex{client: c, cfg: m.cfg, key: m.key, err: m.err},
		reader: Mutex{client: c, cfg: cfg, key: m.key, err: m.err, role: reading, seat: readerSeat},
	}
}

// RLock is [Mutex.Lock] for the read side.
func (rw *RWMutex) RLock() { rw.reader.Lock() }

// TryRLock is [Mutex.TryLock] for the read side. It fails while a writer holds the lock or waits for it.
func (rw *RWMutex) TryRLock() bool { return rw.reader.TryLock() }

// RUnlock is [Mutex.Unlock] for the read side.
func (rw *RWMutex) RUnlock() { rw.reader.Unlock() }

// RLocker returns the read side as a [sync.Locker].
func (rw *RWMutex) RLocker() sync.Locker { return &rw.reader }

// Reader returns the read side, with every method of a Mutex. Those who borrow from a
// reader through [Mutex.Share] can enter together. [WithMinHold] does nothing to a reader,
// and its hold cannot be detached.
func (rw *RWMutex) Reader() *Mutex { return &rw.reader }
