package main

import (
	"errors"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestTheChecker(t *testing.T) {
	hold := func(worker int, fence, enter, exit int64) []event {
		return []event{
			{Kind: enterEvent, Worker: worker, Lock: "n", Fence: fence, From: enter - 1, At: enter},
			{Kind: exitEvent, Worker: worker, Lock: "n", Fence: fence, At: exit},
		}
	}
	halt := func(worker int, at int64) []event {
		return []event{{Kind: haltEvent, Worker: worker, From: at, At: at + 1}}
	}
	for name, c := range map[string]struct {
		events [][]event
		want   error
	}{
		"in turn":                 {[][]event{hold(1, 1, 10, 20), hold(2, 2, 30, 40)}, nil},
		"overlapping":             {[][]event{hold(1, 1, 10, 35), hold(2, 2, 30, 40)}, errTwoHolders},
		"overtaken while frozen":  {[][]event{hold(1, 1, 10, 50), halt(1, 20), hold(2, 2, 30, 40)}, nil},
		"frozen only afterwards":  {[][]event{hold(1, 1, 10, 50), halt(1, 45), hold(2, 2, 30, 40)}, errTwoHolders},
		"frozen only before":      {[][]event{halt(1, 2), hold(1, 1, 10, 50), hold(2, 2, 30, 40)}, errTwoHolders},
		"another worker's freeze": {[][]event{hold(1, 1, 10, 50), halt(3, 20), hold(2, 2, 30, 40)}, errTwoHolders},
		"a falling token":         {[][]event{hold(1, 2, 10, 20), hold(2, 1, 30, 40)}, errTokenFell},
		"a token used twice":      {[][]event{hold(1, 1, 10, 20), hold(2, 1, 30, 40)}, errTokenFell},
	} {
		var h history
		for _, events := range c.events {
			h.events = append(h.events, events...)
		}
		if err := h.check(); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestTheCheckOfCosts(t *testing.T) {
	may := func(kind eventKind, slot int, from, to int64) event {
		return event{Kind: kind, Slot: slot, From: from, At: to}
	}
	loss, wait := event{Kind: lossEvent, Slot: 1, At: 50}, event{Kind: waitEvent, Slot: 1, From: 10, At: 50}
	for name, c := range map[string]struct {
		events []event
		want   error
	}{
		"a loss in a fault":               {[]event{loss, may(mayLoseEvent, 1, 40, 60)}, nil},
		"a loss after it":                 {[]event{loss, may(mayLoseEvent, 1, 20, 40)}, errNeedlessLoss},
		"a loss in another's":             {[]event{loss, may(mayLoseEvent, 2, 40, 60)}, errNeedlessLoss},
		"a loss where only waits may":     {[]event{loss, may(mayWaitEvent, 0, 40, 60)}, errNeedlessLoss},
		"a wait through two faults":       {[]event{wait, may(mayWaitEvent, 1, 30, 48), may(mayWaitEvent, 0, 0, 30)}, nil},
		"a wait past faults that overlap": {[]event{wait, may(mayWaitEvent, 0, 0, 35), may(mayWaitEvent, 0, 10, 35)}, errLongWait},
	} {
		var h history
		for _, e := range c.events {
			h.add(e)
		}
		if err := h.checkCosts(5); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
