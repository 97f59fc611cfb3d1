package integration

import (
	"context"
	"net"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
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
