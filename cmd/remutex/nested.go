package main

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"time"

	"github.com/remutex/remutex"
)

// holdsEnv lists the locks of all enclosing runs, by key, as a URL query.
const holdsEnv = "REMUTEX_HOLDS"

var errOvertaken = fmt.Errorf("%w: the enclosing run's hold has ended", remutex.ErrLost)

// hold identifies a run's hold on a lock to the runs nested in it.
type hold struct {
	fence    int64
	ttl      time.Duration
	register string
}

// register is a file on which each nested run has a shared lock, so that the
// holder can wait for those that its command leaves in the background.
type register struct {
	file *os.File // nil if there is no temporary folder
	path string
}

func newRegister() *register {
	file, err := os.CreateTemp("", "remutex-run-")
	if err != nil {
		return &register{}
	}
	return &register{file, file.Name()}
}

// emptied returns a channel that is closed when no nested run is left. No other
// can enter from then on.
func (r *register) emptied() <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		if r != nil && r.file != nil {
			_ = lockFile(r.file, true) // without it they notice the release by themselves
		}
	}()
	return done
}

func (r *register) remove() {
	if r.file != nil {
		_ = os.Remove(r.path)
	}
}

func enclosingHolds() url.Values {
	holds, _ := url.ParseQuery(os.Getenv(holdsEnv)) // what it cannot read is not inherited
	return holds
}

func (j *job) bequeath(h hold) string {
	holds := enclosingHolds()
	holds.Set(j.prefix+j.name, fmt.Sprintf("%d %d %q", h.fence, int64(h.ttl), h.register))
	return holdsEnv + "=" + holds.Encode()
}

// inherit returns an enclosing run's hold on the lock, and a context that ends
// with it. The context is nil unless Redis confirms that hold.
func (j *job) inherit(ctx context.Context) (hold, context.Context) {
	var h hold
	if _, err := fmt.Sscanf(enclosingHolds().Get(j.prefix+j.name), "%d %d %q", &h.fence, &h.ttl, &h.register); err != nil {
		return h, nil
	}
	if file, err := os.Open(h.register); err == nil && lockFile(file, false) == nil {
		j.registered = file // and stays open until the exit
	}
	// A hash that Redis forgot comes back with the holder's next renewal.
	until, err := j.confirm(ctx, h, time.Now().Add(reachTimeout))
	for limit := time.Now().Add(h.ttl / 2); errors.Is(err, remutex.ErrNotHeld) && time.Until(limit) > 0 && len(j.signals) == 0; {
		time.Sleep(50 * time.Millisecond)
		until, err = j.confirm(ctx, h, time.Now().Add(reachTimeout))
	}
	if err != nil || time.Until(until) <= 0 {
		_ = j.registered.Close() // or the holder would wait for this run, and this run for it
		return h, nil
	}
	// The enclosing run stops us on a loss, unless it has been killed.
	held, end := context.WithCancelCause(ctx)
	go func() {
		defer end(remutex.ErrLost)
		for time.Until(until) > 0 {
			time.Sleep(min(h.ttl/noticeShare, 200*time.Millisecond, time.Until(until)/2))
			if later, err := j.confirm(ctx, h, until); err == nil {
				until = later
			} else if errors.Is(err, remutex.ErrLost) {
				end(err)
				return
			}
		}
	}()
	return h, held
}

// confirm returns until when h can be relied on, with time left to end the
// command. ErrLost means that h is over; any other error, that nobody knows.
func (j *job) confirm(ctx context.Context, h hold, deadline time.Time) (time.Time, error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	asked := time.Now()
	lock, err := j.locks.Inspect(ctx, j.name)
	switch {
	case errors.Is(err, remutex.ErrNotHeld) && j.registered == nil, err == nil && (lock.Fence != h.fence || lock.Count == 0):
		err = errOvertaken
	case err == nil && lock.Revoked:
		err = remutex.ErrLost
	}
	return asked.Add(lock.LeaseLeft - h.ttl/noticeShare - h.ttl/50), err
}
