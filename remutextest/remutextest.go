// Package remutextest gives a test remutex clients on an embedded Redis server.
// The server opens no port, so it also works inside a [testing/synctest] bubble,
// where leases run on the fake clock.
package remutextest

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net"
	"sync"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
)

// deployment is what the rivals of one client have in common with it.
type deployment struct {
	server *miniredis.Miniredis
	opts   []remutex.Option
}

var deployments sync.Map // by *remutex.Client

// New returns a client on a server of its own. Both end with the test. The
// client logs nothing unless opts has [remutex.WithLogger].
func New(t testing.TB, opts ...remutex.Option) *remutex.Client {
	t.Helper()
	server := miniredis.NewMiniRedis()
	server.ClockTTL(true)
	t.Cleanup(server.Close)
	return deployment{server, []remutex.Option{remutex.WithLogger(slog.New(slog.DiscardHandler))}}.connect(t, opts)
}

// Rival returns a client that stands for another process on c's server. It has
// c's options, and then opts.
func Rival(t testing.TB, c *remutex.Client, opts ...remutex.Option) *remutex.Client {
	t.Helper()
	return deploymentOf(t, c).connect(t, opts)
}

// Lose makes c's hold on the lock called name lost. When it returns, the hold's
// contexts have ended with [remutex.ErrLost], and a rival can take the lock. The
// name is under the prefix of c, and the test fails if that lock is free.
func Lose(t testing.TB, c *remutex.Client, name string) {
	t.Helper()
	server := deploymentOf(t, c).server
	lock, err := c.Inspect(context.Background(), name)
	if err == nil {
		err = c.Revoke(context.Background(), lock)
	}
	if err != nil {
		t.Fatalf("remutextest.Lose: %v", err)
	}
	for _, key := range server.Keys() {
		if server.HGet(key, "owner") == lock.Owner {
			server.Del(key)
		}
	}
}

func (d deployment) connect(t testing.TB, opts []remutex.Option) *remutex.Client {
	t.Helper()
	rdb := redis.NewClient(&redis.Options{
		Addr:   "127.0.0.1:1", // never dialled
		Dialer: d.dial,
	})
	t.Cleanup(func() { _ = rdb.Close() })
	d.opts = append(d.opts[:len(d.opts):len(d.opts)], opts...)
	c, err := remutex.New(rdb, d.opts...)
	if err != nil {
		t.Fatal(err)
	}
	deployments.Store(c, d)
	t.Cleanup(func() {
		deployments.Delete(c)
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
	return c
}

// dial puts a buffer behind miniredis's pipe, which has none: the server would
// block on its first reply while the client still writes a long pipeline.
func (d deployment) dial(context.Context, string, string) (net.Conn, error) {
	server, err := d.server.Dial()
	if err != nil {
		return nil, err
	}
	client, near := net.Pipe()
	replies := make(chan []byte, 1024)
	go func() { _, _ = io.Copy(server, near); _ = server.Close() }()
	go func() { _, _ = io.Copy(chanWriter(replies), server); close(replies) }()
	go func() {
		for reply := range replies {
			_, _ = near.Write(reply) // fails once the client has closed
		}
		_ = near.Close()
	}()
	return client, nil
}

type chanWriter chan<- []byte

func (w chanWriter) Write(p []byte) (int, error) {
	w <- bytes.Clone(p)
	return len(p), nil
}

func deploymentOf(t testing.TB, c *remutex.Client) deployment {
	t.Helper()
	d, ok := deployments.Load(c)
	if !ok {
		t.Fatal("remutextest: the client does not come from New or Rival")
	}
	return d.(deployment)
}
