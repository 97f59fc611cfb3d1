package remutex

import (
	"container/heap"
	"sync"
	"time"
)

// watchdog wakes each lease when it is due: to renew, to repeat a request that
// hangs or has failed, or to find that its deadline has come. Waking never
// blocks, so one timer serves any number of leases, and there is no goroutine
// between its calls.
type watchdog struct {
	mu     sync.Mutex
	leases byAlarm
	timer  *time.Timer
	armed  time.Time // when the timer fires; zero if it will not
	waking bool
}

type alarm struct {
	at    time.Time
	place int // the lease's index in the heap plus one; 0 if it is not in it
}

func (w *watchdog) set(l *lease, at time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l.alarm.at = at; l.alarm.place == 0 {
		heap.Push(&w.leases, l)
	} else {
		heap.Fix(&w.leases, l.alarm.place-1)
	}
	w.armLocked(at)
}

// forget leaves the timer running: one idle call costs less than moving it at
// every lock and unlock.
func (w *watchdog) forget(l *lease) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l.alarm.place != 0 {
		heap.Remove(&w.leases, l.alarm.place-1)
	}
}

// all returns every lease that is held or being released.
func (w *watchdog) all() []*lease {
	w.mu.Lock()
	defer w.mu.Unlock()
	return append([]*lease(nil), w.leases...)
}

func (w *watchdog) armLocked(at time.Time) {
	if w.waking || !w.armed.IsZero() && !at.Before(w.armed) {
		return
	}
	if w.armed = at; w.timer == nil {
		w.timer = time.AfterFunc(time.Until(at), w.wakeDue)
	} else {
		w.timer.Reset(time.Until(at))
	}
}

func (w *watchdog) wakeDue() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waking {
		return
	}
	w.waking = true
	for len(w.leases) > 0 && time.Until(w.leases[0].alarm.at) <= 0 {
		// It stays in the heap, where Close finds it: wake moves or removes it.
		l := w.leases[0]
		w.mu.Unlock()
		l.wake()
		w.mu.Lock()
	}
	w.waking, w.armed = false, time.Time{}
	if len(w.leases) > 0 {
		w.armLocked(w.leases[0].alarm.at)
	}
}

// byAlarm is a [heap.Interface] with the earliest alarm first.
type byAlarm []*lease

func (h *byAlarm) Len() int           { return len(*h) }
func (h *byAlarm) Less(i, j int) bool { return (*h)[i].alarm.at.Before((*h)[j].alarm.at) }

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
