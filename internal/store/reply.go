package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/remutex/remutex/internal/lease"
	"github.com/remutex/remutex/internal/server"
)

// The result codes of the Lua operations.
const (
	codeNotOwner = iota
	codeOK
	codeBusy
	codeClosed
	codeForeign
	codeRevoked
)

// reply is a list from the script. What is missing or mistyped reads as zero.
type reply []any

func (r reply) int(i int) (n int64) {
	if i < len(r) {
		n, _ = r[i].(int64)
	}
	return n
}

func (r reply) text(i int) (s string) {
	if i < len(r) {
		s, _ = r[i].(string)
	}
	return s
}

func (r reply) millis(i int) time.Duration { return time.Duration(r.int(i)) * time.Millisecond }

func (r reply) list(i int) (l reply) {
	if i < len(r) {
		l, _ = r[i].([]any)
	}
	return l
}

// closure reads "left, because" of lua/lib/ledger.lua.
func (r *request) closure(values reply) server.Closure {
	c := server.Closure{Cause: server.ClosedByOther, Left: values.millis(0)}
	switch because := values.int(1); {
	case c.Left <= 0:
		return server.Closure{}
	case because == 1 && r.HidesRestarts():
		c.Cause = server.NewLedger
	case because == 1:
		c.Cause = server.Evicted
	case because == 2:
		c.Cause = server.LostGrants
	case because == 3:
		c.Cause = server.Restarted
	}
	return c
}

// probed has the commands that lua/survey.lua tries, by their names there.
var probed = map[string]server.Command{
	"INFO": server.ScriptInfo, "TIME": server.ScriptTime, "HRANDFIELD": server.RandomField, "COPY": server.Copy,
	"PUBSUB": server.PubSub, "PUBLISH": server.Publish,
}

// decodeRefusals reads those in the reply of lua/survey.lua.
func decodeRefusals(values reply) (refused server.Refusals) {
	for list := values.list(10); len(list) >= 2; list = list[2:] {
		command, err := probed[list.text(0)], scriptError(list.text(1))
		// COPY fails wherever it works, since it is asked to copy a key onto itself.
		if isRefused(err) && (command != server.Copy || isDenied(err)) {
			refused[command] = list.text(1)
		}
	}
	return refused
}

// decodeReport reads the rest of that reply, and returns the ledger's stamp too.
func decodeReport(values reply, info string, source server.Source) (server.Report, server.Time) {
	now := server.Time(values.int(1))
	r := server.Report{
		Facts: server.ParseFacts(info, source, now), Now: now, Sentinels: int(values.int(2)),
		GrantedAt: server.Time(values.int(7)), Longest: values.millis(8), Born: server.Time(values.int(9)),
	}
	if r.Cluster {
		r.NodeID = values.text(3)
	}
	if json.Unmarshal([]byte(values.text(5)), &r.Record) != nil {
		r.Record = server.Record{} // none, or nothing that can be relied on
	}
	if run := values.text(6); run != "-" {
		r.GrantRun = run
	}
	r.DeduceParent()
	stamp, _ := strconv.ParseInt(values.text(4), 10, 64)
	return r, server.Time(stamp)
}

func encodeRecord(r server.Record) string {
	encoded, _ := json.Marshal(r) // it has only strings, numbers and flags
	return string(encoded)
}

// decode sets the result of each operation of c; lua/lib/batch.lua gives the format.
func (r *request) decode(c *call, now func() Instant) {
	values, err := c.cmd.Result()
	switch {
	case err != nil:
	case len(values) == 0: // from lua/lib/server.lua
		err = errStale
	case len(values) == 1: // from lua/lib/ledger.lua
		err = errUndated
	case len(values) < 3:
		err = errReply
	case c.kind == Check:
		r.checked, c.mark = true, reply(values).int(3)
		r.decodeCheck(c, values, now())
		return
	default:
		// A plain release and an inspection check nothing, and report no TTL.
		r.longest, c.mark = max(r.longest, reply(values).millis(2)), reply(values).int(1)
		r.checked = r.checked || r.longest > 0
	}
	fences, exceptions := reply(values), reply(values[min(3, len(values)):])
	for i, op := range c.ops {
		if op.Result = (Result{Err: err}); err != nil {
			continue
		}
		if len(exceptions) < 2 || exceptions.int(0) != int64(i+1) {
			op.Err = r.succeed(op, fences)
			continue
		}
		switch value := exceptions[1].(type) {
		case int64:
			op.Err = r.interpret(op, value, nil)
		case []any:
			op.Err = r.interpret(op, reply(value).int(0), value[min(1, len(value)):])
		case string:
			op.Err = scriptError(value)
		default:
			op.Err = errReply
		}
		exceptions = exceptions[2:]
	}
}

// decodeCheck reads the reply of lua/check.lua.
func (r *request) decodeCheck(c *call, values reply, now Instant) {
	for _, op := range c.ops {
		op.Result = Result{}
		if inLedger := r.closure(values); inLedger.Left > op.closure.Left {
			op.closure = inLedger
		}
		if op.Kind == Acquire {
			op.refuse(op.closure)
		} else if age := values.millis(2); age >= 0 {
			op.evicted = max(0, now-age+time.Millisecond) // after any request of the same millisecond
		}
	}
}

func (op *Op) refuse(err error) {
	op.Result = Result{Err: err}
	if closure, ok := err.(server.Closure); ok { //nolint:errorlint // never wrapped here
		op.Opens = closure.Left + time.Millisecond
	}
}

func (r *request) interpret(op *Op, code int64, values reply) error {
	switch code {
	case codeOK:
		return r.succeed(op, values)
	case codeNotOwner:
		return ErrNotOwner
	case codeRevoked:
		return ErrRevoked
	case codeForeign:
		return fmt.Errorf("the key %q %w", op.Key, ErrForeign)
	case codeClosed:
		closure := r.closure(values)
		op.refuse(closure)
		return closure
	case codeBusy:
		if left := values.millis(0); left >= 0 {
			op.Opens = left + time.Millisecond // a key lives through its last millisecond
		}
		op.HeldFor, op.mute = values.millis(1), r.lacks[server.Publish] || r.lacks[server.Subscribe]
		return ErrBusy
	}
	return errReply
}

// Answer returns the result of a Renew or a Release as its lease takes it.
func (op *Op) Answer() lease.Answer {
	a := lease.Answer{Outcome: lease.Failed, Err: op.Err, Grant: op.Grant, Seq: op.Record.Seq}
	switch {
	case op.Err == nil:
		a.Outcome = lease.Done
	case errors.Is(op.Err, ErrNotOwner):
		a.Outcome = lease.NotOwner
	case errors.Is(op.Err, ErrRevoked):
		a.Outcome = lease.Revoked
	case NeverSent(op.Err):
		a.Outcome = lease.NotSent
	case IsPermanent(op.Err):
		a.Outcome = lease.Denied
	}
	return a
}

// succeed sets what op has got, if the replicas agree; see conclude.
func (r *request) succeed(op *Op, values reply) error {
	switch op.Kind {
	case Acquire:
		op.Grant = lease.Grant{Start: r.plan.Sent, Length: op.TTL, FirstFence: values.int(0), LastFence: values.int(1)}
		op.Joined = r.joined(op, values)
	case Renew:
		op.Grant = lease.Grant{Start: r.plan.Sent, Length: op.TTL}
	case Inspect:
		op.Holder = decodeHolder(values)
	default:
	}
	return nil
}

// decodeHolder reads the result of lua/inspect.lua.
func decodeHolder(values reply) *Holder {
	h := &Holder{
		Owner: values.text(0), Count: int(values.int(1)), Fence: values.int(2), Since: time.UnixMicro(values.int(3)),
		Left: values.millis(4), Waiters: int(values.int(5)), Revoked: values.int(6) == 1,
		Note: values.text(7), Borrowers: int(values.int(8)), Detached: values.int(9) == 1,
		Kind: values.text(10), Capacity: values.int(11),
	}
	seats := values.list(12)
	for i := range seats {
		seat := seats.list(i)
		h.Seats = append(h.Seats, SeatHolder{
			Owner: seat.text(0), Weight: seat.int(1), Fence: seat.int(2), Left: seat.millis(3),
			Kept: seat.text(4) == "k", Revoked: h.Revoked || seat.text(4) == "r", Note: seat.text(5),
		})
	}
	return h
}
