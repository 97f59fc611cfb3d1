package main

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
)

// redisAccount keeps its balance in a hash, beside the latest token.
type redisAccount struct {
	rdb *redis.Client
	key string
}

// A token has 16 digits. Lua can compare such numbers exactly, but rounds them to
// 14 digits when it turns them into text, as tostring, .. and cjson do. So the
// scripts store ARGV[1] just as it came, never a number made from it.
var (
	stampAndRead = redis.NewScript(`
if tonumber(ARGV[1]) < tonumber(redis.call('HGET', KEYS[1], 'fence') or '0') then return false end
redis.call('HSET', KEYS[1], 'fence', ARGV[1])
return redis.call('HGET', KEYS[1], 'balance') or '0'`)

	writeIfLatest = redis.NewScript(`
if redis.call('HGET', KEYS[1], 'fence') ~= ARGV[1] then return false end
return redis.call('HSET', KEYS[1], 'balance', ARGV[2])`)
)

func (a redisAccount) read(ctx context.Context, fence int64) (int64, error) {
	balance, err := stampAndRead.Run(ctx, a.rdb, []string{a.key}, fence).Int64()
	return balance, staleIfNil(err)
}

func (a redisAccount) write(ctx context.Context, fence, balance int64) error {
	return staleIfNil(writeIfLatest.Run(ctx, a.rdb, []string{a.key}, fence, balance).Err())
}

func staleIfNil(err error) error {
	if errors.Is(err, redis.Nil) {
		return errStale
	}
	return err
}
