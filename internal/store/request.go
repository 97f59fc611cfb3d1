package store

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// maxCallOps keeps one script call from blocking Redis for long.
	maxCallOps = 64
	// ackTimeout is how long a request waits for replicas.
	ackTimeout = 500 * time.Millisecond
)

type script struct{ source, sha string }

func newScript(source string) *script { return &script{source, redis.NewScript(source).Hash()} }

// request is one round trip to one node: script calls, then perhaps a WAIT.
type request struct {
	trip
	belief
	calls    []*call
	sent     time.Time
	ttl      time.Duration // the longest among the operations
	releases bool
	replicas int // how many must acknowledge a grant or a renewal
	wait     *redis.IntCmd
}

// call is one run of the script, for operations that share a ledger.
type call struct {
	ledger string
	ops    []*Op
	cmd    *redis.SliceCmd
}

// once keeps go-redis from sending a command again after a lost reply. The
// sender of a release must know of every attempt: a second one finds the lock
// gone, which would look like a loss.
type once struct{ *redis.SliceCmd }

func (once) NoRetry() bool { return true }

func (s *Store) newRequest(t trip, ops []*Op) *request {
	r := &request{trip: t, sent: time.Now(), replicas: t.acks}
	r.belief = s.servers.believe(t.node, t.acks, r.sent)
	if t.acks == AutoAcks {
		r.replicas = flag(r.replicated)
	}
	grants := false
	for _, op := range ops {
		r.ttl = max(r.ttl, op.TTL)
		r.releases = r.releases || op.Kind == Release
		grants = grants || op.Kind == Acquire || op.Kind == Renew
	}
	if grants && r.replicas > 0 {
		r.wait = redis.NewIntCmd(s.ctx, "wait", r.replicas, ackTimeout.Milliseconds())
	}
	r.calls = s.group(t, ops)
	header := r.header()
	for i, c := range r.calls {
		args := make([]any, 0, 6+5*len(c.ops))
		if t.load && i == 0 {
			args = append(args, "eval", s.script.source)
		} else {
			args = append(args, "evalsha", s.script.sha)
		}
		args = append(args, len(c.ops)+1, &c.ledger)
		for _, op := range c.ops {
			args = append(args, &op.Key) // a pointer goes into an interface without a copy
		}
		args = append(args, &r.policy, header)
		for _, op := range c.ops {
			ms, detail := s.arguments(r, op)
			args = append(args, (*string)(&op.Kind), &op.Token, ms, detail)
		}
		c.cmd = redis.NewSliceCmd(s.ctx, args...)
	}
	return r
}

// group splits ops into calls, keeping the order of each lock's operations.
func (s *Store) group(t trip, ops []*Op) []*call {
	var calls []*call
	if !s.sharded.Load() && !t.alone {
		for len(ops) > 0 {
			n := min(len(ops), maxCallOps)
			calls = append(calls, &call{ledger: t.prefix + ledgerName + "0", ops: ops[:n]})
			ops = ops[n:]
		}
		return calls
	}
	bySlot := make(map[uint16]*call, len(ops))
	for _, op := range ops {
		slot := slotOf(op.Key)
		c := bySlot[slot]
		if c == nil || t.alone || len(c.ops) == maxCallOps {
			switch {
			case t.bare:
				c = &call{ledger: op.Key}
			case s.sharded.Load():
				c = &call{ledger: s.ledgers.forSlot(t.prefix, slot)}
			default:
				c = &call{ledger: t.prefix + ledgerName + "0"}
			}
			bySlot[slot] = c
			calls = append(calls, c)
		}
		c.ops = append(c.ops, op)
	}
	return calls
}

// header is ARGV[2] of lua/server.lua.
func (r *request) header() []byte {
	var uptime time.Duration
	if r.run != none {
		uptime = r.sent.Sub(r.boot)
	}
	b := append(make([]byte, 0, 128), r.history...)
	b = appendInts(append(b, ' '), int64(flag(r.replicated)), int64(flag(r.recheck)))
	b = append(append(append(b, ' '), r.run...), ' ')
	return appendInts(b, max(0, uptime.Milliseconds()), millis(r.ttl), millis(r.longest), millis(r.closeFor))
}

// arguments returns the last two of op's arguments; its Lua file describes them.
func (s *Store) arguments(r *request, op *Op) (ms int64, detail []byte) {
	lease := &op.Lease
	survived := !lease.Heard.IsZero() && lease.Heard.Before(r.met) && r.run != none
	switch op.Kind {
	case Acquire:
		if op.Queue {
			// A message cannot prove that replicas have a grant, and a hand-over
			// does not start a minimum hold.
			var sent int64
			if r.replicas == 0 && op.Keep == 0 {
				sent = int64(op.Sent.Sub(s.epoch))
			}
			detail = appendInts(make([]byte, 0, 24), millis(op.TTL), sent)
		}
	case Renew:
		detail = appendInts(make([]byte, 0, 48),
			int64(lease.Seq), int64(lease.Count), lease.Fence, lease.LastFence, int64(flag(survived)))
	case Release:
		if survived {
			detail = appendInts(nil, lease.LastFence)
		}
		return millis(op.Keep), detail
	case Revoke, Inspect:
	}
	return millis(max(op.TTL, op.Keep)), detail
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
