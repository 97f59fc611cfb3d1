package remutex

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/remutex/remutex/internal/redistest"
)

func onPair(t *testing.T, test func(w *world, replica *redistest.Server)) {
	t.Parallel()
	pair := redistest.Run(t, redistest.StartPair)
	test(worldOf(t, pair.Servers[0]), pair.Servers[1])
}

// unacknowledged checks that, with WithReplicaAcks(1), nothing counts while replica is frozen.
func (w *world) unacknowledged(p process, name string, replica *redistest.Server) {
	w.Helper()
	mu := p.Mutex(name, WithReplicaAcks(1))
	w.free(mu)
	w.ok(replica.Freeze())
	w.is(try(ctx, mu), ErrUnavailable)
	w.ok(replica.Thaw())
	w.ok(<-visit(w.patiently(), mu, nil))
}

func TestWithReplicaAcksAGrantCountsOnlyOnceTheyHaveIt(t *testing.T) {
	onPair(t, func(w *world, replica *redistest.Server) {
		p := w.process(WithReplicaAcks(1))
		w.unacknowledged(p, "n", replica)
		w.is(try(ctx, p.Mutex("two", WithReplicaAcks(2))), ErrUnavailable)

		// Nor do a renewal and a hand-over.
		mu, renewed := p.Mutex("n"), p.Mutex("renewed", WithTTL(shortTTL))
		mu.Lock()
		renewed.Lock()
		var thawed atomic.Bool
		waiter := visit(w.patiently(), w.process(WithReplicaAcks(1)).Mutex("n"), func(context.Context) {
			if !thawed.Load() {
				w.Error("a hand-over counted that no replica has")
			}
		})
		w.awaitSubscribers(1)
		w.ok(replica.Freeze())
		w.ok(mu.UnlockContext(ctx))
		w.free(p.Mutex("off", WithReplicaAcks(0)))
		<-renewed.Context(ctx).Done()
		thawed.Store(true)
		w.ok(replica.Thaw())
		w.ok(<-waiter)
		w.is(renewed.UnlockContext(ctx), ErrLost)
	})
}

func TestAReplicaThatJoinsIsWaitedForAtOnce(t *testing.T) {
	onServer(t, func(w *world) {
		p, replica := w.process(), redistest.Run(w.T, redistest.Start)
		w.is(try(ctx, p.Mutex("one", WithReplicaAcks(1))), ErrUnavailable)
		w.ok(replica.Follow(w.server))
		w.ok(w.server.AwaitReplicas(1))
		w.ok(replica.Freeze())
		w.is(try(w.within(2*time.Second), p.Mutex("n")), ErrUnavailable)
	}, "--repl-ping-replica-period", "1")
}

// following returns a process whose new connections go wherever addr says, as behind DNS.
func (w *world) following(addr *atomic.Value, opts ...Option) process {
	moving := &world{T: w.T, dial: func() (net.Conn, error) { return net.Dial("tcp", addr.Load().(string)) }}
	return moving.process(opts...)
}

func TestAnUnrelatedServerAtTheSameAddressIsLikeARestart(t *testing.T) {
	onServer(t, func(w *world) {
		other := redistest.Run(w.T, redistest.Start)
		w.eventually("it to be no new server", func() bool { return other.Info("server", "uptime_in_seconds") >= "2" })
		var addr atomic.Value
		addr.Store(w.server.Addr)
		holder, rival := w.process(WithTTL(shortTTL)), w.following(&addr, WithTTL(shortTTL), defaultGrace)
		mu := holder.Mutex("n")
		mu.Lock()
		addr.Store(other.Addr)
		w.server.Kill()
		w.ok(<-w.enterAfter(mu.Context(ctx), rival.Mutex("n")))
	})
}
