package main

import (
	"context"
	"errors"
	"time"

	"github.com/remutex/remutex"
)

// This file is what workers do with the slow lock in a proof.

func (w *worker) squat() error {
	switch w.Side {
	case reading:
		return w.occupy(reading, 0, time.Hour)
	case permitted:
		return w.occupy(permitted, capacity-1, time.Hour)
	}
	mu, asked := w.locks.Mutex(slowLock), now()
	mu.Lock()
	defer mu.Unlock()
	held, entry := w.entered(mu, event{Lock: slowLock, From: asked})
	return w.hold(held, entry, time.Hour, func(context.Context) error {
		if !w.Lend {
			return nil
		}
		return w.export(mu.Share(held), nil, entry)
	})
}

// challenge asks for what the squatter must keep it out of.
func (w *worker) challenge() error {
	switch w.Side {
	case reading:
		return errors.Join(w.occupy(reading, 0, 0), w.occupy(writing, 0, time.Hour))
	case permitted:
		return w.occupy(permitted, 2, time.Hour)
	}
	return w.roam(0)
}

func (w *worker) occupy(s side, weight int64, length time.Duration) error {
	entry := event{Lock: slowLock, Side: s, Weight: weight, From: now()}
	h, err := w.locker(entry).Acquire(context.Background())
	if err != nil {
		return err
	}
	err = w.hold(h.Context(context.Background()), w.granted(entry, h.Fence()), length, nothing)
	return errors.Join(err, unexpected(h.Release(), remutex.ErrLost, remutex.ErrUnavailable))
}
