package store

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/server"
)

// hellosFor is how long the store listens to Sentinels after a request that
// needed them. A process that locks now and then waits for them only once.
const hellosFor = 5 * time.Minute

// A feed is one kind of message, from one server.
type feed interface {
	open(context.Context, redis.UniversalClient) *redis.PubSub
	// quiet is the silence after which the connection is pinged, and after twice which it is replaced.
	quiet() time.Duration
	// subscribed is called on each new connection: what was published before it is lost.
	subscribed(first bool)
	deliver(message string)
	// denied is called if the server refuses the subscription.
	denied(error)
	// needed reports whether there is still a reason to listen.
	needed() bool
}

// subscription is a feed and its source. In a Cluster each message reaches every
// node, but over a bus that can take 40 ms, so the store listens where the lock is.
type subscription struct {
	feed    feed
	primary *redis.Client // nil unless the store picks the node itself
}

type subscriptions struct {
	mu    sync.Mutex
	until map[subscription]Instant // of those that are running
}

// keepUp has sub run for d more.
func (s *Store) keepUp(sub subscription, d time.Duration) {
	s.subscriptions.mu.Lock()
	defer s.subscriptions.mu.Unlock()
	_, running := s.subscriptions.until[sub]
	if s.subscriptions.until[sub] = s.Now() + d; !running {
		s.spawn(func() { s.listen(sub) })
	}
}

func (s *Store) listen(sub subscription) {
	first := true
	for s.keepListening(sub) {
		err := s.subscribe(sub, func() { sub.feed.subscribed(first); first = false })
		if err == nil {
			return
		}
		if IsClosed(err) {
			s.keepUp(sub, 0) // the client of a node that has left
		} else if IsPermanent(s.classify(err)) {
			sub.feed.denied(err)
			continue
		}
		select {
		case <-time.After(stallAfter):
		case <-s.ctx.Done():
		}
	}
}

// keepListening reports whether sub is still wanted. Once it has said no, the
// next keepUp starts a new listener.
func (s *Store) keepListening(sub subscription) bool {
	s.subscriptions.mu.Lock()
	defer s.subscriptions.mu.Unlock()
	if s.ctx.Err() == nil && s.Now() < s.subscriptions.until[sub] && sub.feed.needed() {
		return true
	}
	delete(s.subscriptions.until, sub)
	return false
}

// subscribe delivers messages until the connection fails, or returns nil when
// they are no longer wanted.
func (s *Store) subscribe(sub subscription, subscribed func()) error {
	rdb := s.rdb
	if sub.primary != nil {
		rdb = sub.primary
	}
	conn := sub.feed.open(s.ctx, rdb)
	hangUp := func() { _ = conn.Close() } // fails only when closed already
	defer hangUp()
	defer context.AfterFunc(s.ctx, hangUp)()
	for pinged := false; ; {
		received, err := conn.ReceiveTimeout(s.ctx, sub.feed.quiet())
		switch received := received.(type) {
		case *redis.Message:
			sub.feed.deliver(received.Payload)
		case *redis.Subscription:
			subscribed()
		}
		// go-redis's own health check never waits for the answer.
		ping := errors.Is(err, os.ErrDeadlineExceeded) && !pinged
		if pinged = ping; ping {
			err = conn.Ping(s.ctx)
		}
		if err != nil {
			return err
		}
		if !s.keepListening(sub) {
			return nil
		}
	}
}

// helloFeed brings one primary the Sentinels' hellos.
type helloFeed struct {
	*Store
	to   *primary
	node string
}

func (s *Store) listenToSentinels(r *request) {
	s.keepUp(subscription{helloFeed{s, r.known, r.node}, r.primary}, hellosFor)
}

// open uses a pattern, so that the server does not count this client as a Sentinel.
func (helloFeed) open(ctx context.Context, rdb redis.UniversalClient) *redis.PubSub {
	return rdb.PSubscribe(ctx, server.HelloChannel)
}

// quiet outlasts a stall of 3 s, so that the hellos that it holds up are not lost.
func (helloFeed) quiet() time.Duration { return 2500 * time.Millisecond }

func (f helloFeed) subscribed(first bool) {
	if first {
		f.nodes.mu.Lock()
		defer f.nodes.mu.Unlock()
		f.to.Listen(f.Now())
	}
}

func (f helloFeed) deliver(hello string) {
	f.nodes.mu.Lock()
	defer f.nodes.mu.Unlock()
	f.to.Hear(hello, f.Now())
}

func (f helloFeed) denied(err error) {
	f.warnOnce(deafWarning, err)
	f.nodes.mu.Lock()
	defer f.nodes.mu.Unlock()
	f.to.Deafen(f.Now())
}

func (f helloFeed) needed() bool {
	f.nodes.mu.Lock()
	defer f.nodes.mu.Unlock()
	return f.nodes.byName[f.node].primary == f.to && f.to.NeedsHellos(f.Now())
}
