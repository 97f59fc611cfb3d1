package remutex

import (
	"context"
	"log/slog"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/remutex/remutex/internal/store"
)

const (
	defaultTTL    = 30 * time.Second
	minTTL        = 100 * time.Millisecond
	maxLease      = 365 * 24 * time.Hour
	defaultPrefix = "remutex:"
	maxNoteBytes  = 1024
	maxNameBytes  = 1024
)

// An Option given to [New] sets a default, and given to [Client.Mutex] overrides
// it. A nested lock keeps the options of the outermost one. A value out of
// range is [ErrInvalid].
type Option func(*config) error

// config never changes once its options have been applied.
type config struct {
	prefix       string
	ttl          time.Duration
	maxWait      time.Duration
	minHold      time.Duration
	maxHold      time.Duration
	linger       time.Duration
	note         string
	acks         int
	grace        time.Duration
	nonReentrant bool
	backOff      func() backoff.BackOff // nil for the default
	onLost       func(name string, err error)
	observer     func(context.Context, Event)
	logger       *slog.Logger // nil for slog's default of the moment
}

var defaults = &config{prefix: defaultPrefix, ttl: defaultTTL, acks: store.AutoAcks, grace: store.AutoGrace}

func (c *config) with(opts []Option) (*config, error) {
	if len(opts) == 0 {
		return c, nil
	}
	changed := *c
	for _, apply := range opts {
		if apply == nil {
			return c, invalid("an option is nil")
		}
		if err := apply(&changed); err != nil {
			return c, err
		}
	}
	return &changed, nil
}

// sameLease reports whether a lease asked for under c also suits other.
func (c *config) sameLease(other *config) bool {
	return c.prefix == other.prefix && c.ttl == other.ttl && c.minHold == other.minHold && c.acks == other.acks &&
		c.grace == other.grace && c.linger == other.linger
}

// sharesLeaseWith reports whether readers with c and with other can have one lease at the
// same time. Functions cannot be compared, so they must come from the same options.
func (c *config) sharesLeaseWith(other *config) bool {
	plain := func(c *config) bool {
		return c.maxHold == 0 && c.backOff == nil && c.onLost == nil && c.observer == nil
	}
	return c == other && c.maxHold == 0 || plain(c) && plain(other) && c.sameLease(other) && c.note == other.note && c.logger == other.logger
}

// forBorrower leaves out what is the lender's to set.
func (c *config) forBorrower() *config {
	cfg := *c
	cfg.minHold, cfg.linger, cfg.note = 0, 0, ""
	return &cfg
}

func (c *config) nameOf(key string) string { return key[len(c.prefix):] }

func (c *config) log() *slog.Logger {
	if c.logger == nil {
		return slog.Default()
	}
	return c.logger
}

// WithTTL sets the lease: how long the lock of a crashed holder stays taken,
// and about how long a live one can do without Redis. It does not limit the
// hold. The default is 30 seconds, and the range 100 milliseconds to a year.
func WithTTL(d time.Duration) Option {
	return func(c *config) error {
		if d < minTTL || d > maxLease {
			return invalid("WithTTL(%v): must be from %v to a year", d, minTTL)
		}
		c.ttl = d
		return nil
	}
}

// WithMaxWait bounds the wait of [Mutex.LockContext] and [Mutex.Do], but not the
// work under the lock. The default, 0, leaves that to the context.
func WithMaxWait(d time.Duration) Option {
	return func(c *config) error {
		if d < 0 {
			return invalid("WithMaxWait(%v): must not be negative", d)
		}
		c.maxWait = d
		return nil
	}
}

// WithMinHold keeps everybody out for d from the grant, even if the holder
// unlocks or exits sooner. A job that several hosts start at about the same
// time then runs once. The most is a year.
func WithMinHold(d time.Duration) Option {
	return func(c *config) error {
		if d < 0 || d > maxLease {
			return invalid("WithMinHold(%v): must be from 0 to a year", d)
		}
		c.minHold = d
		return nil
	}
}

// WithMaxHold is the backstop for a holder that hangs, or forgets to unlock. d after
// its outermost entry the hold is lost, and a tenth of the TTL later the lock is free,
// unless a minimum hold lasts longer. The default, 0, sets no limit. The most is a year.
func WithMaxHold(d time.Duration) Option {
	return func(c *config) error {
		if d < 0 || d > maxLease {
			return invalid("WithMaxHold(%v): must be from 0 to a year", d)
		}
		c.maxHold = d
		return nil
	}
}

// WithLinger saves round trips. An unlock then returns without waiting for Redis, and the
// process keeps the lock for its next caller until d after Redis granted it. That caller needs no
// round trip. In return, another process waits up to d and one critical section longer, and its try
// may fail on a lock that nobody is using. [Client.Close] and [Client.Shutdown] release what lingers.
//
// The default is 0, and the most a year. A few milliseconds give most of the gain.
func WithLinger(d time.Duration) Option {
	return func(c *config) error {
		if d < 0 || d > maxLease {
			return invalid("WithLinger(%v): must be from 0 to a year", d)
		}
		c.linger = d
		return nil
	}
}

// WithNote sets [LockInfo.Note], which tells an operator what a hold is for. It has
// at most 1,024 bytes, and costs each lock one more round trip.
func WithNote(text string) Option {
	return func(c *config) error {
		if len(text) > maxNoteBytes {
			return invalid("WithNote: %d bytes is more than %d", len(text), maxNoteBytes)
		}
		c.note = text
		return nil
	}
}

// WithBackOff sets the pauses between the attempts of a wait. f must return a
// fresh policy on each call. [backoff.Stop] ends [Mutex.LockContext], while
// [Mutex.Lock] starts the policy again. Whatever the policy, a waiter asks once
// a second to keep its place in line, and a release wakes it at once.
func WithBackOff(f func() backoff.BackOff) Option {
	return func(c *config) error {
		if f == nil {
			return invalid("WithBackOff(nil)")
		}
		c.backOff = f
		return nil
	}
}

// WithOnLost has f called once, in a goroutine of its own, when a held lock is
// lost. [Mutex.Unlock] and a nested [Mutex.Lock] then do not panic at a loss.
// A nil f restores the default.
func WithOnLost(f func(name string, err error)) Option {
	return func(c *config) error {
		c.onLost = f
		return nil
	}
}

// NonReentrant gives a Mutex the ownership rules of a [sync.Mutex]: any goroutine
// may unlock it through the same Client, and its holder cannot lock it again or
// lend it. Another process cannot unlock it, and it can still be lost. It never
// enters, and is never entered by, a hold made through a reentrant Mutex.
func NonReentrant() Option {
	return func(c *config) error {
		c.nonReentrant = true
		return nil
	}
}

// WithPrefix sets what goes before each name to make its key, "remutex:" by
// default. It may be empty, and at most 1,024 bytes long. All users of a lock
// should have the same prefix, since fencing tokens and wake-ups go by prefix.
func WithPrefix(p string) Option {
	return func(c *config) error {
		if len(p) > maxNameBytes {
			return invalid("WithPrefix: %d bytes is more than %d", len(p), maxNameBytes)
		}
		c.prefix = p
		return nil
	}
}

// WithLogger sets where losses and faults are logged, [slog.Default] by default.
func WithLogger(l *slog.Logger) Option {
	return func(c *config) error {
		if l == nil {
			return invalid("WithLogger(nil)")
		}
		c.logger = l
		return nil
	}
}

// WithReplicaAcks makes a grant or renewal count only once n replicas have it,
// however many are connected; 0 turns the check off. By default it counts in
// full once all replicas have it, and as a lease of 8 seconds if one does not.
func WithReplicaAcks(n int) Option {
	return func(c *config) error {
		if n < 0 {
			return invalid("WithReplicaAcks(%d): must not be negative", n)
		}
		c.acks = n
		return nil
	}
}

// WithRestartGrace takes no lock on a server until it has been up for d. By
// default a server that has just started is waited for 2 seconds, and for a TTL
// if it is known to have lost locks; d replaces both waits.
//
// With the longest TTL that any process uses, a restart can never give a lock two
// holders. With 0 nothing waits, which suits tests. The most is a year.
func WithRestartGrace(d time.Duration) Option {
	return func(c *config) error {
		if d < 0 || d > maxLease {
			return invalid("WithRestartGrace(%v): must be from 0 to a year", d)
		}
		c.grace = d
		return nil
	}
}

// WithObserver has f told of waits, holds, losses and failed renewals. f must
// be quick and safe for concurrent use. Its context is the caller's for
// [EventWait], and has no values otherwise. A nil f restores the default.
func WithObserver(f func(context.Context, Event)) Option {
	return func(c *config) error {
		c.observer = f
		return nil
	}
}
