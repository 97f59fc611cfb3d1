package remutex

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/server"
	"github.com/remutex/remutex/internal/store"
)

// This file asks Redis for a lock, and waits for it.

const (
	// askEvery is the longest pause between two requests of a waiter, answered
	// or not. Its place in line lasts three times as long.
	askEvery = time.Second
	// minPoll is the shortest pause of a waiter that cannot hear of releases.
	minPoll = 4 * time.Millisecond
	// trySilence is how long a try waits for an answer.
	trySilence = 5 * time.Second
	// tryClosure is the longest closure that a try waits out. A cron job that is
	// refused skips its run, although nobody else has the lock.
	tryClosure = server.PromotionTime
	// suspectSilence is how long a request may be out before a wait that ends blames Redis.
	suspectSilence = 250 * time.Millisecond
)

var errDraining = errors.New("the client is shutting down")

// patience is how long an attempt to lock goes on.
type patience int

const (
	tryOnce patience = iota
	untilDone
	forever
)

// acquisition is a process's attempt to get one lease.
type acquisition struct {
	liveLease
	reason  *waitReason
	inLine  bool // false for a single try
	patient bool // a try that waits for Redis for as long as it takes, although not for another holder
	crowded bool // its goroutine had to queue, so others are likely to follow

	// Guarded by mu.
	answered bool
	offer    lease.Grant // the best that the waiter has not seen
	refusal  error       // the latest that the waiter has not seen
	askAt    instant     // when to ask again, whatever the backoff says
	asked    instant     // a try's oldest request since the latest answer
}

// start readies a for await. listener is told if the lease ends while it is held.
func (a *acquisition) start(w *watchdog, cfg *config, key string, extra *store.Extra, listener endListener) {
	if w.start(&a.liveLease, cfg, key, extra, listener); a.inLine {
		w.store.Expect(cfg.prefix, a.owner, a)
	}
}

// takeOver lets another goroutine go on waiting, if a still waits and that one wants the same lease.
func (a *acquisition) takeOver(cfg *config) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	same := a.state == lease.Wanted && a.cfg.sameLease(cfg)
	if same {
		a.cfg = cfg
	}
	return same
}

// await asks until the lease is held, and returns its fencing token. All readers of a party
// call it, and whichever runs first does what is due. The error is
// a bare ctx.Err() when ctx ends, and a bare ErrBusy when a try finds the lock taken.
// Unless the caller mayFinish, a Shutdown gives errDraining.
func (a *acquisition) await(ctx context.Context, p patience, mayFinish bool) (fence int64, err error) {
	pauses := pauses{cfg: a.cfg, restart: p == forever}
	var closed closedSince
	for {
		fence, refusal, err := a.attempt(ctx, &pauses, mayFinish)
		switch {
		case err != nil:
			return 0, err
		case refusal == nil:
			a.stopListening()
			return fence, nil
		case !a.inLine && closed.waitsOut(ctx, refusal, a.now()):
		case !a.inLine && (!a.patient || !errors.Is(refusal, ErrUnavailable)), store.IsPermanent(refusal), errors.Is(refusal, errVoidTicket):
			return 0, refusal
		case !pauses.next(a.now()):
			return 0, fmt.Errorf("%w, and the backoff policy has stopped", refusal)
		}
	}
}

// attempt waits for the lease or a refusal, and asks whenever that is due.
func (a *acquisition) attempt(ctx context.Context, pauses *pauses, mayFinish bool) (fence int64, refusal, err error) {
	now := a.lock()
	defer a.mu.Unlock()
	for ; !a.rule.Closed(); now = a.now() {
		if !mayFinish && a.dog.draining.Load() {
			return 0, nil, errDraining
		}
		if a.state != lease.Wanted {
			return a.joinLocked(ctx, now)
		}
		offer := a.offer
		refusal, a.offer, a.refusal = a.refusal, lease.Grant{}, nil
		if offer.Length != 0 {
			switch a.rule.Offer(now, offer) {
			case lease.Taken:
				a.beginLocked(now)
				a.advanceLocked(now)
				a.reason.answer(ErrBusy) // for the goroutines queued behind this one
				return offer.FirstFence, nil, nil
			case lease.AskAgain:
				a.askAt = now
			case lease.TooLate:
				refusal = errLateGrant
				a.reason.answer(refusal)
			}
		}
		if refusal == nil && a.asked != 0 && now-a.asked >= trySilence {
			refusal = errSilence
		}
		if refusal != nil {
			return 0, refusal, nil
		}
		if err := ctx.Err(); err != nil {
			return 0, nil, err
		}
		if pauses.over(now) || a.askAt <= now {
			a.askLocked(now)
		}
		a.alarm.Sleep(ctx, &a.mu, pauses.orSooner(a.askAt))
	}
	return 0, nil, ErrClosed
}

// joinLocked is attempt for a reader whose party has been granted the lease already.
func (a *acquisition) joinLocked(ctx context.Context, now instant) (fence int64, refusal, err error) {
	if a.lossLocked(now) != nil || !a.rule.Reuse(now) {
		a.advanceLocked(now)
		return 0, nil, errRerouted
	}
	return a.rule.Record().Fence, nil, ctx.Err()
}

// askIfNew sends a try's first request without waiting for its answer, and makes the try patient. One that
// gave up in a stall could win the lock for nobody afterwards, and keep its caller's next attempt out for a TTL.
func (a *acquisition) askIfNew() {
	now := a.lock()
	defer a.mu.Unlock()
	if a.askAt == 0 && a.state == lease.Wanted && !a.rule.Closed() {
		a.patient = true
		a.askLocked(now)
	}
}

// isDecided reports whether await would return at once, with the lease or because the lock is busy.
func (a *acquisition) isDecided() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.state != lease.Wanted || a.offer.Length != 0 || errors.Is(a.refusal, ErrBusy)
}

// awaitFirstAnswer returns when a has the lock or a place in its line, or that takes too long.
func (a *acquisition) awaitFirstAnswer(ctx context.Context) {
	now := a.lock()
	defer a.mu.Unlock()
	for limit := now + suspectSilence; !a.answered && a.state == lease.Wanted && ctx.Err() == nil && now < limit; now = a.now() {
		a.alarm.Sleep(ctx, &a.mu, limit)
	}
}

func (a *acquisition) askLocked(now instant) {
	a.askAt = now + askEvery
	if a.reason.ask(now); !a.inLine && !a.patient {
		a.asked = cmp.Or(a.asked, now)
	}
	if a.unsent.Load() == 0 {
		op := a.opLocked(store.Acquire, a)
		op.Queue, op.ManyFences, op.Keep = a.inLine, a.crowded || a.cfg.linger != 0, a.cfg.minHold
		a.pending++
		a.dog.store.Submit(op)
	}
}

// Receive takes the answer to an acquire.
func (a *acquisition) Receive(op *store.Op) {
	busy, void := errors.Is(op.Err, store.ErrBusy), errors.Is(op.Err, store.ErrNotOwner)
	if closure, _ := errors.AsType[server.Closure](op.Err); op.Err != nil && !busy && !void && !store.IsPermanent(op.Err) && !closure.Routine() {
		a.mu.Lock()
		cfg := a.cfg
		a.mu.Unlock()
		a.dog.faults.note(cfg, "acquiring", cfg.nameOf(a.key), op.Err)
	}

	now := a.lock()
	defer a.advanceAndUnlock(now)
	a.pending--
	// Only a request that never left, a try that found the lock taken, and a ticket of no use wrote nothing.
	if a.asked, a.answered = 0, true; !store.NeverSent(op.Err) && !void && (a.inLine || !busy) {
		a.rule.AcquireMayHaveRun(now)
	}
	switch {
	case a.state != lease.Wanted:
	case op.Err == nil:
		if a.keepBestLocked(op.Grant); op.Joined != nil {
			extra := a.editExtraLocked()
			extra.LockOwner, extra.Level, extra.Note = op.Joined.LockOwner, op.Joined.Level, op.Joined.Note
			if op.Joined.Limit != 0 {
				a.rule.Limit(op.Joined.Limit)
			}
		}
	case void:
		a.refusal = errVoidTicket
	default:
		a.refusal = publicError(op.Err)
		a.reason.answer(a.refusal)
		if op.Opens > 0 {
			a.askAt = min(a.askAt, now+op.Opens)
		}
		// Without pub/sub, the lock may be handed to us unheard, so the waiter polls:
		// the younger the hold, the sooner. A backoff policy of the user's keeps its pace.
		if busy && a.inLine && !a.dog.store.Listen(op) && a.cfg.backOff == nil && op.HeldFor >= 0 {
			a.askAt = min(a.askAt, now+max(minPoll, op.HeldFor))
		}
	}
}

// Offer takes a grant that came as a message.
func (a *acquisition) Offer(g lease.Grant) {
	now := a.lock()
	defer a.advanceAndUnlock(now)
	a.rule.AcquireMayHaveRun(now)
	a.keepBestLocked(g)
}

// Wake has the waiter ask again now.
func (a *acquisition) Wake() {
	now := a.lock()
	defer a.advanceAndUnlock(now)
	a.askAt = now
}

func (a *acquisition) keepBestLocked(g lease.Grant) {
	if g.Start+g.Length > a.offer.Start+a.offer.Length {
		a.offer = g
	}
}

// abandon gives up the wait, and whatever it may have won.
func (a *acquisition) abandon() {
	a.release()
	a.stopListening()
}

func (a *acquisition) stopListening() {
	if a.inLine {
		a.dog.store.Forget(a.owner)
	}
}

// closedSince is when a try first found its server closed, and when it first found
// one that was promoted. In a failover it may meet the old primary first.
type closedSince struct{ first, promoted instant }

// waitsOut reports whether a try should ask again because refusal is a closure
// that ends soon enough.
func (c *closedSince) waitsOut(ctx context.Context, refusal error, now instant) bool {
	closure, closed := errors.AsType[server.Closure](refusal)
	if deadline, bounded := ctx.Deadline(); !closed || bounded && time.Until(deadline) < closure.Left {
		return false
	}
	if c.first = cmp.Or(c.first, now); closure.Cause == server.Promoted {
		c.promoted = cmp.Or(c.promoted, now)
	}
	// Network delays shift each estimate of the end. Without some slack a try would give up on a closure of exactly 12 s.
	return now+closure.Left <= max(c.first, c.promoted)+tryClosure+askEvery/2
}

// waitReason is why this process cannot have a lock at the moment. Only the first
// goroutine in its queue talks to Redis, but when any of them gives up, its error
// must say whether the lock was busy or Redis unavailable.
type waitReason struct {
	mu    sync.Mutex
	err   error
	asked instant // the oldest request since the latest answer
}

func (r *waitReason) ask(now instant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.asked = cmp.Or(r.asked, now)
}

func (r *waitReason) answer(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err, r.asked = err, 0
}

// at returns ErrBusy or an ErrUnavailable, or ifUnanswered before the first answer.
func (r *waitReason) at(now instant, ifUnanswered error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case errors.Is(r.err, ErrUnavailable):
		return r.err
	case r.asked != 0 && now-r.asked > suspectSilence:
		return errNoAnswer
	case errors.Is(r.err, ErrBusy):
		return ErrBusy
	}
	return ifUnanswered
}
