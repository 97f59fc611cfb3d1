package remutex

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/remutex/remutex/internal/alarm"
	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/store"
)

// This file is the list of a client's leases. watchdog.go looks after each of them.

// watchdog looks after all of a client's leases.
type watchdog struct {
	store  *store.Store
	clock  *alarm.Clock
	faults faultLog
	// lingers says that some lease has had WithLinger, so that its release may have nobody waiting for it.
	lingers atomic.Bool
	// draining says that the client is shutting down or closed, so waits must ask whether they may go on.
	draining atomic.Bool

	mu     sync.Mutex
	leases []*liveLease // all that are not released
	closed bool
}

// start makes l a new lease that is wanted.
func (w *watchdog) start(l *liveLease, cfg *config, key string, extra *store.Extra, listener endListener) {
	l.extra = extra
	l.dog, l.cfg, l.key, l.owner, l.listener = w, cfg, key, w.store.NewOwner(), listener
	l.rule, l.alarm = lease.New(cfg.ttl, cfg.minHold, cfg.linger), w.clock.NewAlarm(l)
	if cfg.linger != 0 {
		w.lingers.Store(true)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		l.rule.Close()
	}
	l.place, w.leases = len(w.leases), append(w.leases, l)
}

// track follows l from one state to another.
func (w *watchdog) track(l *liveLease, from, to lease.State) {
	if from != lease.Released && to != lease.Released {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if last := len(w.leases) - 1; to == lease.Released {
		w.leases[l.place], w.leases[last].place = w.leases[last], l.place
		w.leases[last], w.leases = nil, w.leases[:last]
	} else {
		l.place, w.leases = last+1, append(w.leases, l)
	}
}

func (w *watchdog) all() []*liveLease {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.leases)
}

// each gives every lease an event.
func (w *watchdog) each(event func(l *liveLease, now instant)) {
	for _, l := range w.all() {
		now := l.lock()
		event(l, now)
		l.advanceAndUnlock(now)
	}
}

// isFinished reports whether no lease is being acquired or released.
func (w *watchdog) isFinished() bool {
	return !slices.ContainsFunc(w.all(), func(l *liveLease) bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.state == lease.Wanted || l.state == lease.Releasing
	})
}

// drain has each wait return errDraining, and releases what lingers.
func (w *watchdog) drain() {
	w.draining.Store(true)
	w.each(func(l *liveLease, now instant) { l.rule.StopLingering(now) })
}

// close ends all waits and renewals.
func (w *watchdog) close() {
	w.mu.Lock()
	w.closed = true
	w.mu.Unlock()
	w.each(func(l *liveLease, now instant) {
		l.rule.Close()
		if l.lossLocked(now) == nil {
			l.listener.leaseEnded(lockError(l.cfg.nameOf(l.key), ErrClosed))
		}
	})
}

// giveUpReleases stops those that are under way, and reports one that leaves a lock taken.
func (w *watchdog) giveUpReleases() (err error) {
	w.each(func(l *liveLease, _ instant) {
		if l.state == lease.Releasing && l.rule.WasGranted() {
			err = lockError(l.cfg.nameOf(l.key), fmt.Errorf("%w: the lock is left to expire", ErrUnavailable))
		}
		l.rule.GiveUp(ErrClosed)
	})
	return err
}

// revoke stops the holders in this process at once, rather than at their next renewal.
func (w *watchdog) revoke(owners map[string]bool) {
	w.each(func(l *liveLease, now instant) {
		if owners[l.lockOwnerLocked()] {
			l.rule.Revoke(now, store.ErrRevoked)
		}
	})
}
