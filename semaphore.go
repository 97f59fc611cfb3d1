package remutex

import (
	"context"

	"github.com/remutex/remutex/internal/store"
)

// Semaphore limits how many permits are held at once by all processes that use its name.
// Get one from [Client.Semaphore]. It is safe for concurrent use.
//
// Callers are served in order, and get all their permits or none: one that does not fit yet
// keeps out those behind it. Permits belong to a [Hold], not to a goroutine, so a nested
// call takes more of them, unless its context comes from [Hold.Share].
type Semaphore struct {
	lock     *Mutex // of the same name
	capacity int64
}

// Semaphore returns the one called name; see [Client.Mutex]. While processes disagree on the
// capacity, each enters only if the total fits its own. A name that is in use as a semaphore
// is busy for a mutex, and the reverse.
//
// With [WithMinHold] a permit stays taken for that long, which makes a rate limit.
func (c *Client) Semaphore(name string, capacity int64, opts ...Option) *Semaphore {
	return &Semaphore{lock: c.Mutex(name, opts...), capacity: capacity}
}

// Acquire waits for n permits as [Mutex.Acquire] does for a lock. An n outside 1 to the capacity is [ErrInvalid].
func (s *Semaphore) Acquire(ctx context.Context, n int64) (*Hold, error) {
	return s.permits(n).Acquire(ctx)
}

// TryAcquire is [Semaphore.Acquire] without waiting for other holders, which gives [ErrBusy].
// So does a caller that is already waiting, even if n permits are free.
func (s *Semaphore) TryAcquire(ctx context.Context, n int64) (*Hold, error) {
	return s.permits(n).TryAcquire(ctx)
}

// Do calls fn with n permits, as [Mutex.Do] does with a lock.
func (s *Semaphore) Do(ctx context.Context, n int64, fn func(context.Context) error) error {
	return s.permits(n).Do(ctx, fn)
}

// permits returns the lock that n of them are.
func (s *Semaphore) permits(n int64) *Mutex {
	if s.lock == nil {
		return new(Mutex)
	}
	seat := store.Seat{Kind: KindSemaphore.String(), Weight: n, Capacity: s.capacity}
	m := &Mutex{client: s.lock.client, cfg: s.lock.cfg, key: s.lock.key, err: s.lock.err, role: permitted, seat: &store.Extra{Seat: seat}}
	switch {
	case m.err != nil:
	case s.capacity < 1:
		m.err = invalid("the semaphore %q must have a capacity of at least 1, not %d", m.name(), s.capacity)
	case n < 1 || n > s.capacity:
		m.err = invalid("%d permits of the semaphore %q: must be from 1 to its capacity, %d", n, m.name(), s.capacity)
	}
	return m
}
