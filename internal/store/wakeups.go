package store

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// listenFor is how long a subscription outlasts the latest Listen.
	listenFor = 2500 * time.Millisecond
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
// each prefix and node in use, however many names are awaited.
type wakeups struct {
	mu          sync.Mutex
	waiters     map[string]Waiter
	deniedUntil atomic.Int64 // an Instant
}

// wakeFeed is this client's channel under one prefix.
type wakeFeed struct {
	*Store
	prefix string
}

// Expect sends w the messages for token until Forget.
func (s *Store) Expect(token string, w Waiter) {
	s.wakeups.mu.Lock()
	defer s.wakeups.mu.Unlock()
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
	f := wakeFeed{s, op.Prefix}
	allowed := f.needed()
	if allowed {
		s.keepUp(subscription{f, op.primary}, listenFor)
	}
	return allowed
}

func (f wakeFeed) open(ctx context.Context, rdb redis.UniversalClient) *redis.PubSub {
	return rdb.Subscribe(ctx, f.prefix+"wake:"+f.id)
}

func (wakeFeed) quiet() time.Duration { return time.Second }

func (f wakeFeed) subscribed(bool) { f.wakeAll() }

func (f wakeFeed) denied(err error) {
	f.wakeups.deniedUntil.Store(int64(f.Now() + deniedFor))
	f.warnOnce("remutex: pub/sub is not available, so waiters poll and hand-overs are slower", err)
	f.wakeAll()
}

func (f wakeFeed) needed() bool {
	until := Instant(f.wakeups.deniedUntil.Load())
	return until == 0 || f.Now() >= until
}

func (f wakeFeed) deliver(message string) {
	s := f.Store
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
