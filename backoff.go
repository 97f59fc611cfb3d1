package remutex

import (
	"time"

	"github.com/cenkalti/backoff/v4"
)

// firstPause starts the default backoff. A release cuts a pause short, so this
// need not be as brief as a hold.
const firstPause = 50 * time.Millisecond

func defaultBackOff() backoff.BackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(firstPause),
		backoff.WithMultiplier(2),
		backoff.WithRandomizationFactor(0.25),
		backoff.WithMaxInterval(askEvery*4/5),
		backoff.WithMaxElapsedTime(0))
}

// pauses runs one wait's backoff policy.
type pauses struct {
	cfg     *config
	restart bool // after backoff.Stop
	policy  backoff.BackOff
	ends    instant // none between pauses
}

// next starts a pause, unless one is running, and reports false if the policy has stopped.
func (p *pauses) next(now instant) bool {
	if p.ends != 0 {
		return true // a request ahead of the policy does not use up a retry
	}
	if p.policy == nil {
		if p.cfg.backOff != nil {
			p.policy = p.cfg.backOff()
		}
		if p.policy == nil {
			p.policy = defaultBackOff()
		}
		p.policy.Reset()
	}
	pause := p.policy.NextBackOff()
	if pause == backoff.Stop {
		if !p.restart {
			return false
		}
		p.policy, pause = nil, firstPause
	}
	p.ends = now + min(max(0, pause), maxLease)
	return true
}

// over reports, once, that the pause has ended.
func (p *pauses) over(now instant) bool {
	if p.ends == 0 || p.ends > now {
		return false
	}
	p.ends = 0
	return true
}

// orSooner returns at, or the end of the pause if that comes first.
func (p *pauses) orSooner(at instant) instant {
	if p.ends != 0 {
		return min(at, p.ends)
	}
	return at
}
