package main

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/term"

	"github.com/remutex/remutex"
	model "github.com/remutex/remutex/internal/server"
)

// This file waits for the lock, as -n and -w say.

// answerTime is the least that a request gets, however little is left of -w.
const answerTime = time.Second

// lock is a mutex, the read side of one, or a permit of a semaphore.
type lock interface {
	Acquire(context.Context) (*remutex.Hold, error)
	TryAcquire(context.Context) (*remutex.Hold, error)
}

type permit struct{ of *remutex.Semaphore }

func (p permit) Acquire(ctx context.Context) (*remutex.Hold, error) { return p.of.Acquire(ctx, 1) }
func (p permit) TryAcquire(ctx context.Context) (*remutex.Hold, error) {
	return p.of.TryAcquire(ctx, 1)
}

func (j *job) lock() lock {
	switch {
	case j.limit > 0:
		return permit{j.locks.Semaphore(j.name, j.limit)}
	case j.shared:
		return j.locks.RWMutex(j.name).Reader()
	}
	return j.locks.Mutex(j.name)
}

// enter takes the lock and lends it to nested runs, unless a signal comes first.
func (j *job) enter() (hold *remutex.Hold, err error) {
	ctx, cancel := context.WithCancel(j.enclosingHolds())
	defer cancel()
	start, done := time.Now(), make(chan struct{})
	go func() {
		defer close(done)
		if hold, err = j.acquire(ctx, start); err != nil {
			return
		}
		lending, cancel := j.bounded(ctx, start, answerTime)
		defer cancel()
		if err = j.lend(lending, hold); err != nil {
			err = failed(err)
		}
	}()
	select {
	case <-done:
	case sig := <-j.signals:
		cancel()
		<-done
		err = killedBy(sig.(syscall.Signal))
	}
	if err != nil {
		_ = hold.Release() // if there is one; or else it expires
		return nil, err
	}
	j.report("getting lock took %.6f seconds", time.Since(start).Seconds())
	return hold, nil
}

// bounded returns a context that ends when the wait is over, but lasts for least.
func (j *job) bounded(ctx context.Context, start time.Time, least time.Duration) (context.Context, context.CancelFunc) {
	switch {
	case j.nonblock:
		return context.WithTimeout(ctx, reachTimeout)
	case j.wait > 0:
		return context.WithTimeout(ctx, max(least, j.wait-time.Since(start)))
	}
	return context.WithCancel(ctx)
}

func (j *job) acquire(ctx context.Context, start time.Time) (*remutex.Hold, error) {
	lock, first := j.lock(), ctx
	if !j.nonblock { // a try ends by itself, but waits out a failover, which a cron job wants
		reach := reachTimeout
		if j.wait > 0 {
			reach = min(reach, max(j.wait, answerTime))
		}
		var cancel context.CancelFunc
		first, cancel = context.WithTimeout(ctx, reach)
		defer cancel()
	}
	hold, err := lock.TryAcquire(first)
	busy := errors.Is(err, remutex.ErrBusy)
	switch {
	case err == nil:
		return hold, nil
	case busy && j.nonblock:
		return nil, j.busy("failed to get lock")
	case busy:
		j.sayWhoHolds(ctx)
	case j.nonblock, !errors.Is(err, remutex.ErrUnavailable), j.wait > 0 && time.Since(start) >= j.wait:
		return nil, failed(err)
	case j.wait == 0 && !j.answers(first, err):
		return nil, failed(err) // or a mistyped address would be waited for, for ever
	}

	waiting, cancel := j.bounded(ctx, start, 0)
	defer cancel()
	switch hold, err := lock.Acquire(waiting); {
	case err == nil:
		return hold, nil
	case errors.Is(err, remutex.ErrBusy), busy && waiting.Err() != nil && j.wait < answerTime:
		// A short wait may end before the second answer; the first said busy.
		return nil, j.busy("timeout while waiting to get lock")
	default:
		return nil, failed(err)
	}
}

// answers reports whether there is a server behind the trouble that a try has met.
func (j *job) answers(ctx context.Context, trouble error) bool {
	_, closed := errors.AsType[model.Closure](trouble)
	if _, replied := errors.AsType[redis.Error](trouble); closed || replied {
		return true
	}
	_, err := j.locks.Inspect(ctx, j.name)
	return !errors.Is(err, remutex.ErrUnavailable)
}

func (j *job) sayWhoHolds(ctx context.Context) {
	if !j.verbose && !term.IsTerminal(int(os.Stderr.Fd())) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	if holder, err := j.locks.Inspect(ctx, j.name); err == nil {
		j.say("waiting for %s, held by %s for %v", printable(j.name), holderOf(holder), age(holder))
	}
}

// busy is the exit for a lock that another holds. why is in flock's words.
func (j *job) busy(why string) exit {
	if j.verbose {
		return exit{status: j.busyStatus, err: errors.New(why)}
	}
	return exit{status: j.busyStatus}
}
