package faulttest

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

func TestAStallOfTwelveSeconds(t *testing.T) {
	each(t, map[string]redistest.Layout{"alone": alone, "Sentinel": watched}, func(t *testing.T, layout redistest.Layout) {
		r := start(t, layout)
		h, other := r.process().hold("n"), r.process()
		other.visit("free")
		waiter := h.rival(r.process())
		if *withSlow {
			h.lasts(9500 * time.Millisecond) // the worst moment is just before a renewal
		}
		r.stall(r.Servers[0], 12*time.Second)
		r.within(0, func() { other.visit("free") })
		h.lasts(time.Second)
		h.keptAndUnlocked()
		r.within(time.Second, func() { waiter.enters().keptAndUnlocked() })
	})
}

func TestAStallOfSixSecondsJustAfterAHandOver(t *testing.T) {
	r := start(t, alone)
	first := r.process().hold("n")
	waiter := first.rival(r.process())
	first.awaitLine(1)
	go func() { _ = first.mu.UnlockContext(ctx) }()
	h := waiter.enters()
	r.ok(r.Servers[0].Admin.ClientPause(ctx, 6*time.Second).Err())
	h.lasts(7 * time.Second)
	h.keptAndUnlocked()
}

func TestAStallOfThreeSecondsWhileAReplicaIsSick(t *testing.T) {
	type moment struct {
		layout redistest.Layout
		after  time.Duration // which decides how old the latest renewal and the latest hello are
	}
	each(t, map[string]moment{
		"a pair":          {pair, 750 * time.Millisecond},
		"Sentinel":        {watched, 750 * time.Millisecond},
		"Sentinel, later": {watched, 1550 * time.Millisecond},
		"Sentinel, last":  {watched, 2350 * time.Millisecond},
	}, func(t *testing.T, m moment) {
		r := start(t, m.layout)
		p := r.process()
		p.visit("n")
		r.ok(r.Servers[1].Freeze())
		h := p.hold("n") // which has never had more than a short lease
		h.lasts(m.after)
		r.stall(r.Servers[0], 3*time.Second)
		h.lasts(7 * time.Second)
		h.keptAndUnlocked()
	})
}

func TestPooledConnectionsDieSilently(t *testing.T) {
	r := start(t, alone)
	p := r.process(remutex.WithTTL(10 * time.Second))
	h, brief := p.hold("n"), p.hold("brief", remutex.WithTTL(3*time.Second))
	defer brief.keptAndUnlocked()
	var blocked sync.WaitGroup
	for range 30 { // more than both of go-redis's pools hold
		blocked.Go(func() {
			_, _ = p.rdb.Pipelined(ctx, func(pipe redis.Pipeliner) error { return pipe.BLPop(ctx, time.Second, "none").Err() })
		})
	}
	blocked.Wait()
	stranded := r.Network.Strand(p.machine)
	r.that(stranded >= 10, "only %d connections died", stranded)
	h.lasts(9 * time.Second)
	r.within(2*time.Second, func() { p.visit("other") })
	h.lasts(5500 * time.Millisecond) // requests still hang, but they hold up no later one
	got, err := p.try("other")
	r.that(got, "got %v", err)
	h.keptAndUnlocked()
}

func TestATryOnAFrozenServer(t *testing.T) {
	r := start(t, alone)
	p := r.process()
	p.visit("n")
	r.ok(r.Servers[0].Freeze())
	r.within(5*time.Second, func() {
		_, err := p.try("n")
		r.that(errors.Is(err, remutex.ErrUnavailable), "got %v", err)
	})
	r.ok(r.Servers[0].Thaw())
	r.within(time.Second, func() { r.process().visit("n") }) // the try that ran late has been undone
}

func TestWaitersThatDie(t *testing.T) {
	type fate struct {
		end   func(*redistest.Network, []*redistest.Machine)
		limit time.Duration
	}
	each(t, map[string]fate{
		"killed": {func(n *redistest.Network, machines []*redistest.Machine) {
			for _, m := range machines {
				n.Kill(m)
			}
		}, time.Second},
		"cut off": {func(n *redistest.Network, machines []*redistest.Machine) { n.Cut(machines...) }, 10 * time.Second},
	}, func(t *testing.T, f fate) {
		r := start(t, alone)
		h := r.process().hold("n")
		var doomed []*redistest.Machine
		for range 10 {
			p := r.process()
			h.rival(p)
			doomed = append(doomed, p.machine)
		}
		h.awaitLine(10)
		live := h.rival(r.process())
		h.awaitLine(11)
		f.end(r.Network, doomed)
		if f.limit == time.Second {
			r.eventually("the server to notice", func() bool { return len(r.Servers[0].Admin.PubSubChannels(ctx, "*").Val()) == 1 })
		}
		r.within(f.limit, func() {
			h.keptAndUnlocked()
			live.enters()
		})
	})
}

// With a short timeout a client dials again and again, which fills the backlog of a frozen server.
func TestAStallThatFillsTheServersBacklog(t *testing.T) {
	r := start(t, alone, "--tcp-backlog", "8")
	p := r.prompt()
	h := p.hold("n")
	r.ok(r.Servers[0].Freeze())
	entered := make(chan error)
	go func() {
		_, err := p.lock(ctx, "free")
		entered <- err
	}()
	h.lasts(11 * time.Second)
	r.ok(r.Servers[0].Thaw())
	r.within(time.Second, func() { r.ok(<-entered) })
	h.keptAndUnlocked()
}
