package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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
	Options() *redis.ClusterOptions
}

// plain reports whether the client talks to one server, with no wrapper around it.
func (s *Store) plain() bool {
	_, ok := s.rdb.(*redis.Client)
	return ok
}

// hidesNodes reports shards that must be told apart, but that have no address of
// their own: those of a Cluster behind a wrapper, or those that scripts find behind
// a proxy. A proxy whose INFO speaks for all its shards counts as one server.
func (s *Store) hidesNodes() bool {
	return s.cluster == nil && s.sharded.Load() && (!s.plain() || s.runsDiffer.Load())
}

// sendMode is a way to send operations. Most of its options answer a refusal.
type sendMode struct {
	laneKey
	fresh    bool   // on a new connection
	survey   bool   // after a survey of the server
	dated    bool   // that survey must date the ledgers that were found missing
	load     bool   // send the script's source
	explain  bool   // send a source that names what it is refused
	alone    bool   // one call for each operation
	bare     bool   // without the ledger
	redirect string // the address to go to in place of primary, as the Cluster gave it
	asking   bool
}

func (s *Store) route(op *Op) {
	if s.cluster != nil && !s.routed.Load() {
		s.spawn(func() { s.routeNow(op) }) // the first look-up loads the slot map
		return
	}
	s.routeNow(op)
}

func (s *Store) routeNow(op *Op) {
	key, err := s.laneOf(op)
	if err != nil {
		s.spawn(func() { s.finish(op, err) })
		return
	}
	op.primary = key.primary
	s.enqueue(key, op)
}

func (s *Store) laneOf(op *Op) (laneKey, error) {
	key := laneKey{prefix: op.Prefix, acks: op.Acks, grace: op.Grace}
	switch {
	case op.Kind == Renew:
		key.class = renewals
	case op.probe:
		key.class = probes
	case op.Kind == Check:
		key.class = checks
	}
	if s.cluster != nil || s.sharded.Load() {
		op.slot = slotOf(op.Key)
	}
	switch {
	case s.cluster != nil:
		primary, err := s.cluster.MasterForKey(context.Background(), op.Key)
		if s.routed.Store(err == nil); err != nil {
			s.cluster.ReloadState(s.ctx)
			return key, err
		}
		key.node, key.primary = primary.Options().Addr, primary
	case s.hidesNodes():
		// Each slot counts as one.
		key.node = strconv.Itoa(int(slotOf(op.Key)))
	}
	return key, nil
}

// fly sends ops in one round trip, answers those that ran, and sends the rest
// again in the way that their refusal asks for. It reports whether the server answered.
func (s *Store) fly(t sendMode, ops []*Op) bool {
	r, err := s.roundTrip(t, ops)
	if s.cluster != nil && (t.fresh || err != nil && !mentions(err, "NOSCRIPT") && !isCrossSlot(err)) {
		s.cluster.ReloadState(s.ctx) // the slot map may be out of date
	}
	var again map[sendMode][]*Op
	for _, c := range r.calls {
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
					again = map[sendMode][]*Op{}
				}
				again[next] = append(again[next], op)
			case isDenied(op.Err):
				s.finish(op, refusalOf(op))
			case isCrossSlot(op.Err) && r.sharded:
				s.finish(op, permanent{fmt.Errorf("%w: %w", errHashing, op.Err)})
			case errors.Is(op.Err, errSharded), isCrossSlot(op.Err):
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
	return isAnswer(err)
}

// roundTrip sets the result of each of ops, and returns the first error of a whole call.
func (s *Store) roundTrip(t sendMode, ops []*Op) (*request, error) {
	conn := s.connect(t, slices.ContainsFunc(ops, func(op *Op) bool { return op.Kind == Release }))
	defer conn.close()
	t = conn.sendMode
	b, current := s.nodes.assume(t, ops, s.Now())
	// Most releases need no knowledge of the server, and say so if they do.
	if t.survey || !current && slices.ContainsFunc(ops, func(op *Op) bool { return op.Kind != Release && op.Kind != Inspect }) {
		dating, err := s.survey(conn, ops[0].Key)
		if err != nil {
			return s.unsent(t, b, ops, err), err
		}
		b, _ = s.nodes.assume(t, ops, s.Now())
		b.dating = dating
	}
	if b.Cluster && !s.sharded.Load() || t.node == "" && s.hidesNodes() {
		return s.unsent(t, b, ops, errSharded), nil
	}
	r := s.newRequest(&conn, b, ops)
	r.exec(&conn)
	var err error
	for _, c := range r.calls {
		r.decode(c, s.Now)
		err = cmp.Or(err, c.cmd.Err())
	}
	r.checkClaims()
	s.conclude(r)
	return r, err
}

// unsent returns a request whose operations have failed with the error of its
// survey. A redirect concerns only the slot of the first; the others start again.
func (s *Store) unsent(t sendMode, b assumptions, ops []*Op, err error) *request {
	for _, op := range ops {
		op.Result = Result{Err: err}
	}
	if isRedirect(err) && s.cluster != nil {
		slot := slotOf(ops[0].Key)
		ops = slices.DeleteFunc(ops, func(op *Op) bool {
			elsewhere := slotOf(op.Key) != slot
			if elsewhere {
				s.route(op)
			}
			return elsewhere
		})
	}
	return &request{sendMode: t, assumptions: b, calls: []*call{{ops: ops}}}
}

// detour returns the sendMode that gets op past its error, if there is one. Each of
// these errors means that op did not run, or may run again.
func (s *Store) detour(r *request, c *call, op *Op) (sendMode, bool) {
	t := r.sendMode
	t.load, t.survey, t.dated = false, false, false
	moved, isMoved := redis.IsMovedError(op.Err)
	asked, isAsk := redis.IsAskError(op.Err)
	migrating := redis.IsTryAgainError(op.Err)
	switch {
	case errors.Is(op.Err, errStale):
		t.survey = true
	case errors.Is(op.Err, errUndated):
		t.survey, t.dated = true, true
	case redis.HasErrorPrefix(op.Err, "NOSCRIPT"):
		t.load = true
	case (isMoved || isAsk) && s.cluster != nil:
		t.redirect, t.asking = redirectAddress(cmp.Or(moved, asked), t.node), isAsk
	case migrating && !t.bare && op.Kind != Acquire && op.Kind != Check && r.Policy == "":
		// The lock and the ledger are on two nodes. A grant must wait for both,
		// and so must a lease whose guard has to be kept up.
		t.alone, t.bare, t.redirect, t.asking = true, true, "", false
		if t.primary != nil {
			t.node = t.primary.Options().Addr
		}
	case len(c.ops) > 1 && c.cmd != nil && c.cmd.Err() != nil && isDenied(op.Err):
		t.alone = true // one denied key refuses the whole call
	case isDenied(op.Err) && !t.explain:
		t.survey, t.explain = true, true // the survey may find a way around it
	default:
		return t, false
	}
	return t, true
}
