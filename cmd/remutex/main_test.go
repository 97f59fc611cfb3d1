//go:build unix

package main

import (
	"bufio"
	"context"
	"flag"
	"io"
	"log"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

var binary string

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == echoSignalsArg {
		echoSignals()
	}
	dir, err := os.MkdirTemp("", "remutex-bin-")
	if err != nil {
		log.Fatal(err)
	}
	binary = filepath.Join(dir, "remutex")
	if output, err := exec.Command("go", "build", "-o", binary, ".").CombinedOutput(); err != nil {
		log.Fatalf("%v\n%s", err, output)
	}
	redistest.AwaitQuiet()
	logging.Disable()                   // go-redis reports each dial to a server that a test has killed
	_ = flag.Set("test.parallel", "64") // the tests mostly wait
	// After many failed dials go-redis probes the server, and notices a Close only a second later.
	probe := goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial")
	goleak.VerifyTestMain(m, probe, goleak.Cleanup(func(status int) {
		_ = os.RemoveAll(dir)
		os.Exit(status)
	}))
}

// shell runs the built command against a server of its own.
type shell struct {
	testing.TB
	server *redistest.Server
	locks  *remutex.Client
}

func newShell(t testing.TB, args ...string) shell {
	if t, ok := t.(*testing.T); ok {
		t.Parallel()
	}
	s := shell{TB: t, server: redistest.Run(t, redistest.Start, args...)}
	var err error
	s.locks, err = remutex.New(s.server.Admin, remutex.NonReentrant(), remutex.WithLogger(slog.New(slog.DiscardHandler)))
	s.ok(err)
	t.Cleanup(func() { _ = s.locks.Close() })
	opened := s.locks.Mutex("the server has opened")
	opened.Lock()
	opened.Unlock()
	return s
}

// bareShell has no client, and does not wait for its server to open.
func bareShell(t *testing.T) shell {
	t.Parallel()
	return shell{TB: t, server: redistest.Run(t, redistest.Start)}
}

func (s shell) ok(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s shell) write(name, script string) {
	s.Helper()
	// Another test may fork just now, and a file that its child has open for writing cannot be executed.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	s.ok(os.WriteFile(filepath.Join(s.server.Dir, name), []byte(script), 0o700))
}

// need skips the test if a program is missing, or fails it under CI.
func (s shell) need(program string) {
	s.Helper()
	if _, err := exec.LookPath(program); err != nil && os.Getenv("CI") == "true" {
		s.Fatal(err)
	} else if err != nil {
		s.Skip(err)
	}
}

// command makes a process for a line of sh, which it replaces if that starts with exec.
func (s shell) command(line string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	s.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, "sh", "-c", line)
	cmd.Env = append(os.Environ(), "REDIS_URL=redis://"+s.server.Addr, "TMPDIR="+s.server.Dir, "PATH="+filepath.Dir(binary)+":"+os.Getenv("PATH"))
	cmd.Dir, cmd.WaitDelay = s.server.Dir, time.Second
	return cmd
}

// expect runs line, checks its status, and returns all its output.
func (s shell) expect(status int, line string, phrases ...string) string {
	s.Helper()
	cmd := s.command(line)
	output, _ := cmd.CombinedOutput()
	if got := statusOf(cmd.ProcessState); got != status {
		s.Errorf("%s: status %d, want %d\n%s", line, got, status, output)
	}
	for _, phrase := range phrases {
		if !strings.Contains(string(output), phrase) {
			s.Errorf("%s: no %q in\n%s", line, phrase, output)
		}
	}
	return string(output)
}

// running is a process whose output a test follows.
type running struct {
	shell
	*exec.Cmd
	output *bufio.Reader
	input  io.WriteCloser
}

// start runs line in a process group of its own, as a shell runs a job.
func (s shell) start(line string) running {
	cmd := s.command(line)
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	redistest.DieWithParent(cmd)
	cmd.SysProcAttr.Setpgid = true
	output, writer, err := os.Pipe()
	s.ok(err)
	input, err := cmd.StdinPipe()
	s.ok(err)
	cmd.Stdout, cmd.Stderr = writer, writer
	s.ok(cmd.Start())
	s.ok(writer.Close())
	s.ok(output.SetReadDeadline(time.Now().Add(time.Minute)))
	s.Cleanup(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), output.Close() })
	return running{s, cmd, bufio.NewReader(output), input}
}

// startOnTerminal runs line as the leader of a session, as `ssh -t` does.
func (s shell) startOnTerminal(line string) running {
	cmd := s.command(line)
	terminal, err := pty.Start(cmd)
	s.ok(err)
	s.Cleanup(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), terminal.Close() })
	return running{s, cmd, bufio.NewReader(terminal), terminal}
}

// await reads up to a line that holds phrase, and returns all that it read.
func (r running) await(phrase string) (read string) {
	r.Helper()
	for !strings.Contains(read, phrase) {
		line, err := r.output.ReadString('\n')
		if read += line; err != nil {
			r.Fatalf("no %q in %q: %v", phrase, read, err)
		}
	}
	return read
}

// rest reads until every process that shares the output has ended.
func (r running) rest() string {
	r.Helper()
	rest, err := io.ReadAll(r.output)
	r.ok(err)
	return string(rest)
}

// statusOf is $? in a shell.
func statusOf(state *os.ProcessState) int {
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return exitSignal + int(status.Signal())
	}
	return state.ExitCode()
}

func (r running) diesOf(sig syscall.Signal) {
	r.Helper()
	_ = r.Wait()
	if status := r.ProcessState.Sys().(syscall.WaitStatus); !status.Signaled() || status.Signal() != sig || status.CoreDump() {
		r.Fatalf("%v, want death by %v", r.ProcessState, sig)
	}
}

func (r running) send(text string) {
	r.Helper()
	_, err := io.WriteString(r.input, text)
	r.ok(err)
}

func (r running) exits(status int) {
	r.Helper()
	if _ = r.Wait(); r.ProcessState.ExitCode() != status {
		r.Fatalf("%v, want the status %d", r.ProcessState, status)
	}
}

func (s shell) awaitWaiters(name string, n int) {
	s.Helper()
	s.ok(redistest.Await("the waiters", func() bool {
		lock, _ := s.locks.Inspect(s.Context(), name)
		return lock.Waiters == n
	}))
}
