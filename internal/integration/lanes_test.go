package integration

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

// farConn takes some time for each request, however large it is.
type farConn struct {
	net.Conn
	trip *atomic.Int64
}

func (c farConn) Write(b []byte) (int, error) {
	time.Sleep(time.Duration(c.trip.Load()))
	return c.Conn.Write(b)
}

// On one core, a caller that is answered submits again while the worker yields, and so keeps the lane open.
func TestALaneThatStaysOpenDoesNotFindNewOperationsOverdue(t *testing.T) {
	const trip = 100 * time.Millisecond
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	InFakeTime(t, func(w *World) {
		var delay atomic.Int64
		_, link := w.Connect(&redis.Options{})
		p := w.OnNew(redis.NewClient(&redis.Options{Addr: "127.0.0.1:1", Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := link.Dial(ctx, network, addr)
			return farConn{conn, &delay}, err
		}}))
		locks := []*remutex.Mutex{p.Mutex("a"), p.Mutex("b")}
		doAll := func() { w.OK(remutex.DoAll(w.Patiently(), locks, func(context.Context) error { return nil })) }
		doAll()
		delay.Store(int64(trip))
		for range 10 {
			time.Sleep(trip)
			other := Async(func() error { time.Sleep(trip / 2); return Try(w.Patiently(), p.Mutex("other")) })
			for range 5 {
				doAll()
			}
			w.OK(<-other)
			for range 35 {
				start := time.Now()
				doAll()
				Equal(w, time.Since(start), 2*trip)
			}
		}
	})
}

// shard is a Cluster of one primary, which has moved if its link is the second.
type shard struct {
	Process
	rdb   *redis.ClusterClient
	links [2]*Link
	moved atomic.Bool
	trip  atomic.Int64
}

// shardWith returns one on which a process has just taken so many locks.
func shardWith(w *World, locks int, ttl time.Duration) *shard {
	s := new(shard)
	for i := range s.links {
		_, s.links[i] = w.Connect(&redis.Options{})
	}
	s.rdb = redis.NewClusterClient(&redis.ClusterOptions{
		PoolSize: AmplePool,
		ClusterSlots: func(context.Context) ([]redis.ClusterSlot, error) {
			addr := "127.0.0.1:1"
			if s.moved.Load() {
				addr = "127.0.0.1:2"
			}
			return []redis.ClusterSlot{{End: 16383, Nodes: []redis.ClusterNode{{Addr: addr}}}}, nil
		},
		Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			link := s.links[0]
			if strings.HasSuffix(addr, ":2") {
				link = s.links[1]
			}
			conn, err := link.Dial(ctx, network, addr)
			return farConn{conn, &s.trip}, err
		},
	})
	s.Process = w.OnNew(s.rdb, remutex.WithTTL(ttl), remutex.NonReentrant())
	w.Free(s.Mutex("first"))
	grantAfter(w, 0)
	var wg sync.WaitGroup
	for i := range locks {
		wg.Go(s.Mutex(fmt.Sprint(i)).Lock)
	}
	wg.Wait()
	return s
}

func TestAServerThatIsFarButNotBusyGetsFullRequests(t *testing.T) {
	for trip, ttl := range map[time.Duration]time.Duration{250 * time.Millisecond: 6 * time.Second, 450 * time.Millisecond: 15 * time.Second} {
		t.Run(trip.String(), func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				s := shardWith(w, 2000, ttl)
				s.trip.Store(int64(trip))
				time.Sleep(2 * ttl)
				s.trip.Store(0)
				Equal(w, s.Log.Count("lock lost"), 0)
			})
		})
	}
}

func TestRenewalsDoNotWaitForAFrozenPrimaryThatWasReplaced(t *testing.T) {
	const ttl = 9 * time.Second
	InFakeTime(t, func(w *World) {
		s := shardWith(w, 2000, ttl)
		time.Sleep(ttl/3 - 100*time.Millisecond)
		s.links[0].Silence()
		defer s.links[0].Heal()
		time.Sleep(time.Second)
		s.moved.Store(true)
		s.rdb.ReloadState(context.Background())
		time.Sleep(ttl)
		Equal(w, s.Log.Count("lock lost"), 0)
	})
}

func TestALaneThatOnlyAHungRequestKeepsOpenDoesNotFindADoAllOverdue(t *testing.T) {
	InFakeTime(t, func(w *World) {
		p := w.ColdProcess(&redis.Options{ReadTimeout: time.Minute})
		w.Free(p.Mutex("a"))
		hung := p.Link.Tap(store.Release, Reply)
		defer hung.Pass()
		w.Free(p.Mutex("a"))
		time.Sleep(10 * time.Second)
		w.OK(remutex.DoAll(ctx, []*remutex.Mutex{p.Mutex("a"), p.Mutex("b")}, func(context.Context) error { return nil }))
		Equal(w, p.Log.Count("\n"), 0)
	})
}
