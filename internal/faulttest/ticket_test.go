package faulttest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

// loan is a hold of one process, and a borrower inside it from another.
type loan struct {
	lender, borrower *remutex.Hold
	far              *process
	ticket           string
}

// lend calls step before the lock, before the Export, and before the borrower enters.
func (r *rig) lend(step func(int), opts ...remutex.Option) (l loan) {
	p, waiting := r.prompt(opts...), r.patiently()
	l.far = r.prompt(opts...)
	p.visit("n")
	l.far.visit("n")
	var err error
	step(0)
	l.lender, err = p.Mutex("n").Acquire(waiting)
	r.ok(err)
	step(1)
	l.ticket, err = p.Export(l.lender.Share(waiting))
	r.ok(err)
	step(2)
	l.borrower, err = l.far.Mutex("n").Acquire(l.far.Import(waiting, l.ticket))
	r.ok(err)
	r.that(l.borrower.Fence() == l.lender.Fence(), "it has not borrowed")
	return l
}

func (r *rig) patiently() context.Context {
	waiting, cancel := context.WithTimeout(ctx, time.Minute)
	r.Cleanup(cancel)
	return waiting
}

// after has a new process wait for the lock, perhaps with a ticket. It must not get it while h goes on.
func (r *rig) after(h *remutex.Hold, ticket string, opts ...remutex.Option) <-chan error {
	p, held, result := r.prompt(opts...), h.Context(ctx), make(chan error, 1)
	waiting := p.Import(r.patiently(), ticket)
	go func() {
		next, err := p.Mutex("n").Acquire(waiting)
		if err == nil && held.Err() == nil {
			err = errors.New("two holders")
		}
		_ = next.Release()
		result <- err
	}()
	return result
}

// outlive checks that both keep their holds through an event, and that the borrower keeps others out by itself.
func (r *rig) outlive(l loan, closure time.Duration, opts ...remutex.Option) {
	waiters := []<-chan error{r.after(l.borrower, "", opts...), r.after(l.borrower, l.ticket, opts...)}
	lasts := func(h *remutex.Hold, d time.Duration) {
		select {
		case <-h.Context(ctx).Done():
			r.Fatal(context.Cause(h.Context(ctx)))
		case <-time.After(d):
		}
	}
	lasts(l.lender, closure+time.Second)
	r.ok(l.lender.Release())
	lasts(l.borrower, time.Second)
	r.ok(l.borrower.Release())
	r.within(time.Second, func() { r.ok(errors.Join(<-waiters[0], <-waiters[1])) })
}

var plannedFailovers = map[string]redistest.Layout{"Sentinel": watched, "Cluster": {Cluster: true, Replicas: 1, DownAfter: 5 * time.Second}}

var copies = map[string]int{"from before the lock": 0, "from before the Export": 1, "from before the borrower": 2}

func TestALoanOutlivesARestart(t *testing.T) {
	each(t, copies, func(t *testing.T, saveAt int) {
		r, ttl := start(t, alone), remutex.WithTTL(4*time.Second)
		l := r.lend(func(step int) {
			if step == saveAt {
				r.ok(r.Servers[0].Admin.Save(ctx).Err())
			}
		}, ttl)
		r.ok(r.Servers[0].Restart())
		r.outlive(l, 5*time.Second, ttl)
	})
}

func TestALoanOutlivesTheEvictionOfItsLedger(t *testing.T) {
	r := start(t, alone, allKeys...)
	l := r.lend(func(int) {})
	r.turnOver()
	r.outlive(l, 2*time.Second)
}

func TestALoanOutlivesAPlannedFailover(t *testing.T) {
	slow(t)
	each(t, plannedFailovers, func(t *testing.T, layout redistest.Layout) {
		r := start(t, layout)
		l := r.lend(func(int) {})
		r.failOver(r.shard("n"))
		l.far.found()
		r.outlive(l, promotionWait)
	})
}

func TestAFailoverToAReplicaThatLacksTheBorrower(t *testing.T) {
	slow(t)
	type failure struct {
		cutAt   int
		follows bool
	}
	failures := map[string]failure{}
	for name, cutAt := range copies {
		failures[name+", and it follows"], failures[name+", and it is cut off"] = failure{cutAt, true}, failure{cutAt, false}
	}
	each(t, failures, func(t *testing.T, f failure) {
		r := start(t, pair)
		primary, replica := r.shard("n")
		l := r.lend(func(step int) {
			if step == f.cutAt {
				r.Network.Cut(replica.Machine)
			}
		})
		if !f.follows {
			r.Network.Kill(l.far.machine)
		}
		primary.Kill()
		r.ok(replica.Promote())
		r.Network.Heal()
		r.primary.Store(replica)
		if f.follows {
			r.outlive(l, promotionWait)
		} else {
			r.ok(errors.Join(<-r.after(l.borrower, l.ticket), l.lender.Release(), <-r.after(l.borrower, "")))
		}
	})
}

// Under Sentinel the old primary takes the Detach, which the store then repeats on the new one.
func TestAHoldThatIsDetachedDuringAPlannedFailoverCanBeResumed(t *testing.T) {
	slow(t)
	r := start(t, watched)
	h, err := r.prompt().Mutex("n").Acquire(r.patiently())
	r.ok(err)
	r.failOver(r.shard("n"))
	ticket, err := h.Detach(ctx, time.Hour)
	r.that(ticket != "", "got %v", err)
	other := r.prompt()
	other.found()
	resumed, err := other.Mutex("n").Resume(r.patiently(), ticket)
	r.ok(err)
	r.that(resumed.Fence() > h.Fence(), "the token has not risen")
	r.ok(resumed.Release())
}

func TestAFailoverDoesNotBringBackATicketThatWasJustUsed(t *testing.T) {
	slow(t)
	r := start(t, pair)
	primary, replica := r.shard("n")
	p := r.prompt()
	mu := p.Mutex("n")
	h, err := mu.Acquire(r.patiently())
	r.ok(err)
	ticket, err := h.Detach(ctx, time.Hour)
	r.ok(err)
	p.visit("other") // which waits for the replica
	r.Network.Cut(replica.Machine)
	h, err = mu.Resume(r.patiently(), ticket)
	r.ok(errors.Join(err, h.Release()))
	primary.Kill()
	r.ok(replica.Promote())
	r.primary.Store(replica)
	r.Network.Heal()
	_, err = r.prompt().Mutex("n").Resume(r.patiently(), ticket)
	r.that(errors.Is(err, remutex.ErrNotHeld) && replica.Admin.Exists(ctx, "remutex:n").Val() == 0, "got %v", err)
}

func TestALoanGoesOnWhenItsSlotMoves(t *testing.T) {
	slow(t)
	r := start(t, cluster)
	l := r.lend(func(int) {})
	r.ok(errors.Join(r.MoveSlot("remutex:n", func() {}), l.borrower.Release()))
	r.within(2*time.Second, func() { r.ok(<-r.after(l.borrower, l.ticket)) })
	r.ok(l.lender.Release())
}
