package integration

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	. "github.com/remutex/remutex"
	. "github.com/remutex/remutex/internal/testworld"
)

func TestReadersAndWriters(t *testing.T) {
	onEveryTopology(t, map[string]func(*World){
		"readers share, writers do not":        readersShareAndWritersDoNot,
		"are served in order":                  readersAndWritersAreServedInOrder,
		"a reader re-enters past a writer":     aReaderReentersPastAWriter,
		"a writer gives up":                    readersFollowAWriterThatGivesUp,
		"downgrade":                            aWriterBecomesAReader,
		"no upgrade":                           aReaderCannotBecomeAWriter,
		"NonReentrant":                         nonReentrantReadersAreCounted,
		"a crashed reader":                     aCrashedReaderIsGoneWithinATTL,
		"tokens":                               aWritersTokenExceedsEveryReaders,
		"a minimum hold":                       aMinimumHoldIsTheWritersAlone,
		"are inspected and revoked":            readersAreInspectedAndRevoked,
		"a lost reader keeps its process out":  aLostReaderKeepsItsOwnWritersOut,
		"a lost writer keeps its process out":  aLostWriterKeepsItsOwnReadersOut,
		"a reader's limit is its own":          aReadersLimitIsItsOwn,
		"a reader lends":                       aReadersBorrowersEnterTogether,
		"a reader lends to another process":    aReaderLendsToAnotherProcess,
		"a reader borrows from a writer":       aReaderBorrowsFromAWriter,
		"a write ticket ends with the writing": aWriteTicketEndsWithTheWriting,
		"Shutdown waits for readers":           shutdownWaitsForReaders,
	})
}

func reader(p Process, opts ...Option) *Mutex { return p.RWMutex("n", opts...).Reader() }

// awaitLine waits until so many places are taken in the line of the lock called "n".
func awaitLine(w *World, p Process, places int) {
	w.Helper()
	w.Eventually(fmt.Sprint(places, " in line"), func() bool {
		info, _ := p.Inspect(ctx, "n")
		return info.Waiters == places
	})
}

// pending is an Acquire in another goroutine.
type pending struct {
	hold *Hold
	done <-chan error
}

func startAcquire(acquire func() (*Hold, error)) *pending {
	p := &pending{}
	p.done = Async(func() (err error) {
		p.hold, err = acquire()
		return err
	})
	return p
}

func ask(w *World, mu *Mutex) *pending {
	patiently := w.Patiently()
	return startAcquire(func() (*Hold, error) { return mu.Acquire(patiently) })
}

func (p *pending) await(w *World) *Hold {
	w.Helper()
	w.OK(<-p.done)
	return p.hold
}

func (p *pending) stillWaits(w *World) {
	w.Helper()
	w.That(len(p.done) == 0, "it does not wait")
}

// afterATurn waits out the few milliseconds in which a reader may join those that came before it.
func afterATurn() { <-time.After(5 * time.Millisecond) }

func readersShareAndWritersDoNot(w *World) {
	p, q := w.Process(), w.Process()
	rw := p.RWMutex("n")
	rw.RLock()
	near, far := acquire(w, ctx, reader(p)), acquire(w, ctx, reader(q))
	w.Busy(p.Mutex("n"))
	w.Busy(&q.RWMutex("n").Mutex)
	rw.RUnlock()
	w.OK(near.Release())
	w.Busy(p.Mutex("n"))
	w.OK(far.Release())

	rw.Lock()
	w.Busy(reader(p))
	w.Busy(reader(q))
	rw.Unlock()
	locker := rw.RLocker()
	locker.Lock()
	Equal(w, rw.TryRLock(), true)
	mentions(w, rw.UnlockContext(ctx), "use RUnlock")
	w.Is(<-Async(func() error { return PanicOf(rw.RUnlock) }), ErrNotHeld)
	rw.RUnlock()
	locker.Unlock()
	w.Is(PanicOf(rw.RUnlock), ErrNotHeld)
	_, err := p.Inspect(ctx, "n")
	w.Is(err, ErrNotHeld)
}

func readersAndWritersAreServedInOrder(w *World) {
	p, q := w.Process(), w.Process()
	first := acquire(w, ctx, w.Process().Mutex("n"))
	var line []*pending
	// The readers of p have a place each, since a writer of q comes between them.
	for i, mu := range []*Mutex{reader(p), reader(q), q.Mutex("n"), reader(p), p.Mutex("n")} {
		line = append(line, ask(w, mu))
		awaitLine(w, p, i+1)
		afterATurn()
	}
	holds := []*Hold{first}
	for _, together := range []int{2, 1, 1, 1} {
		for _, h := range holds {
			for _, behind := range line {
				behind.stillWaits(w)
			}
			w.OK(h.Release())
		}
		holds = nil
		for range together {
			holds, line = append(holds, line[0].await(w)), line[1:]
		}
	}
	w.OK(holds[0].Release())
}

func aReaderReentersPastAWriter(w *World) {
	p := w.Process()
	for _, writers := range []Process{p, w.Process()} {
		rw := p.RWMutex("n")
		rw.RLock()
		writer := ask(w, writers.Mutex("n"))
		awaitLine(w, p, 1)
		afterATurn()
		w.Busy(reader(p))
		w.OK(rw.Reader().Do(w.Patiently(), func(context.Context) error { return nil }))
		writer.stillWaits(w)
		rw.RUnlock()
		w.OK(writer.await(w).Release())
		freeSoon(w, p.Mutex("n"))
	}
}

func readersFollowAWriterThatGivesUp(w *World) {
	p := w.Process(WithBackOff(never))
	h := acquire(w, ctx, reader(p))
	waiting, giveUp := context.WithCancel(ctx)
	writer := Visit(waiting, w.Process().Mutex("n"), nil)
	awaitLine(w, p, 1)
	afterATurn()
	behind := ask(w, reader(p))
	awaitLine(w, p, 2)
	began := time.Now()
	giveUp()
	w.Is(<-writer, context.Canceled)
	w.OK(errors.Join(behind.await(w).Release(), h.Release()))
	w.That(w.Mini == nil || time.Since(began) == 0, "it was not woken, and took %v", time.Since(began))
}

func aWriterBecomesAReader(w *World) {
	p, q := w.Process(WithTTL(time.Second)), w.Process()
	rw := p.RWMutex("n")
	rw.Lock()
	fence, writing := FenceOf(&rw.Mutex), rw.Context(ctx)
	joins := ask(w, reader(q))
	awaitLine(w, p, 1)
	writer := ask(w, q.Mutex("n"))
	awaitLine(w, p, 2)
	rw.RLock()
	reading := rw.Reader().Context(ctx)
	joins.stillWaits(w)
	rw.Unlock()
	w.Is(context.Cause(writing), ErrNotHeld)
	w.OK(joins.await(w).Release())
	Equal(w, FenceOf(rw.Reader()), fence)
	w.Is(rw.LockContext(ctx), ErrInvalid)

	// Its lease is renewed as a reader's.
	select {
	case <-reading.Done():
		w.Fatal(context.Cause(reading))
	case <-time.After(1500 * time.Millisecond):
	}
	writer.stillWaits(w)
	Equal(w, inspect(w, p).Kind, KindReader)
	rw.RUnlock()
	w.OK(writer.await(w).Release())

	// A read lock that ends first changes nothing.
	rw.Lock()
	rw.RLock()
	rw.RUnlock()
	w.Busy(reader(q))
	rw.Unlock()
}

func aReaderCannotBecomeAWriter(w *World) {
	rw := w.Process().RWMutex("n")
	rw.RLock()
	defer rw.RUnlock()
	w.Is(rw.LockContext(w.Patiently()), ErrInvalid)
	w.Is(PanicOf(rw.Lock), ErrInvalid)
	_, err := rw.Acquire(w.Patiently())
	mentions(w, err, "unlock the read side first")
	w.Is(<-Visit(rw.Reader().Share(w.Patiently()), &rw.Mutex, nil), ErrInvalid)
	_, writes := rw.Fence(rw.Reader().Context(ctx))
	Equal(w, writes, false)
}

func nonReentrantReadersAreCounted(w *World) {
	p := w.Process()
	rw := p.RWMutex("n", NonReentrant())
	rw.RLock()
	rw.RLock()
	Equal(w, rw.TryLock(), false)
	writer := ask(w, p.Mutex("n"))
	awaitLine(w, p, 1)
	Equal(w, rw.TryRLock(), false)
	w.OK(<-Async(func() error { return rw.Reader().UnlockContext(ctx) }))
	writer.stillWaits(w)
	w.OK(<-Async(func() error { return rw.Reader().UnlockContext(ctx) }))
	w.OK(writer.await(w).Release())
	w.Is(rw.Reader().UnlockContext(ctx), ErrNotHeld)

	rw.Lock()
	Equal(w, rw.TryRLock(), false)
	rw.Unlock()

	// One reader's unlock does not end the context of another.
	w.OK(rw.Reader().Do(ctx, func(inside context.Context) error {
		afterATurn()
		w.OK(rw.Reader().Do(ctx, func(context.Context) error { return nil }))
		rw.RLock()
		return context.Cause(inside)
	}))
	rw.RUnlock()
}

func aCrashedReaderIsGoneWithinATTL(w *World) {
	const ttl = 500 * time.Millisecond
	crashes, p := w.Process(WithTTL(ttl)), w.Process()
	acquire(w, ctx, reader(crashes))
	stays := acquire(w, ctx, reader(p))
	w.OK(crashes.Crash())
	writer := ask(w, p.Mutex("n"))
	awaitLine(w, p, 1)
	w.OK(stays.Release())
	if info, err := p.Inspect(ctx, "n"); err == nil && info.Kind == KindReader {
		const ifAReplicaMayLag = 4 * time.Second
		w.That(info.LeaseLeft <= ttl || w.Mini == nil && info.LeaseLeft <= ttl+ifAReplicaMayLag, "the lock lasts for %v", info.LeaseLeft)
	}
	w.OK(writer.await(w).Release())
}

func aWritersTokenExceedsEveryReaders(w *World) {
	var mu sync.Mutex
	var greatest, written int64
	var wg sync.WaitGroup
	for range 3 {
		rw := w.Process().RWMutex("n")
		for i := range 3 {
			wg.Go(func() {
				for round := range 15 {
					writes := (round+i)%3 == 0
					side := map[bool]*Mutex{true: &rw.Mutex, false: rw.Reader()}[writes]
					err := side.Do(w.Patiently(), func(held context.Context) error {
						mu.Lock()
						defer mu.Unlock()
						fence, _ := side.Fence(held)
						if writes && fence <= greatest || fence <= written {
							return fmt.Errorf("the token %d follows %d", fence, greatest)
						}
						if greatest = max(greatest, fence); writes {
							written = fence
						}
						return nil
					})
					if err != nil {
						w.Error(err)
					}
				}
			})
		}
	}
	wg.Wait()
}

func aMinimumHoldIsTheWritersAlone(w *World) {
	p := w.Process()
	rw := p.RWMutex("n", WithMinHold(time.Hour))
	rw.RLock()
	rw.RUnlock()
	Equal(w, rw.TryLock(), true)
	rw.RLock()
	rw.Unlock()
	w.Busy(reader(w.Process()))
	rw.RUnlock()
	w.Busy(reader(p))
	Equal(w, inspect(w, p).Count, 0)
}

func readersAreInspectedAndRevoked(w *World) {
	events := make(chan Event, 16)
	p, q := w.Process(), w.Process()
	one := acquire(w, ctx, reader(p, WithNote("first"), WithObserver(func(_ context.Context, e Event) { events <- e })))
	other := acquire(w, ctx, reader(q))
	info := inspect(w, p)
	w.That(info.Kind == KindReader && info.Count == 2 && info.Fence == other.Fence() && len(info.Holders()) == 2, "got %+v", info)
	holder := slices.MaxFunc(info.Holders(), func(a, b HolderInfo) int { return cmp.Compare(a.Note, b.Note) })
	w.That(holder.Owner == one.Owner() && holder.Note == "first" && holder.Fence == one.Fence() && holder.PID != 0, "got %+v", holder)
	_, err := one.Detach(ctx, time.Minute)
	w.Is(err, ErrInvalid)

	w.OK(q.Revoke(ctx, LockInfo{Name: "n", Owner: one.Owner()}))
	<-one.Context(ctx).Done()
	w.Is(one.Release(), ErrLost)
	w.OK(context.Cause(other.Context(ctx)))
	w.Is(q.Revoke(ctx, LockInfo{Name: "n", Owner: one.Owner()}), ErrNotHeld)
	for range 3 { // a wait, a loss and a hold
		Equal(w, (<-events).Lock, KindReader)
	}

	w.OK(p.Revoke(ctx, info))
	Equal(w, inspect(w, p).Revoked, true)
	w.Busy(p.Mutex("n"))
	<-other.Context(ctx).Done()
	w.Is(other.Release(), ErrLost)
	w.Free(p.Mutex("n"))
}

func aLostReaderKeepsItsOwnWritersOut(w *World) {
	p, q := w.Process(WithTTL(time.Second), WithOnLost(func(string, error) {})), w.Process()
	rw := p.RWMutex("n")
	rw.RLock()
	h := acquire(w, ctx, rw.Reader())
	w.OK(p.Revoke(ctx, inspect(w, p)))
	w.OK(<-Visit(w.Patiently(), q.Mutex("n"), nil))
	w.Is(rw.Reader().LockContext(ctx), ErrLost)

	w.Busy(&rw.Mutex)
	mentions(w, <-Visit(w.Within(300*time.Millisecond), &rw.Mutex, nil), "has not unlocked yet")
	writer := ask(w, &rw.Mutex)
	freeSoon(w, q.Mutex("n"))
	writer.stillWaits(w)
	rw.RUnlock() // the Hold does not keep it out
	w.OK(writer.await(w).Release())
	w.Is(h.Release(), ErrLost)
}

func aLostWriterKeepsItsOwnReadersOut(w *World) {
	p := w.Process(WithTTL(time.Second))
	rw := p.RWMutex("n")
	rw.Lock()
	w.OK(p.Revoke(ctx, inspect(w, p)))
	w.OK(<-Visit(w.Patiently(), reader(w.Process()), nil))
	w.Busy(rw.Reader())
	w.Is(rw.UnlockContext(ctx), ErrLost)
	freeSoon(w, rw.Reader())
}

func aReadersLimitIsItsOwn(w *World) {
	p := w.Process(WithTTL(time.Second))
	limited, free := acquire(w, ctx, reader(p, WithMaxHold(100*time.Millisecond))), acquire(w, ctx, reader(p))
	<-limited.Context(ctx).Done()
	w.Eventually("its seat to go", func() bool { return inspect(w, p).Count == 1 })
	w.Is(limited.Release(), ErrLost)
	w.OK(free.Release())
}

func aReadersBorrowersEnterTogether(w *World) {
	p := w.Process()
	lender := acquire(w, ctx, reader(p))
	writer := ask(w, p.Mutex("n"))
	awaitLine(w, p, 1)
	shared := lender.Share(ctx)
	one, other := acquire(w, shared, reader(p)), acquire(w, shared, reader(p))
	Equal(w, one.Fence(), lender.Fence())
	w.OK(errors.Join(lender.Release(), one.Release()))
	taken(w, context.WithoutCancel(shared), reader(p))
	writer.stillWaits(w)
	w.OK(other.Release())
	w.OK(writer.await(w).Release())
}

func aReaderLendsToAnotherProcess(w *World) {
	p, q := w.Process(), w.Process()
	lender, neighbour := acquire(w, ctx, reader(p)), acquire(w, ctx, reader(p))
	writer := ask(w, w.Process().Mutex("n"))
	awaitLine(w, p, 1)
	imported := lend(w, p, lender.Share(ctx), q)
	one, other := acquire(w, imported, reader(q)), acquire(w, imported, reader(q))
	w.That(one.Fence() == lender.Fence() && one.Owner() == lender.Owner(), "the borrower has a hold of its own")
	_, err := q.Mutex("n").Acquire(imported)
	w.Is(err, ErrInvalid)
	back := acquire(w, lend(w, q, one.Share(ctx), p), reader(p))

	w.OK(lender.Release())
	taken(w, imported, reader(q))
	taken(w, imported, q.Mutex("n"))
	w.OK(errors.Join(neighbour.Release(), one.Release(), other.Release()))
	writer.stillWaits(w)
	Equal(w, inspect(w, p).Kind, KindReader)
	w.OK(back.Release())
	w.OK(writer.await(w).Release())
}

func aReaderBorrowsFromAWriter(w *World) {
	p := w.Process()
	for _, q := range []Process{p, w.Process()} {
		lender := acquire(w, ctx, p.Mutex("n"))
		lent := context.WithoutCancel(lender.Share(ctx))
		if q != p {
			lent = lend(w, p, lender.Share(ctx), q)
		}
		borrower := acquire(w, lent, reader(q))
		Equal(w, borrower.Fence(), lender.Fence())
		taken(w, lent, q.Mutex("n"))
		w.OK(acquire(w, borrower.Share(ctx), reader(q)).Release())
		onward := lend(w, q, borrower.Share(ctx), p)
		w.OK(acquire(w, onward, reader(p)).Release())
		_, err := p.Mutex("n").Acquire(onward)
		w.Is(err, ErrInvalid)

		w.OK(lender.Release())
		w.Busy(p.Mutex("n"))
		w.OK(borrower.Release())
		freeSoon(w, p.Mutex("n"))
		// With its lender gone, it is a reader like any other.
		other := acquire(w, ctx, reader(p))
		w.OK(errors.Join(acquire(w, lent, reader(q)).Release(), other.Release()))
	}
}

func aWriteTicketEndsWithTheWriting(w *World) {
	p, q := w.Process(), w.Process()
	rw := p.RWMutex("n")
	rw.Lock()
	ticket, err := p.Export(rw.Share(ctx))
	w.OK(err)
	rw.RLock()
	rw.Unlock()
	taken(w, q.Import(ctx, ticket), q.Mutex("n"))
	rw.RUnlock()
	freeSoon(w, q.Mutex("n"))
}

func shutdownWaitsForReaders(w *World) {
	p := w.Process()
	rw := p.RWMutex("n")
	rw.RLock()
	permit, err := p.Semaphore("s", 2).Acquire(ctx, 1)
	w.OK(err)
	down := Async(func() error { return p.Shutdown(w.Patiently()) })
	w.Eventually("the refusals", func() bool {
		return errors.Is(<-Async(func() error { return Try(ctx, rw.Reader()) }), ErrClosed)
	})
	w.OK(Try(ctx, p.Mutex("further")))
	rw.RUnlock()
	w.That(len(down) == 0, "Shutdown has not waited")
	w.OK(permit.Release())
	w.OK(<-down)
}
