package remutex

import (
	"context"
	"sync"
	"time"
)

// EventKind says what an [Event] reports.
type EventKind int

const (
	// EventWait ends each attempt to lock that is not a re-entry. Err is nil if
	// the caller got the lock; a TryLock that found it taken has [ErrBusy].
	EventWait EventKind = iota + 1
	// EventHold ends each hold, at its last unlock.
	EventHold
	// EventLoss reports that a held lock was lost.
	EventLoss
	// EventRenewalError reports one failed renewal, which will be tried again.
	EventRenewalError
)

// Event is what the function given to [WithObserver] is told.
type Event struct {
	Kind EventKind
	// Name is the lock's, without the prefix.
	Name string
	// Lock says whether it is about a writer, a reader or permits.
	Lock LockKind
	// Start is when the wait or the hold began, and Duration how long it took.
	// Both are zero for the other kinds.
	Start    time.Time
	Duration time.Duration
	Err      error
}

func (c *config) observe(ctx context.Context, e Event) {
	if c.observer == nil {
		return
	}
	if !e.Start.IsZero() {
		e.Duration = time.Since(e.Start)
	}
	c.observer(ctx, e)
}

// observedNow spares the clock when nobody observes.
func (c *config) observedNow() time.Time {
	if c.observer == nil {
		return time.Time{}
	}
	return time.Now()
}

const faultLogEvery = 10 * time.Second

// faultLog logs faults that are being retried. An outage fails every lock many
// times a second, so it writes one line per interval and counts the rest.
type faultLog struct {
	mu      sync.Mutex
	next    time.Time
	skipped int
}

func (f *faultLog) note(cfg *config, action, name string, err error) {
	f.mu.Lock()
	now, skipped := time.Now(), f.skipped
	if now.Before(f.next) {
		f.skipped++
		f.mu.Unlock()
		return
	}
	f.next, f.skipped = now.Add(faultLogEvery), 0
	f.mu.Unlock()
	cfg.log().Warn("remutex: "+action+" failed", "lock", name, "error", err, "unlogged_faults", skipped)
}
