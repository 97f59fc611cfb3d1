package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/remutex/remutex/internal/redistest"
)

type eventKind string

const (
	readyEvent eventKind = "ready"
	enterEvent eventKind = "enter"
	exitEvent  eventKind = "exit" // before the unlock, or on being told of a loss
	writeEvent eventKind = "write"
	lossEvent  eventKind = "loss"
	faultEvent eventKind = "fault"
	haltEvent  eventKind = "halt"  // the worker was frozen or killed
	waitEvent  eventKind = "wait"  // for a free lock
	delayEvent eventKind = "delay" // the reason for a long one

	// Offers of a ticket.
	exportEvent eventKind = "export"
	detachEvent eventKind = "detach"

	// From From to At, a fault accounts for the waits or losses of a slot, or of all.
	mayWaitEvent eventKind = "may wait"
	mayLoseEvent eventKind = "may lose"
	// Likewise for a ticket that comes back.
	mayForgetEvent eventKind = "may forget"
)

type event struct {
	Kind    eventKind
	At      int64
	From    int64  `json:",omitempty"` // when the lock was asked for, or the halt begun
	Worker  int    `json:",omitempty"`
	Slot    int    `json:",omitempty"`
	Lock    string `json:",omitempty"`
	Fence   int64  `json:",omitempty"`
	Refused bool   `json:",omitempty"`
	Fault   string `json:",omitempty"`
	// Loan names a borrower: its lender's Loan, then a word of its own and a slash.
	Loan    string `json:",omitempty"`
	Resumes int64  `json:",omitempty"` // the token of the detached hold
	Ticket  string `json:",omitempty"`

	Side   side  `json:",omitempty"`
	Weight int64 `json:",omitempty"` // how many permits
	// Seat tells apart readers or permits, which may have the same token. A borrower has its lender's.
	Seat  string `json:",omitempty"`
	Owner string `json:",omitempty"` // of a Hold that is exported
	Via   string `json:",omitempty"` // a way to enter that is counted on its own
}

// now is a clock that all processes of this machine share.
func now() int64 { return time.Now().UnixNano() }

// history records a round. It is also the store that the holders write to.
type history struct {
	mu       sync.Mutex
	events   []event
	excuses  []event          // those of them that account for costs
	greatest map[string]int64 // the store's token for each lock
	gullible bool             // the store does not check tokens
}

func (h *history) add(e event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if e.Kind == writeEvent {
		e.At, e.Refused = now(), e.Fence < h.greatest[e.Lock] && !h.gullible
		h.greatest[e.Lock] = max(h.greatest[e.Lock], e.Fence)
	}
	if e.Kind == mayWaitEvent || e.Kind == mayLoseEvent || e.Kind == mayForgetEvent {
		h.excuses = append(h.excuses, e)
	}
	h.events = append(h.events, e)
}

// await returns the first event that matches, once there is one.
func (h *history) await(what string, matches func(event) bool) (found event, err error) {
	err = redistest.Await(what, func() bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		i := slices.IndexFunc(h.events, matches)
		if i >= 0 {
			found = h.events[i]
		}
		return i >= 0
	})
	return found, err
}

// awaitFreeLock waits until workers have got ten more, which on a Cluster are on
// all nodes. If they never do, the check of waits says so.
func (h *history) awaitFreeLock() {
	since := now()
	_ = redistest.Await("a free lock", func() bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		got := 0
		for i := len(h.events) - 1; i >= 0 && (h.events[i].At > since || h.events[i].Kind != waitEvent); i-- {
			if h.events[i].Kind == waitEvent {
				got++
			}
		}
		return got >= 10
	})
}

func (h *history) latestHolder(lock string) (slot int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, e := range slices.Backward(h.events) {
		if e.Kind == enterEvent && e.Lock == lock {
			return e.Slot
		}
	}
	return 0
}

func (h *history) counts() map[string]int {
	counts := map[string]int{}
	for _, e := range h.events {
		switch {
		case e.Kind == faultEvent:
			counts["faults"]++
			counts["faults: "+e.Fault]++
		case e.Kind == enterEvent && e.Loan != "":
			counts["borrowers"]++
			if e.Side != writing {
				counts["borrowers: "+string(e.Side)]++
			}
			if e.Lock == slowLock {
				counts["borrowers of the slow lock"]++
			}
		case e.Kind == enterEvent && e.Resumes != 0:
			counts["holds"]++
			counts["resumes"]++
		case e.Kind == enterEvent:
			counts["holds"]++
			if e.Side != writing {
				counts["holds: "+string(e.Side)]++
			}
			if e.Via != "" {
				counts["holds: through "+e.Via]++
			}
		case e.Kind == lossEvent:
			counts["losses"]++
		case e.Kind == waitEvent:
			counts["waits for a free lock"]++
		case e.Kind == readyEvent:
			counts["processes"]++
		case e.Kind == haltEvent && e.Fault != "":
			counts["holders "+e.Fault]++
		case e.Refused:
			counts["late writes refused"]++
		}
	}
	return counts
}

func (h *history) save(dir string, seed uint64) error {
	path := filepath.Join(dir, fmt.Sprintf("remutex-history-%d.json", seed))
	encoded, err := json.MarshalIndent(h.events, "", "")
	if err == nil {
		err = os.WriteFile(path, encoded, 0o600)
	}
	if err == nil {
		fmt.Println("the history is in", path)
	}
	return err
}
