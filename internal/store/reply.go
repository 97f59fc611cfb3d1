package store

import (
	"encoding/json"
	"fmt"
	"strconv"
	"time"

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

// closure reads "left, evicted" from i on.
func (r reply) closure(i int) server.Closure {
	switch {
	case r.int(i) <= 0:
		return server.Closure{}
	case r.int(i+1) == 1:
		return server.Closure{Cause: server.Evicted, Left: r.millis(i)}
	}
	return server.Closure{Cause: server.ClosedByOther, Left: r.millis(i)}
}

// decodeReport reads the reply of lua/survey.lua, and returns the ledger's stamp too.
func decodeReport(values reply) (server.Report, server.Time) {
	now := server.Time(values.int(1))
	r := server.Report{
		Facts: server.ParseFacts(values.text(0), now), Now: now, Sentinels: int(values.int(2)),
		GrantedAt: server.Time(values.int(6)), Longest: values.millis(7),
	}
	if json.Unmarshal([]byte(values.text(4)), &r.Record) != nil {
		r.Record = server.Record{} // none, or nothing that can be relied on
	}
	if run := values.text(5); run != "-" {
		r.GrantRun = run
	}
	stamp, _ := strconv.ParseInt(values.text(3), 10, 64)
	return r, server.Time(stamp)
}

func encodeRecord(r server.Record) string {
	encoded, _ := json.Marshal(r) // it has only strings, numbers and flags
	return string(encoded)
}

// decode sets the result of each operation of c; lua/batch.lua gives the format.
func (r *request) decode(c *call, now func() Instant) {
	values, err := c.cmd.Result()
	switch {
	case err != nil:
	case len(values) == 0: // from lua/server.lua
		err = errStale
	case len(values) < 3:
		err = errReply
	case c.kind == Check:
		r.checked = true
		decodeCheck(c, values, now())
		return
	default:
		// A plain release and an inspection check nothing, and report no TTL.
		r.longest = max(r.longest, reply(values).millis(2))
		r.checked = r.checked || r.longest > 0
	}
	tokens, exceptions := reply(values), reply(values[min(3, len(values)):])
	for i, op := range c.ops {
		if op.Result = (Result{Err: err}); err != nil {
			continue
		}
		if len(exceptions) < 2 || exceptions.int(0) != int64(i+1) {
			op.Err = r.succeed(op, tokens)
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
func decodeCheck(c *call, values reply, now Instant) {
	for _, op := range c.ops {
		op.Result = Result{}
		if inLedger := values.closure(0); inLedger.Left > op.closure.Left {
			op.closure = inLedger
		}
		if op.Kind == Acquire {
			op.refuse(op.closure)
		} else if age := values.millis(2); age >= 0 {
			op.evicted = max(0, now-age)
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
		closure := values.closure(0)
		r.evictedSince = r.evictedSince || closure.Cause == server.Evicted
		op.refuse(closure)
		return closure
	case codeBusy:
		if left := values.millis(0); left >= 0 {
			op.Opens = left + time.Millisecond // a key lives through its last millisecond
		}
		op.HeldFor = values.millis(1)
		return ErrBusy
	}
	return errReply
}

// succeed sets what op has got, if the replicas agree; see conclude.
func (r *request) succeed(op *Op, values reply) error {
	switch op.Kind {
	case Acquire:
		op.Grant = Grant{Start: r.plan.Sent, Lease: op.TTL, FirstFence: values.int(0), LastFence: values.int(1)}
	case Renew:
		op.Grant = Grant{Start: r.plan.Sent, Lease: op.TTL}
	case Inspect:
		op.Holder = &Holder{
			Token: values.text(0), Count: int(values.int(1)), Fence: values.int(2), Since: time.UnixMicro(values.int(3)),
			Left: values.millis(4), Waiters: int(values.int(5)), Revoked: values.int(6) == 1,
		}
	default:
	}
	return nil
}
