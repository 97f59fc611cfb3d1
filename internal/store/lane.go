package store

import (
	"runtime"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// headway is how long a lane's next request waits for the one before it to
	// land. Operations that arrive meanwhile go out together. A near server thus
	// gets full batches, and a far one several requests at a time.
	headway = 300 * time.Microsecond
	// fullBatch operations for each request under way leave without waiting, so
	// that Redis runs one batch while this process works on another.
	fullBatch = 16
	// maxFlights is how many requests one lane has under way, unless they hang.
	maxFlights = 8
	// stallAfter is the headway of a lane that has that many.
	stallAfter = 100 * time.Millisecond
	// maxFlightOps bounds one request, which is a pipeline of script calls.
	maxFlightOps = 1024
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
	timer    *time.Timer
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

// dispatchLocked sees to it that l's queue leaves: now, when it is full, when a
// flight lands, or when the latest flight has been out for long enough.
func (s *Store) dispatchLocked(l *lane) {
	if l.boarding || len(l.queue) == 0 {
		return
	}
	if l.flights >= maxFlights || len(l.queue) < fullBatch*l.flights {
		next := l.departed + headway
		if l.flights >= maxFlights {
			next = l.departed + stallAfter
		}
		if wait := next - s.Now(); wait > 0 {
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
	for len(l.queue) > 0 && !l.boarding {
		n := min(len(l.queue), maxFlightOps)
		ops := l.queue[:n:n]
		l.queue = l.queue[n:]
		l.departed = s.Now()
		if l.timer != nil {
			l.timer.Stop()
			l.timer = nil
		}
		s.dispatchLocked(l)
		s.lanes.mu.Unlock()
		s.fly(trip{laneKey: l.laneKey}, ops)
		if len(ops) > 1 {
			runtime.Gosched() // those just answered fill the next request
		}
		s.lanes.mu.Lock()
	}
	if l.flights--; l.flights == 0 {
		delete(s.lanes.byKey, l.laneKey)
	}
}
