package remutex_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	. "github.com/remutex/remutex/internal/testworld"
)

// BenchmarkUncontended times a lock and its unlock on a real server.
func BenchmarkUncontended(b *testing.B) {
	locks, err := New(redistest.Run(b, redistest.Start).Admin)
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = locks.Close() })
	mu, cancellable := locks.Mutex("n"), b.Context()
	mu.Lock() // waits for the new server to open
	mu.Unlock()
	must := func(h *Hold, err error) *Hold {
		if err != nil {
			b.Fatal(err)
		}
		return h
	}
	lender, noted := must(locks.Mutex("lent").Acquire(ctx)), locks.Mutex("n", WithNote("order 7"))
	b.Cleanup(func() { _ = lender.Release() })
	loan, err := locks.Export(lender.Share(ctx))
	if err != nil {
		b.Fatal(err)
	}
	rw, permits, lingering := locks.RWMutex("n"), locks.Semaphore("n", 5), locks.RWMutex("lingers", WithLinger(5*time.Millisecond))
	many := make([]*Mutex, 1000)
	for i := range many {
		many[i] = locks.Mutex(strconv.Itoa(i))
	}
	for _, way := range []struct {
		name string
		call func() error
	}{
		{"Lock", func() error { mu.Lock(); mu.Unlock(); return nil }},
		{"LockContext", func() error {
			if err := mu.LockContext(cancellable); err != nil {
				return err
			}
			return mu.UnlockContext(cancellable)
		}},
		{"TryLock", func() error { return Try(ctx, mu) }},
		{"Do", func() error { return mu.Do(cancellable, func(context.Context) error { return nil }) }},
		{"Acquire", func() error { return must(mu.Acquire(cancellable)).Release() }},
		{"RLock", func() error { rw.RLock(); rw.RUnlock(); return nil }},
		{"Downgrade", func() error { rw.Lock(); rw.RLock(); rw.Unlock(); rw.RUnlock(); return nil }},
		{"Permit", func() error { return must(permits.Acquire(cancellable, 1)).Release() }},
		{"DoAll10", func() error { return DoAll(cancellable, many[:10], noWork) }},
		{"DoAll1000", func() error { return DoAll(cancellable, many, noWork) }},
		{"Linger", func() error { lingering.Lock(); lingering.Unlock(); return nil }},
		{"LingerRLock", func() error { lingering.RLock(); lingering.RUnlock(); return nil }},
		{"Note", func() error { return must(noted.Acquire(cancellable)).Release() }},
		{"Borrow", func() error { return must(locks.Mutex("lent").Acquire(locks.Import(cancellable, loan))).Release() }},
		{"Export", func() error {
			h := must(mu.Acquire(cancellable))
			_, err := locks.Export(h.Share(cancellable))
			return errors.Join(err, h.Release())
		}},
		{"DetachAndResume", func() error {
			ticket, err := must(mu.Acquire(cancellable)).Detach(cancellable, time.Minute)
			return errors.Join(err, must(mu.Resume(cancellable, ticket)).Release())
		}},
		{"Nested", func() error { mu.Lock(); mu.Lock(); mu.Unlock(); mu.Unlock(); return nil }},
	} {
		b.Run(way.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if err := way.call(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// BenchmarkNestedDo shows that the cost of one level does not grow with the depth.
func BenchmarkNestedDo(b *testing.B) {
	locks, err := New(redistest.Run(b, redistest.Start).Admin, WithRestartGrace(0))
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = locks.Close() })
	mu := locks.Mutex("n")
	var nest func(ctx context.Context, depth int) error
	nest = func(ctx context.Context, depth int) error {
		if depth == 0 {
			return nil
		}
		return mu.Do(ctx, func(ctx context.Context) error { return nest(ctx, depth-1) })
	}
	for _, depth := range []int{10, 1000, 30_000} {
		b.Run(strconv.Itoa(depth), func(b *testing.B) {
			for b.Loop() {
				if err := nest(b.Context(), depth); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*depth), "µs/level")
		})
	}
}
