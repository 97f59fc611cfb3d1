package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/server"
)

// This file has a request's assumptions checked: by its scripts, which get it as their
// header, or by an INFO that follows them.

const none = "-"

// header is ARGV[2] of lua/lib/server.lua, without its losses.
func (r *request) header() string {
	b := append(make([]byte, 0, 192),
		digit(r.lacks[server.ScriptTime]), digit(r.Source != server.InScripts), digit(r.lacks[server.RandomField]),
		digit(r.lacks[server.Copy]), digit(r.lacks[server.PubSub]), ' ', digit(r.replicated), digit(r.recheck), digit(r.closed), ' ')
	b = append(append(b, cmp.Or(r.History, none)...), ' ')
	if r.Followers < 0 {
		b = append(b, none...)
	} else {
		b = appendInts(b, int64(r.Followers))
	}
	b = append(append(append(b, ' '), cmp.Or(r.Run, none)...), ' ')
	b = append(append(append(b, cmp.Or(r.Run[:min(8, len(r.Run))], none)...), r.parent[:min(8, len(r.parent))]...), ' ')
	if r.Run == "" || r.sharded {
		b = append(b, none...)
	} else {
		b = appendInts(b, int64(r.stamp))
	}
	b = append(appendInts(append(b, ' '), millis(r.ttl)), ' ')
	c := r.ledgerClosure
	if !r.sharded {
		c.Forgot = 0 // the record has the longest TTL of the only ledger
	}
	if c == (server.LedgerClosure{}) {
		return string(append(b, none...))
	}
	return string(fmt.Appendf(b, "%d,%d,%d", c.Opens, c.Weighed, c.Forgot))
}

// losses is the end of c's header, on a server that may lose ledgers; see lua/lib/ledger.lua.
func (r *request) losses(c *call, ns *nodes) string {
	dating, grace := " "+string(appendInts(nil, int64(r.dating.asked), int64(r.dating.lostBy)))+" ", none
	if !r.HidesRestarts() {
		return dating + "0 0 0 " + grace // INFO tells FLUSHALL from a restart, and a mark cannot
	}
	if r.grace != AutoGrace {
		grace = strconv.FormatInt(millis(r.grace), 10)
	}
	ns.mu.Lock()
	seen, longest := ns.marks[c.ledger], ns.longest
	ns.mu.Unlock()
	var ttl time.Duration
	for _, op := range c.ops {
		seen, ttl = max(seen, op.Record.LastFence), max(ttl, op.TTL)
	}
	return dating + string(appendInts(nil, seen, millis(server.AfterLostGrants(longest)), millis(ttl))) + " " + grace
}

func (ns *nodes) noteMarksLocked(r *request) {
	for _, c := range r.calls {
		if c.mark > ns.marks[c.ledger] {
			remember(ns.marks, c.ledger, c.mark)
		}
	}
}

// claim is a line that must be in the reply of an INFO.
type claim struct {
	line string
	info *redis.StringCmd
}

// claimsToCheck returns none unless INFO works only outside scripts. It must come
// after them: a proxy can change servers between two commands of one connection.
func (r *request) claimsToCheck(ctx context.Context) (claims []claim) {
	if r.Source != server.OutsideScripts || !slices.ContainsFunc(r.calls, func(c *call) bool { return c.kind != Inspect }) {
		return nil
	}
	var last server.Claim
	var info *redis.StringCmd
	for _, c := range r.Claims(r.recheck) {
		if c.Section != last.Section {
			info = redis.NewStringCmd(ctx, "info", c.Section)
		}
		claims, last = append(claims, claim{c.Line, info}), c
	}
	return claims
}

// checkClaims voids what r's scripts did on a server that is not the one believed.
// A server that has restarted has no scripts, so as a rule none has run.
func (r *request) checkClaims() {
	if !slices.ContainsFunc(r.claims, func(c claim) bool { return !strings.Contains(c.info.Val(), c.line) }) {
		return
	}
	r.checked = false
	for _, c := range r.calls {
		if err := c.cmd.Err(); err != nil && !redis.HasErrorPrefix(err, "NOSCRIPT") {
			continue
		}
		for _, op := range c.ops {
			// A lock that was given up or revoked is so on any server.
			if done := op.Err == nil || errors.Is(op.Err, ErrRevoked); !done || op.Kind != Release && op.Kind != Revoke {
				op.void(errStale)
			}
		}
	}
}
