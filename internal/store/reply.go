package store

import (
	"fmt"
	"time"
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

// decode sets the result of each operation of c; lua/batch.lua gives the format.
func (s *Store) decode(r *request, c *call) {
	values, err := c.cmd.Result()
	switch {
	case err != nil:
	case len(values) == 1: // from lua/server.lua
		s.survey(r, reply(values).text(0))
		err = errStale
	case len(values) < 3:
		err = errReply
	default:
		s.worked.Store(true)
		if longest := reply(values).millis(2); longest > 0 {
			s.servers.confirm(r, longest)
		}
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
	case codeBusy, codeClosed:
		if left := values.millis(0); left >= 0 {
			op.Opens = left + time.Millisecond // a key lives through its last millisecond
		}
		if code == codeClosed {
			return errGrace
		}
		op.HeldFor = values.millis(1)
		return ErrBusy
	}
	return errReply
}

func (r *request) succeed(op *Op, values reply) error {
	switch op.Kind {
	case Acquire:
		op.Grant = Grant{Start: r.sent, Lease: op.TTL, FirstFence: values.int(0), LastFence: values.int(1)}
		return r.unacknowledged()
	case Renew:
		op.Grant = Grant{Start: r.sent, Lease: op.TTL}
		if r.unsettled && !r.replicated {
			// Another server may be the primary by now, and stays closed only this long.
			op.Grant.Lease = min(op.TTL, settleTime)
		}
		return r.unacknowledged()
	case Inspect:
		op.Holder = &Holder{
			Token: values.text(0), Count: int(values.int(1)), Fence: values.int(2), Since: time.UnixMicro(values.int(3)),
			Left: values.millis(4), Waiters: int(values.int(5)), Revoked: values.int(6) == 1,
		}
	default:
	}
	return nil
}
