package main

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/remutex/remutex"
)

// This file is a worker's use of DoAll.

// someFastLocks come in any order, and may have duplicates and both sides of a lock.
func someFastLocks(random *rand.Rand) (members []event) {
	for n := 2 + random.IntN(3); len(members) < n; {
		if e := wish(random, pick(random, fastLocks...)); e.Side != permitted {
			members = append(members, e)
		}
	}
	return members
}

// doAll reports a hold of each member, all of which end with DoAll's one context.
func (w *worker) doAll(random *rand.Rand, members []event) error {
	var locks []*remutex.Mutex
	entries := map[string]event{}
	for _, e := range members {
		locks = append(locks, w.mutex(e))
		if _, known := entries[e.Lock]; !known || e.Side == writing { // which covers the read side
			entries[e.Lock] = event{Lock: e.Lock, Side: e.Side, From: now(), Via: "DoAll"}
		}
	}
	ctx, cancel := w.perhapsImpatient(context.Background(), random)
	defer cancel()
	err := remutex.DoAll(ctx, locks, func(held context.Context) (err error) {
		for _, e := range entries {
			fence, _ := w.mutex(e).Fence(held)
			defer w.enter(held, w.granted(e, fence))()
		}
		if random.IntN(4) == 0 {
			err = remutex.DoAll(held, locks[random.IntN(len(locks)):], nothing)
		}
		w.stay(held, w.someLength(random, members[0].Lock))
		return err
	})
	if err != nil {
		time.Sleep(10 * time.Millisecond)
	}
	return unexpected(err, remutex.ErrBusy, remutex.ErrUnavailable, remutex.ErrLost)
}
