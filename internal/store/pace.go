package store

import (
	"cmp"
	"time"

	"github.com/remutex/remutex/internal/server"
)

// This file decides when a lane sends its next request, and what goes in it. It does no I/O.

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
	// quickAnswer is one that shows the server to have time for more.
	quickAnswer = silentAfter / 2
	// maxDistance is the longest round trip that is not put down to load.
	maxDistance = 2 * silentAfter
)

func (l *lane) silent(now Instant) bool { return l.silentAt != 0 && now >= l.silentAt }

// nextDepartureLocked is for a lane with operations in its queue and a request under way. lanes is how many its class has.
func (l *lane) nextDepartureLocked(now Instant, lanes int) Instant {
	switch {
	case l.silent(now):
		return l.departed + min(silentHeadway*time.Duration(1+lanes/fewLanes), maxQueueTime)
	case l.flights >= maxFlights:
		return l.departed + stallAfter
	case len(l.queue) >= fullBatch*l.flights, l.flights == 1 && l.queue[len(l.queue)-1].freesPermits():
		return now
	}
	return l.departed + headway
}

// takeOverdueLocked takes the operations that have waited too long. That bounds the queue however long an outage lasts.
func (l *lane) takeOverdueLocked(now Instant) (overdue []*Op) {
	n := 0
	for n < len(l.queue) && (l.flights > maxHungFlights || now-l.queue[n].queued > maxQueueTime) {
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
