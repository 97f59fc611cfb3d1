package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/remutex/remutex"
)

// This file names the locks that workers contend for, and says in which ways each is taken.

// side is a way to hold a lock.
type side string

const (
	writing   side = ""
	reading   side = "readers"
	permitted side = "permits"
)

const (
	// Faults aim at the Cluster slots of slowLock and busyLock, which the names with a hash tag share.
	// The slow ones are held for long enough to be renewed, and to be hit by a fault.
	slowLock      = "slow"
	slowRWMutex   = "{remutex:slow}rw"
	slowSemaphore = "{remutex:slow}semaphore"
	slowPartner   = "slow partner" // DoAll takes it with slowRWMutex
	busyLock      = "0"
	busyRWMutex   = "{remutex:0}rw"
	busySemaphore = "{remutex:0}semaphore"

	capacity = 4 // of every semaphore that is contended for
	fastHold = 20 * time.Millisecond
)

var (
	slowLocks = []string{slowLock, slowRWMutex, slowSemaphore}
	// The first are the busiest.
	fastLocks  = []string{busyLock, busyRWMutex, busySemaphore, "mixed", "rw", "1"}
	burstLocks = []string{
		"{burst}0", "{burst}1", "{burst}2", "{burst}3", "{burst}4", "{burst}5", "{burst}6", "{burst}7",
		"{burst}rw", "{burst}semaphore", "{burst}mixed", "{burst}mixed too",
	}

	mostlyRead  = []side{writing, reading, reading}
	onlyPermits = []side{permitted}
	allSides    = []side{writing, reading, permitted}
	// sidesOf lacks the locks that are only written.
	sidesOf = map[string][]side{
		slowRWMutex: mostlyRead, busyRWMutex: mostlyRead, "rw": mostlyRead, "{burst}rw": mostlyRead,
		slowSemaphore: onlyPermits, busySemaphore: onlyPermits, "{burst}semaphore": onlyPermits,
		"mixed": allSides, "{burst}mixed": allSides, "{burst}mixed too": allSides,
	}
)

func hasReaders(name string) bool { return slices.Contains(sidesOf[name], reading) }

// wish picks a way to take the lock called name.
func wish(random *rand.Rand, name string) event {
	e := event{Lock: name}
	if sides := sidesOf[name]; sides != nil {
		e.Side = pick(random, sides...)
	}
	if e.Side == permitted {
		e.Weight = pick[int64](random, 1, 1, 1, 2, 2, 3, capacity)
	}
	return e
}

func (w *worker) someLength(random *rand.Rand, name string) time.Duration {
	longest := fastHold
	if slices.Contains(slowLocks, name) {
		longest = min(3*w.TTL, 20*time.Second)
	}
	return time.Duration(random.Int64N(int64(longest)))
}

// locker is what a side of an RWMutex and some permits have in common.
type locker interface {
	Acquire(context.Context) (*remutex.Hold, error)
	TryAcquire(context.Context) (*remutex.Hold, error)
	Do(context.Context, func(context.Context) error) error
}

func (w *worker) locker(e event) locker {
	if e.Side == permitted {
		return permits{w.locks.Semaphore(e.Lock, capacity), e.Weight}
	}
	return w.mutex(e)
}

func (w *worker) mutex(e event) *remutex.Mutex {
	if e.Side == reading {
		return w.locks.RWMutex(e.Lock).Reader()
	}
	return w.locks.Mutex(e.Lock)
}

type permits struct {
	of *remutex.Semaphore
	n  int64
}

func (p permits) Acquire(ctx context.Context) (*remutex.Hold, error) { return p.of.Acquire(ctx, p.n) }

func (p permits) TryAcquire(ctx context.Context) (*remutex.Hold, error) {
	return p.of.TryAcquire(ctx, p.n)
}

func (p permits) Do(ctx context.Context, fn func(context.Context) error) error {
	return p.of.Do(ctx, p.n, fn)
}
