// Package alarm rings any number of alarms with one timer, and lets goroutines
// sleep on them. A timer for each lock and each wait would cost a twentieth of
// the client's time.
package alarm

import (
	"context"
	"sync"
	"time"
)

// Instant is a time on a [Clock]. Zero means none.
type Instant = time.Duration

// Ringer is told that its alarm's time has come. Ring must not block. It must call
// Stop, or it is called again at once; and Rouse, or the sleepers are left without an alarm.
type Ringer interface{ Ring() }

// Alarm rings at the earliest time that it has been Set to since it was last stopped.
// Its user guards it with a mutex.
type Alarm struct {
	clock    *Clock
	ringer   Ringer
	sleepers *sleeper

	at    Instant // zero if it is not set; written under the clock's mutex too
	place int     // its index in the clock's heap plus one; 0 if it is not in it
}

type sleeper struct {
	roused chan struct{}
	next   *sleeper
}

// NewAlarm returns one that is not set.
func (c *Clock) NewAlarm(r Ringer) Alarm { return Alarm{clock: c, ringer: r} }

// Set has the alarm ring by that time, unless it is zero. It never puts off an earlier
// one: most locks are gone before either comes, and each move takes the clock's mutex.
func (a *Alarm) Set(due Instant) {
	if due != 0 && (a.at == 0 || due < a.at) {
		a.clock.move(a, due)
	}
}

// Stop turns the alarm off.
func (a *Alarm) Stop() {
	if a.at != 0 {
		a.clock.move(a, 0)
	}
}

// Sleep gives up mu until Rouse is called, ctx ends or until comes. Like a
// [sync.Cond], it may also return for no reason.
func (a *Alarm) Sleep(ctx context.Context, mu *sync.Mutex, until Instant) {
	s := a.clock.sleepers.Get().(*sleeper)
	defer a.clock.sleepers.Put(s)
	s.next, a.sleepers = a.sleepers, s
	a.Set(until)
	mu.Unlock()
	if done := ctx.Done(); done == nil {
		<-s.roused // which is cheaper than a select
	} else {
		select {
		case <-s.roused:
		case <-done:
			mu.Lock()
			a.Rouse() // takes s off the list, if nobody has yet
			<-s.roused
			return
		}
	}
	mu.Lock()
}

// Rouse ends every Sleep.
func (a *Alarm) Rouse() {
	for a.sleepers != nil {
		s := a.sleepers
		a.sleepers, s.next = s.next, nil
		s.roused <- struct{}{}
	}
}
