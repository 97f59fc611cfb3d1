package remutex_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/remutex/remutex"
)

// A read-mostly cache. Its entries are replaced together, and no reader sees half of that.
func ExampleRWMutex_cache() {
	locks, server, closeAll := connect()
	defer closeAll()
	ctx, rw := context.Background(), locks.RWMutex("prices")

	reload := func(net, gross string) error {
		return rw.Do(ctx, func(context.Context) error {
			return errors.Join(server.Set("net", net), server.Set("gross", gross))
		})
	}
	show := func() {
		rw.RLock() // or rw.Reader().Do, to wait under a context
		defer rw.RUnlock()
		net, _ := server.Get("net")
		gross, _ := server.Get("gross")
		fmt.Println(net, gross)
	}
	if err := reload("100", "120"); err != nil {
		fmt.Println(err)
	}
	show()
	// Output: 100 120
}

// At most two calls to another service are under way, over all processes.
func ExampleSemaphore_limitCalls() {
	locks, _, closeAll := connect()
	defer closeAll()
	ctx, geocoder := context.Background(), locks.Semaphore("geocoder", 2)

	results := make([]string, 5)
	var calls errgroup.Group
	for i := range results {
		calls.Go(func() error {
			return geocoder.Do(ctx, 1, func(ctx context.Context) error {
				results[i] = fmt.Sprint("address ", i) // call the service here, under ctx
				return ctx.Err()
			})
		})
	}
	fmt.Println(calls.Wait(), results[4])
	// Output: <nil> address 4
}

// At most two calls start in any minute, however soon they end.
func ExampleSemaphore_rateLimit() {
	locks, _, closeAll := connect()
	defer closeAll()
	limit := locks.Semaphore("password-resets", 2, remutex.WithMinHold(time.Minute))

	for range 3 {
		permit, err := limit.TryAcquire(context.Background(), 1)
		fmt.Println("refused:", errors.Is(err, remutex.ErrBusy))
		_ = permit.Release()
	}
	// Output:
	// refused: false
	// refused: false
	// refused: true
}

// Two transfers in opposite directions cannot deadlock, whatever the order of their locks.
func ExampleDoAll_transfer() {
	locks, _, closeAll := connect()
	defer closeAll()
	ctx, balances := context.Background(), map[string]int{"savings": 100, "current": 100}

	transfer := func(from, to string, amount int) error {
		accounts := []*remutex.Mutex{locks.Mutex("account:" + from), locks.Mutex("account:" + to)}
		return remutex.DoAll(ctx, accounts, func(context.Context) error {
			balances[from] -= amount
			balances[to] += amount
			return nil
		})
	}
	var transfers errgroup.Group
	transfers.Go(func() error { return transfer("savings", "current", 30) })
	transfers.Go(func() error { return transfer("current", "savings", 5) })
	fmt.Println(transfers.Wait(), balances)
	// Output: <nil> map[current:125 savings:75]
}

// sync.Once for all processes. The others wait until the work is done. Unlike
// with sync.Once, the next caller tries again if it fails or its process crashes.
func ExampleMutex_Do_once() {
	locks, server, closeAll := connect()
	defer closeAll()
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer func() { _ = rdb.Close() }()

	once := func(name string, work func(context.Context) error) error {
		return locks.Mutex("once:"+name).Do(ctx, func(ctx context.Context) error {
			if done, err := rdb.Exists(ctx, "done:"+name).Result(); done == 1 || err != nil {
				return err
			}
			if err := work(ctx); err != nil {
				return err
			}
			return rdb.Set(ctx, "done:"+name, 1, 0).Err()
		})
	}
	for range 2 {
		fmt.Println(once("migration-7", func(context.Context) error { fmt.Println("migrating"); return nil }))
	}
	// Output:
	// migrating
	// <nil>
	// <nil>
}

// singleflight for all processes. One caller computes a value, and those that
// wait meanwhile find it in the cache.
func ExampleMutex_Do_singleflight() {
	locks, server, closeAll := connect()
	defer closeAll()
	ctx, rdb := context.Background(), redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer func() { _ = rdb.Close() }()

	cached := func(key string, compute func(context.Context) string) (value string, err error) {
		if value, err = rdb.Get(ctx, key).Result(); !errors.Is(err, redis.Nil) {
			return value, err
		}
		err = locks.Mutex("compute:"+key).Do(ctx, func(ctx context.Context) (err error) {
			if value, err = rdb.Get(ctx, key).Result(); !errors.Is(err, redis.Nil) {
				return err
			}
			value = compute(ctx)
			return rdb.Set(ctx, key, value, time.Minute).Err()
		})
		return value, err
	}
	var requests errgroup.Group
	for range 5 {
		requests.Go(func() error {
			_, err := cached("report", func(context.Context) string { fmt.Println("computing"); return "42" })
			return err
		})
	}
	fmt.Println(requests.Wait())
	// Output:
	// computing
	// <nil>
}
