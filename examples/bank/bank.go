package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"sync"

	"github.com/redis/go-redis/v9"
)

const (
	accounts       = 5
	openingBalance = 1000
	transfers      = 50
	transferCount  = "transfers"
)

// bank reads and then writes, so only mu keeps its updates from getting lost.
type bank struct {
	rdb *redis.Client
	key string
	mu  sync.Locker
}

type unlocked struct{}

func (unlocked) Lock()   {}
func (unlocked) Unlock() {}

func (b bank) transfer(ctx context.Context, from, to string, amount int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return errors.Join(b.add(ctx, from, -amount), b.add(ctx, to, amount), b.add(ctx, transferCount, 1))
}

// add is safe on its own and inside transfer, where a sync.Mutex would deadlock.
func (b bank) add(ctx context.Context, account string, amount int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	balance, err := b.rdb.HGet(ctx, b.key, account).Int()
	if err != nil {
		return err
	}
	return b.rdb.HSet(ctx, b.key, account, balance+amount).Err()
}

func (b bank) open(ctx context.Context) error {
	balances := map[string]string{transferCount: "0"}
	for i := range accounts {
		balances[strconv.Itoa(i)] = strconv.Itoa(openingBalance)
	}
	return b.rdb.HSet(ctx, b.key, balances).Err()
}

func (b bank) serveCustomers(ctx context.Context) (err error) {
	for i := 0; i < transfers && err == nil; i++ {
		err = b.transfer(ctx, strconv.Itoa(rand.IntN(accounts)), strconv.Itoa(rand.IntN(accounts)), 1+rand.IntN(100))
	}
	return err
}

func (b bank) audit(ctx context.Context) (total, made int, err error) {
	for i := range accounts {
		balance, err := b.rdb.HGet(ctx, b.key, strconv.Itoa(i)).Int()
		if err != nil {
			return 0, 0, err
		}
		total += balance
	}
	made, err = b.rdb.HGet(ctx, b.key, transferCount).Int()
	return total, made, err
}
