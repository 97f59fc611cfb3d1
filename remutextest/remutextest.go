// Package remutextest gives a test remutex clients on an embedded Redis server.
// The server opens no port, so it also works inside a [testing/synctest] bubble,
// where leases run on the fake clock.
package remutextest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
)

// process is what is known of a client from New or Rival.
type process struct {
	*link
	opts []remutex.Option
}

var processes sync.Map // by *remutex.Client

var quiet = remutex.WithLogger(slog.New(slog.DiscardHandler))

// New returns a client on a server of its own. Both end with the test. The
// client logs nothing unless opts has [remutex.WithLogger].
func New(t testing.TB, opts ...remutex.Option) *remutex.Client {
	t.Helper()
	server := miniredis.NewMiniRedis()
	server.ClockTTL(true)
	t.Cleanup(server.Close)
	return start(t, server, append([]remutex.Option{quiet}, opts...))
}

// Rival returns a client that stands for another process on c's server. It has
// c's options, and then opts.
func Rival(t testing.TB, c *remutex.Client, opts ...remutex.Option) *remutex.Client {
	t.Helper()
	p := processOf(t, c)
	return start(t, p.server, slices.Concat(p.opts, opts))
}

// Lose makes the hold on the lock called name lost, or all its readers or permits. When it returns, the contexts
// of the holder and of its borrowers have ended with [remutex.ErrLost], in c and
// in its rivals, and another client can take the lock. A detached hold's ticket
// is of no use any more. The name is under the prefix of c.
//
// The test fails if that lock is free, or if c is in an [Outage]. A rival that
// is in one hears of the loss only later.
func Lose(t testing.TB, c *remutex.Client, name string) {
	t.Helper()
	p, ctx := processOf(t, c), context.Background()
	if p.isCut() {
		t.Fatal("remutextest.Lose: the client is in an Outage")
	}
	lock, err := c.Inspect(ctx, name)
	if err == nil {
		err = c.Revoke(ctx, lock)
	}
	if err != nil {
		t.Fatalf("remutextest.Lose: %v", err)
	}
	// Revoke tells the holders in its own client at once, and those in others only within a second.
	for client, other := range processes.Range {
		if other := other.(process); client != c && other.server == p.server && !other.isCut() {
			err := client.(*remutex.Client).Revoke(ctx, lock)
			if err != nil && !errors.Is(err, remutex.ErrNotHeld) && !errors.Is(err, remutex.ErrClosed) {
				t.Fatalf("remutextest.Lose: %v", err)
			}
		}
	}
	for _, key := range p.server.Keys() {
		if p.server.HGet(key, "owner") == lock.Owner {
			p.server.Del(key)
		}
	}
}

// Outage cuts c off from the server until end is called or the test ends. It cuts
// off c alone: its rivals go on working, and can take c's locks when those expire.
// To stand for a server that is down, start an outage for each client.
//
// The server keeps its data. c's connections break, so its waits run out with
// [remutex.ErrUnavailable], and its holds are lost unless the outage is well short
// of their TTL. Outages may overlap, and calling end again does no harm.
func Outage(t testing.TB, c *remutex.Client) (end func()) {
	t.Helper()
	end = processOf(t, c).cut()
	t.Cleanup(end)
	return end
}

// VerifyNoneHeld fails the test if a lock on c's server is still held, by any client
// and under any prefix, and names each with its key and its notes. A detached hold
// counts, as do readers and permits. A lock that only [remutex.WithMinHold] keeps taken after its unlock does not.
//
// It looks once, so wait for the goroutines that unlock first. It also works when c is
// closed or in an [Outage].
func VerifyNoneHeld(t testing.TB, c *remutex.Client) {
	t.Helper()
	server := processOf(t, c).server
	inspector, hangUp := connect(t, &link{server: server}, quiet, remutex.WithPrefix(""))
	defer hangUp()
	var held []string
	for lock, err := range inspector.List(context.Background(), "") {
		if err != nil {
			t.Fatalf("remutextest.VerifyNoneHeld: %v", err)
		}
		line := fmt.Sprintf("%q", lock.Name)
		notes := []string{lock.Note}
		switch inUse := slices.DeleteFunc(lock.Holders(), func(h remutex.HolderInfo) bool { return h.Released }); {
		case lock.Detached:
			line += ", detached"
		case lock.Count == 0, lock.Kind != remutex.KindMutex && len(inUse) == 0:
			continue
		case lock.Kind != remutex.KindMutex:
			line += fmt.Sprintf(", as a %s", lock.Kind)
			for _, holder := range inUse {
				notes = append(notes, holder.Note)
			}
		}
		for _, note := range slices.Compact(slices.Sorted(slices.Values(notes))) {
			if note != "" {
				line += fmt.Sprintf(", with the note %q", note)
			}
		}
		held = append(held, line)
	}
	if slices.Sort(held); len(held) > 0 {
		t.Errorf("remutextest: locks are still held:\n\t%s", strings.Join(held, "\n\t"))
	}
}

func start(t testing.TB, server *miniredis.Miniredis, opts []remutex.Option) *remutex.Client {
	t.Helper()
	p := process{&link{server: server}, opts}
	c, hangUp := connect(t, p.link, opts...)
	processes.Store(c, p)
	t.Cleanup(func() {
		processes.Delete(c)
		hangUp()
	})
	return c
}

func connect(t testing.TB, l *link, opts ...remutex.Option) (c *remutex.Client, hangUp func()) {
	t.Helper()
	rdb := redis.NewClient(&redis.Options{
		Addr:   "127.0.0.1:1", // never dialled
		Dialer: l.dial,
		// go-redis must never wait for its pool. It keeps the timers for that in a
		// global, and one that is used in a second synctest bubble ends the process.
		PoolSize: 1 << 14,
	})
	c, err := remutex.New(rdb, opts...)
	if err != nil {
		_ = rdb.Close()
		t.Fatal(err)
	}
	return c, func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
		_ = rdb.Close()
	}
}

func processOf(t testing.TB, c *remutex.Client) process {
	t.Helper()
	p, ok := processes.Load(c)
	if !ok {
		t.Fatal("remutextest: the client does not come from New or Rival")
	}
	return p.(process)
}
