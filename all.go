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
	contexts := make([]*holdContext, len(set))
	for i, c := range set {
		contexts[i] = newHoldContext(ctx, c.mutex, c.hold, false)
		ctx = contexts[i]
	}
	defer func() {
		cause := context.Cause(ctx)
		unlockErr := set.unlock(false)
		contexts[0].cancel(errReleased) // and with it all the others
		err = outcome(err, cause, unlockErr)
	}()
	return fn(ctx)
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

// take gets every lock, or none.
func (s lockSet) take(ctx context.Context) error {
	var start time.Time
	var limit time.Duration
	for _, c := range s {
		cfg := c.mutex.cfg
		start, limit = cmp.Or(start, cfg.observedNow()), min(cmp.Or(limit, cfg.maxWait), cmp.Or(cfg.maxWait, limit))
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
		case ctx.Err() != nil, !errors.Is(err, ErrBusy) && !errors.Is(err, ErrUnavailable):
			return taken, s[taken].mutex.named(err)
		}
		next := &s[taken]
		if !next.wasHeld() && slices.ContainsFunc(s[taken+1:], claim.wasHeld) {
			if errors.Is(err, ErrBusy) {
				err = lockError(next.mutex.name(), errOutOfOrder)
			}
			return taken, err
		}
		if err := next.mutex.admits(ctx); err != nil {
			return taken, err
		}
		*next = next.mutex.claim(ctx, next.mutex.caller(), untilDone)
		if err := next.complete(ctx); err != nil {
			return taken, err
		}
		taken++
	}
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
	s[0].mutex.client.store.Together(func() {
		for i := 0; i < len(s) && ctx.Err() == nil; i++ {
			s[i].ask()
		}
	})
	for ; taken < len(s); taken++ {
		if err = s[taken].complete(ctx); err != nil {
			break
		}
	}
	if taken+1 < len(s) {
		// The other answers are about to come. If a node is silent, its locks are released when it answers.
		briefly, cancel := context.WithTimeout(ctx, suspectSilence)
		defer cancel()
		var surplus lockSet
		for i := taken + 1; i < len(s); i++ {
			if s[i].complete(briefly) == nil {
				surplus = append(surplus, s[i])
			}
		}
		_ = surplus.unlock(true)
	}
	return taken, err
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
			if unused && !c.wasHeld() {
				c.hold.lease.forgoMinHold()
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
