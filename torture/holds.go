package main

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remutex/remutex"
)

// This file is a worker's use of Holds and tickets. It reports a ticket as an
// offer, which the round passes on; see tickets.go.

const (
	// detachTime is short, because nobody gets the lock meanwhile if the ticket goes astray.
	detachTime = time.Second
	// offersAtOnce keeps those that a worker cannot use, while it is cut off, from piling up.
	offersAtOnce = 32
)

// takeOffers uses the tickets that come on stdin. When that is closed, it calls end.
func (w *worker) takeOffers(end func()) error {
	var uses errgroup.Group
	uses.SetLimit(offersAtOnce)
	for in, n := json.NewDecoder(os.Stdin), uint64(goroutinesPerWorker); ; n++ {
		var offer event
		if in.Decode(&offer) != nil {
			end()
			return uses.Wait()
		}
		random := rand.New(rand.NewPCG(w.Seed, n))
		uses.TryGo(func() error {
			if offer.Kind == detachEvent {
				return w.resume(random, offer)
			}
			if offer.Side == permitted && random.IntN(4) == 0 {
				offer.Weight = capacity // it may then ask for more than the ticket lends
			}
			return w.acquire(w.locks.Import(context.Background(), offer.Ticket), random, offer)
		})
	}
}

// acquire takes offer's lock as a Hold. If ctx has a loan, offer says whose.
func (w *worker) acquire(ctx context.Context, random *rand.Rand, offer event) error {
	entry := event{Lock: offer.Lock, Side: offer.Side, Weight: offer.Weight, From: now()}
	switch {
	case offer.Ticket == "":
	case offer.Side == permitted:
		entry.Weight = 1 + random.Int64N(offer.Weight)
	case hasReaders(offer.Lock) && random.IntN(3) == 0:
		entry.Side = reading // a writer lends that side too
	}
	mu := w.locker(entry)
	acquire := mu.Acquire
	if !w.OnlySlow && random.IntN(6) == 0 {
		acquire = mu.TryAcquire
	}
	ctx, cancel := w.perhapsImpatient(ctx, random)
	h, err := acquire(ctx)
	cancel()
	if err != nil {
		time.Sleep(10 * time.Millisecond)
		return unexpected(err, remutex.ErrBusy, remutex.ErrUnavailable, remutex.ErrLost)
	}
	// With any other token it is checked as a holder of its own, whose lender must have left. So is one
	// with another owner id: permits that were granted together share a token, and one may have lingered.
	if entry = w.granted(entry, h.Fence()); entry.Fence == offer.Fence && (offer.Owner == "" || offer.Owner == h.Owner()) {
		entry.Seat, entry.Loan = offer.Seat, offer.Loan+w.newName()+"/"
	}
	return w.use(random, h, entry)
}

func (w *worker) resume(random *rand.Rand, offer event) error {
	entry := event{Lock: offer.Lock, From: now(), Resumes: offer.Fence}
	ctx, cancel := w.perhapsImpatient(context.Background(), random)
	h, err := w.locks.Mutex(offer.Lock).Resume(ctx, offer.Ticket)
	cancel()
	if err != nil {
		return unexpected(err, remutex.ErrNotHeld, remutex.ErrBusy, remutex.ErrUnavailable)
	}
	return w.use(random, h, w.granted(entry, h.Fence()))
}

func (w *worker) perhapsImpatient(ctx context.Context, random *rand.Rand) (context.Context, context.CancelFunc) {
	if w.OnlySlow || random.IntN(6) > 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, time.Duration(random.Int64N(int64(fastHold))))
}

// use stays in h, perhaps lends it, and releases or detaches it without waiting for far borrowers.
func (w *worker) use(random *rand.Rand, h *remutex.Hold, entry event) error {
	length := w.someLength(random, entry.Lock)
	lends, detaches := random.IntN(3) == 0, entry.Side == writing && entry.Loan == "" && random.IntN(4) == 0
	if w.OnlySlow {
		length, lends, detaches = time.Hour, false, false
	}
	err := w.hold(h.Context(context.Background()), entry, length, func(held context.Context) error {
		switch {
		case lends:
			lender := entry
			lender.Owner = h.Owner()
			return w.export(h.Share(held), random, lender)
		case entry.Side == permitted && random.IntN(4) == 0: // visit does this for the other sides
			return lend(h.Share(held), w.locker(entry), entry.Side)
		}
		return nil
	})
	if detaches {
		ticket, detachErr := h.Detach(context.Background(), detachTime)
		err = errors.Join(err, unexpected(detachErr, remutex.ErrBusy, remutex.ErrLost, remutex.ErrUnavailable))
		if ticket != "" {
			w.report(event{Kind: detachEvent, Lock: entry.Lock, Fence: entry.Fence, Ticket: ticket})
			return err
		}
	}
	return errors.Join(err, unexpected(h.Release(), remutex.ErrLost, remutex.ErrUnavailable))
}

// export offers the hold that shared lends, and sometimes competes for it as a near borrower.
func (w *worker) export(shared context.Context, random *rand.Rand, lender event) error {
	ticket, err := w.locks.Export(shared)
	if ticket == "" {
		return unexpected(err, remutex.ErrLost)
	}
	offer := lender
	offer.Kind, offer.Ticket = exportEvent, ticket
	if w.report(offer); w.OnlySlow || random.IntN(4) > 0 {
		return nil
	}
	return w.acquire(shared, random, offer)
}
