package remutex

import (
	"container/heap"
	"slices"
	"sync"
	"time"
)

// watchdog wakes each lease when its time comes: to renew, to repeat a request
// that hangs or has failed, to end a sleep, or to find its deadline passed.
// Waking never blocks, so one timer serves any number of leases, and there is no
// goroutine between its calls.
type watchdog struct {
	now func() instant

	mu     sync.Mutex
	leases byAlarm
	timer  *time.Timer
	armed  instant // when the timer fires
	waking bool
}

type alarm struct {
	at    instant // written under both the lease's mutex and the watchdog's
	place int     // the lease's index in the heap plus one; 0 if it is not in it
}

// set moves l's alarm, or with 0 removes it. The timer is only ever brought
// forward: one idle call costs less than moving it at every lock and unlock.
func (w *watchdog) set(l *lease, at instant) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch l.alarm.at = at; {
	case at == 0 && l.alarm.place != 0:
		heap.Remove(&w.leases, l.alarm.place-1)
	case at == 0:
	case l.alarm.place == 0:
		heap.Push(&w.leases, l)
	default:
		heap.Fix(&w.leases, l.alarm.place-1)
	}
	w.armLocked(at)
}

// all returns every lease that is awaited, held or being released.
func (w *watchdog) all() []*lease {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.leases)
}

func (w *watchdog) armLocked(at instant) {
	if at == 0 || w.waking || w.armed != 0 && w.armed <= at {
		return
	}
	if w.armed = at; w.timer == nil {
		w.timer = time.AfterFunc(at-w.now(), w.wakeDue)
	} else {
		w.timer.Reset(at - w.now())
	}
}

func (w *watchdog) wakeDue() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waking {
		return
	}
	w.waking = true
	for len(w.leases) > 0 && w.leases[0].alarm.at <= w.now() {
		// It stays in the heap, where Close finds it; wake moves its alarm.
		l := w.leases[0]
		w.mu.Unlock()
		l.wake()
		w.mu.Lock()
	}
	w.waking, w.armed = false, 0
	if len(w.leases) > 0 {
		w.armLocked(w.leases[0].alarm.at)
	}
}

// byAlarm is a [heap.Interface] with the earliest alarm first.
type byAlarm []*lease

func (h *byAlarm) Len() int           { return len(*h) }
func (h *byAlarm) Less(i, j int) bool { return (*h)[i].alarm.at < (*h)[j].alarm.at }

func (h *byAlarm) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].alarm.place, s[j].alarm.place = i+1, j+1
}

func (h *byAlarm) Push(x any) {
	l := x.(*lease)
	*h = append(*h, l)
	l.alarm.place = len(*h)
}

func (h *byAlarm) Pop() any {
	s := *h
	l := s[len(s)-1]
	s[len(s)-1], *h = nil, s[:len(s)-1]
	l.alarm.place = 0
	return l
}
