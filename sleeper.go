package remutex

import "context"

// sleeper is a goroutine that waits for news of a lease.
type sleeper struct {
	woken chan struct{}
	until instant
	next  *sleeper
}

func newSleeper() any { return &sleeper{woken: make(chan struct{}, 1)} }

// sleepLocked gives up mu until there is news, ctx ends or until comes. Like a
// [sync.Cond], it may also return for no reason.
func (l *lease) sleepLocked(ctx context.Context, until instant) {
	s := l.client.sleepers.Get().(*sleeper)
	defer l.client.sleepers.Put(s)
	s.until, s.next, l.sleepers = until, l.sleepers, s
	l.scheduleLocked(l.due)
	if l.state == wanted && l.client.isClosed() {
		l.notifyLocked() // Close may have looked before the alarm was set
	}
	l.mu.Unlock()
	if done := ctx.Done(); done == nil {
		<-s.woken
	} else {
		select {
		case <-s.woken:
		case <-done:
			l.mu.Lock()
			l.notifyLocked()
			<-s.woken
			return
		}
	}
	l.mu.Lock()
}

func (l *lease) notifyLocked() {
	for l.sleepers != nil {
		s := l.sleepers
		l.sleepers, s.next = s.next, nil
		s.woken <- struct{}{}
	}
}
