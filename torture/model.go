package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"
)

// This file says who may be inside a lock and with which token, and checks a history against that.

// The ways in which a history can be wrong.
var (
	errTwoHolders         = errors.New("two holders")
	errWriterAmongReaders = errors.New("a writer among readers")
	errOverCapacity       = errors.New("a semaphore over its capacity")
	errTwoBorrowers       = errors.New("two borrowers at once")
	errStaleLoan          = errors.New("a hold was borrowed after a later one")
	errTokenFell          = errors.New("a token did not rise")
	errLateWrite          = errors.New("the store took a late write")
)

// occupant is somebody inside a lock.
type occupant struct {
	hold   string // the same for a holder and all its borrowers
	loan   string
	side   side
	weight int64
}

func (e event) occupant() occupant {
	return occupant{hold: fmt.Sprint(e.Fence, "/", e.Seat), loan: e.Loan, side: e.Side, weight: e.Weight}
}

// lockState is the model of one lock and its store.
type lockState struct {
	inside []occupant // sorted, so that the order of entry makes no further states
	// The greatest tokens so far.
	greatest, ofWriter, ofWrite int64
}

// meets reports whether e enters beside somebody who matches, other than in a hold that it borrows.
func (s lockState) meets(e event, matches func(side) bool) bool {
	return e.Kind == enterEvent && slices.ContainsFunc(s.inside, func(o occupant) bool {
		return matches(o.side) && (e.Loan == "" || o.hold != e.occupant().hold)
	})
}

// weightWith counts each hold once, at the greatest weight that anybody inside it has asked for.
func (s lockState) weightWith(e event) (total int64) {
	weights := map[string]int64{e.occupant().hold: e.Weight}
	for _, o := range s.inside {
		weights[o.hold] = max(weights[o.hold], o.weight)
	}
	for _, weight := range weights {
		total += weight
	}
	return total
}

// rules are ever stricter models, so that the first to fail names the fault.
var rules = []struct {
	broken error
	allows func(lockState, event) bool
}{
	{errTwoHolders, func(s lockState, e event) bool {
		if e.Kind == exitEvent {
			return slices.Contains(s.inside, e.occupant())
		}
		return !s.meets(e, func(other side) bool {
			return other == writing && e.Side == writing || (other == permitted) != (e.Side == permitted)
		})
	}},
	{errWriterAmongReaders, func(s lockState, e event) bool {
		return !s.meets(e, func(other side) bool { return other != e.Side })
	}},
	{errOverCapacity, func(s lockState, e event) bool {
		return e.Kind != enterEvent || e.Side != permitted || s.weightWith(e) <= capacity
	}},
	{errTwoBorrowers, func(s lockState, e event) bool {
		return e.Kind != enterEvent || !slices.ContainsFunc(s.inside, func(o occupant) bool {
			return o.hold == e.occupant().hold && !strings.HasPrefix(e.Loan, o.loan) && (o.side != reading || e.Side != reading)
		})
	}},
	{errTokenFell, func(s lockState, e event) bool {
		return e.Kind != enterEvent || e.Loan != "" || e.Fence >= s.leastToken(e)
	}},
	{errStaleLoan, func(s lockState, e event) bool {
		return e.Kind != enterEvent || e.Loan == "" || e.Fence >= s.leastToken(e) && e.Fence <= s.greatest
	}},
	{errLateWrite, func(s lockState, e event) bool { return e.Kind != writeEvent || e.Refused == (e.Fence < s.ofWrite) }},
}

// leastToken is the least that e may enter with.
func (s lockState) leastToken(e event) int64 {
	switch {
	case e.Side != writing:
		return s.ofWriter // which a writer keeps when it becomes a reader
	case e.Loan != "":
		return s.greatest
	}
	return s.greatest + 1
}

// after leaves s as it is, since the checker comes back to it.
func (s lockState) after(e event) lockState {
	switch e.Kind {
	case enterEvent:
		s.inside = append(slices.Clone(s.inside), e.occupant())
		slices.SortFunc(s.inside, func(a, b occupant) int { return cmp.Or(cmp.Compare(a.hold, b.hold), cmp.Compare(a.loan, b.loan)) })
		if s.greatest = max(s.greatest, e.Fence); e.Side == writing {
			s.ofWriter = e.Fence
		}
	case exitEvent:
		i := slices.Index(s.inside, e.occupant())
		s.inside = slices.Concat(s.inside[:i], s.inside[i+1:])
	default:
		s.ofWrite = max(s.ofWrite, e.Fence)
	}
	return s
}

func model(strictness int) porcupine.Model {
	return porcupine.Model{
		Init: func() any { return lockState{} },
		Step: func(state, input, _ any) (bool, any) {
			s, e := state.(lockState), input.(event)
			for _, rule := range rules[:strictness] {
				if !rule.allows(s, e) {
					return false, s
				}
			}
			return true, s.after(e)
		},
		Equal: func(first, second any) bool {
			a, b := first.(lockState), second.(lockState)
			return slices.Equal(a.inside, b.inside) && a.greatest == b.greatest && a.ofWriter == b.ofWriter && a.ofWrite == b.ofWrite
		},
	}
}

func (h *history) check() error {
	byLock := h.operations()
	if len(byLock) == 0 {
		return errors.New("nobody ever held a lock")
	}
	for _, lock := range slices.Sorted(maps.Keys(byLock)) {
		if porcupine.CheckOperationsTimeout(model(len(rules)), byLock[lock], time.Minute) == porcupine.Ok {
			continue
		}
		for i, rule := range rules {
			if porcupine.CheckOperationsTimeout(model(i+1), byLock[lock], time.Minute) == porcupine.Illegal {
				return fmt.Errorf("lock %s: %w", lock, rule.broken)
			}
		}
		return fmt.Errorf("lock %s: the check ran out of time", lock)
	}
	return nil
}

// operations turns the events into intervals. A hold lasts at least from its
// enter to its exit, unless its process was halted after asking for it: a holder
// that is not running may be overtaken at any time from then on.
func (h *history) operations() map[string][]porcupine.Operation {
	type holdID struct {
		worker int
		lock   string
		occupant
	}
	exits, halts := map[holdID]int64{}, map[int][]event{}
	for _, e := range h.events {
		if e.Kind == exitEvent {
			exits[holdID{e.Worker, e.Lock, e.occupant()}] = e.At
		}
		if e.Kind == haltEvent {
			halts[e.Worker] = append(halts[e.Worker], e)
		}
	}
	byLock, end := map[string][]porcupine.Operation{}, now()
	add := func(e event, from, to int64) {
		byLock[e.Lock] = append(byLock[e.Lock], porcupine.Operation{Input: e, Call: from, Return: to})
	}
	for _, e := range h.events {
		if e.Kind == writeEvent {
			add(e, e.At, e.At)
		}
		if e.Kind != enterEvent {
			continue
		}
		exit, exited := exits[holdID{e.Worker, e.Lock, e.occupant()}]
		if !exited {
			exit = end
		}
		enterFrom, exitFrom := e.At, exit
		if i := slices.IndexFunc(halts[e.Worker], func(halt event) bool { return halt.At > e.From && halt.From < exit }); i >= 0 {
			enterFrom, exitFrom = e.From, halts[e.Worker][i].From
		}
		add(e, enterFrom, e.At)
		e.Kind = exitEvent
		add(e, exitFrom, exit)
	}
	return byLock
}
