package store

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/server"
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
	// A lane that has had no answer for silentAfter may be using dead connections.
	// It then sends a request each silentHeadway, every other one on a new
	// connection, and has up to maxHungFlights under way.
	silentAfter    = 400 * time.Millisecond
	silentHeadway  = 250 * time.Millisecond
	maxHungFlights = 64
	// Each prefix has its own lanes, and behind a proxy or a wrapper each slot does. Thousands
	// of them would bury a server that is merely slow, so past fewLanes they share that pace.
	fewLanes = 16
	// maxQueueTime is how long an operation may wait in its lane. Its sender may have given up.
	maxQueueTime = 5 * time.Second
	// maxFlightOps bounds one request, which is a pipeline of script calls.
	maxFlightOps = 1024
	// Each slot in a request takes a call of its own, so a request for many can keep a busy
	// server from answering for seconds. It would look lost, and its copies would bury the
	// server. So a lane allows a request firstSlots, and then more or fewer as answers come.
	firstSlots, fewestSlots = 32, 4
	quickAnswer             = silentAfter / 2
	// maxDistance is the longest round trip that is not put down to load.
	maxDistance = 2 * silentAfter
	// workerIdle is about how long a goroutine waits for more work.
	workerIdle = time.Second
)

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

func (l *lane) silent(now Instant) bool { return l.silentAt != 0 && now >= l.silentAt }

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
func (ls *lanes) openLocked(key laneKey) *lane {
	if ls.latest != nil && ls.latest.laneKey == key {
		return ls.latest
	}
	if ls.latest = ls.byKey[key]; ls.latest == nil {
		l := &lane{laneKey: key, maxSlots: firstSlots}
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
	l := s.lanes.openLocked(key)
	l.queue = append(l.queue, op)
	if s.lanes.gathering == 0 {
		s.dispatchLocked(l)
	} else if !l.gathered {
		l.gathered, s.lanes.gathered = true, append(s.lanes.gathered, l)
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
		now, next := s.Now(), l.departed
		switch l.looked = now; {
		case l.silent(now):
			next += min(silentHeadway*time.Duration(1+s.lanes.count[l.class]/fewLanes), maxQueueTime)
		case l.flights >= maxFlights:
			next += stallAfter
		case l.flights == 1 && l.queue[len(l.queue)-1].freesPermits():
		case len(l.queue) < fullBatch*l.flights:
			next += headway
		}
		if next > now {
			if l.timer == nil {
				l.timer = time.AfterFunc(next-now, func() { s.redispatch(l) })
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

// takeOverdueLocked takes the operations that have waited too long. That bounds the queue however long an outage lasts.
func (l *lane) takeOverdueLocked(now Instant) (overdue []*Op) {
	n := 0
	for n < len(l.queue) && (l.flights > maxHungFlights || l.queue[n].queued != 0 && now-l.queue[n].queued > maxQueueTime) {
		n++
	}
	overdue, l.queue = l.queue[:n], l.queue[n:]
	return overdue
}

// takeLocked takes the next request's operations, and says how many slots they have at most.
func (l *lane) takeLocked() (ops []*Op, slots int) {
	n := 0
	for ; n < min(len(l.queue), maxFlightOps); n++ {
		if n == 0 || l.queue[n].slot != l.queue[n-1].slot {
			if slots == l.maxSlots {
				break
			}
			slots++
		}
	}
	ops, l.queue = l.queue[:n:n], l.queue[n:]
	return ops, slots
}

// landLocked follows the answer to a request for so many slots.
func (l *lane) landLocked(slots int, took time.Duration) {
	// An answer that takes as long as the fastest did tells of distance, which sending less does not shorten.
	distant := took < maxDistance && (took-l.fastest).Abs() < l.fastest/8
	l.fastest = min(took, cmp.Or(l.fastest, took))
	switch l.silentAt = 0; {
	case took <= quickAnswer || distant:
		l.maxSlots = max(l.maxSlots, 2*slots)
	case took > silentAfter:
		l.maxSlots = max(fewestSlots, min(l.maxSlots, slots/2))
	}
}

// departLocked returns the way in which ops are to be sent now.
func (l *lane) departLocked(now Instant, ops []*Op) sendMode {
	l.fresh, l.departed = l.silent(now) && !l.fresh, now
	if l.silentAt == 0 {
		if l.silentAt = now + silentAfter; l.class == probes {
			l.silentAt += server.AckTimeout
		}
	}
	if l.timer != nil {
		l.timer.Stop()
		l.timer = nil
	}
	t := sendMode{laneKey: l.laneKey, fresh: l.fresh}
	for _, op := range ops {
		op.leave()
		t.fresh, t.survey = t.fresh || op.fresh, t.survey || op.survey
	}
	return t
}
