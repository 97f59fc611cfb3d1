package store

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// This file queues operations, and has workers send them. pace.go says when, and how many at a time.

// workerIdle is about how long a goroutine waits for more work.
const workerIdle = time.Second

// class keeps apart the operations that must not delay each other: no crowd of
// waiters holds up a renewal, and no wait for a replica that lags holds up anything.
type class uint8

const (
	ordinary class = iota
	renewals
	checks
	probes
)

// laneKey says which operations can share a request.
type laneKey struct {
	node    string        // an address, a slot, or "" if there is one way to all keys
	primary *redis.Client // nil unless the store picks the node itself
	prefix  string
	acks    int
	grace   time.Duration
	class   class
}

// nodeName returns the name of the lane's node.
func (k *laneKey) nodeName() nodeName {
	if k.node == "" {
		return nodeName{prefix: k.prefix}
	}
	return nodeName{shard: k.node}
}

type lane struct {
	laneKey
	queue    []*Op
	firstOp  [1]*Op // spares a lane for one operation a slice of its own
	flights  int
	maxSlots int  // of one request
	boarding bool // a worker is on its way to take the queue
	departed Instant
	fastest  time.Duration // of its answers
	looked   Instant       // at the clock, which spares each operation doing so
	// silentAt is when the lane counts as silent, unless an answer comes; zero if none is awaited.
	silentAt Instant
	fresh    bool // the latest request did without the pool
	gathered bool // its queue waits for the end of a Together
	timer    *time.Timer
}

type lanes struct {
	mu     sync.Mutex
	byKey  map[laneKey]*lane
	latest *lane           // that was asked for, which spares most operations the map
	count  [probes + 1]int // of the lanes of each class
	idle   chan *lane      // received from by the workers that have nothing to do

	gathering int     // how many calls of Together are running
	gathered  []*lane // that wait for one of them to end
}

func (ls *lanes) init() {
	ls.byKey = map[laneKey]*lane{}
	ls.idle = make(chan *lane)
}

// openLocked returns the lane with this key, which may be a new one.
func (ls *lanes) openLocked(key laneKey, now func() Instant) *lane {
	if ls.latest != nil && ls.latest.laneKey == key {
		return ls.latest
	}
	if ls.latest = ls.byKey[key]; ls.latest == nil {
		l := &lane{laneKey: key, maxSlots: firstSlots, looked: now()}
		l.queue, ls.latest, ls.byKey[key] = l.firstOp[:0], l, l
		ls.count[key.class]++
	}
	return ls.latest
}

func (ls *lanes) closeLocked(l *lane) {
	delete(ls.byKey, l.laneKey)
	ls.count[l.class]--
	ls.latest = nil
}

func (s *Store) enqueue(key laneKey, op *Op) {
	s.lanes.mu.Lock()
	defer s.lanes.mu.Unlock()
	l := s.lanes.openLocked(key, s.Now)
	l.queue = append(l.queue, op)
	if s.lanes.gathering == 0 {
		s.dispatchLocked(l)
	} else if !l.gathered {
		l.gathered, l.looked, s.lanes.gathered = true, s.Now(), append(s.lanes.gathered, l)
	}
	op.queued = l.looked
}

// Together calls f, which must not wait for anything. The operations that it
// submits for one node go out in one request, unless another call ends meanwhile.
func (s *Store) Together(f func()) {
	s.lanes.mu.Lock()
	s.lanes.gathering++
	s.lanes.mu.Unlock()
	defer func() {
		s.lanes.mu.Lock()
		defer s.lanes.mu.Unlock()
		for _, l := range s.lanes.gathered {
			l.gathered = false
			s.dispatchLocked(l)
		}
		s.lanes.gathering, s.lanes.gathered = s.lanes.gathering-1, nil
	}()
	f()
}

// dispatchLocked sees to it that l's queue leaves: now, when it is full, when a
// flight lands, or when the latest flight has been out for long enough.
func (s *Store) dispatchLocked(l *lane) {
	if l.boarding || len(l.queue) == 0 {
		return
	}
	if l.flights > 0 {
		l.looked = s.Now()
		if wait := l.nextDepartureLocked(l.looked, s.lanes.count[l.class]) - l.looked; wait > 0 {
			if l.timer == nil {
				l.timer = time.AfterFunc(wait, func() { s.redispatch(l) })
			}
			return
		}
	}
	s.startFlightLocked(l)
}

func (s *Store) redispatch(l *lane) {
	s.lanes.mu.Lock()
	defer s.lanes.mu.Unlock()
	l.timer = nil
	s.dispatchLocked(l)
}

func (s *Store) startFlightLocked(l *lane) {
	l.flights++
	l.boarding = true
	select {
	case s.lanes.idle <- l:
	default:
		s.spawn(func() { s.work(l) })
	}
}

// work serves one lane after another. It stays a while between them because a
// new goroutine would have to grow its stack for go-redis each time.
func (s *Store) work(l *lane) {
	idle := time.NewTicker(workerIdle)
	defer idle.Stop()
	for used := false; ; {
		if l != nil {
			s.serve(l)
			l, used = nil, true
		}
		select {
		case l = <-s.lanes.idle:
		case <-s.ctx.Done():
			return
		case <-idle.C:
			if !used {
				return
			}
			used = false
		}
	}
}

func (s *Store) serve(l *lane) {
	s.lanes.mu.Lock()
	defer s.lanes.mu.Unlock()
	l.boarding = false
	for len(l.queue) > 0 && !l.boarding && !l.gathered {
		sent := s.Now()
		moved := s.takeMovedLocked(l, sent)
		overdue := l.takeOverdueLocked(sent)
		ops, slots := l.takeLocked()
		t := l.departLocked(sent, ops)
		s.dispatchLocked(l)
		s.lanes.mu.Unlock()
		for _, op := range moved {
			s.route(op)
		}
		for _, op := range overdue {
			s.finish(op, errBacklog)
		}
		answered := len(ops) > 0 && s.fly(t, ops)
		s.lanes.mu.Lock()
		l.looked = s.Now() // for what is queued while this worker yields
		took := l.looked - sent
		if answered {
			l.landLocked(slots, took)
		}
		if answered && took > quickAnswer && l.flights > maxFlights {
			break // the others were slow, not lost, so there is no need for this many
		}
		if len(ops) > 1 && !l.boarding {
			// Let those just answered fill the next request, and keep a new worker from taking the first few.
			l.boarding = true
			s.lanes.mu.Unlock()
			runtime.Gosched()
			s.lanes.mu.Lock()
			l.boarding = false
		}
	}
	if l.flights--; l.flights == 0 && len(l.queue) == 0 {
		s.lanes.closeLocked(l)
	} else if !l.gathered {
		s.dispatchLocked(l)
	}
}

// takeMovedLocked takes from a silent lane the operations whose slots now have another primary.
// At the pace of such a lane they would wait for seconds, and their leases would send no others.
func (s *Store) takeMovedLocked(l *lane, now Instant) (moved []*Op) {
	if s.cluster == nil || !l.silent(now) {
		return nil
	}
	l.queue = slices.DeleteFunc(l.queue, func(op *Op) bool {
		// The slot map has been loaded, so this does not wait.
		primary, err := s.cluster.MasterForKey(context.Background(), op.Key)
		if err != nil || primary == l.primary {
			return false
		}
		moved = append(moved, op)
		return true
	})
	return moved
}
