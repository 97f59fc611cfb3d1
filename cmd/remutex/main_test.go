//go:build unix

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

var binary string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "remutex-bin-")
	if err != nil {
		log.Fatal(err)
	}
	binary = filepath.Join(dir, "remutex")
	if output, err := exec.Command("go", "build", "-o", binary, ".").CombinedOutput(); err != nil {
		log.Fatalf("%v\n%s", err, output)
	}
	_ = flag.Set("test.parallel", "24") // the tests mostly wait
	goleak.VerifyTestMain(m, goleak.Cleanup(func(status int) {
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
	s.locks, err = remutex.New(s.server.Admin, remutex.NonReentrant())
	s.ok(err)
	t.Cleanup(func() { _ = s.locks.Close() })
	opened := s.locks.Mutex("the server has opened")
	opened.Lock()
	opened.Unlock()
	return s
}

func (s shell) ok(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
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
	if got := cmd.ProcessState.ExitCode(); got != status {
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

func (s shell) start(line string) running {
	cmd := s.command(line)
	redistest.DieWithParent(cmd)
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

func TestHelpAndVersion(t *testing.T) {
	s := newShell(t)
	s.expect(0, "remutex --version", "remutex version ")
	for _, command := range []string{"", "run", "ls", "show", "revoke"} {
		s.expect(0, "remutex "+command+" --help", "Examples:")
	}
}

func TestUsageErrors(t *testing.T) {
	s := newShell(t)
	for line, phrase := range map[string]string{
		"": "run, ls", "revok": "revoke", "run n": "COMMAND", "run n true": "--", "run -- true": "NAME", "run '' -- true": "1 to 1024",
		"run -w soon n -- true": "seconds", "run -w -1 n -- true": "seconds", "run --ttl 1ms n -- true": "100ms",
		"run -E 256 n -- true": "256", "show": "1 arg", "ls a b": "at most", "ls --redis http://x": "URL",
		"ls --redis redis+sentinel://127.0.0.1": "master_name",
	} {
		s.expect(exitUsage, "remutex "+line, phrase)
	}
}

func TestLsAndShow(t *testing.T) {
	s := newShell(t)
	const hostile = "a\x1b[2J\n\u009b\xff"
	for _, name := range []string{"job:2", "job:1", hostile} {
		s.locks.Mutex(name).Lock()
	}
	s.locks.Mutex("job:1", remutex.WithPrefix("other*:")).Lock()
	lock, err := s.locks.Inspect(t.Context(), "job:1")
	s.ok(err)

	table := s.expect(0, "remutex ls", "NAME", `"a\x1b[2J\n\u009b\xff"`, fmt.Sprint(lock.Host, ":", os.Getpid()), fmt.Sprint(lock.Fence))
	lines := s.expect(0, "remutex ls --json", `"name_base64":"YRtbMkoKwpv/"`)
	if strings.Count(table, "\n") != 4 || strings.Count(lines, "\n") != 3 || strings.ContainsAny(table+lines, "\x1b\u009b") {
		t.Errorf("got\n%s%s", table, lines)
	}
	s.expect(0, `remutex ls 'job:*' | cut -d' ' -f1 | tr '\n' ,`, "NAME,job:1,job:2,")
	s.expect(0, `remutex --prefix 'other*:' ls | cut -d' ' -f1 | tr '\n' ,`, "NAME,job:1,")
	s.expect(0, "remutex show job:1", lock.Owner, "held")
	s.expect(1, "remutex show free", "not held")
	var shown jsonLock
	s.ok(json.Unmarshal([]byte(s.expect(0, "remutex show --json job:1")), &shown))
	if shown.Owner != lock.Owner || shown.Fence != lock.Fence || !shown.Since.Equal(lock.Since) || shown.Count != 1 || shown.LeaseLeftMS <= 0 {
		t.Errorf("got %+v, want %+v", shown, lock)
	}
}

func TestRevokeReturnsOnceTheHoldHasEnded(t *testing.T) {
	s := newShell(t)
	s.expect(1, "remutex revoke n", "not held")
	holder := s.start(`exec remutex run --ttl 3 n -- sh -c 'trap "touch stopped; exit" TERM; echo in; sleep 60 & wait'`)
	holder.await("in")
	next := s.start("exec remutex run n -- sh -c 'ls stopped; cat'")
	s.awaitWaiters("n", 1)
	s.expect(1, "remutex revoke --owner another n", "has ended")
	s.expect(0, "remutex revoke n && ls stopped", "revoked n from")
	holder.exits(exitLost)
	next.await("stopped")
	s.ok(next.input.Close())
	next.exits(0)
}

func TestNoPasswordIsPrinted(t *testing.T) {
	s := newShell(t)
	s.ok(s.server.Admin.Do(t.Context(), "acl", "setuser", "app", "on", ">s3cret/x", "+@all", "~*").Err())
	at := "@" + s.server.Addr
	for line, status := range map[string]int{
		"remutex ls --redis redis://app:s3cret%2Fx" + at:                                0,
		"remutex ls --redis redis://app:s3cret" + at:                                    exitUnavailable,
		"remutex run --redis redis://app:s3cret" + at + " n -- true":                    exitUnavailable,
		"remutex ls --redis redis://app:s3cret/x" + at:                                  exitUsage,
		"remutex ls --redis 'redis://app:s3cret%zz" + at + "'":                          exitUsage,
		"remutex redis://app:s3cret" + at:                                               exitUsage,
		"remutex run -w redis://app:s3cret" + at + " n -- true":                         exitUsage,
		"remutex ls -redis=app:s3cret" + at:                                             exitUsage,
		"REDIS_URL=redis://app:s3cret" + at + " remutex --help":                         0,
		"remutex show n --redis 'redis+sentinel://:s3cret" + at + "?password=s3cret&x'": exitUsage,
	} {
		if output := s.expect(status, line); strings.Contains(output, "s3cret") {
			t.Errorf("%s printed\n%s", line, output)
		}
	}
}

func TestURLForms(t *testing.T) {
	s := newShell(t)
	tls := redistest.RunTLS(t)
	sentinel, cluster := redistest.Run(t, redistest.StartSentinel), redistest.Run(t, redistest.StartCluster)
	for _, url := range []string{
		s.server.Addr,
		"redis://" + s.server.Addr + "/3",
		"rediss://" + tls.Addr,
		"redis+sentinel://" + sentinel.SentinelNodes[0].Addr + "?master_name=" + redistest.MasterName,
		"redis+cluster://" + cluster.Addrs()[0] + "?addr=" + cluster.Addrs()[1],
	} {
		if strings.HasPrefix(url, "rediss") && runtime.GOOS == "darwin" {
			url += "?skip_verify=true" // macOS ignores SSL_CERT_FILE
		}
		s.expect(0, fmt.Sprintf("export REDIS_URL='%s' SSL_CERT_FILE='%s'; remutex run the-lock -- remutex ls", url, tls.CertFile), "the-lock")
	}
}

// BenchmarkRunTrue times `remutex run` from its start to its exit.
func BenchmarkRunTrue(b *testing.B) {
	s := newShell(b)
	for b.Loop() {
		s.ok(exec.Command(binary, "--redis", s.server.Addr, "run", "n", "--", "true").Run())
	}
}

func BenchmarkLs100000(b *testing.B) {
	s := newShell(b)
	var wg sync.WaitGroup
	for g := range 200 {
		wg.Go(func() {
			for i := range 500 {
				s.locks.Mutex(fmt.Sprint("order:", g*500+i), remutex.WithTTL(time.Hour)).Lock()
			}
		})
	}
	wg.Wait()
	for b.Loop() {
		s.expect(0, "remutex ls | wc -l", "100001")
	}
}
