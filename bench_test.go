package remutex

import (
	"context"
	"testing"

	"github.com/remutex/remutex/internal/redistest"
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
		{"TryLock", func() error { return try(ctx, mu) }},
		{"Do", func() error { return mu.Do(cancellable, func(context.Context) error { return nil }) }},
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
