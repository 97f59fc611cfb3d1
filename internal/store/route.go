package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/redis/go-redis/v9"
)

// maxDetours bounds how often the store itself sends an operation again.
const maxDetours = 10

// clusterClient is a *redis.ClusterClient, or a type that embeds one. The store
// talks to its nodes directly, because WAIT must follow a script on the same
// connection and one silent shard must not hold up the others.
type clusterClient interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ReloadState(ctx context.Context)
}

// plain reports whether the client talks to one server, with no wrapper around it.
func (s *Store) plain() bool {
	_, ok := s.rdb.(*redis.Client)
	return ok
}

// trip is a way to send operations. All but the lane's are answers to a refusal.
type trip struct {
	laneKey
	load       bool // send the script's source
	alone      bool // one call for each operation
	bare       bool // without the ledger
	redirected bool // to node rather than to primary
	asking     bool
}

func (s *Store) route(op *Op) {
	if s.cluster != nil && !s.routed.Load() {
		s.spawn(func() { s.routeNow(op) }) // the first look-up loads the slot map
		return
	}
	s.routeNow(op)
}

func (s *Store) routeNow(op *Op) {
	key := laneKey{prefix: op.Prefix, acks: op.Acks, renewals: op.Kind == Renew}
	switch {
	case s.cluster != nil:
		primary, err := s.cluster.MasterForKey(context.Background(), op.Key)
		if err != nil {
			s.routed.Store(false)
			s.cluster.ReloadState(s.ctx)
			s.spawn(func() { s.finish(op, err) })
			return
		}
		s.routed.Store(true)
		key.node, key.primary = primary.Options().Addr, primary
	case s.sharded.Load():
		// A wrapper hides the nodes, so each slot counts as one.
		key.node = strconv.Itoa(int(slotOf(op.Key)))
	}
	op.primary = key.primary
	s.enqueue(key, op)
}

// fly sends ops in one round trip, answers those that ran, and sends the rest
// again in the way that their refusal asks for.
func (s *Store) fly(t trip, ops []*Op) {
	var again map[trip][]*Op
	r := s.newRequest(t, ops)
	if len(r.calls) > 0 {
		s.send(r)
	}
	for _, c := range r.calls {
		s.decode(r, c)
		for _, op := range c.ops {
			if op.Err == nil {
				s.finish(op, nil)
				continue
			}
			op.detours++
			next, ok := s.detour(r, c, op)
			switch {
			case op.detours > maxDetours:
				s.finish(op, op.Err)
			case ok:
				if again == nil {
					again = map[trip][]*Op{}
				}
				again[next] = append(again[next], op)
			case redis.HasErrorPrefix(op.Err, "CROSSSLOT"):
				// The server says whether it is a Cluster, not the client's type.
				s.sharded.Store(true)
				s.route(op)
			case IsClosed(op.Err) && s.cluster != nil:
				s.route(op) // a cluster client closes the clients of nodes that have left
			case redis.HasErrorPrefix(op.Err, "MOVED ") && s.plain():
				s.finish(op, permanent{fmt.Errorf("%w: %w", errPlain, op.Err)})
			default:
				s.finish(op, op.Err)
			}
		}
	}
	for next, ops := range again {
		s.fly(next, ops)
	}
}

// detour returns the trip that gets op past its error, if there is one. Each of
// these errors means that op did not run.
func (s *Store) detour(r *request, c *call, op *Op) (trip, bool) {
	t := r.trip
	t.load = false
	moved, isMoved := redis.IsMovedError(op.Err)
	asked, isAsk := redis.IsAskError(op.Err)
	migrating := redis.IsTryAgainError(op.Err)
	switch {
	case errors.Is(op.Err, errStale):
	case redis.HasErrorPrefix(op.Err, "NOSCRIPT"):
		t.load = true
	case (isMoved || isAsk) && s.cluster != nil:
		t.node, t.redirected, t.asking = cmp.Or(moved, asked), true, isAsk
	case migrating && !t.bare && op.Kind != Acquire && r.policy == "":
		// The lock and the ledger are on two nodes. A grant must wait for both,
		// and so must a lease whose guard has to be kept up.
		t.alone, t.bare, t.redirected, t.asking = true, true, false, false
		if t.primary != nil {
			t.node = t.primary.Options().Addr
		}
	case len(c.ops) > 1 && c.cmd.Err() != nil && isDenied(op.Err):
		t.alone = true // one denied key refuses the whole call
	default:
		return t, false
	}
	return t, true
}

// send runs r's commands on one connection to r's node.
func (s *Store) send(r *request) {
	ctx := s.ctx
	if ctx.Err() != nil || r.releases {
		ctx = context.Background() // Close lets releases finish
	}
	switch {
	case r.redirected:
		options := *r.primary.Options()
		options.Addr, options.MinIdleConns, options.PushNotificationProcessor = r.node, 0, nil
		target := redis.NewClient(&options)
		r.exec(ctx, target.Pipeline())
		_ = target.Close() // the replies are in
	case r.primary != nil:
		r.exec(ctx, r.primary.Pipeline())
	case r.wait == nil || s.plain() || r.standalone:
		r.exec(ctx, s.rdb.Pipeline())
	default:
		// A wrapper may hide a Cluster, whose pipeline would send WAIT to any
		// node. Watch is its only way to one connection of the right one.
		err := s.rdb.Watch(ctx, func(tx *redis.Tx) error {
			r.exec(ctx, tx.Pipeline())
			return nil
		}, r.calls[0].ops[0].Key)
		if err != nil {
			r.fail(err)
		}
	}
	if s.cluster != nil && r.misrouted() {
		s.cluster.ReloadState(ctx)
	}
}

// misrouted reports a sign that the cluster client's slot map is out of date.
func (r *request) misrouted() bool {
	for _, c := range r.calls {
		if err := c.cmd.Err(); err != nil && !mentions(err, "NOSCRIPT", "CROSSSLOT") {
			return true
		}
	}
	return false
}
