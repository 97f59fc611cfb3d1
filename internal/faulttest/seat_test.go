package faulttest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

// seats are two readers of the lock called "n", and two permits that fill the semaphore called "{remutex:n}",
// which is in the same slot. Each pair is in two processes.
type seats struct {
	*rig
	readers, permits [2]*remutex.Hold
	processes        [2]*process
	opts             []remutex.Option
}

func (p *process) semaphore() *remutex.Semaphore { return p.Semaphore("{remutex:n}", 2) }

// sit calls step before an earlier writer, before the first of each pair, and before the second.
func (r *rig) sit(step func(int), opts ...remutex.Option) *seats {
	s := &seats{rig: r, opts: opts, processes: [2]*process{r.prompt(opts...), r.prompt(opts...)}}
	s.processes[1].visit("n")
	writer := s.processes[0].hold("n")
	step(0)
	writer.keptAndUnlocked()
	for i, p := range s.processes {
		var err error
		s.readers[i], err = p.RWMutex("n").Reader().Acquire(r.patiently())
		r.ok(err)
		s.permits[i], err = p.semaphore().Acquire(r.patiently(), 1)
		r.ok(err)
		step(i + 1)
	}
	return s
}

// rivals has a new process wait to write, and for a permit. It must get neither while the given holds go on.
func (s *seats) rivals(reader, permit *remutex.Hold) (results [2]<-chan error) {
	p, held, result := s.prompt(s.opts...), permit.Context(ctx), make(chan error, 1)
	waiting := s.patiently()
	go func() {
		result <- p.semaphore().Do(waiting, 1, func(context.Context) error {
			if held.Err() == nil {
				return errors.New("the semaphore is over its capacity")
			}
			return nil
		})
	}()
	return [2]<-chan error{s.after(reader, "", s.opts...), result}
}

// outlive checks that all keep their seats through an event, and that Redis knows of each again.
func (s *seats) outlive(closure time.Duration) {
	rivals := s.rivals(s.readers[1], s.permits[0])
	time.Sleep(closure + time.Second)
	s.ok(s.readers[0].Release())
	time.Sleep(300 * time.Millisecond)
	s.ok(errors.Join(s.readers[1].Release(), s.permits[0].Release()))
	s.within(time.Second, func() { s.ok(errors.Join(<-rivals[0], <-rivals[1])) })
	s.ok(s.permits[1].Release())
}

func TestSeatsOutliveARestart(t *testing.T) {
	each(t, map[string]int{"empty": -1, "with an earlier writer": 0, "with one of each": 1}, func(t *testing.T, saveAt int) {
		r := start(t, alone)
		s := r.sit(func(step int) {
			if step == saveAt {
				r.ok(r.Servers[0].Admin.Save(ctx).Err())
			}
		}, remutex.WithTTL(4*time.Second))
		r.ok(r.Servers[0].Restart())
		s.outlive(5 * time.Second)
	})
}

func TestSeatsOutliveTheEvictionOfTheirLedger(t *testing.T) {
	r := start(t, alone, allKeys...)
	s := r.sit(func(int) {})
	r.turnOver()
	s.outlive(2 * time.Second)
}

func TestSeatsOutliveAPlannedFailover(t *testing.T) {
	slow(t)
	each(t, plannedFailovers, func(t *testing.T, layout redistest.Layout) {
		r := start(t, layout)
		s := r.sit(func(int) {})
		r.failOver(r.shard("n"))
		s.processes[0].found()
		s.outlive(promotionWait)
	})
}

func TestSeatsThatAreCutOffAreToldBeforeARivalEnters(t *testing.T) {
	r := start(t, alone)
	s := r.sit(func(int) {}, remutex.WithTTL(2*time.Second))
	rivals := s.rivals(s.readers[1], s.permits[1])
	r.Network.Kill(s.processes[1].machine)
	r.ok(s.readers[0].Release())
	r.within(2*time.Second, func() { r.ok(errors.Join(<-rivals[0], <-rivals[1])) })
	r.ok(s.permits[0].Release())
}
