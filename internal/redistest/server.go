// Package redistest starts real Redis servers on loopback for tests and
// benchmarks, and breaks them on request.
package redistest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	binary = "redis-server"
	// busOffset is where a Cluster node listens to its peers.
	busOffset = 10000
	// patience bounds each wait for servers to get somewhere.
	patience = 60 * time.Second
)

// Need skips the test if there is no redis-server on PATH, or fails it under CI.
func Need(t testing.TB) {
	t.Helper()
	if _, err := exec.LookPath(binary); err != nil {
		if os.Getenv("CI") == "true" {
			t.Fatal(err)
		}
		t.Skip(err)
	}
}

// Run starts servers with start, and stops them when the test ends.
func Run[S interface{ Close() }](t testing.TB, start func(args ...string) (S, error), args ...string) S {
	t.Helper()
	Need(t)
	servers, err := start(args...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(servers.Close)
	return servers
}

// Server is one redis-server process, which keeps its port and folder across restarts.
type Server struct {
	Addr string
	Port string
	Dir  string
	// Admin is connected to it as the default user.
	Admin *redis.Client

	args        []string
	process     *exec.Cmd
	reservation net.PacketConn
}

// Start starts a server without persistence. args are added to its command line.
func Start(args ...string) (*Server, error) { return start("", args) }

func start(config string, args []string) (*Server, error) {
	s := &Server{}
	var err error
	if s.Port, s.reservation, err = reservePort(); err != nil {
		return nil, err
	}
	if s.Dir, err = os.MkdirTemp("", "remutex-redis-"); err != nil {
		return nil, errors.Join(err, s.reservation.Close())
	}
	s.Addr = "127.0.0.1:" + s.Port
	s.Admin = redis.NewClient(&redis.Options{Addr: s.Addr, DialerRetries: 1, MaxRetries: 1})
	path := filepath.Join(s.Dir, "redis.conf")
	config = fmt.Sprintf("port %s\nbind 127.0.0.1\ndir %q\nlogfile log\n%s", s.Port, s.Dir, config)
	if s.args = append([]string{path}, args...); len(args) == 0 || args[0] != "--sentinel" {
		config += "save \"\"\nrepl-diskless-sync-delay 0\n"
	}
	if err = os.WriteFile(path, []byte(config), 0o600); err == nil {
		err = s.Revive()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// reservePort picks a free loopback port below the ephemeral range. Holding its
// UDP twin keeps other test processes off it, also while its server is down.
func reservePort() (string, net.PacketConn, error) {
	for range 100 {
		port := 10000 + rand.IntN(busOffset)
		twin, err := net.ListenPacket("udp", "127.0.0.1:"+strconv.Itoa(port))
		if err != nil {
			continue
		}
		if isFree(port) && isFree(port+busOffset) {
			return strconv.Itoa(port), twin, nil
		}
		_ = twin.Close()
	}
	return "", nil, errors.New("no free port")
}

func isFree(port int) bool {
	l, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port))
	return err == nil && l.Close() == nil
}

// Revive starts the server's process, from its snapshot if it has saved one.
func (s *Server) Revive() error {
	s.process = exec.Command(binary, s.args...)
	DieWithParent(s.process)
	var output strings.Builder
	s.process.Stdout, s.process.Stderr = &output, &output
	if err := s.process.Start(); err != nil {
		s.process = nil
		return err
	}
	err := Await("the server at "+s.Addr, func() bool {
		conn, err := net.Dial("tcp", s.Addr)
		return err == nil && conn.Close() == nil && s.Admin.Ping(context.Background()).Err() == nil
	})
	if err != nil {
		s.Kill()
		return fmt.Errorf("%w\n%s%s", err, &output, s.Log())
	}
	return nil
}

// Log returns what the server has logged, in all its runs.
func (s *Server) Log() string {
	log, _ := os.ReadFile(filepath.Join(s.Dir, "log")) // there is none if it never started
	return string(log)
}

// Kill ends the process at once, if it is running.
func (s *Server) Kill() {
	if s.process != nil {
		_ = s.process.Process.Kill()
		_ = s.process.Wait()
		s.process = nil
	}
}

// Restart kills the server and starts it again.
func (s *Server) Restart() error {
	s.Kill()
	return s.Revive()
}

// DropSnapshot makes the next start an empty one.
func (s *Server) DropSnapshot() error { return os.RemoveAll(filepath.Join(s.Dir, "dump.rdb")) }

// Freeze stops the process until Thaw.
func (s *Server) Freeze() error { return Signal(s.process.Process, "STOP") }

// Thaw undoes Freeze.
func (s *Server) Thaw() error { return Signal(s.process.Process, "CONT") }

// Close stops the server for good.
func (s *Server) Close() {
	s.Kill()
	_ = s.Admin.Close()
	_ = s.reservation.Close()
	_ = os.RemoveAll(s.Dir)
}

// Info returns one field of INFO, or "" if the server does not answer.
func (s *Server) Info(section, field string) string {
	_, rest, _ := strings.Cut(s.Admin.Info(context.Background(), section).Val(), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

// AwaitReplica waits until the server is a primary whose replica acknowledges writes.
func (s *Server) AwaitReplica() error {
	return Await("a replica of "+s.Addr, func() bool {
		return strings.Contains(s.Info("replication", "slave0"), "state=online") &&
			!strings.Contains(s.Info("replication", "slave0"), "offset=0,")
	})
}

// Await polls for a state that announces itself in no other way.
func Await(what string, reached func() bool) error {
	for limit := time.Now().Add(patience); !reached(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(limit) {
			return fmt.Errorf("gave up waiting for %s", what)
		}
	}
	return nil
}

// Signal sends a signal by name, since not every platform has a constant for it.
func Signal(p *os.Process, name string) error {
	return exec.Command("sh", "-c", `kill -s "$0" "$1"`, name, strconv.Itoa(p.Pid)).Run()
}
