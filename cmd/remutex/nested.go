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

// hold identifies a run's hold on a lock to the runs nested in it.
type hold struct {
	fence int64
	ttl   time.Duration
}

func enclosingHolds() url.Values {
	holds, _ := url.ParseQuery(os.Getenv(holdsEnv)) // what it cannot read is not inherited
	return holds
}

func (j *job) bequeath(h hold) string {
	holds := enclosingHolds()
	holds.Set(j.prefix+j.name, fmt.Sprintf("%d %d", h.fence, int64(h.ttl)))
	return holdsEnv + "=" + holds.Encode()
}

// inherit returns an enclosing run's hold on the lock, and a context that ends
// with it. The context is nil unless Redis confirms that hold.
func (j *job) inherit(ctx context.Context) (hold, context.Context) {
	var h hold
	if _, err := fmt.Sscanf(enclosingHolds().Get(j.prefix+j.name), "%d %d", &h.fence, &h.ttl); err != nil {
		return h, nil
	}
	until, err := j.confirm(ctx, h, time.Now().Add(reachTimeout))
	if err != nil || time.Until(until) <= 0 {
		return h, nil
	}
	// The enclosing run stops us on a loss, unless it has exited or been killed.
	held, end := context.WithCancelCause(ctx)
	go func() {
		defer end(remutex.ErrLost)
		for time.Until(until) > 0 {
			time.Sleep(min(h.ttl/noticeShare, time.Second, time.Until(until)/2))
			if later, err := j.confirm(ctx, h, until); err == nil {
				until = later
			} else if !errors.Is(err, remutex.ErrUnavailable) {
				return
			}
		}
	}()
	return h, held
}

// confirm returns until when h can be relied on, with time left to end the command.
func (j *job) confirm(ctx context.Context, h hold, deadline time.Time) (time.Time, error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	asked := time.Now()
	lock, err := j.locks.Inspect(ctx, j.name)
	if err == nil && (lock.Fence != h.fence || lock.Count == 0 || lock.Revoked) {
		err = remutex.ErrNotHeld
	}
	return asked.Add(lock.LeaseLeft - h.ttl/noticeShare - h.ttl/50), err
}
