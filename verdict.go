package remutex

import (
	"errors"
	"sync"
	"time"
)

// silence is how long a request may be out before Redis counts as unavailable.
const silence = 250 * time.Millisecond

// verdict is why a lock cannot be had at the moment, as far as its contenders
// know. It lets the goroutines queued behind them tell busy from unavailable.
type verdict struct {
	mu    sync.Mutex
	err   error
	asked instant // the oldest request since the latest answer
}

func (v *verdict) ask(now instant) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.asked == 0 {
		v.asked = now
	}
}

func (v *verdict) answer(err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.err, v.asked = err, 0
}

// at returns ErrBusy or an ErrUnavailable, or ifUnanswered before the first answer.
func (v *verdict) at(now instant, ifUnanswered error) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case errors.Is(v.err, ErrUnavailable):
		return v.err
	case v.asked != 0 && now-v.asked > silence:
		return errNoAnswer
	case errors.Is(v.err, ErrBusy):
		return ErrBusy
	}
	return ifUnanswered
}
