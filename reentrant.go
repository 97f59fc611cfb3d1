package remutex

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/remutex/remutex/internal/goroutine"
)

// This file is re-entry: which goroutine of this client holds a lock, how deeply,
// and which is next. It does no I/O.
//
// Each lock has a gate that admits one hold at a time, in order. The goroutine
// at the gate gets a lease from Redis and becomes the holder, so only one request
// for a lock leaves a process however many goroutines want it. When the holder
// locks again, its hold only gets deeper. Each hold has a gate of its own for the
// goroutines that borrow the lock from it through Share. aside.go has the exceptions,
// and readers.go and permits.go what is different for those.

// In place of a goroutine's id. No goroutine has these.
const (
	anyone = 0  // a NonReentrant hold, which any goroutine may unlock
	nobody = -1 // a Hold, which only its value can release
)

// role is what a hold does with its lock.
type role uint8

const (
	writing role = iota
	reading
	permitted // it has permits of a semaphore
	covering  // it borrows from a writer, for the sake of a reader
)

type owners struct {
	dog *watchdog // of the leases that it starts

	mu    sync.Mutex
	locks map[string]*localLock // only those that are in use
	// leaving has, by key, the leases whose release is under way with no unlock waiting for it; see linger.go.
	leaving map[string][]*ownedLease
	// busy counts the outermost holds, and the goroutines that are asking Redis for one.
	busy int
	idle chan struct{} // if set, closed when busy comes to 0
}

type localLock struct {
	key    string
	gate   gate
	reason waitReason
	// aside counts the busy holds that are not at the gate. The goroutines in those,
	// and in any that were ousted, are in asideHolds.
	aside      int
	asideHeld  int // those of them that have the lock
	asideHolds map[int64]*hold

	readers atomic.Pointer[readers] // nil until one comes
	permits *permitLine             // the same

	lingering atomic.Pointer[ownedLease]
}

// hold is one caller's claim on a lock, from its arrival to its last unlock.
type hold struct {
	lock      *localLock
	goroutine int64
	role      role
	ready     chan struct{} // closed when its time in a queue is over; nil if it did not queue

	// Guarded by owners.mu.
	lender     *hold // nil unless it borrows inside this process
	prev, next *hold
	depth      int // 0 until it has the lock, and after its last unlock
	borrowers  gate
	cover      *hold  // of a reader: the write hold that it is inside, if any
	loan       string // its secret once it is exported; borrowers then go through Redis
	covered    int32  // how many readers it is the cover of
	aside      bool   // of an outermost hold
	asking     bool   // it counts in its permitLine
	ousted     bool   // it is lost, and stands aside for that reason
	rerouted   bool   // it was in the queue of a lender that it cannot borrow from there any more

	// Set by the time that its goroutine needs them.
	outermost *hold // h itself, unless it has a lender
	// Only an outermost hold has these. Until it has the lock, lease is what the
	// goroutine before it left: a lease that is held, a place in the line in Redis, or nil.
	exported atomic.Bool  // it and its borrowers have loans
	unused   atomic.Bool  // a DoAll has it, and still waits for another lock
	scoped   atomic.Bool  // a Do or a DoAll has taken it
	count    atomic.Int32 // the sum of its and its borrowers' depths; written under owners.mu
	lease    *ownedLease
	cfg      *config
	fence    int64
	since    time.Time // zero unless observed
}

// source is where a call can borrow a lock from: a hold in this process, the secret in a ticket, or neither.
type source struct {
	lender *hold
	secret string
}

// lenderOf returns the hold in this process that lends lock, or nil. The caller has owners.mu.
func (s *source) lenderOf(lock *localLock) *hold {
	if s.lender != nil && s.lender.lock == lock && s.lender.lends() {
		return s.lender
	}
	return nil
}

type arrival int

const (
	refused   arrival = iota // the gate is taken, and the caller does not wait
	queued                   // wait for ready, then call admission
	contender                // at the lock's gate: get a lease, then call own or vacate
	byTicket                 // the same, but aside from the gate, and with the source's secret
	inParty                  // a reader with a lease: wait for that, then call own or leaveParty
	upgrade                  // a writer that would wait for its own read lock
	entered                  // has the lock, by re-entry or as a borrower
	rerouted                 // must arrive again
)

// arrive starts or deepens a write hold on key. caller is a goroutine, anyone or nobody.
func (o *owners) arrive(key string, caller int64, from *source, wait bool) (*hold, arrival) {
	o.mu.Lock()
	defer o.mu.Unlock()
	lock := o.lockLocked(key)
	if held := lock.heldBy(caller); held != nil && caller != anyone {
		held.deepen(1)
		return held, entered
	}
	if lock.readers.Load() != nil && caller != anyone {
		id, lender := goroutine.ID(), from.lenderOf(lock)
		if lender != nil && lender.role == reading || lock.readBy(id) != nil && lock.heldBy(id) == nil {
			return nil, upgrade
		}
	}
	h := &hold{lock: lock, goroutine: caller}
	h.borrowFrom(from)
	return h, o.enterLocked(h, from, wait)
}

// arriveToResume is arrive for one that takes over a detached hold.
func (o *owners) arriveToResume(key string) *hold {
	o.mu.Lock()
	defer o.mu.Unlock()
	h := &hold{lock: o.lockLocked(key), goroutine: nobody}
	o.standAsideLocked(h)
	return h
}

func (o *owners) lockLocked(key string) *localLock {
	lock := o.locks[key]
	if lock == nil {
		if o.locks == nil {
			o.locks = map[string]*localLock{}
		}
		lock = &localLock{key: key}
		o.locks[key] = lock
	}
	return lock
}

// borrowFrom gives h its lender, if from has one. If that has been exported, it sets from.secret instead.
func (h *hold) borrowFrom(from *source) {
	if lender := from.lenderOf(h.lock); lender != nil {
		if from.secret = lender.loan; from.secret == "" {
			h.lender = lender
		}
	}
}

func (o *owners) enterLocked(h *hold, from *source, wait bool) arrival {
	if from.secret != "" {
		o.standAsideLocked(h)
		return byTicket
	}
	switch g := h.gate(); {
	case g.admitted == nil:
		if g.admit(h); h.lender == nil {
			o.busy++
		}
		return h.admission()
	case !wait:
		return refused
	default:
		return g.join(h)
	}
}

func (o *owners) standAsideLocked(h *hold) {
	h.aside = true
	h.lock.aside++
	o.busy++
}

// admission says what h became when its time in a queue was over.
func (h *hold) admission() arrival {
	switch {
	case h.rerouted:
		return rerouted
	case h.role == reading:
		return inParty
	case h.lender == nil:
		return contender
	}
	return entered
}

// withdraw takes h out of its queue. It reports false if its time there was over first.
func (o *owners) withdraw(h *hold) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if isDone(h.ready) {
		return false
	}
	h.gate().remove(h)
	return true
}

// own makes h, whose lease has been granted, the holder. It refuses a writer while a reader of
// this process is inside, and the reverse. That one has lost the lock, and has not unlocked yet.
func (o *owners) own(h *hold) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case h.role == reading:
		return o.ownSeatLocked(h)
	case h.role == permitted:
		o.stopAskingLocked(h)
	case h.lock.hasReaders():
		return false
	}
	if h.outermost, h.lease.holder = h, h; h.aside {
		h.lock.asideHeld++
	}
	if h.deepen(1); h.lease.freed {
		o.oustLocked(h) // the process was paused for all of the lease
	}
	return true
}

// leave undoes one lock by goroutine, and returns its hold, or nil if it has none. For ended, see leaveLocked.
func (o *owners) leave(key string, goroutine int64) (h, ended *hold) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if h = o.locks[key].heldBy(goroutine); h == nil {
		return nil, nil
	}
	return h, o.leaveLocked(h)
}

// leaveHold undoes one lock of h. With alone, it refuses while a borrower or a reader is inside.
func (o *owners) leaveHold(h *hold, alone bool) (ended *hold, ok bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if alone && (h.borrowers.admitted != nil || h.covered > 0) {
		return nil, false
	}
	return o.leaveLocked(h), true
}

// leaveLocked returns the outermost of the holds that have ended, if any has: h or one of
// its lenders. When that has no lender the lock is done with, and the caller must pass or vacate.
func (o *owners) leaveLocked(h *hold) (ended *hold) {
	if h.deepen(-1); h.depth == 0 && h.role == reading {
		h.lock.readersLocked().forget(h)
	} else if h.depth == 0 {
		o.stopLendingLocked(h)
	}
	return h.endIfOver()
}

func (h *hold) endIfOver() (ended *hold) {
	for at := h; at != nil && at.isOver(); at = at.lender {
		if ended = at; at.lender != nil {
			at.lender.borrowers.admitNext(nil)
		}
	}
	return ended
}

// stopLendingLocked has those who wait to borrow from h wait like anybody.
func (o *owners) stopLendingLocked(h *hold) {
	for w := h.borrowers.head; w != nil; w = h.borrowers.head {
		if w.role != writing {
			w.rerouted = true
			h.borrowers.dismiss(w)
			continue
		}
		h.borrowers.remove(w)
		w.lender = nil
		if h.lock.gate.push(w); h.lock.gate.admitted == nil {
			h.lock.gate.admitNext(nil)
			o.busy++
		}
	}
}

// pass admits the next goroutine in place of h and gives it h's lease. It reports
// false, and changes nothing, if no writer is next or h stands aside. Nor does it pass on a lease
// that an Export has marked, but may not have written yet: a ticket names only one hold.
func (o *owners) pass(h *hold) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	next := h.lock.gate.head
	return !h.aside && !h.exported.Load() && next != nil && next.role == writing && h.lock.gate.admitNext(h.lease)
}

// vacate admits the next goroutine in place of h, or forgets the lock.
func (o *owners) vacate(h *hold) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.vacateLocked(h)
}

func (o *owners) vacateLocked(h *hold) {
	lock, done := h.lock, 1
	switch {
	case h.ousted:
		done = 0
	case h.aside:
		o.stopAskingLocked(h)
		if lock.aside--; h.outermost != nil {
			lock.asideHeld--
		}
	default:
		for next := lock.gate.head; next != nil && next.role == reading; next = lock.gate.head {
			lock.gate.remove(next)
			o.seatLocked(next, true)
			close(next.ready)
		}
		if lock.gate.admitNext(nil) {
			done = 0
		}
	}
	o.doneLocked(lock, done)
}

// doneLocked notes that so many holds on lock are no longer busy.
func (o *owners) doneLocked(lock *localLock, holds int) {
	o.busy -= holds
	r := lock.readers.Load()
	unused := lock.gate.admitted == nil && lock.aside == 0 && len(lock.asideHolds) == 0 && (r == nil || r.count == 0)
	if unused && lock.lingering.Load() == nil && o.locks[lock.key] == lock {
		delete(o.locks, lock.key)
	}
	if o.busy == 0 && o.idle != nil {
		close(o.idle)
		o.idle = nil
	}
}

// whenIdle returns a channel that is closed when no lock is held or asked for. It may be called once.
func (o *owners) whenIdle() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	idle := make(chan struct{})
	if o.busy == 0 {
		close(idle)
	} else {
		o.idle = idle
	}
	return idle
}

func (l *localLock) heldBy(goroutine int64) *hold {
	if l == nil || goroutine == nobody {
		return nil
	}
	for h := l.gate.admitted; h != nil; h = h.borrowers.admitted {
		if h.goroutine == goroutine && h.depth > 0 {
			return h
		}
	}
	return l.asideHolds[goroutine]
}

func (h *hold) gate() *gate {
	switch {
	case h.lender != nil:
		return &h.lender.borrowers
	case h.role == permitted:
		return &h.lock.permits.queue
	}
	return &h.lock.gate
}

func (h *hold) deepen(by int) {
	h.depth += by
	if h.outermost.count.Add(int32(by)); h.outermost.aside {
		h.noteAside()
	}
}

func (h *hold) hasLeft() bool { return h.depth == 0 && h.borrowers.admitted == nil }
func (h *hold) isOver() bool  { return h.hasLeft() && h.covered == 0 }
func (h *hold) lends() bool   { return h.depth > 0 && !h.outermost.ousted }
