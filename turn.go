package remutex

import "time"

// turn is how long after its grant a lease may pass from goroutine to goroutine,
// if its fencing tokens last. Then it goes back through Redis, where other
// processes wait.
const turn = 2 * time.Millisecond

// passable reports whether the next goroutine may have this lease as it is.
func (l *lease) passable() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.passableLocked()
}

func (l *lease) passableLocked() bool {
	// A turn is over long before any deadline that beginLocked accepts.
	return l.state == held && l.view.Fence < l.view.LastFence && l.cfg.minHold == 0 &&
		l.now()-l.granted < turn && !l.client.isClosed()
}

// adopt starts the next goroutine's term on this lease, with the next token.
func (l *lease) adopt(cfg *config) (term, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.passableLocked() || !l.cfg.sameLease(cfg) {
		return term{}, false
	}
	if l.written == l.view.Seq { // or else a request is scheduled already
		l.scheduleLocked(l.granted + soon)
	}
	l.cfg = cfg
	l.view.Count = 1
	l.view.Fence++
	l.view.Seq++
	return l.termLocked(), true
}

func (l *lease) termLocked() term { return term{lease: l, cfg: l.cfg, fence: l.view.Fence} }
