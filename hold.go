package remutex

import (
	"context"
	"fmt"
	"sync"
)

// Hold is a held lock as a value. Whoever has it may release it, from any
// goroutine. Nobody enters it except through [Hold.Share], not even the goroutine
// that acquired it, and no Unlock frees it. It is safe for concurrent use.
type Hold struct {
	mutex *Mutex
	hold  *hold

	mu     sync.Mutex // held through a Release or a Detach
	over   bool
	result error // of any Release from then on
}

var errNoHold = fmt.Errorf("remutex: %w: the Hold is nil, or does not come from Acquire or Resume", ErrNotHeld)

// Acquire waits for the lock as [Mutex.LockContext] does, and returns it as a
// value. A caller that already holds the lock waits for itself, unless ctx comes from Share.
func (m *Mutex) Acquire(ctx context.Context) (*Hold, error) {
	return m.wrap(m.lock(ctx, nobody, untilDone))
}

// TryAcquire is [Mutex.Acquire] without waiting for another holder, which gives
// [ErrBusy]. See [Mutex.TryLockContext] for how long it waits for Redis.
func (m *Mutex) TryAcquire(ctx context.Context) (*Hold, error) {
	h, err := m.lock(ctx, nobody, tryOnce)
	return m.wrap(h, m.named(err))
}

// named adds the lock's name to the error of a try.
func (m *Mutex) named(err error) error {
	if err == ErrBusy { //nolint:errorlint // any other has it already
		return lockError(m.name(), err)
	}
	return err
}

func (m *Mutex) wrap(h *hold, err error) (*Hold, error) {
	if err != nil {
		return nil, err
	}
	return &Hold{mutex: m, hold: h}, nil
}

// Release ends the hold, and can end no other. It never panics. [ErrLost] says that
// the lock had been lost, and [ErrUnavailable] that the release goes on in the background.
// A second call returns what the first did. On a nil Hold, and after [Hold.Detach], it returns [ErrNotHeld].
func (h *Hold) Release() error {
	if h.isZero() {
		return errNoHold
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.over {
		ended, _ := h.mutex.client.owners.leaveHold(h.hold, false)
		h.over, h.result = true, h.mutex.afterLeaving(h.hold, ended).await(context.Background())
	}
	return h.result
}

// Context is [Mutex.Context] for this hold.
func (h *Hold) Context(parent context.Context) context.Context { return h.derive(parent, false) }

// Share is [Mutex.Share] for this hold.
func (h *Hold) Share(parent context.Context) context.Context { return h.derive(parent, true) }

func (h *Hold) derive(parent context.Context, lends bool) context.Context {
	if h.isZero() {
		return newHoldContext(parent, nil, nil, false)
	}
	return newHoldContext(parent, h.mutex, h.hold, lends)
}

// Fence returns the hold's fencing token, also after it has ended; see [Mutex.Fence].
func (h *Hold) Fence() int64 {
	if h.isZero() {
		return 0
	}
	return h.hold.outermost.fence
}

// Owner returns what [LockInfo.Owner] is during this hold, or [HolderInfo.Owner] for a reader or a
// permit. A borrower's is its lender's.
func (h *Hold) Owner() string {
	if h.isZero() {
		return ""
	}
	return h.hold.outermost.lease.lockOwner()
}

func (h *Hold) isZero() bool { return h == nil || h.hold == nil }
