package remutex

import (
	"slices"

	"github.com/remutex/remutex/internal/goroutine"
)

// anonymousReaders are a lock's NonReentrant readers, oldest first. They are guarded by owners.mu.
//
// Any goroutine may unlock one, and does not say which. But they may have different leases,
// contexts and limits. So a goroutine gets its own if it has one, and otherwise the oldest:
// one that was lost is never left in place of one that has locked since.
type anonymousReaders []anonymousReader

type anonymousReader struct {
	*hold
	locker int64 // the goroutine that locked
}

func (a *anonymousReaders) add(h *hold) { *a = append(*a, anonymousReader{h, goroutine.ID()}) }

func (a *anonymousReaders) remove(h *hold) {
	i := slices.IndexFunc(*a, func(r anonymousReader) bool { return r.hold == h })
	*a = slices.Delete(*a, i, i+1)
}

// nextToLeave returns the one that an unlock by the calling goroutine ends. There must be one.
// That of a Do is its last choice, since the Do is going to end it.
func (a anonymousReaders) nextToLeave() *hold {
	caller := goroutine.ID()
	i := slices.IndexFunc(a, func(r anonymousReader) bool { return r.locker == caller && !r.scoped.Load() })
	if i < 0 {
		i = slices.IndexFunc(a, func(r anonymousReader) bool { return !r.scoped.Load() })
	}
	return a[max(0, i)].hold
}

// latest returns the calling goroutine's latest, or else anybody's, or nil.
func (a anonymousReaders) latest() (h *hold) {
	caller := goroutine.ID()
	for _, r := range slices.Backward(a) {
		if r.locker == caller {
			return r.hold
		} else if h == nil {
			h = r.hold
		}
	}
	return h
}
