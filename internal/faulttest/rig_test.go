package faulttest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

var (
	ctx      = context.Background()
	withSlow = flag.Bool("slow", false, "also run the tests that take over 20 s, or much CPU")
)

const (
	// slack is what a busy machine may add to a wait.
	slack = 750 * time.Millisecond
	// never is a DownAfter under which nothing fails over by itself.
	never  = 10 * time.Minute
	ledger = "remutex:remutex-ledger:0"
)

var (
	alone   = redistest.Layout{}
	pair    = redistest.Layout{Replicas: 1}
	watched = redistest.Layout{Replicas: 1, Sentinels: 1, DownAfter: never}
	cluster = redistest.Layout{Cluster: true, DownAfter: 5 * time.Second}
)

func TestMain(m *testing.M) {
	logging.Disable()
	redistest.AwaitQuiet()
	_ = flag.Set("test.parallel", "100") // they mostly wait
	// go-redis takes a moment to give up dialling a server that has gone.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"))
}

func slow(t *testing.T) {
	if !*withSlow {
		t.Skip("needs -slow")
	}
}

// each runs a test once for each of its cases, side by side.
func each[T any](t *testing.T, cases map[string]T, test func(*testing.T, T)) {
	t.Parallel()
	apart(t, cases, test)
}

// apart is each, but not beside other tests, whose timing its load would upset.
func apart[T any](t *testing.T, cases map[string]T, test func(*testing.T, T)) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) { test(t, c) })
	}
}

// rig is one test's servers.
type rig struct {
	*testing.T
	*redistest.Group
	// primary is where the clients of a group without Sentinel or Cluster connect, as by DNS.
	primary atomic.Pointer[redistest.Server]
	// With a proxy, clients reach nothing but its address, front.
	proxy *redistest.Proxy
	front string
}

// starting counts the tests that are starting servers, which takes enough CPU to upset the timing of others.
var starting atomic.Int64

func start(t *testing.T, layout redistest.Layout, args ...string) *rig {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("needs more loopback addresses than 127.0.0.1")
	}
	t.Parallel()
	layout.Wired = true
	r := &rig{T: t}
	func() {
		starting.Add(1)
		defer starting.Add(-1)
		r.Group = redistest.Run(t, layout.Start, args...)
	}()
	r.eventually("the other tests' servers", func() bool { return starting.Load() == 0 })
	r.awaitTurn()
	r.primary.Store(r.Servers[0])
	return r
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) that(holds bool, format string, args ...any) {
	r.Helper()
	if !holds {
		r.Fatalf(format, args...)
	}
}

func (r *rig) eventually(what string, reached func() bool) {
	r.Helper()
	r.ok(redistest.Await(what, reached))
}

// within checks that f takes no longer than limit.
func (r *rig) within(limit time.Duration, f func()) {
	r.Helper()
	began := time.Now()
	f()
	r.that(time.Since(began) <= limit+slack, "it took %v, and may take %v", time.Since(began), limit)
}

// stall stops a server for d.
func (r *rig) stall(s *redistest.Server, d time.Duration) {
	r.ok(s.Freeze())
	time.Sleep(d)
	r.ok(s.Thaw())
}

// shard returns the servers that start out with the lock called name.
func (r *rig) shard(name string) (primary, replica *redistest.Server) {
	if r.Cluster {
		_, primary, replica = r.Shard("remutex:" + name)
		return primary, replica
	}
	return r.Servers[0], r.Servers[len(r.Servers)-1]
}

// Options returns those of a client of the group, or of its proxy.
func (r *rig) Options() *redis.UniversalOptions {
	if r.proxy != nil {
		return &redis.UniversalOptions{Addrs: []string{r.front}}
	}
	return r.Group.Options()
}

// process is a Client on a machine of its own.
type process struct {
	*remutex.Client
	*rig
	rdb     redis.UniversalClient
	machine *redistest.Machine
	log     *logBuffer
}

// process returns one that has just started.
func (r *rig) process(opts ...remutex.Option) *process { return r.processWith(r.Options(), opts...) }

// prompt returns a process with the timeouts that docs/failures.md advises for failovers.
func (r *rig) prompt(opts ...remutex.Option) *process {
	options := r.Options()
	options.ReadTimeout = time.Second
	return r.processWith(options, opts...)
}

func (r *rig) processWith(options *redis.UniversalOptions, opts ...remutex.Option) *process {
	p := &process{rig: r, machine: r.Network.NewMachine(), log: &logBuffer{}}
	options.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if !r.Cluster && r.Sentinels == 0 {
			addr = r.primary.Load().Public()
		}
		if r.proxy != nil {
			return p.machine.Dial(ctx, network, r.front)
		}
		if r.Cluster && len(options.Addrs) == 1 && addr != options.Addrs[0] {
			return nil, errors.New("this process is stuck on one node")
		}
		return p.machine.Dial(ctx, network, addr)
	}
	p.rdb = redis.NewUniversalClient(options)
	p.Client = p.newClient(p.rdb, opts...)
	return p
}

func (p *process) newClient(rdb redis.UniversalClient, opts ...remutex.Option) *remutex.Client {
	logger := slog.New(slog.NewTextHandler(p.log, nil))
	c, err := remutex.New(rdb, append([]remutex.Option{remutex.NonReentrant(), remutex.WithLogger(logger)}, opts...)...)
	p.ok(err)
	p.Cleanup(func() {
		p.Network.Kill(p.machine) // first, so that nothing waits for a server that is gone
		_ = p.rdb.Close()
		_ = c.Close()
		if p.Failed() && p.log.String() != "" {
			p.Logf("the log of a process:\n%s", p.log)
		}
	})
	return c
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// hold is a lock that a process has.
type hold struct {
	*process
	name  string
	mu    *remutex.Mutex
	ctx   context.Context
	fence int64
}

func (p *process) lock(waiting context.Context, name string, opts ...remutex.Option) (*hold, error) {
	waiting, cancel := context.WithTimeout(waiting, 90*time.Second)
	defer cancel()
	h := &hold{process: p, name: name, mu: p.Mutex(name, opts...)}
	if err := h.mu.LockContext(waiting); err != nil {
		return nil, err
	}
	h.ctx = h.mu.Context(ctx)
	h.fence, _ = h.mu.Fence(h.ctx)
	return h, nil
}

func (p *process) hold(name string, opts ...remutex.Option) *hold {
	p.Helper()
	h, err := p.lock(ctx, name, opts...)
	p.ok(err)
	return h
}

// visit takes the lock and gives it back.
func (p *process) visit(name string, opts ...remutex.Option) {
	p.Helper()
	p.hold(name, opts...).keptAndUnlocked()
}

// try reports whether the process could take the lock, or why it does not know.
func (p *process) try(name string, opts ...remutex.Option) (bool, error) {
	mu := p.Mutex(name, opts...)
	got, err := mu.TryLockContext(ctx)
	if got {
		err = mu.UnlockContext(ctx)
	}
	return got, err
}

func (p *process) status() remutex.ServerStatus {
	p.Helper()
	statuses, err := p.Status(ctx)
	p.ok(err)
	return statuses[0]
}

// keptAndUnlocked checks that the hold has never been lost.
func (h *hold) keptAndUnlocked() {
	h.Helper()
	h.ok(context.Cause(h.ctx))
	if err := h.mu.UnlockContext(ctx); !errors.Is(err, remutex.ErrUnavailable) { // a release may be late
		h.ok(err)
	}
}

// lasts checks that the hold is not lost in d.
func (h *hold) lasts(d time.Duration) {
	h.Helper()
	select {
	case <-h.ctx.Done():
		h.Fatal(context.Cause(h.ctx))
	case <-time.After(d):
	}
}

// isOn waits until s has the lock for this holder.
func (h *hold) isOn(s *redistest.Server) {
	h.Helper()
	h.eventually("the lock to be put back", func() bool {
		fence, _ := s.Admin.HGet(ctx, "remutex:"+h.name, "fence").Int64()
		return fence == h.fence || h.ctx.Err() != nil
	})
	h.ok(context.Cause(h.ctx))
}

// waiter is a process that wants a lock that another holds.
type waiter struct {
	*rig
	result chan error
	hold   *hold
}

// rival has p wait for h's lock, which it must not get while h goes on.
func (h *hold) rival(p *process, opts ...remutex.Option) *waiter {
	w := &waiter{rig: h.rig, result: make(chan error, 1)}
	go func() {
		var err error
		switch w.hold, err = p.lock(h.Context(), h.name, opts...); {
		case err != nil:
		case h.ctx.Err() == nil:
			err = errors.New("two holders")
		case w.hold.fence <= h.fence:
			err = fmt.Errorf("the token %d follows %d", w.hold.fence, h.fence)
		}
		w.result <- err
	}()
	return w
}

// enters waits until the waiter has the lock.
func (w *waiter) enters() *hold {
	w.Helper()
	w.ok(<-w.result)
	return w.hold
}

// awaitLine waits until n processes are in line for the hold's lock, and listen.
func (h *hold) awaitLine(n int) {
	h.Helper()
	h.eventually("the waiters", func() bool {
		info, _ := h.Inspect(ctx, h.name)
		primary, _ := h.shard(h.name)
		return info.Waiters == n && len(primary.Admin.PubSubChannels(ctx, "remutex:wake:*").Val()) >= n
	})
}
