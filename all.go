package remutex

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

var errOutOfOrder = fmt.Errorf("%w, and DoAll cannot wait for it without risking a deadlock, "+
	"because the caller already holds a lock that sorts after it", ErrBusy)

// DoAll is [Mutex.Do] for several locks of one Client: it calls fn with all of them, or takes
// none. It waits only in the order of their keys, so two calls cannot deadlock. The shortest
// [WithMaxWait] among the locks bounds the whole wait.
//
// locks may have read sides and duplicates, and locks that the caller holds. If one of those
// sorts after one that is busy, DoAll returns [ErrBusy] at once. fn's context ends when
// any of the locks is lost, and [Mutex.Fence] finds each one's token in it.
func DoAll(ctx context.Context, locks []*Mutex, fn func(context.Context) error) (err error) {
	if fn == nil {
		return invalid("DoAll needs a function")
	}
	set, err := newLockSet(ctx, locks)
	if err != nil {
		return err
	}
	if err := set.take(ctx); err != nil {
		return err
	}
	held := set.scope(ctx)
	defer func() {
		cause := context.Cause(held)
		unlockErr := set.unlock(false)
		held.cancel(errReleased) // an outer hold may last much longer
		err = outcome(err, cause, unlockErr)
	}()
	return fn(held)
}

// lockSet has a claim for each lock of a DoAll, in the order of their keys.
type lockSet []claim

func newLockSet(ctx context.Context, locks []*Mutex) (lockSet, error) {
	if len(locks) == 0 {
		return nil, invalid("DoAll needs at least one lock")
	}
	set := make(lockSet, len(locks))
	for i, m := range locks {
		if m == nil {
			return nil, invalid("DoAll: a lock is nil")
		}
		if err := m.admits(ctx); err != nil {
			return nil, err
		}
		if set[i].mutex = m; m.client != locks[0].client {
			return nil, invalid("DoAll: the locks %q and %q come from two Clients", locks[0].name(), m.name())
		}
	}
	// A write side comes first, and so covers its read side.
	slices.SortStableFunc(set, func(a, b claim) int {
		return cmp.Or(cmp.Compare(a.mutex.key, b.mutex.key), cmp.Compare(a.mutex.role, b.mutex.role))
	})
	return slices.CompactFunc(set, func(a, b claim) bool { return a.mutex.key == b.mutex.key }), nil
}

// scope returns a context that carries all the holds, and ends with any of them.
func (s lockSet) scope(parent context.Context) (last *holdContext) {
	var shared holdContext
	shared.Context, shared.cancel = context.WithCancelCause(parent)
	contexts := make([]holdContext, len(s))
	for i, c := range s {
		contexts[i], contexts[i].previous = shared, last
		last = &contexts[i]
		c.hold.scoped.Store(true)
		last.carry(c.mutex, c.hold)
	}
	return last
}

// take gets every lock, or none.
func (s lockSet) take(ctx context.Context) error {
	var start time.Time
	var limit time.Duration
	for _, c := range s {
		cfg := c.mutex.cfg
		if start = cmp.Or(start, cfg.observedNow()); cfg.maxWait != 0 && (limit == 0 || cfg.maxWait < limit) {
			limit = cfg.maxWait
		}
	}
	waiting, cancel := within(ctx, limit)
	defer cancel()
	taken, err := s.takeInOrder(waiting)
	reported := s
	if err != nil {
		_ = s[:taken].unlock(true) // err says more than its result would
		reported = s[taken : taken+1]
	}
	for i := range reported {
		reported[i].report(ctx, start, err)
	}
	return err
}

// takeInOrder tries all locks at once. If one is busy it keeps those before it, waits for
// that one, and tries the rest again. It returns how many it has: an error is about the next.
func (s lockSet) takeInOrder(ctx context.Context) (taken int, err error) {
	for waited := false; ; waited = true {
		n, err := s[taken:].try(ctx)
		taken += n
		switch {
		case err == nil && (!waited || !s.anyLost()):
			return taken, nil
		case err == nil: // no work has been done, so it can start again
			_, taken = s.unlock(true), 0
			continue
		case !errors.Is(err, ErrBusy) && !errors.Is(err, ErrUnavailable), ctx.Err() != nil && errors.Is(err, ctx.Err()):
			return taken, err
		case ctx.Err() != nil:
			return taken, fmt.Errorf("%w: %w", s[taken].mutex.named(err), ctx.Err())
		case s[taken:].couldDeadlock():
			if errors.Is(err, ErrBusy) {
				err = lockError(s[taken].mutex.name(), errOutOfOrder)
			}
			return taken, err
		}
		if err := s.waitFor(ctx, taken); err != nil {
			return taken, err
		}
		taken++
	}
}

// couldDeadlock reports whether the caller would wait for the first lock while it has a later
// one. Borrowers that wait for each other at a lender of both do keep to the order.
func (s lockSet) couldDeadlock() bool {
	firstIsLent := s[0].wasHeld()
	return slices.ContainsFunc(s[1:], func(c claim) bool {
		_, inside := c.mutex.client.owners.use(c.mutex.key, c.caller)
		return inside && c.caller != anyone || !firstIsLent && c.wasHeld()
	})
}

// waitFor waits for the lock at i. Those before it do not make the caller one that a Shutdown lets finish.
func (s lockSet) waitFor(ctx context.Context, i int) error {
	m := s[i].mutex
	markUnused := func(unused bool) {
		for _, c := range s[:i] {
			if c.arrival != entered {
				c.hold.unused.Store(unused)
			}
		}
	}
	markUnused(true)
	defer markUnused(false)
	if err := m.admits(ctx); err != nil {
		return err
	}
	s[i] = m.claim(ctx, m.caller(), untilDone)
	return s[i].complete(ctx)
}

// try asks for all locks in one request to each node. It keeps those before the first
// that it cannot have, and returns their number and that one's error.
func (s lockSet) try(ctx context.Context) (taken int, err error) {
	if len(s) == 0 {
		return 0, nil
	}
	for i, c := range s {
		s[i] = c.mutex.claim(ctx, c.mutex.caller(), tryOnce)
	}
	if s[0].mutex.client.watchdog.lingers.Load() {
		s.awaitOwnReleases(ctx)
	}
	s[0].mutex.client.store.Together(func() {
		for i := 0; i < len(s) && ctx.Err() == nil; i++ {
			s[i].ask()
		}
	})
	for ; taken < len(s); taken++ {
		c := &s[taken]
		if c.isPutOff {
			*c = c.mutex.claim(ctx, c.caller, tryOnce)
			c.ask()
		}
		if c.asked && !c.hold.lease.isDecided() {
			if c.hold.lease.awaitFirstAnswer(ctx); !c.hold.lease.isDecided() {
				s[taken+1:].putOff(ctx)
			}
		}
		if err = c.complete(ctx); err != nil {
			break
		}
	}
	if taken+1 < len(s) {
		// The other answers are about to come. If a node is silent, its locks are released when it answers.
		briefly, cancel := context.WithTimeout(ctx, suspectSilence)
		defer cancel()
		var surplus lockSet
		for i := taken + 1; i < len(s); i++ {
			if s[i].isPutOff {
				continue
			}
			if later := s[i].complete(briefly); later == nil {
				surplus = append(surplus, s[i])
			} else if errors.Is(later, ErrInvalid) {
				err = later // no wait would mend that
			}
		}
		_ = surplus.unlock(true)
	}
	return taken, err
}

// putOff gives back the locks that have been granted, while an earlier one's node is silent or closed.
func (s lockSet) putOff(ctx context.Context) {
	var granted lockSet
	for i := range s {
		if c := &s[i]; c.asked && c.hold.lease.isDecided() {
			if c.isPutOff = true; c.complete(ctx) == nil {
				granted = append(granted, *c)
			}
		}
	}
	_ = granted.unlock(true)
}

func (s lockSet) anyLost() bool {
	return slices.ContainsFunc(s, func(c claim) bool { return c.hold.outermost.lease.checkLoss() != nil })
}

// unlock undoes one lock of each in one request to each node, and returns the first error that spoils the work.
func (s lockSet) unlock(unused bool) (err error) {
	if len(s) == 0 {
		return nil
	}
	unlocks := make([]unlocking, len(s))
	s[0].mutex.client.store.Together(func() {
		for i, c := range s {
			if unused && c.gotLease() {
				c.hold.lease.forgo()
			}
			unlocks[i] = c.mutex.startUnlock(c.hold)
		}
	})
	ctx, cancel := context.WithTimeout(context.Background(), answerWait)
	defer cancel()
	for _, u := range unlocks {
		if unused {
			u.ended = nil
		}
		err = cmp.Or(err, spoiler(u.hold, u.await(ctx)))
	}
	return err
}
