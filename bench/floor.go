package main

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
)

// The floor is the least that a free lock can cost with remutex's guarantees, at one script call for
// each lock. It is no lock: it has no line, no renewal and no errors, and judges nothing that it reads.

var (
	// In turn: is this the same server, is it closed, and what is the next fencing token?
	floorAcquire = redis.NewScript(`
		if ARGV[2] == '1' and not string.find(redis.call('INFO', 'replication'), 'role:master', 1, true) then return 0 end
		local time, ledger = redis.call('TIME'), redis.call('HMGET', KEYS[1], 'mark', 'closed')
		if ledger[2] or redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
		local token = string.format('%d', math.max(time[1] * 1000000 + time[2], (tonumber(ledger[1]) or 0) + 1))
		redis.call('HSET', KEYS[1], 'mark', token)
		redis.call('HSET', KEYS[2], 'owner', ARGV[1], 'count', '1', 'fence', token, 'since', token)
		return redis.call('PEXPIRE', KEYS[2], '30000')`)
	floorRelease = redis.NewScript(`
		if redis.call('HMGET', KEYS[2], 'owner', 'next:')[1] ~= ARGV[1] then return 0 end
		return redis.call('DEL', KEYS[2])`)
)

var floor = contestant{"floor", func(t target) (client, error) {
	ctx, rdb := context.Background(), t.dial()
	if err := errors.Join(floorAcquire.Load(ctx, rdb).Err(), floorRelease.Load(ctx, rdb).Err()); err != nil {
		return client{}, errors.Join(err, rdb.Close())
	}
	// Like remutex, a pipeliner makes the call on another goroutine, which lets a caller leave when its context ends.
	via, err := rdb.AutoPipelineWithOptions(redis.DefaultBlockingAutoPipelineOptions())
	if err != nil {
		return client{}, errors.Join(err, rdb.Close())
	}
	// Where a request has many calls, one check of the server would do for all. The floor then makes none.
	checks := t.conns <= 2
	call := func(script *redis.Script, name string) error {
		keys := []string{"ledger", name}
		if t.cluster {
			tag := "{" + name[max(0, len(name)-5):] + "}"
			keys = []string{tag, tag + name}
		}
		done, err := via.EvalSha(ctx, script.Hash(), keys, "host:1234:ABCDEFGHIJKLMNOP:1", checks).Int()
		if err == nil && done != 1 {
			err = errors.New("a new name was busy")
		}
		return err
	}
	return client{close: func() { _ = rdb.Close() }, with: func(name string, inside func()) error {
		if err := call(floorAcquire, name); err != nil {
			return err
		}
		inside()
		return call(floorRelease, name)
	}}, nil
}}
