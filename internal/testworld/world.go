// Package testworld gives a test a server, embedded or real, and clients that stand
// for processes, each behind a link that can lose or delay what passes.
package testworld

import (
	"bytes"
	"context"
	"flag"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	"github.com/remutex/remutex/internal/store"
)

var (
	// Scripts are the library's, which a test needs to tell requests apart or to run one by itself.
	Scripts = func() *store.Scripts {
		_, file, _, _ := runtime.Caller(0)
		return store.LoadScripts(os.DirFS(filepath.Join(file, "../../..")))
	}()

	ctx     = context.Background()
	hosted  = flag.Bool("hosted", false, "run the core of the suite behind the profile of each hosted service")
	kvrocks = flag.Bool("kvrocks", false, "run the core of the suite on the kvrocks that is on PATH")
)

// The library's defaults, as its documentation gives them.
const (
	DefaultPrefix = "remutex:"
	DefaultTTL    = 30 * time.Second
	MinTTL        = 100 * time.Millisecond
)

// AmplePool is a PoolSize for fake time, in which go-redis must never wait for its pool. It keeps
// the timers for that in a global, and one that is used outside its synctest bubble ends the process.
const AmplePool = 4096

// Main runs a package's tests, and fails if they leave a goroutine.
func Main(m *testing.M) {
	logging.Disable()
	redistest.AwaitQuiet()
	// Tests on real servers mostly wait, so more can run than there are cores.
	_ = flag.Set("test.parallel", "24")
	// go-redis takes a moment to give up dialling a server that has gone.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"))
}

// World is one test's server, and a way to make clients of it.
type World struct {
	*testing.T
	Admin  redis.UniversalClient
	Dial   func() (net.Conn, error)
	Mini   *miniredis.Miniredis // nil on a real server
	Server *redistest.Server    // nil on miniredis

	Proxy   *redistest.Proxy // nil unless the server is behind a profile
	Profile redistest.Profile
	Kvrocks bool

	// For a Cluster or Sentinel: NewClient replaces Dial, and its processes have no Link.
	// Options come before each process's own.
	NewClient func() redis.UniversalClient
	Options   []remutex.Option

	waitsForRestarts bool
}

// WithDefaultGrace returns the same world, but for processes that do not have WithRestartGrace(0).
func (w *World) WithDefaultGrace() *World {
	waiting := *w
	waiting.waitsForRestarts = true
	return &waiting
}

// Everywhere runs a test of the suite's core on miniredis and on a real server,
// and on the servers that the flags ask for.
func Everywhere(t *testing.T, test func(*World)) {
	t.Parallel()
	for name, profile := range redistest.Profiles {
		if *hosted {
			t.Run("hosted/"+name, func(t *testing.T) { Behind(t, profile, test) })
		}
	}
	if *kvrocks {
		t.Run("hosted/Kvrocks", func(t *testing.T) {
			t.Parallel()
			w := WorldOf(t, redistest.Run(t, redistest.StartKvrocks))
			w.Kvrocks = true
			test(w)
		})
	}
	t.Run("miniredis", func(t *testing.T) { InFakeTime(t, test) })
	t.Run("server", func(t *testing.T) { OnServer(t, test) })
}

// InFakeTime runs a test on miniredis with a clock that moves only when every
// goroutine waits, so that it can check times exactly.
func InFakeTime(t *testing.T, test func(*World)) {
	synctest.Test(t, func(t *testing.T) {
		// Time stops with the test, and go-redis may still be pausing between dials.
		t.Cleanup(func() { time.Sleep(time.Minute) })
		mini := miniredis.NewMiniRedis()
		mini.ClockTTL(true)
		t.Cleanup(mini.Close)
		w := &World{T: t, Mini: mini, Dial: mini.Dial}
		w.Admin, _ = w.Connect(&redis.Options{})
		test(w)
	})
}

func OnServer(t *testing.T, test func(*World), args ...string) {
	t.Parallel()
	test(WorldOf(t, redistest.Run(t, redistest.Start, args...)))
}

// Behind runs a test whose processes reach one real server through a profile. Its admin does not.
func Behind(t *testing.T, profile redistest.Profile, test func(*World)) {
	OnServer(t, func(w *World) {
		w.Proxy, w.Profile = redistest.RunProxy(w.T, profile, w.Server), profile
		w.Dial = func() (net.Conn, error) { return net.Dial("tcp", w.Proxy.Addr) }
		test(w)
	}, profile.Args...)
}

func WorldOf(t *testing.T, s *redistest.Server) *World {
	return &World{T: t, Server: s, Admin: s.Admin, Dial: func() (net.Conn, error) { return net.Dial("tcp", s.Addr) }}
}

func (w *World) Connect(options *redis.Options) (*redis.Client, *Link) {
	l := newLink(w.Dial)
	options.Addr, options.Dialer = "127.0.0.1:1", l.Dial // the link ignores the address
	if w.Mini != nil && options.PoolSize == 0 {
		options.PoolSize = AmplePool
	}
	rdb := redis.NewClient(options)
	w.Cleanup(func() { _ = rdb.Close(); l.close() })
	return rdb, l
}

// Process is a Client with its own connections, standing for a process.
type Process struct {
	*remutex.Client
	Link *Link
	Log  *LogBuffer
	rdb  redis.UniversalClient
}

// Crash leaves its locks in Redis as they are.
func (p Process) Crash() error { return p.rdb.Close() }

// Process returns one that has loaded its scripts and met the server.
func (w *World) Process(opts ...remutex.Option) Process {
	w.Helper()
	if w.NewClient != nil {
		return w.OnNew(w.NewClient(), append(slices.Clone(w.Options), opts...)...)
	}
	p := w.ColdProcess(&redis.Options{}, opts...)
	mu := p.Mutex("warm-up", remutex.WithMinHold(0), remutex.WithTTL(time.Second), remutex.WithObserver(nil))
	w.OK(mu.LockContext(ctx))
	defer mu.Unlock()
	if mu.TryLock() { // unless it is NonReentrant
		mu.Unlock()
	}
	return p
}

func (w *World) ColdProcess(options *redis.Options, opts ...remutex.Option) Process {
	rdb, l := w.Connect(options)
	p := w.On(rdb, opts...)
	p.Link = l
	w.Cleanup(l.Heal)
	return p
}

func (w *World) On(rdb redis.UniversalClient, opts ...remutex.Option) Process {
	w.Helper()
	log := &LogBuffer{}
	defaults := []remutex.Option{remutex.WithLogger(slog.New(slog.NewTextHandler(log, nil)))}
	if !w.waitsForRestarts {
		defaults = append(defaults, remutex.WithRestartGrace(0)) // every test has a server that has just started
	}
	c, err := remutex.New(rdb, append(defaults, opts...)...)
	w.OK(err)
	w.Cleanup(func() { _ = c.Close() })
	return Process{Client: c, Log: log, rdb: rdb}
}

// OnNew is on, for a Redis client that the test is to close.
func (w *World) OnNew(rdb redis.UniversalClient, opts ...remutex.Option) Process {
	w.Cleanup(func() { _ = rdb.Close() })
	return w.On(rdb, opts...)
}

type LogBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *LogBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *LogBuffer) Count(phrase string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Count(b.text.String(), phrase)
}
