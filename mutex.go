package remutex

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/remutex/remutex/internal/goroutine"
	"github.com/remutex/remutex/internal/store"
)

// Mutex is a lock shared by every process that uses the same prefix and name on
// the same Redis. Get one from [Client.Mutex]. It is safe for concurrent use.
//
// Its holder is a goroutine. That goroutine may lock it again, through this or
// any other Mutex for the same lock from the same Client, and the lock is free
// after as many unlocks as locks.
type Mutex struct {
	client *Client
	cfg    *config
	key    string
	err    error // why it cannot be used
	role   role
	seat   *store.Extra // nil for a writer
}

var _ sync.Locker = (*Mutex)(nil)

// Lock waits for the lock, through any outage of Redis. It panics on an error
// that retrying cannot mend, and, unless [WithOnLost] is set, when the caller's
// hold on the lock has been lost. If [Client.Shutdown] refuses it, it blocks for good.
func (m *Mutex) Lock() {
	_, err := m.lock(context.Background(), m.caller(), forever)
	if errors.Is(err, ErrClosed) && m.client.shuttingDown.Load() {
		select {}
	}
	if err != nil {
		panic(err)
	}
}

// TryLock reports whether the caller has the lock, without waiting for another
// holder. It panics on an error that retrying cannot mend. See
// [Mutex.TryLockContext] for how long it waits for Redis.
func (m *Mutex) TryLock() bool {
	ok, err := m.TryLockContext(context.Background())
	refused := errors.Is(err, ErrClosed) && m.client.shuttingDown.Load()
	if err != nil && !refused && !errors.Is(err, ErrUnavailable) && !errors.Is(err, ErrLost) {
		panic(err)
	}
	return ok
}

// Unlock undoes one lock. It panics if the caller does not hold the lock, and,
// unless [WithOnLost] is set, if the lock was lost. If Redis does not answer
// within a second, the release goes on in the background.
func (m *Mutex) Unlock() {
	h, err := m.unlock(nil)
	if err != nil && (h == nil || errors.Is(err, ErrLost) && h.outermost.cfg.onLost == nil) {
		panic(err)
	}
}

// LockContext waits for the lock until ctx ends. The error then matches
// ctx.Err() and either [ErrBusy] or [ErrUnavailable]. ctx bounds only the wait:
// its end does not release the lock. A nested call on a lost hold returns [ErrLost].
func (m *Mutex) LockContext(ctx context.Context) error {
	_, err := m.lock(ctx, m.caller(), untilDone)
	return err
}

// TryLockContext takes the lock unless it is busy, which gives false and no error.
// If the server grants no locks for a while, as after a restart or a failover, it
// waits that out for up to 12 seconds. A longer closure, or 5 seconds without an
// answer, gives [ErrUnavailable].
func (m *Mutex) TryLockContext(ctx context.Context) (bool, error) {
	h, err := m.try(ctx)
	return h != nil, err
}

func (m *Mutex) try(ctx context.Context) (*hold, error) {
	h, err := m.lock(ctx, m.caller(), tryOnce)
	if err == ErrBusy { //nolint:errorlint // a wrapped one comes with the end of ctx
		return nil, nil
	}
	return h, err
}

// UnlockContext undoes one lock, even if ctx has ended. It returns [ErrNotHeld]
// and changes nothing if the caller does not hold the lock. After any other
// error the lock is undone all the same: [ErrLost] says that it had been lost,
// and [ErrUnavailable] that the release goes on in the background.
func (m *Mutex) UnlockContext(context.Context) error {
	_, err := m.unlock(nil)
	return err
}

// Do locks, calls fn with [Mutex.Context] of ctx, and unlocks, also when fn
// panics. It returns the error of [Mutex.LockContext] or of fn, or [ErrLost] if
// the lock was lost meanwhile.
func (m *Mutex) Do(ctx context.Context, fn func(context.Context) error) error {
	if fn == nil {
		return invalid("Do needs a function")
	}
	h, err := m.lock(ctx, m.caller(), untilDone)
	if err != nil {
		return err
	}
	return m.run(ctx, h, fn)
}

// TryDo is [Mutex.Do] unless the lock is busy, which gives false and no error. ran says
// whether fn was called. See [Mutex.TryLockContext] for how long it waits for Redis.
func (m *Mutex) TryDo(ctx context.Context, fn func(context.Context) error) (ran bool, err error) {
	if fn == nil {
		return false, invalid("TryDo needs a function")
	}
	h, err := m.try(ctx)
	if h == nil {
		return false, err
	}
	return true, m.run(ctx, h, fn)
}

// run calls fn under the hold that the caller has just taken, and unlocks.
func (m *Mutex) run(ctx context.Context, h *hold, fn func(context.Context) error) (err error) {
	held := m.scope(ctx, h)
	defer func() {
		cause := context.Cause(held)
		unlockErr := spoiler(m.unlock(h))
		held.cancel(errReleased) // an outer hold may last much longer
		err = outcome(err, cause, unlockErr)
	}()
	return fn(held)
}

// scope returns the context for a function that runs under h.
func (m *Mutex) scope(ctx context.Context, h *hold) *holdContext {
	h.scoped.Store(true)
	return newHoldContext(ctx, m, h, false)
}

// spoiler returns the error of an unlock if the lock was lost, or the work has unlocked
// it itself. A release that is merely late is no error: the work did run under the lock.
func spoiler(unlocked *hold, err error) error {
	if unlocked == nil || errors.Is(err, ErrLost) {
		return err
	}
	return nil
}

// outcome is the error of work, given the cause of its context's end and the spoiler of its unlock.
func outcome(workErr, cause, unlockErr error) error {
	switch canceled := errors.Is(workErr, context.Canceled); {
	case unlockErr == nil && canceled && errors.Is(cause, ErrClosed):
		return errors.Join(cause, workErr)
	case unlockErr == nil:
		return workErr
	case workErr == nil:
		return unlockErr
	case canceled:
		// The loss did the cancelling, and must not pass for the caller's own.
		return fmt.Errorf("%w (the work ended with: %s)", unlockErr, workErr.Error())
	case errors.Is(workErr, ErrLost):
		return workErr
	}
	return errors.Join(unlockErr, workErr)
}

func (m *Mutex) name() string { return m.cfg.nameOf(m.key) }

func (m *Mutex) caller() int64 {
	switch {
	case m.role == permitted:
		return nobody
	case m.cfg != nil && m.cfg.nonReentrant:
		return anyone
	}
	return goroutine.ID()
}

func (m *Mutex) usable() error {
	if m.client == nil {
		return invalid("a Mutex must come from Client.Mutex, and an RWMutex or a Semaphore from the method of that name")
	}
	return m.err
}
