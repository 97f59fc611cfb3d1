package store

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// listenFor is how long a subscription outlasts the latest Listen.
	listenFor = 2500 * time.Millisecond
	// quietFor is the silence after which a subscription is pinged, and after
	// twice which it is replaced.
	quietFor = time.Second
	// deniedFor is how long a refused subscription is not tried again.
	deniedFor = time.Minute
)

// Waiter is told of hand-overs to one token. Its methods must not block.
type Waiter interface {
	// Offer passes on a grant, which may have been on its way for any time.
	Offer(Grant)
	// Wake says that asking Redis again is worthwhile.
	Wake()
}

// wakeups delivers the messages of lua/queue.lua. There is one subscription for
// each source in use, however many names are awaited.
type wakeups struct {
	mu          sync.Mutex
	waiters     map[string]Waiter
	wanted      map[source]time.Time // the latest Listen, while subscribed
	deniedUntil time.Time
}

// source is where messages come from. In a Cluster each reaches every node, but
// over a bus that can take 40 ms, so the store listens where the lock is.
type source struct {
	prefix  string
	primary *redis.Client // nil unless the store picks the node itself
}

// Expect sends w the messages for token until Forget.
func (s *Store) Expect(token string, w Waiter) {
	s.wakeups.mu.Lock()
	defer s.wakeups.mu.Unlock()
	if s.wakeups.waiters == nil {
		s.wakeups.waiters, s.wakeups.wanted = map[string]Waiter{}, map[source]time.Time{}
	}
	s.wakeups.waiters[token] = w
}

// Forget undoes Expect.
func (s *Store) Forget(token string) {
	s.wakeups.mu.Lock()
	defer s.wakeups.mu.Unlock()
	delete(s.wakeups.waiters, token)
}

// Listen keeps the subscription for op's lock up for a few seconds more, and
// reports false if the server denies it. It comes after an Expect.
func (s *Store) Listen(op *Op) bool {
	from := source{op.Prefix, op.primary}
	s.wakeups.mu.Lock()
	defer s.wakeups.mu.Unlock()
	now := time.Now()
	if now.Before(s.wakeups.deniedUntil) {
		return false
	}
	if _, running := s.wakeups.wanted[from]; !running {
		s.spawn(func() { s.listen(from) })
	}
	s.wakeups.wanted[from] = now
	return true
}

func (s *Store) listen(from source) {
	for s.keepListening(from) {
		err := s.subscribe(from)
		if err == nil {
			return
		}
		if IsPermanent(s.classify(err)) && !errors.Is(err, redis.ErrClosed) {
			s.wakeups.mu.Lock()
			s.wakeups.deniedUntil = time.Now().Add(deniedFor)
			s.wakeups.mu.Unlock()
			s.warnOnce("remutex: pub/sub is not available, so waiters poll and hand-overs are slower", err)
			s.wakeAll()
			continue
		}
		select {
		case <-time.After(stallAfter):
		case <-s.ctx.Done():
		}
	}
}

// keepListening reports whether anybody still waits for from. Once it has
// said no, the next Listen starts a new listener.
func (s *Store) keepListening(from source) bool {
	s.wakeups.mu.Lock()
	defer s.wakeups.mu.Unlock()
	now := time.Now()
	if s.ctx.Err() == nil && now.Sub(s.wakeups.wanted[from]) < listenFor && !now.Before(s.wakeups.deniedUntil) {
		return true
	}
	delete(s.wakeups.wanted, from)
	return false
}

// subscribe delivers messages until the connection fails, or returns nil when
// nobody waits any more.
func (s *Store) subscribe(from source) error {
	rdb := s.rdb
	if from.primary != nil {
		rdb = from.primary
	}
	sub := rdb.Subscribe(s.ctx, from.prefix+"wake:"+s.id)
	hangUp := func() { _ = sub.Close() } // fails only when closed already
	defer hangUp()
	defer context.AfterFunc(s.ctx, hangUp)()
	for pinged := false; ; {
		received, err := sub.ReceiveTimeout(s.ctx, quietFor)
		switch received := received.(type) {
		case *redis.Message:
			s.deliver(received.Payload)
		case *redis.Subscription:
			s.wakeAll() // what was published before now is lost
		}
		// go-redis's own health check never waits for the answer.
		ping := errors.Is(err, os.ErrDeadlineExceeded) && !pinged
		if pinged = ping; ping {
			err = sub.Ping(s.ctx)
		}
		if err != nil {
			return err
		}
		if !s.keepListening(from) {
			return nil
		}
	}
}

func (s *Store) deliver(message string) {
	words := strings.Split(message, " ")
	s.wakeups.mu.Lock()
	w := s.wakeups.waiters[words[0]]
	s.wakeups.mu.Unlock()
	if w == nil {
		return
	}
	if grant, ok := s.parseGrant(words[1:]); ok {
		w.Offer(grant)
	} else {
		w.Wake()
	}
}

// parseGrant reads "sent waited lease first last". The lease counts from the
// request that the message names, never from its arrival or from a later retry.
func (s *Store) parseGrant(words []string) (Grant, bool) {
	var n [5]int64
	if len(words) != len(n) {
		return Grant{}, false
	}
	for i, word := range words {
		var err error
		if n[i], err = strconv.ParseInt(word, 10, 64); err != nil {
			return Grant{}, false
		}
	}
	start := Instant(n[0]) + time.Duration(n[1])*time.Microsecond
	grant := Grant{Start: start, Lease: time.Duration(n[2]) * time.Millisecond, FirstFence: n[3], LastFence: n[4]}
	// A start in the future shows that the server's clock has jumped.
	return grant, start <= s.Now()
}

func (s *Store) wakeAll() {
	s.wakeups.mu.Lock()
	waiters := slices.Collect(maps.Values(s.wakeups.waiters))
	s.wakeups.mu.Unlock()
	for _, w := range waiters {
		w.Wake()
	}
}
