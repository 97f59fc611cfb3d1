package store

import (
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// maxFlights is how many requests one lane has under way. Operations that
	// arrive meanwhile go out together in the next, with no timer.
	maxFlights = 4
	// maxFlightOps bounds one request, which is a pipeline of script calls.
	maxFlightOps = 1024
	// stallAfter is how long a full lane waits before it sends past its flights.
	stallAfter = 100 * time.Millisecond
	// workerIdle is about how long a goroutine waits for more work.
	workerIdle = time.Second
)

// laneKey says which operations can share a request. Renewals have lanes of
// their own, so that no crowd of waiters can delay them.
type laneKey struct {
	node     string
	primary  *redis.Client // nil unless the store picks the node itself
	prefix   string
	acks     int
	renewals bool
}

type lane struct {
	laneKey
	queue    []*Op
	flights  int
	boarding bool // a worker is on its way to take the queue
	departed Instant
	stall    *time.Timer
}

type lanes struct {
	mu    sync.Mutex
	byKey map[laneKey]*lane
	idle  chan *lane // received from by the workers that have nothing to do
}

func (ls *lanes) init() {
	ls.byKey = map[laneKey]*lane{}
	ls.idle = make(chan *lane)
}

func (s *Store) enqueue(key laneKey, op *Op) {
	s.lanes.mu.Lock()
	defer s.lanes.mu.Unlock()
	l := s.lanes.byKey[key]
	if l == nil {
		l = &lane{laneKey: key}
		s.lanes.byKey[key] = l
	}
	l.queue = append(l.queue, op)
	s.dispatchLocked(l)
}

// dispatchLocked sees to it that l's queue leaves: now, when a flight lands,
// or when the flights turn out to hang.
func (s *Store) dispatchLocked(l *lane) {
	if l.boarding || len(l.queue) == 0 {
		return
	}
	if l.flights >= maxFlights {
		if l.stall == nil {
			l.stall = time.AfterFunc(stallAfter, func() { s.checkStall(l) })
		}
		return
	}
	s.startFlightLocked(l)
}

func (s *Store) checkStall(l *lane) {
	s.lanes.mu.Lock()
	defer s.lanes.mu.Unlock()
	l.stall = nil
	if len(l.queue) > 0 && !l.boarding && s.Now()-l.departed >= stallAfter {
		s.startFlightLocked(l)
	}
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
	for len(l.queue) > 0 && !l.boarding {
		n := min(len(l.queue), maxFlightOps)
		ops := l.queue[:n:n]
		l.queue = l.queue[n:]
		l.departed = s.Now()
		s.dispatchLocked(l)
		s.lanes.mu.Unlock()
		s.fly(trip{laneKey: l.laneKey}, ops)
		s.lanes.mu.Lock()
	}
	if l.flights--; l.flights == 0 {
		delete(s.lanes.byKey, l.laneKey)
	}
}
