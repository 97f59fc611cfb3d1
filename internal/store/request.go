package store

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// maxCallOps keeps one script call from blocking Redis for long.
	maxCallOps = 128
	// ackTimeout is how long a request waits for replicas.
	ackTimeout = 500 * time.Millisecond
)

// request is one round trip to one node: script calls, then perhaps a WAIT.
type request struct {
	trip
	belief
	calls    []*call
	sent     Instant       // no later than the write to the connection
	ttl      time.Duration // the longest among the operations
	sharded  bool
	releases bool
	replicas int // how many must acknowledge a grant or a renewal
	wait     *redis.IntCmd
}

// call is one run of a script.
type call struct {
	shape
	ops []*Op
	cmd *redis.SliceCmd
}

// shape is what the operations of one call have in common.
type shape struct {
	kind Kind
	slot uint16 // 0 unless the server is a Cluster
	ms   int64  // ARGV[3]

	// ARGV[4] of an acquire that waits in line. Otherwise ttl is 0.
	ttl        int64
	sent       Instant
	manyFences bool
	// ARGV[4] of a release, if its lease is older than this run of the server.
	lastFence int64
}

// once keeps go-redis from sending a command again after a lost reply. The
// sender of a release must know of every attempt: a second one finds the lock
// gone, which would look like a loss.
type once struct{ *redis.SliceCmd }

func (once) NoRetry() bool { return true }

func (s *Store) newRequest(t trip, ops []*Op) *request {
	r := &request{trip: t, sent: s.Now(), sharded: s.sharded.Load(), replicas: t.acks}
	r.belief = s.servers.believe(t.node, t.acks, r.sent)
	// A trip may outlive the belief that it was chosen under, and guards need the ledger.
	r.bare = t.bare && r.policy == ""
	if t.acks == AutoAcks {
		r.replicas = flag(r.replicated)
	}
	ops = slices.DeleteFunc(ops, func(op *Op) bool { return s.holdBack(r, op) })
	grants := false
	for _, op := range ops {
		r.ttl = max(r.ttl, op.TTL)
		r.releases = r.releases || op.Kind == Release
		grants = grants || op.Kind == Acquire || op.Kind == Renew
	}
	if grants && r.replicas > 0 {
		r.wait = redis.NewIntCmd(s.ctx, "wait", r.replicas, ackTimeout.Milliseconds())
	}
	r.calls = r.group(ops)
	var loaded [kinds]bool
	policy, header := any(r.policy), any(r.header())
	for _, c := range r.calls {
		args := make([]any, 0, 8+2*len(c.ops))
		if script := &s.scripts[c.kind]; t.load && !loaded[c.kind] {
			args, loaded[c.kind] = append(args, "eval", script.Source), true
		} else {
			args = append(args, "evalsha", script.SHA)
		}
		args = append(args, len(c.ops)+1, s.ledgerOf(r, c))
		for _, op := range c.ops {
			args = append(args, op.Key)
		}
		args = append(args, policy, header, c.ms, c.detail())
		for _, op := range c.ops {
			args = append(args, r.argOf(op))
		}
		c.cmd = redis.NewSliceCmd(s.ctx, args...)
	}
	return r
}

// holdBack refuses an acquire until its own TTL has passed since the server
// forgot its locks. A former holder of that lock probably had the same TTL,
// even if this client never heard of it.
func (s *Store) holdBack(r *request, op *Op) bool {
	if op.Kind != Acquire || r.forgot == 0 || r.sent >= r.forgot+op.TTL {
		return false
	}
	op.Result = Result{Opens: r.forgot + op.TTL - r.sent}
	s.finish(op, errGrace)
	return true
}

// group splits ops into calls. Releases go first, so that a process that
// unlocks and locks again does not queue behind itself.
func (r *request) group(ops []*Op) (calls []*call) {
	open := map[shape]*call{}
	var c *call
	for i, op := range ops {
		sh := r.shapeOf(op)
		if c == nil || c.shape != sh {
			c = open[sh]
		}
		if c == nil || r.alone || len(c.ops) == maxCallOps {
			c = &call{shape: sh}
			if !r.sharded && !r.alone {
				c.ops = make([]*Op, 0, min(len(ops)-i, maxCallOps))
			}
			open[sh], calls = c, append(calls, c)
		}
		c.ops = append(c.ops, op)
	}
	slices.SortStableFunc(calls, func(a, b *call) int { return cmp.Compare(a.kind, b.kind) })
	return calls
}

func (s *Store) ledgerOf(r *request, c *call) string {
	switch {
	case r.bare:
		return c.ops[0].Key
	case r.sharded:
		return s.ledgers.forSlot(r.prefix, c.slot)
	}
	return firstLedger(r.prefix)
}

// header is ARGV[2] of lua/server.lua.
func (r *request) header() string {
	var uptime time.Duration
	if r.run != none {
		uptime = r.sent - r.boot
	}
	b := append(make([]byte, 0, 128), r.history...)
	b = appendInts(append(b, ' '), int64(flag(r.replicated)), int64(flag(r.recheck)))
	b = append(append(append(b, ' '), r.run...), ' ')
	return string(appendInts(b, max(0, uptime.Milliseconds()), millis(r.ttl), millis(r.heardOf), millis(r.closeFor)))
}

// shapeOf works out op's arguments; its Lua file describes them.
func (r *request) shapeOf(op *Op) shape {
	sh := shape{kind: op.Kind, ms: millis(max(op.TTL, op.Keep))}
	if r.sharded {
		sh.slot = slotOf(op.Key)
	}
	switch {
	case op.Kind == Acquire && op.Queue:
		sh.ttl, sh.manyFences = millis(op.TTL), op.ManyFences
		// A message cannot prove that replicas have a grant, and a hand-over does
		// not start a minimum hold. Without sent, it only wakes the waiter.
		if r.replicas == 0 && op.Keep == 0 {
			sh.sent = r.sent
		}
	case op.Kind == Release:
		if sh.ms = millis(op.Keep); r.survived(op) {
			sh.lastFence = op.Lease.LastFence
		}
	}
	return sh
}

// detail is ARGV[4].
func (sh shape) detail() string {
	switch {
	case sh.ttl != 0:
		return string(appendInts(make([]byte, 0, 32), sh.ttl, int64(sh.sent), int64(flag(sh.manyFences))))
	case sh.lastFence != 0:
		return strconv.FormatInt(sh.lastFence, 10)
	}
	return ""
}

// argOf is op's own argument: its token, or what lua/renew.lua calls its lease.
func (r *request) argOf(op *Op) string {
	if op.Kind != Renew {
		return op.Token
	}
	l := op.Lease
	b := appendInts(make([]byte, 0, 128), int64(l.Seq), int64(l.Count), l.Fence, l.LastFence, int64(flag(r.survived(op))))
	return string(append(append(b, ' '), op.Token...))
}

// survived reports whether op's lease is older than this run of the server.
func (r *request) survived(op *Op) bool {
	return op.Lease.Heard != 0 && op.Lease.Heard < r.met && r.run != none
}

func (r *request) exec(ctx context.Context, pipe redis.Pipeliner) {
	// Queueing never fails, and each command keeps its own error.
	for _, c := range r.calls {
		if r.asking {
			pipe.Do(ctx, "asking")
		}
		if r.releases {
			_ = pipe.Process(ctx, once{c.cmd})
		} else {
			_ = pipe.Process(ctx, c.cmd)
		}
	}
	if r.wait != nil {
		_ = pipe.Process(ctx, r.wait)
	}
	if _, err := pipe.Exec(ctx); err != nil {
		r.fail(err)
	}
}

// fail gives err to the calls that have neither a reply nor an error.
func (r *request) fail(err error) {
	for _, c := range r.calls {
		if c.cmd.Err() == nil && c.cmd.Val() == nil {
			c.cmd.SetErr(err)
		}
	}
}

// unacknowledged returns why r's grants and renewals do not count, if they don't.
func (r *request) unacknowledged() error {
	if r.wait == nil {
		return nil
	}
	n, err := r.wait.Result()
	if err == nil && n < int64(r.replicas) {
		return fmt.Errorf("%d of %d replicas acknowledged the lease within %v", n, r.replicas, ackTimeout)
	}
	return err
}

func appendInts(b []byte, numbers ...int64) []byte {
	for i, n := range numbers {
		if i > 0 {
			b = append(b, ' ')
		}
		b = strconv.AppendInt(b, n, 10)
	}
	return b
}

// millis rounds up, so that Redis never keeps a lock for less than it was asked to.
func millis(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return (d - 1).Milliseconds() + 1
}

func flag(b bool) int {
	if b {
		return 1
	}
	return 0
}
