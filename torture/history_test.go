package main

import (
	"errors"
	"fmt"
	"slices"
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
	borrow := func(worker int, fence int64, loan string, enter, exit int64) []event {
		events := hold(worker, fence, enter, exit)
		events[0].Loan, events[1].Loan = loan, loan
		return events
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

		"borrowers in turn":                 {[][]event{hold(1, 1, 10, 90), borrow(2, 1, "a/", 20, 30), borrow(2, 1, "b/", 40, 50)}, nil},
		"borrowers at once":                 {[][]event{hold(1, 1, 10, 90), borrow(2, 1, "a/", 20, 45), borrow(3, 1, "b/", 40, 50)}, errTwoBorrowers},
		"a frozen borrower":                 {[][]event{hold(1, 1, 10, 90), borrow(2, 1, "a/", 20, 45), halt(2, 30), borrow(3, 1, "b/", 40, 50)}, nil},
		"lent onward":                       {[][]event{hold(1, 1, 10, 90), borrow(2, 1, "a/", 20, 45), borrow(3, 1, "a/b/", 40, 50)}, nil},
		"beside a borrower's borrower":      {[][]event{hold(1, 1, 10, 90), borrow(2, 1, "a/", 20, 35), borrow(3, 1, "a/b/", 30, 60), borrow(4, 1, "c/", 40, 50)}, errTwoBorrowers},
		"a borrower outlasts its lender":    {[][]event{hold(1, 1, 10, 30), borrow(2, 1, "a/", 20, 40), hold(3, 2, 50, 60)}, nil},
		"a borrower that is slow to say so": {[][]event{hold(1, 1, 10, 20), borrow(2, 1, "a/", 30, 40)}, nil},
		"overtaken when its lender left":    {[][]event{hold(1, 1, 10, 30), borrow(2, 1, "a/", 20, 55), hold(3, 2, 50, 60)}, errTwoHolders},
		"overtaken when its lender died":    {[][]event{hold(1, 1, 10, 0)[:1], halt(1, 30), borrow(2, 1, "a/", 20, 55), hold(3, 2, 50, 60)}, errTwoHolders},
		"a borrower in another's hold":      {[][]event{hold(1, 1, 10, 20), hold(3, 12, 30, 60), borrow(2, 1, "a/", 40, 50)}, errTwoHolders},
		"a borrower after another's hold":   {[][]event{hold(1, 1, 10, 20), hold(3, 2, 30, 40), borrow(2, 1, "a/", 50, 60)}, errStaleLoan},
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

func TestTheCheckOfReadersAndPermits(t *testing.T) {
	// Each hold has a worker of its own, whose number is the time of its entry.
	hold := func(e event, enter, exit int64) []event {
		e.Kind, e.Lock, e.Worker, e.From, e.At = enterEvent, "n", int(enter), enter-1, enter
		left := e
		left.Kind, left.At = exitEvent, exit
		return []event{e, left}
	}
	writer := func(fence, enter, exit int64) []event { return hold(event{Fence: fence}, enter, exit) }
	reader := func(fence, enter, exit int64) []event {
		return hold(event{Side: reading, Fence: fence, Seat: fmt.Sprint(enter)}, enter, exit)
	}
	permit := func(weight, fence, enter, exit int64) []event {
		return hold(event{Side: permitted, Weight: weight, Fence: fence, Seat: fmt.Sprint(enter)}, enter, exit)
	}
	borrower := func(lender []event, s side, weight, enter, exit int64) []event {
		e := lender[0]
		e.Side, e.Weight, e.Loan = s, weight, fmt.Sprint(e.Loan, enter, "/")
		return hold(e, enter, exit)
	}
	halt := func(worker int, at int64) []event {
		return []event{{Kind: haltEvent, Worker: worker, From: at, At: at + 1}}
	}
	w, r, p := writer(5, 10, 30), reader(5, 10, 30), permit(3, 5, 10, 30)
	for name, c := range map[string]struct {
		events [][]event
		want   error
	}{
		"readers together, in any order":    {[][]event{r, reader(5, 15, 40), reader(4, 20, 25), writer(6, 50, 60)}, nil},
		"a writer beside a reader":          {[][]event{r, writer(6, 20, 40)}, errWriterAmongReaders},
		"a reader beside a writer":          {[][]event{w, reader(6, 20, 40)}, errWriterAmongReaders},
		"a reader with that writer's token": {[][]event{w, reader(5, 20, 40)}, errWriterAmongReaders},
		"a writer when one reader left":     {[][]event{r, reader(5, 15, 60), writer(6, 40, 50)}, errWriterAmongReaders},
		"a frozen reader":                   {[][]event{r, halt(10, 15), writer(6, 20, 40)}, nil},
		"one of two readers is frozen":      {[][]event{r, reader(5, 12, 30), halt(10, 15), writer(6, 20, 40)}, errWriterAmongReaders},
		"a downgrade":                       {[][]event{w, reader(5, 31, 50), reader(6, 40, 60)}, nil},

		"a writer below an earlier reader": {[][]event{reader(7, 10, 30), reader(5, 20, 40), writer(6, 50, 60)}, errTokenFell},
		"a writer with a reader's token":   {[][]event{r, writer(5, 50, 60)}, errTokenFell},
		"a writer below an earlier permit": {[][]event{p, writer(4, 50, 60)}, errTokenFell},
		"a reader below an earlier writer": {[][]event{w, reader(4, 50, 60)}, errTokenFell},

		"a reader's borrowers together":     {[][]event{r, borrower(r, reading, 0, 15, 40), borrower(r, reading, 0, 20, 40)}, nil},
		"a writer beside one of them":       {[][]event{r, borrower(r, reading, 0, 20, 50), writer(6, 40, 60)}, errWriterAmongReaders},
		"one of them after a later reader":  {[][]event{r, reader(6, 15, 18), borrower(r, reading, 0, 20, 50)}, nil},
		"one of them after a later writer":  {[][]event{r, writer(6, 40, 50), borrower(r, reading, 0, 60, 70)}, errStaleLoan},
		"a writer lends its read side":      {[][]event{w, borrower(w, reading, 0, 20, 40)}, nil},
		"a writer lends both sides at once": {[][]event{w, borrower(w, writing, 0, 15, 40), borrower(w, reading, 0, 20, 40)}, errTwoBorrowers},
		"a writer's loan after a reader":    {[][]event{w, reader(6, 40, 50), borrower(w, writing, 0, 60, 70)}, errStaleLoan},
		"a writer's loan beside any reader": {[][]event{w, borrower(w, writing, 0, 20, 50), reader(6, 40, 60)}, errWriterAmongReaders},

		"permits up to the capacity": {[][]event{p, permit(1, 4, 20, 60), permit(3, 6, 40, 50)}, nil},
		"one too many":               {[][]event{p, permit(2, 6, 20, 40)}, errOverCapacity},
		"too many with one token":    {[][]event{p, permit(2, 5, 20, 40)}, errOverCapacity},
		"too many among three":       {[][]event{p, permit(1, 6, 15, 40), permit(1, 7, 20, 40)}, errOverCapacity},
		"frozen permits":             {[][]event{p, halt(10, 15), permit(2, 6, 20, 40)}, nil},
		"a writer beside permits":    {[][]event{p, writer(6, 20, 40)}, errTwoHolders},
		"a reader beside permits":    {[][]event{p, reader(6, 20, 40)}, errTwoHolders},
		"permits beside a reader":    {[][]event{r, permit(1, 6, 20, 40)}, errTwoHolders},

		"lent permits count once":          {[][]event{p, borrower(p, permitted, 3, 15, 40), permit(1, 6, 20, 40)}, nil},
		"lent permits outlast the lender":  {[][]event{p, borrower(p, permitted, 3, 15, 50), permit(2, 6, 40, 60)}, errOverCapacity},
		"more are borrowed than were lent": {[][]event{p, permit(1, 6, 15, 40), borrower(p, permitted, 4, 20, 40)}, errOverCapacity},
		"their borrowers at once":          {[][]event{p, borrower(p, permitted, 1, 15, 40), borrower(p, permitted, 1, 20, 40)}, errTwoBorrowers},
	} {
		h := history{events: slices.Concat(c.events...)}
		if err := h.check(); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestTheCheckOfResumes(t *testing.T) {
	enter := func(fence, resumes int64) event {
		return event{Kind: enterEvent, Lock: "n", Fence: fence, Resumes: resumes, From: 10*fence - 1, At: 10 * fence}
	}
	forgot := func(from, to int64) event { return event{Kind: mayForgetEvent, From: from, At: to} }
	for name, c := range map[string]struct {
		events []event
		want   error
	}{
		"each once":              {[]event{enter(1, 0), enter(2, 1), enter(3, 2)}, nil},
		"reported out of order":  {[]event{enter(1, 0), enter(3, 0), enter(2, 1)}, nil},
		"twice":                  {[]event{enter(1, 0), enter(2, 1), enter(3, 1)}, errUsedTicket},
		"after another holder":   {[]event{enter(1, 0), enter(2, 0), enter(3, 1)}, errUsedTicket},
		"with a lower token":     {[]event{enter(2, 0), enter(1, 2)}, errUsedTicket},
		"twice around a restart": {[]event{enter(1, 0), enter(2, 1), forgot(22, 25), enter(3, 1)}, nil},
		"twice after a restart":  {[]event{enter(1, 0), forgot(12, 15), enter(2, 1), enter(3, 1)}, errUsedTicket},
		"twice before a restart": {[]event{enter(1, 0), enter(2, 1), enter(3, 1), forgot(32, 35)}, errUsedTicket},
	} {
		var h history
		for _, e := range c.events {
			h.add(e)
		}
		if err := h.checkResumes(); !errors.Is(err, c.want) {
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
