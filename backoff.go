package remutex

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/remutex/remutex/internal/store"
)

const (
	// askEvery is the longest pause between two requests of a waiter, answered
	// or not. Its place in line lasts three times as long.
	askEvery = time.Second
	// firstPause starts the default backoff. A release cuts a pause short, so
	// this need not be as brief as a hold.
	firstPause = 50 * time.Millisecond
	// minPoll is the shortest pause of a waiter that cannot hear of releases.
	minPoll = 4 * time.Millisecond
	// silence is how long a request may be out before Redis counts as unavailable.
	silence = 250 * time.Millisecond
)

func defaultBackOff() backoff.BackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(firstPause),
		backoff.WithMultiplier(2),
		backoff.WithRandomizationFactor(0.25),
		backoff.WithMaxInterval(askEvery*4/5),
		backoff.WithMaxElapsedTime(0))
}

// bid is a process's attempt to get one lease. Requests and messages reach it
// on other goroutines, so that its waiter never blocks in a call to Redis.
type bid struct {
	lease   *lease
	verdict *verdict
	queue   bool
	news    chan struct{}

	mu         sync.Mutex
	grant      store.Grant // the best on offer; zero if none
	refusal    error       // the latest one that the waiter has not seen
	askAt      time.Time   // when to ask again, whatever the backoff says
	unanswered int
	traces     bool // Redis may hold something under the token
	over       bool
}

func newBid(m *Mutex, v *verdict, queue bool) *bid {
	c := m.client
	l := &lease{client: c, key: m.key, token: c.store.NewToken(), cfg: m.cfg}
	b := &bid{lease: l, verdict: v, queue: queue, news: make(chan struct{}, 1)}
	c.unfinished.Add(1)
	if queue {
		c.store.Expect(l.token, b)
	}
	return b
}

// adopt lets another goroutine go on with the bid, if it wants the same lease.
func (b *bid) adopt(cfg *config) bool {
	b.lease.mu.Lock()
	defer b.lease.mu.Unlock()
	same := b.lease.cfg.sameLease(cfg)
	if same {
		b.lease.cfg = cfg
	}
	return same
}

// await asks until the lease is held. It returns a bare ctx.Err() when ctx ends
// and a bare ErrBusy when a single try is refused.
func (b *bid) await(ctx context.Context, p patience) (term, error) {
	client, pauses := b.lease.client, pauses{cfg: b.lease.cfg, restart: p == forever}
	timer := time.NewTimer(askEvery)
	defer timer.Stop()
	for {
		grant, refusal := b.takeNews()
		if grant.Lease > 0 {
			if t, ok := b.lease.begin(grant); ok {
				// Only now would Close find the lease, and stop renewing it.
				if client.isClosed() {
					return term{}, ErrClosed
				}
				b.end()
				b.verdict.answer(ErrBusy)
				return t, nil
			}
			if grant.Lease < pauses.cfg.ttl {
				b.Wake() // a hand-over too short to use; asking extends it
			} else {
				refusal = errLateGrant
				b.verdict.answer(refusal)
			}
		}
		switch {
		case client.isClosed():
			return term{}, ErrClosed
		case refusal != nil && (p == tryOnce || store.IsPermanent(refusal)):
			return term{}, refusal
		case ctx.Err() != nil:
			return term{}, ctx.Err()
		case refusal != nil && !pauses.next():
			return term{}, fmt.Errorf("%w, and the backoff policy has stopped", refusal)
		}
		if next := b.askIfDue(&pauses); b.queue {
			timer.Reset(next)
		}
		select {
		case <-b.news:
		case <-timer.C:
		case <-ctx.Done():
		case <-client.closed:
		}
	}
}

func (b *bid) takeNews() (grant store.Grant, refusal error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	grant, refusal = b.grant, b.refusal
	b.grant, b.refusal = store.Grant{}, nil
	return grant, refusal
}

// askIfDue sends an acquire if it is time to, and returns how long it is until the next.
func (b *bid) askIfDue(pauses *pauses) time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, at := time.Now(), b.askAt
	if !pauses.ends.IsZero() && pauses.ends.Before(at) {
		at = pauses.ends
	}
	if at.After(now) || !b.queue && !at.IsZero() {
		return at.Sub(now)
	}
	if !pauses.ends.After(now) {
		pauses.ends = time.Time{}
	}
	b.askAt = now.Add(askEvery)
	b.unanswered++
	b.verdict.ask(now)

	b.lease.mu.Lock()
	op := b.lease.opLocked(store.Acquire, b)
	op.Queue, op.Keep = b.queue, b.lease.cfg.minHold
	b.lease.mu.Unlock()
	b.lease.client.store.Submit(op)
	return askEvery
}

// Receive takes the answer to an acquire.
func (b *bid) Receive(op *store.Op) {
	l, busy := b.lease, errors.Is(op.Err, store.ErrBusy)
	traces := !store.NeverSent(op.Err) && (b.queue || !busy)
	l.mu.Lock()
	cfg, name := l.cfg, l.nameLocked()
	l.mu.Unlock()
	if op.Err != nil && !busy && !store.IsPermanent(op.Err) {
		l.client.faults.note(cfg, "acquiring", name, op.Err)
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	b.unanswered--
	b.traces = b.traces || traces
	switch {
	case b.over:
		// It may have run after the release, and taken the lock for nobody.
		if traces && l.isSpent() {
			l.drop()
		}
	case op.Err == nil:
		b.offerLocked(op.Grant)
	default:
		b.refusal = publicError(op.Err)
		b.verdict.answer(b.refusal)
		if op.Opens > 0 {
			b.askWithinLocked(op.Opens)
		}
		if busy && b.queue && !l.client.store.Listen(op.Prefix) && cfg.backOff == nil {
			// The lock may be handed to us unheard. A young hold suggests short ones.
			b.askWithinLocked(max(minPoll, op.HeldFor))
		}
		b.signal()
	}
}

// Offer takes a grant that came as a message.
func (b *bid) Offer(g store.Grant) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.traces = true
	b.offerLocked(g)
}

// Wake has the waiter ask again now.
func (b *bid) Wake() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.askWithinLocked(0)
	b.signal()
}

func (b *bid) offerLocked(g store.Grant) {
	if g.Start.Add(g.Lease).After(b.grant.Start.Add(b.grant.Lease)) {
		b.grant = g
	}
	b.signal()
}

func (b *bid) askWithinLocked(d time.Duration) {
	if at := time.Now().Add(d); at.Before(b.askAt) {
		b.askAt = at
	}
}

func (b *bid) signal() {
	select {
	case b.news <- struct{}{}:
	default:
	}
}

// drop gives up the bid, and whatever it may have won.
func (b *bid) drop() {
	b.mu.Lock()
	if b.over = true; b.traces {
		b.lease.drop()
	} else {
		b.lease.spend()
	}
	b.mu.Unlock()
	b.end()
}

func (b *bid) end() {
	b.mu.Lock()
	b.over = true
	b.mu.Unlock()
	if b.queue {
		b.lease.client.store.Forget(b.lease.token)
	}
	b.lease.client.unfinished.Add(-1)
}

// pauses runs one wait's backoff policy.
type pauses struct {
	cfg     *config
	restart bool
	policy  backoff.BackOff
	ends    time.Time // zero between pauses
}

// next starts a pause, unless one is running, and reports false if the policy has stopped.
func (p *pauses) next() bool {
	if !p.ends.IsZero() {
		return true // an early request does not use up a retry
	}
	if p.policy == nil {
		if p.cfg.backOff != nil {
			p.policy = p.cfg.backOff()
		}
		if p.policy == nil {
			p.policy = defaultBackOff()
		}
		p.policy.Reset()
	}
	pause := p.policy.NextBackOff()
	if pause == backoff.Stop {
		p.policy, pause = nil, firstPause
		if !p.restart {
			return false
		}
	}
	p.ends = time.Now().Add(pause)
	return true
}

// verdict is why a lock cannot be had at the moment, as far as its contenders
// know. It lets the goroutines queued behind them tell busy from unavailable.
type verdict struct {
	mu    sync.Mutex
	err   error
	asked time.Time // of the oldest request since the latest answer
}

func (v *verdict) ask(now time.Time) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.asked.IsZero() {
		v.asked = now
	}
}

func (v *verdict) answer(err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.err, v.asked = err, time.Time{}
}

// now returns ErrBusy or an ErrUnavailable, and unknown before the first answer.
func (v *verdict) now(unknown error) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case errors.Is(v.err, ErrUnavailable):
		return v.err
	case !v.asked.IsZero() && time.Since(v.asked) > silence:
		return errNoAnswer
	case errors.Is(v.err, ErrBusy):
		return ErrBusy
	}
	return unknown
}
