package store

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/server"
)

// maxCallOps keeps one script call from blocking Redis for long.
const maxCallOps = 128

// request is one round trip to one node: script calls, then perhaps WAIT and INFO.
type request struct {
	sendMode
	assumptions
	calls      []*call
	firstCalls [2]*call // most requests have no more
	firstCall  call
	ttl        time.Duration // the longest among the operations
	sharded    bool
	releases   bool
	wait       *redis.IntCmd
	patient    bool    // it waits for as long as any request does
	claims     []claim // where scripts cannot check the assumptions

	// From the replies.
	checked bool          // a script found the assumptions true
	longest time.Duration // the longest TTL lately in use
}

// call is one run of a script.
type call struct {
	shape
	ops    []*Op
	onlyOp [1]*Op // spares a call for one lock a slice of its own
	cmd    *redis.SliceCmd
	ledger string
	mark   int64 // the ledger's, from the reply; 0 if it was not read
}

// shape is what the operations of one call have in common.
type shape struct {
	kind Kind
	slot uint16 // 0 unless the server is a Cluster
	ms   int64  // ARGV[3]

	// ARGV[4] of an acquire that waits in line. Otherwise ttl is 0, except in a seat's renewal.
	ttl        int64
	sent       Instant
	manyFences bool
	// ARGV[4] of a release, if another server last confirmed its lease.
	lastFence int64
	// ARGV[4] of an operation that its script knows by name; for a seat, the start of that.
	action string
}

// once keeps go-redis from sending a command again after a lost reply. The
// sender of a release must know of every attempt: a second one finds the lock
// gone, which would look like a loss.
type once struct{ *redis.SliceCmd }

func (once) NoRetry() bool { return true }

func (s *Store) newRequest(conn *connection, b assumptions, ops []*Op) *request {
	r := &request{sendMode: conn.sendMode, assumptions: b, sharded: s.sharded.Load()}
	r.calls = r.firstCalls[:0]
	// The ledger was left out while the server evicted nothing. If it may evict now, the lock's guard must be renewed too.
	r.bare = r.bare && r.Policy == ""
	writes, timeout := r.class == probes, conn.ackTimeout()
	shortest := 8 * timeout
	for _, op := range ops {
		if op.onlyChecks() {
			continue
		}
		r.ttl = max(r.ttl, op.TTL)
		r.releases = r.releases || op.Kind == Release
		writes = writes || op.Kind == Acquire || op.Kind == Renew
		if op.Kind == Renew && r.plan.CountsUnacknowledged() {
			shortest = min(shortest, op.TTL) // waiting must not use up the lease
		}
	}
	if writes && r.plan.Wait > 0 {
		r.wait, r.patient = redis.NewIntCmd(s.ctx, "wait", r.plan.Wait, millis(shortest/8)), shortest/8 == timeout
	}
	r.group(ops)
	var loaded [kinds]bool
	r.claims = r.claimsToCheck(s.ctx)
	header := r.header()
	policy, sharedHeader := any(r.Policy), any(header)
	for _, c := range r.calls {
		locks := c.ops
		if c.kind == Check {
			locks = nil
		}
		args := make([]any, 0, 8+2*len(locks))
		switch script := &s.scripts[c.kind]; {
		case r.explain:
			args = append(args, "eval", s.scripts.explained(c.kind))
		case r.load && !loaded[c.kind]:
			args, loaded[c.kind] = append(args, "eval", script.Source), true
		default:
			args = append(args, "evalsha", script.shaArg)
		}
		c.ledger = r.ledgerOf(c)
		args = append(args, len(locks)+1, c.ledger)
		for _, op := range locks {
			args = append(args, op.Key)
		}
		ownHeader := sharedHeader
		if r.known != nil && r.MayLoseLedgers() {
			ownHeader = header + r.losses(c, &s.nodes)
		}
		args = append(args, policy, ownHeader, c.ms, r.detail(&c.shape))
		for _, op := range locks {
			args = append(args, r.argOf(op))
		}
		c.cmd = redis.NewSliceCmd(s.ctx, args...)
	}
	return r
}

// group splits ops into calls. Releases go first, so that a process that
// unlocks and locks again does not queue behind itself.
func (r *request) group(ops []*Op) {
	open := map[shape]*call{}
	var c *call
	for i, op := range ops {
		sh := r.shapeOf(op)
		if c == nil || c.shape != sh {
			c = open[sh]
		}
		if c == nil || r.alone || len(c.ops) == maxCallOps {
			if c = &r.firstCall; len(r.calls) > 0 {
				c = new(call)
			}
			c.shape = sh
			if c.ops = c.onlyOp[:0]; !r.sharded && !r.alone && i+1 < len(ops) {
				c.ops = make([]*Op, 0, min(len(ops)-i, maxCallOps))
			}
			if r.calls = append(r.calls, c); len(ops) > 1 {
				open[sh] = c
			}
		}
		c.ops = append(c.ops, op)
	}
	slices.SortStableFunc(r.calls, func(a, b *call) int { return cmp.Compare(a.ops[0].Kind, b.ops[0].Kind) })
}

func (r *request) ledgerOf(c *call) string {
	switch {
	case r.bare:
		return c.ops[0].Key
	case r.sharded:
		return ledgerIn(r.prefix, c.slot)
	}
	return firstLedger(r.prefix)
}

// onlyChecks is also true of an acquire on a closed server. That finds out whether
// the server is still the same, and tells its ledger of the closure.
func (op *Op) onlyChecks() bool { return op.Kind == Check || op.closure.Cause != 0 }

// shapeOf works out op's arguments; its Lua file describes them.
func (r *request) shapeOf(op *Op) shape {
	sh := shape{kind: op.Kind, ms: millis(max(r.plan.Expiry(op.TTL), op.Keep))}
	if r.sharded {
		sh.slot = slotOf(op.Key)
	}
	switch script, action := op.script(); {
	case op.onlyChecks():
		sh.kind, sh.ms = Check, int64(flag(r.wait != nil && r.class == probes))
		return sh
	case action != "":
		if sh.kind, sh.action = script, action; op.Kind == Renew && script != Ticket {
			sh.ttl = millis(r.plan.Expiry(op.TTL))
		}
	case op.Unlocks:
		sh.kind, sh.action = Release, "nested"
	case op.Kind == Release:
		sh.lastFence = r.lastFenceIfSurvived(op)
	}
	switch {
	case op.Kind == Release:
		sh.ms = millis(op.Keep)
	case op.Kind == Acquire && op.Queue && sh.kind != Ticket:
		sh.ttl, sh.manyFences = millis(op.TTL), op.ManyFences
		// A message cannot prove that replicas have a grant, and a hand-over does
		// not start a minimum hold. Without sent, it only wakes the waiter.
		if r.plan.Replicas == 0 && op.Keep == 0 {
			sh.sent = r.plan.Sent
		}
	case sh.kind == Acquire:
		sh.manyFences = op.ManyFences
	}
	return sh
}

// detail is ARGV[4].
func (r *request) detail(sh *shape) string {
	hears := " listens"
	// Behind a wrapper or a proxy, a subscription may land on another node.
	if r.lacks[server.Publish] || r.lacks[server.Subscribe] || r.sharded && r.primary == nil {
		hears = " polls"
	}
	switch {
	case sh.kind == Shared || sh.kind == SharedTicket:
		return sh.action + " " + string(appendInts(make([]byte, 0, 32), sh.ttl, int64(sh.sent))) + hears
	case sh.ttl != 0:
		return string(append(append(appendInts(make([]byte, 0, 64), sh.ttl, int64(sh.sent)), hears...), ' ', digit(sh.manyFences)))
	case sh.manyFences:
		return "1"
	case sh.action != "":
		return sh.action
	case sh.lastFence != 0:
		return strconv.FormatInt(sh.lastFence, 10)
	}
	return ""
}

// argOf is op's own argument: its owner id, or what lua/reenter.lua reads.
func (r *request) argOf(op *Op) string {
	arg := op.Owner
	if l := op.Record; op.Kind == Renew {
		b := appendInts(make([]byte, 0, 128), int64(l.Seq), int64(l.Count), l.Fence, l.LastFence, int64(flag(r.survived(op))))
		arg = string(append(append(b, ' '), op.Owner...))
	}
	if op.Extra != nil {
		return r.withExtra(op, arg)
	}
	return arg
}

// survived reports whether op's lease was last confirmed before this server took over its node.
func (r *request) survived(op *Op) bool {
	return op.Record.Confirmed != 0 && op.Record.Confirmed < r.met && r.Run != ""
}

func (r *request) lastFenceIfSurvived(op *Op) int64 {
	return int64(flag(r.survived(op))) * op.Record.LastFence
}

// exec sends r, and leaves each command with its reply or an error.
func (r *request) exec(conn *connection) {
	var err error
	if ctx := conn.ctx; (r.wait != nil || r.claims != nil) && conn.client == nil && (r.sharded || r.Run == "") {
		err = conn.execOnNodeOf(r.calls[0].ops[0].Key, func(pipe redis.Pipeliner) { r.queue(ctx, pipe) })
	} else {
		err = conn.exec(conn.rdb, func(pipe redis.Pipeliner) { r.queue(ctx, pipe) })
	}
	for _, c := range r.calls {
		if err != nil && c.cmd.Err() == nil && c.cmd.Val() == nil {
			c.cmd.SetErr(err)
		}
	}
}

func (r *request) queue(ctx context.Context, pipe redis.Pipeliner) {
	// Queueing never fails.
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
	for i, c := range r.claims {
		if i == 0 || c.info != r.claims[i-1].info {
			_ = pipe.Process(ctx, c.info)
		}
	}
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

func digit(b bool) byte { return '0' + byte(flag(b)) }
