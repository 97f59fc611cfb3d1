package remutex

import (
	"slices"
	"strconv"

	"github.com/remutex/remutex/internal/store"
)

// LockKind says how a lock is held.
type LockKind int

const (
	// KindMutex is a [Mutex], or the write side of an [RWMutex].
	KindMutex LockKind = iota
	// KindReader is the read side of an [RWMutex].
	KindReader
	// KindSemaphore is a [Semaphore].
	KindSemaphore
)

// The last two are also the kinds of a [store.Seat].
var kindNames = []string{"mutex", "reader", "semaphore"}

// String returns "mutex", "reader" or "semaphore".
func (k LockKind) String() string {
	if k < 0 || int(k) >= len(kindNames) {
		return "LockKind(" + strconv.Itoa(int(k)) + ")"
	}
	return kindNames[k]
}

func kindOfSeat(name string) LockKind { return LockKind(max(0, slices.Index(kindNames, name))) }

func kindOf(extra *store.Extra) LockKind {
	if extra == nil {
		return KindMutex
	}
	return kindOfSeat(extra.Seat.Kind)
}

func (r role) kind() LockKind {
	return [...]LockKind{writing: KindMutex, reading: KindReader, covering: KindReader, permitted: KindSemaphore}[r]
}
