// Package store runs lock operations on Redis. It is the only code that calls
// go-redis, and it hides batching, Cluster routing, replica acknowledgement and
// restarts from its callers. What they mean for a lock is decided by internal/server.
//
// An operation may run twice, late, or not at all, whatever its result says.
// The scripts are written for that.
package store

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/server"
)

// Kind selects an operation.
type Kind uint8

// The operations, in the order in which one request runs them.
const (
	Release Kind = iota
	Renew
	Acquire
	// These only name scripts, which the three above run if their Extra has a ticket or loans, a Seat, or both.
	Ticket
	Shared
	SharedTicket

	Revoke
	Inspect
	Check // of the server, and of the ledger that Key belongs to
	// The store's own.
	surveyKind
	scanKind
	explainKind
	kinds
)

// Instant is a time on a Store's monotonic clock. Zero means none, so the
// clock starts just past it.
type Instant = server.Instant

// The defaults of Op.Acks and Op.Grace.
const (
	AutoAcks  = server.AutoAcks
	AutoGrace = server.AutoGrace
)

// Op is one request about one lock, and then its answer.
type Op struct {
	Kind   Kind
	Prefix string
	Key    string
	Owner  string
	Acks   int
	Grace  time.Duration
	TTL    time.Duration
	// Keep is a minimum hold, or what remains of one.
	Keep time.Duration

	// Queue makes an Acquire that finds the lock busy wait in line.
	Queue bool
	// ManyFences asks for a range of fencing tokens even if the lock is free.
	ManyFences bool
	// Record is what a Renew writes, and what a Renew or Release needs to give
	// the holder its lock back after a restart or a failover.
	Record lease.Record
	// Unlocks says that a Renew is for a nested unlock, so it runs lua/release.lua.
	Unlocks bool
	// Extra is nil for most locks.
	Extra *Extra
	// Limit is the rest of a maximum hold, or zero. Borrowers inherit it.
	Limit time.Duration

	// Unsent, if set, counts the operation from Submit until it leaves. While it
	// waits, a second one like it would only lengthen the queue.
	Unsent *atomic.Int32
	// Done is called once with the answer, on one of the store's goroutines.
	Done Receiver
	Result

	// A Check may also wait for the replicas, survey the server first, set Status,
	// or do without the pool.
	probe, survey, describe, fresh bool

	detours int
	slot    uint16         // of its key, if that mattered when it was routed
	voided  bool           // it has run and its result was discarded, so it must not be reported as never sent
	mute    bool           // it ran where no message can follow
	primary *redis.Client  // of its lane
	queued  Instant        // roughly
	closure server.Closure // that keeps an Acquire from being tried
}

// Receiver takes the answer to an Op. It must neither block nor keep the Op.
type Receiver interface{ Receive(*Op) }

// Result is the answer to an Op.
type Result struct {
	// Err is nil, ErrBusy, ErrNotOwner, ErrRevoked, ErrForeign, a
	// [server.Closure], or a failure.
	Err error
	// Grant is set by an Acquire or a Renew that succeeded.
	Grant lease.Grant
	// Opens is how soon an Acquire that was refused could succeed, or zero.
	Opens time.Duration
	// HeldFor is the age of the hold that refused an Acquire; negative if unknown.
	HeldFor time.Duration
	// Joined is set by an Acquire that succeeded with a ticket.
	Joined *Joined
	// Holder is set by an Inspect that succeeded.
	Holder *Holder
	// Status is set by a StatusOp that succeeded.
	Status *Status

	evicted Instant // from a Check: no earlier than its ledger's latest loss or revocation
}

// Holder describes a held lock.
type Holder struct {
	Owner          string
	Count, Waiters int
	Fence          int64
	Since          time.Time
	Left           time.Duration
	Revoked        bool
	Note           string
	Borrowers      int // that have entered through Redis
	Detached       bool

	// Of a shared lock. Kind is that of its seats.
	Kind     string
	Capacity int64
	Seats    []SeatHolder
}

// SeatHolder describes one lease in a shared lock.
type SeatHolder struct {
	Owner, Note   string
	Weight, Fence int64
	Left          time.Duration
	Kept, Revoked bool
}

// Store sends operations to one Redis deployment.
type Store struct {
	rdb     redis.UniversalClient
	cluster clusterClient // nil unless rdb shows its nodes
	scripts *Scripts
	id      string // names this client in owner ids and channels
	epoch   time.Time
	warn    func(gaps string)

	// ctx ends go-redis's retries and the subscriptions at Close.
	ctx    context.Context
	cancel context.CancelFunc

	leases     atomic.Uint64
	goroutines atomic.Int64
	worked     atomic.Bool // a script has run
	routed     atomic.Bool // the cluster client has its slot map
	sharded    atomic.Bool // the server wants each call's keys in one slot
	runsDiffer atomic.Bool // scripts can read a run id, so each shard would show its own
	settling   atomic.Bool // Close is near
	greeted    atomic.Bool // all nodes of a new Cluster have been checked

	lanes         lanes
	nodes         nodes
	watch         watch
	wakeups       wakeups
	subscriptions subscriptions

	warned sync.Map // the text of each gap that warn has been told of
}

// New returns a store that runs scripts on rdb. warn is told, once each, of
// what the server does not offer.
func New(rdb redis.UniversalClient, scripts *Scripts, warn func(gaps string)) *Store {
	s := &Store{rdb: rdb, scripts: scripts, id: newClientID(), epoch: time.Now().Add(-time.Millisecond), warn: warn}
	s.cluster, _ = rdb.(clusterClient)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.lanes.init()
	s.nodes.byName, s.nodes.active, s.nodes.marks = map[nodeName]*node{}, map[*primary]struct{}{}, map[string]int64{}
	s.watch.ledgers, s.watch.poked = map[ledgerID]*Watched{}, make(chan struct{}, 1)
	s.wakeups.waiters, s.subscriptions.running = map[string]waiter{}, map[subscription]*listener{}
	return s
}

// Submit sends op, soon and without blocking.
func (s *Store) Submit(op Op) {
	pooled := opPool.Get().(*Op)
	if *pooled = op; op.Unsent != nil {
		op.Unsent.Add(1)
	}
	s.route(pooled)
}

var opPool = sync.Pool{New: func() any { return new(Op) }}

// Now reads the clock of grants and leases.
func (s *Store) Now() Instant { return time.Since(s.epoch) }

// Close ends the subscriptions and lets idle goroutines go. Operations still
// work afterwards, so that a holder can unlock.
func (s *Store) Close() { s.cancel() }

// Idle reports whether none of the store's goroutines is left.
func (s *Store) Idle() bool { return s.goroutines.Load() == 0 }

func (s *Store) spawn(f func()) {
	s.goroutines.Add(1)
	go func() {
		defer s.goroutines.Add(-1)
		f()
	}()
}

func (op *Op) leave() {
	if op.Unsent != nil {
		op.Unsent.Add(-1)
		op.Unsent = nil
	}
}

func (s *Store) finish(op *Op, err error) {
	op.leave()
	if op.voided && NeverSent(err) {
		err = fmt.Errorf("%w: %s", errStale, err.Error()) // only its second attempt never left
	}
	op.Err = s.classify(err)
	op.Done.Receive(op)
	*op = Op{}
	opPool.Put(op)
}
