package remutex

import (
	"context"
	"embed"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/alarm"
	"github.com/remutex/remutex/internal/goroutine"
	"github.com/remutex/remutex/internal/store"
)

// closeWait is how long Close waits for Redis.
const closeWait = 5 * time.Second

//go:embed lua
var luaFiles embed.FS

var scripts = sync.OnceValue(func() *store.Scripts { return store.LoadScripts(luaFiles) })

// Client makes mutexes on one Redis deployment. Use one for the whole process:
// re-entry and the order among goroutines hold within a Client.
type Client struct {
	cfg      *config
	store    *store.Store
	owners   owners
	watchdog watchdog

	imports atomic.Bool // it has imported a ticket, so any context may lend a lock

	// draining is closed by Shutdown and by Close, and closed only by Close.
	draining, closed     chan struct{}
	drainOnce, closeOnce sync.Once
	shuttingDown         atomic.Bool
	idle                 <-chan struct{} // set with draining
}

// New returns a Client on rdb, which may be a plain, Sentinel or Cluster client
// or a wrapper around one. It does no I/O.
func New(rdb redis.UniversalClient, opts ...Option) (*Client, error) {
	if v := reflect.ValueOf(rdb); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, invalid("the Redis client is nil")
	}
	if _, ring := rdb.(interface{ SetAddrs(map[string]string) }); ring {
		return nil, invalid("a redis.Ring moves keys when a shard is down, which would give a lock two holders")
	}
	if _, multi := rdb.(interface{ ActiveDatabaseID() int }); multi {
		return nil, invalid("a redis.MultiDBClient may switch to another database while other processes do not, " +
			"which would give a lock two holders")
	}
	cfg, err := defaults.with(opts)
	if err != nil {
		return nil, err
	}
	warn := func(gaps string) {
		cfg.log().Warn("remutex: the server limits what locks can rely on", "missing", gaps)
	}
	c := &Client{cfg: cfg, store: store.New(rdb, scripts(), warn), draining: make(chan struct{}), closed: make(chan struct{})}
	c.watchdog.store, c.watchdog.clock = c.store, alarm.NewClock(c.store.Now)
	c.owners.dog = &c.watchdog
	return c, nil
}

// Mutex returns the lock called name, which is any 1 to 1,024 bytes. It is cheap
// and does no I/O. A bad name or option makes each use of the Mutex fail with
// [ErrInvalid].
func (c *Client) Mutex(name string, opts ...Option) *Mutex {
	cfg, err := c.cfg.with(opts)
	if len(name) == 0 || len(name) > maxNameBytes {
		return &Mutex{client: c, cfg: cfg, key: cfg.prefix, err: invalid("a lock's name must have 1 to %d bytes, not %d", maxNameBytes, len(name))}
	}
	m := &Mutex{client: c, cfg: cfg, key: cfg.prefix + name, err: err}
	if store.IsLedger(m.key) {
		m.err = invalid("the key %q is reserved for bookkeeping", m.key)
	}
	return m
}

// Shutdown lets the holders finish, and then closes the Client. Call it when the process is to exit.
//
// It refuses callers that hold no lock, neither as a goroutine nor through their context:
// they get [ErrClosed], TryLock returns false, and Lock, which has no error to return, blocks
// for good. Holders keep their contexts and renewals, and may take further locks. When all
// have unlocked it returns what [Client.Close] does. If ctx ends first, it closes the Client
// all the same, and returns ctx.Err().
func (c *Client) Shutdown(ctx context.Context) error {
	if ctx == nil {
		return invalid("the context is nil")
	}
	c.shuttingDown.Store(true)
	c.drain()
	select {
	case <-c.idle:
	case <-c.closed:
	case <-ctx.Done():
		if !isDone(c.idle) {
			_ = c.Close() // a lock is left to expire in any case
			return ctx.Err()
		}
	}
	return c.Close()
}

func (c *Client) drain() {
	c.drainOnce.Do(func() {
		// In this order, so that nobody gets a first lock once the client has been found idle.
		c.watchdog.drain()
		close(c.draining)
		c.idle = c.owners.whenIdle()
	})
}

// mayFinish reports whether a call may lock during a Shutdown, because it is part of work under a lock.
func (m *Mutex) mayFinish(ctx context.Context) bool {
	c := m.client
	if c.isClosed() {
		return false
	}
	for _, carrier := range c.contextsIn(ctx) {
		if carrier.hold != nil && c.owners.lends(carrier.hold) {
			return true
		}
		// A service that a holder here has called is calling back.
		if carrier.imported.Secret(m.key) != "" && c.owners.isHeld(m.key) {
			return true
		}
	}
	return c.owners.holdsAny(goroutine.ID())
}

// Close ends all waits with [ErrClosed], releases what lingers, finishes pending releases
// and stops the Client's goroutines. It leaves the Redis client open.
//
// A lock that is still held is not freed, because its holder may be running.
// Its contexts end with ErrClosed, and it lasts until its Unlock or its expiry.
//
// If Redis does not answer, Close returns after five seconds, with
// [ErrUnavailable] if a release had to be left to its lock's expiry. Calling
// Close again does no harm.
func (c *Client) Close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	c.drain()
	c.watchdog.close()
	limit := time.Now().Add(closeWait)
	finished := c.watchdog.isFinished
	if c.watchdog.lingers.Load() {
		poll(time.Now().Add(answerWait), finished) // as their unlocks would have, so that Settle knows of them
	}
	c.store.Settle()
	c.store.Close()
	if poll(limit, func() bool { return finished() && c.store.Idle() }) {
		return nil
	}
	return c.watchdog.giveUpReleases()
}

// poll spares every lock and unlock a signal that only Close would need.
func poll(limit time.Time, done func() bool) bool {
	for ; time.Now().Before(limit); time.Sleep(200 * time.Microsecond) {
		if done() {
			return true
		}
	}
	return false
}

func (c *Client) isClosed() bool { return isDone(c.closed) }

func isDone(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
