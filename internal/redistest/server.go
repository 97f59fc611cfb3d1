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
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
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
	// PublicPort is where other machines reach it. Without a Network that is Port.
	PublicPort string
	// Machine is nil without a Network.
	Machine *Machine
	// Admin is connected to it as the default user.
	Admin *redis.Client

	binary       string
	args         []string
	process      *exec.Cmd
	reservations []net.PacketConn
}

// Start starts a server without persistence. args are added to its command line.
func Start(args ...string) (*Server, error) { return start(nil, "", args) }

// StartKvrocks starts the kvrocks that is on PATH.
func StartKvrocks(args ...string) (*Server, error) {
	s, _, err := newServer("kvrocks")
	if s.args = append([]string{"--bind", "127.0.0.1", "--port", s.Port, "--dir", s.Dir, "--workers", "2"}, args...); err == nil {
		err = s.Revive()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// newServer gives a server its port and its folder.
func newServer(binary string) (*Server, int, error) {
	s := &Server{binary: binary}
	port, err := s.reservePort()
	s.Port, s.PublicPort, s.Addr = strconv.Itoa(port), strconv.Itoa(port), "127.0.0.1:"+strconv.Itoa(port)
	s.Admin = redis.NewClient(&redis.Options{Addr: s.Addr, DialerRetries: 1, MaxRetries: 1})
	if err == nil {
		s.Dir, err = os.MkdirTemp("", "remutex-redis-")
	}
	return s, port, err
}

// start starts a Sentinel if config is not empty.
func start(network *Network, config string, args []string) (*Server, error) {
	s, port, err := newServer(binary)
	place, sentinel := "bind 127.0.0.1\n", config != ""
	if err == nil && network != nil {
		place, err = s.join(network, port, sentinel)
	}
	path := filepath.Join(s.Dir, "redis.conf")
	config = fmt.Sprintf("port %s\n%sdir %q\nlogfile log\n%s", s.Port, place, s.Dir, config)
	if s.args = append([]string{path}, args...); !sentinel {
		config += "save \"\"\nrepl-diskless-sync-delay 0\n"
	}
	if err == nil {
		err = os.WriteFile(path, []byte(config), 0o600)
	}
	if err == nil {
		err = s.Revive()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Redis 6 calls from the first address that it binds. Later versions must be told.
var choosesSource = sync.OnceValue(func() bool {
	version, _ := exec.Command(binary, "--version").Output() // starting it fails too, and says why
	return !strings.Contains(string(version), " v=6.")
})

// join puts the server behind the network's relays, and returns the settings for that.
func (s *Server) join(network *Network, port int, sentinel bool) (string, error) {
	public, err := s.reservePort()
	if err != nil {
		return "", err
	}
	s.Machine, s.PublicPort = network.NewMachine(), strconv.Itoa(public)
	config := fmt.Sprintf("bind %s 127.0.0.1\nprotected-mode no\n", s.Machine.ip)
	if choosesSource() {
		config += fmt.Sprintf("bind-source-addr %s\n", s.Machine.ip)
	}
	if sentinel {
		config += fmt.Sprintf("sentinel announce-ip 127.0.0.1\nsentinel announce-port %d\n", public)
	} else {
		config += fmt.Sprintf("replica-announce-ip 127.0.0.1\nreplica-announce-port %[1]d\n"+
			"cluster-announce-ip 127.0.0.1\ncluster-announce-port %[1]d\ncluster-announce-bus-port %[2]d\n", public, public+busOffset)
	}
	return config, errors.Join(network.relay(public, port, s.Machine), network.relay(public+busOffset, port+busOffset, s.Machine))
}

// Public returns the address at which other machines reach the server.
func (s *Server) Public() string { return "127.0.0.1:" + s.PublicPort }

// ReservePort picks a free loopback port below the ephemeral range. Holding its
// UDP twin keeps other test processes off it, also while its server is down.
func ReservePort() (int, net.PacketConn, error) {
	for range 100 {
		port := 10000 + rand.IntN(busOffset)
		twin, err := net.ListenPacket("udp", "127.0.0.1:"+strconv.Itoa(port))
		if err != nil {
			continue
		}
		if isFree(port) && isFree(port+busOffset) {
			return port, twin, nil
		}
		_ = twin.Close()
	}
	return 0, nil, errors.New("no free port")
}

func (s *Server) reservePort() (int, error) {
	port, twin, err := ReservePort()
	if err == nil {
		s.reservations = append(s.reservations, twin)
	}
	return port, err
}

func isFree(port int) bool {
	// A child that is forked meanwhile would keep the port open until it execs.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	l, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port))
	return err == nil && l.Close() == nil
}

// Revive starts the server's process, from its snapshot if it has saved one. args
// are for this run only.
func (s *Server) Revive(args ...string) error {
	s.process = exec.Command(s.binary, slices.Concat(s.args, args)...)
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
	for _, twin := range s.reservations {
		_ = twin.Close()
	}
	_ = os.RemoveAll(s.Dir)
}

// Info returns one field of INFO, or "" if the server does not answer.
func (s *Server) Info(section, field string) string {
	_, rest, _ := strings.Cut(s.Admin.Info(context.Background(), section).Val(), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

// AwaitReplicas waits until the server is a primary with n replicas that acknowledge writes.
func (s *Server) AwaitReplicas(n int) error {
	return Await("the replicas of "+s.Addr, func() bool {
		info := s.Admin.Info(context.Background(), "replication").Val()
		return strings.Count(info, "state=online") == n && !strings.Contains(info, "offset=0,")
	})
}

// Follow makes the server a replica of primary.
func (s *Server) Follow(primary *Server) error {
	return s.Admin.Do(context.Background(), "replicaof", "127.0.0.1", primary.PublicPort).Err()
}

// Promote makes the server a primary.
func (s *Server) Promote() error {
	return s.Admin.Do(context.Background(), "replicaof", "no", "one").Err()
}

// IsPrimary reports whether the server answers, and says that it is a primary.
func (s *Server) IsPrimary() bool { return s.Info("replication", "role") == "master" }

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
