package store

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/remutex/remutex/internal/ticket"
)

// Extra is what a lease with a seat, a note, a ticket or loans adds to its operations. It is
// never changed once it has been submitted. The secrets are letters and digits.
type Extra struct {
	Seat Seat
	Note string

	// At most one of these is set: the secret with which an Acquire enters another
	// process's hold, or takes over a detached one.
	Borrows, Resumes string

	// LockOwner is set once the lease shares the lock with others: the owner id of
	// the lease that took it. For Level and Loans, see lua/borrow.lua.
	LockOwner string
	Level     int
	Loans     string

	// Detaches is the secret with which the hold can be resumed after its Release, until DetachedUntil.
	Detaches      string
	DetachedUntil Instant
}

// Seat is a lease's part in a lock that it shares with others. The zero Seat has the lock to itself.
type Seat struct {
	Kind             string // "reader" or "semaphore"
	Weight, Capacity int64  // a reader has 1 and 0
}

// maxCapacity keeps the sums of weights exact in Lua. Cutting both weight and capacity down
// to it may make a caller wait, but never admits one that does not fit.
const maxCapacity = 1 << 52

// Joined is what an Acquire with a ticket has found.
type Joined struct {
	// For a borrower. Limit is the end of the lender's maximum hold, or zero.
	LockOwner string
	Level     int
	Limit     Instant
	// For one that resumes.
	Note string
}

// ticketAction returns the function of lua/borrow.lua or lua/resume.lua that op runs, if any.
func (op *Op) ticketAction() string {
	switch e := op.Extra; {
	case e == nil:
	case op.Kind == Acquire && e.Borrows != "":
		return "borrow"
	case op.Kind == Acquire && e.Resumes != "":
		return "resume"
	case op.Kind == Renew && e.LockOwner != "":
		return "renewShared"
	case op.Kind == Release && (e.LockOwner != "" || e.Borrows != ""):
		return "leaveShared"
	case op.Kind == Release && e.Resumes != "" && op.Record.Confirmed == 0:
		return "undoResume"
	}
	return ""
}

// freesPermits reports an operation for which permits stand idle until it has run.
func (op *Op) freesPermits() bool {
	return op.Kind == Release && op.Extra != nil && op.Extra.Seat.Capacity != 0
}

var seatActions = [...]string{Acquire: "takeSeat", Renew: "renewSeat", Release: "leaveSeat"}

// script returns the one that op runs for its Extra, and the start of its ARGV[4]; or "" for the plain one.
func (op *Op) script() (Kind, string) {
	action, e := op.ticketAction(), op.Extra
	if e == nil || e.Seat.Kind == "" {
		return Ticket, action
	}
	kind, tag := SharedTicket, ticket.SeatOfSecret(e.Borrows)
	if action == "" {
		kind, action, tag = Shared, seatActions[op.Kind], none
	} else if tag == "" {
		tag = ticket.SeatOfOwner(e.LockOwner)
	}
	numbers := appendInts(make([]byte, 0, 32), min(e.Seat.Weight, maxCapacity), min(e.Seat.Capacity, maxCapacity))
	return kind, action + " " + e.Seat.Kind + " " + string(numbers) + " " + tag
}

// withExtra returns op's own argument, given what that would be without its Extra.
func (r *request) withExtra(op *Op, plain string) string {
	e := op.Extra
	if op.Kind == Renew && e.Note != "" {
		plain += "\n" + e.Note
	}
	if left := min(op.Keep, e.DetachedUntil-r.plan.Sent); op.Kind == Release && e.Detaches != "" && left > 0 {
		plain += fmt.Sprintf("\n%s %d", e.Detaches, millis(left))
	}
	switch op.ticketAction() {
	case "borrow":
		return fmt.Sprintf("%s %d %s", e.Borrows, flag(op.Queue), plain)
	case "resume":
		return e.Resumes + " " + plain
	case "renewShared":
		return fmt.Sprintf("%d %d %s %s\n%s", e.Level, millis(op.Limit), cmp.Or(e.Loans, "-"), e.LockOwner, plain)
	case "leaveShared":
		return fmt.Sprintf("%d %d %s", flag(e.Borrows != ""), r.lastFenceIfSurvived(op), plain)
	}
	if op.Kind == Release && e.Seat.Kind != "" {
		return strconv.FormatInt(r.lastFenceIfSurvived(op), 10) + " " + plain
	}
	return plain
}

// joined reads what follows the fencing tokens in the result of a borrow or a resume.
func (r *request) joined(op *Op, values reply) *Joined {
	switch op.ticketAction() {
	case "borrow":
		j := &Joined{LockOwner: values.text(2), Level: int(values.int(3))}
		if left := values.millis(4); left >= 0 {
			j.Limit = r.plan.Sent + left
		}
		return j
	case "resume":
		return &Joined{Note: values.text(2)}
	}
	return nil
}
