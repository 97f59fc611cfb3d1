package main

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"

	"github.com/remutex/remutex"
)

const (
	peerTTL   = 30 * time.Second
	peerRetry = 2 * time.Millisecond
	// rueidisPatience bounds one wait of rueidislock, which can stall under contention.
	rueidisPatience = 100 * time.Millisecond
)

// target is where a client connects.
type target struct {
	addrs   []string
	cluster bool
	evicts  bool
	// conns is the pool size: one for each goroutine, so that no peer waits for one.
	conns int
}

func (t target) dial() redis.UniversalClient {
	return redis.NewUniversalClient(&redis.UniversalOptions{Addrs: t.addrs, IsClusterMode: t.cluster, PoolSize: t.conns})
}

// client stands for one process.
type client struct {
	// with runs inside under the lock called name.
	with  func(name string, inside func()) error
	close func()

	// The same for a reader, for one of a semaphore's permits, and for several locks. They may be nil.
	read, permit func(name string, inside func()) error
	all          func(names []string, inside func()) error
}

type contestant struct {
	name    string
	connect func(target) (client, error)
}

var peers = []contestant{
	{"redsync", connectRedsync()},
	{"redsync, 2 ms retry", connectRedsync(redsync.WithRetryDelay(peerRetry))},
	{"redislock", connectRedislock(nil)},
	{"redislock, AutoPipeline", connectRedislock(redis.DefaultBlockingAutoPipelineOptions())},
	{"redislock, full-duplex AutoPipeline", connectRedislock(&redis.AutoPipelineOptions{FullDuplex: true})},
	{"rueidislock", connectRueidis(false)},
	{"rueidislock, NoLoopTracking", connectRueidis(true)},
}

// A style is one way to call remutex.
type style func(ctx context.Context, mu *remutex.Mutex, inside func()) error

func plainLock(_ context.Context, mu *remutex.Mutex, inside func()) error {
	mu.Lock()
	defer mu.Unlock()
	inside()
	return nil
}

func do(ctx context.Context, mu *remutex.Mutex, inside func()) error {
	return mu.Do(ctx, runInside(inside))
}

func nested(ctx context.Context, mu *remutex.Mutex, inside func()) error {
	mu.Lock()
	defer mu.Unlock()
	return plainLock(ctx, mu, inside)
}

func ours(call style, opts ...remutex.Option) contestant {
	return contestant{"remutex", func(t target) (client, error) {
		rdb := t.dial()
		locks, err := remutex.New(rdb, opts...)
		ctx, cancel := context.WithCancel(context.Background())
		return client{
			with:  func(name string, inside func()) error { return call(ctx, locks.Mutex(name), inside) },
			close: func() { cancel(); _, _ = locks.Close(), rdb.Close() },
			read:  func(name string, inside func()) error { return call(ctx, locks.RWMutex(name).Reader(), inside) },
			permit: func(name string, inside func()) error {
				return locks.Semaphore(name, permits).Do(ctx, 1, runInside(inside))
			},
			all: func(names []string, inside func()) error {
				mutexes := make([]*remutex.Mutex, len(names))
				for i, name := range names {
					mutexes[i] = locks.Mutex(name)
				}
				return remutex.DoAll(ctx, mutexes, runInside(inside))
			},
		}, err
	}}
}

func connectRedsync(opts ...redsync.Option) func(target) (client, error) {
	opts = append(opts, redsync.WithExpiry(peerTTL), redsync.WithTries(math.MaxInt32))
	return func(t target) (client, error) {
		rdb := t.dial()
		locks := redsync.New(goredis.NewPool(rdb))
		return client{close: func() { _ = rdb.Close() }, with: func(name string, inside func()) error {
			mu := locks.NewMutex(name, opts...)
			if err := mu.Lock(); err != nil {
				return err
			}
			inside()
			_, err := mu.Unlock()
			return err
		}}, nil
	}
}

func connectRedislock(pipelining *redis.AutoPipelineOptions) func(target) (client, error) {
	return func(t target) (client, error) {
		rdb := t.dial()
		locks := redislock.New(rdb)
		if pipelining != nil {
			pipeliner, err := rdb.AutoPipelineWithOptions(pipelining)
			if err != nil {
				return client{}, errors.Join(err, rdb.Close())
			}
			locks = redislock.New(pipeliner)
		}
		// Without a deadline of the caller's, each Obtain would make one.
		ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
		options := &redislock.Options{RetryStrategy: redislock.LinearBackoff(peerRetry)}
		c := client{close: func() { cancel(); _ = rdb.Close() }, with: func(name string, inside func()) error {
			lock, err := locks.Obtain(ctx, name, peerTTL, options)
			if err != nil {
				return err
			}
			inside()
			return lock.Release(ctx)
		}}
		if !t.cluster { // there its keys would have to share a slot
			c.all = func(names []string, inside func()) error {
				lock, err := locks.ObtainMulti(ctx, names, peerTTL, options)
				if err != nil {
					return err
				}
				inside()
				return lock.Release(ctx)
			}
		}
		return c, nil
	}
}

// unlockingApart is what a peer's user can do in place of WithLinger: release in a goroutine of its own.
var unlockingApart = contestant{"redislock, releasing in a goroutine", func(t target) (client, error) {
	t.conns += 8
	ctx, rdb := context.Background(), t.dial()
	locks := redislock.New(rdb)
	options := &redislock.Options{RetryStrategy: redislock.LinearBackoff(peerRetry)}
	var releases sync.WaitGroup
	return client{close: func() { releases.Wait(); _ = rdb.Close() }, with: func(name string, inside func()) error {
		lock, err := locks.Obtain(ctx, name, peerTTL, options)
		if err != nil {
			return err
		}
		inside()
		releases.Go(func() { _ = lock.Release(ctx) })
		return nil
	}}, nil
}}

func connectRueidis(noLoop bool) func(target) (client, error) {
	return func(t target) (client, error) {
		locks, err := rueidislock.NewLocker(rueidislock.LockerOption{
			ClientOption: rueidis.ClientOption{InitAddress: t.addrs, ForceSingleClient: !t.cluster},
			KeyMajority:  1, NoLoopTracking: noLoop, TryNextAfter: time.Second,
		})
		if err != nil {
			return client{}, err
		}
		return client{close: locks.Close, with: func(name string, inside func()) error {
			for {
				// The context also bounds the hold, so only a timer may end it.
				ctx, cancel := context.WithCancel(context.Background())
				stalled := time.AfterFunc(rueidisPatience, cancel)
				_, unlock, err := locks.WithContext(ctx, name)
				inTime := stalled.Stop()
				if err == nil {
					if inTime {
						inside()
					}
					unlock()
				}
				if cancel(); inTime {
					return err
				}
			}
		}}, nil
	}
}
