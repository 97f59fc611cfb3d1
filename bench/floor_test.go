package main

import (
	"context"
	"testing"
	"time"

	"github.com/bsm/redislock"
)

// BenchmarkGoroutineSwitch shows what a wait that can be cut short costs any
// lock: go-redis cannot be interrupted, so another goroutine must call it.
func BenchmarkGoroutineSwitch(b *testing.B) {
	locks, calls, done := redislock.New(newRig(b).Admin), make(chan func()), make(chan struct{}, 1)
	defer close(calls)
	go func() {
		for call := range calls {
			call()
			done <- struct{}{}
		}
	}()
	ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
	defer cancel()
	for name, run := range map[string]func(func()){
		"redislock":          func(call func()) { call() },
		"redislock-switched": func(call func()) { calls <- call; <-done },
	} {
		b.Run(name, func(b *testing.B) {
			var lock *redislock.Lock
			var err error
			for b.Loop() {
				if run(func() { lock, err = locks.Obtain(ctx, "n", peerTTL, nil) }); err == nil {
					run(func() { err = lock.Release(ctx) })
				}
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
