//go:build unix

package main

import (
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestHelpAndVersion(t *testing.T) {
	s := newShell(t)
	s.expect(0, "remutex --version", "remutex version ")
	for _, command := range []string{"", "run", "ls", "show", "revoke", "status", "run n"} {
		s.expect(0, "remutex "+command+" --help", "Examples:")
	}
}

func TestUsageErrors(t *testing.T) {
	s := newShell(t)
	for line, phrase := range map[string]string{
		"": "run, ls", "revok": "revoke", "run n": "COMMAND", "run -- true": "NAME", "run '' -- true": "1 to 1024",
		"run -w soon n -- true": "seconds", "run -w -1 n -- true": "seconds", "run --ttl 1ms n -- true": "--ttl 1ms: must be from 100ms",
		"run -E 256 n -- true": "256", "show": "1 arg", "ls a b": "at most", "ls --redis http://x": "URL",
		"ls --redis redis+sentinel://127.0.0.1": "master_name",
		"run 9":                                 "descriptor", "run -n 200": "descriptor", "run -u 9": "remutex revoke", "run --unlock n true": "-u cannot",
		"run -F n true": "renew", "run --no-fork n true": "-F cannot", "run --limit 0 n true": "--limit", "run -s --limit 2 n true": "--limit",
		"run --replica-acks -1 n true": "--replica-acks -1:", "run --restart-grace 9000h n true": "--restart-grace 9000h",
		"run --max-hold 9000h n true": "--max-hold 9000h", "run --min-hold 9000h n true": "--min-hold 9000h",
		"run --note $(printf %02000d 0) n true": "--note: 2000", "ls --prefix $(printf %02000d 0)": "--prefix: 2000", "run -w nan n true": "seconds",
	} {
		s.expect(exitUsage, "remutex "+line, phrase)
	}
}

func TestTheCommandKeepsItsArgumentsStreamsAndStatus(t *testing.T) {
	s := newShell(t)
	s.expect(0, `remutex run n -- printf '[%s]' '$HOME;' '*' -n ''`, "[$HOME;][*][-n][]")
	s.expect(7, `echo typed | remutex run 'a b' -- sh -c 'cat; echo "$REMUTEX_NAME"; exit 7'`, "typed\na b\n")
	s.expect(0, `remutex run n -- sh -c 'remutex show --json n | grep -q "\"fence\":$REMUTEX_FENCE,"'`)
	s.expect(0, `remutex run n -n --ttl 5 -- echo "flags may follow NAME"`, "flags may")
	s.expect(0, `remutex run n -n --ttl 5 -c 'echo $((6 * 7))'`, "42")
	s.expect(exitUsage, `remutex run n -n -c echo more`, "exactly one")
	s.expect(0, `remutex run n printf %s "$(printf '\377')" >out && printf '\377' | cmp out`)
	s.expect(0, `remutex run n -c 'echo three >&3; echo four >&4' 3>out 4>>out2; cat out out2`, "three\nfour\n")
	s.expect(0, `trap '' HUP; remutex run n -c 'kill -HUP $$'`)
	s.expect(128+9, `remutex run n -- sh -c 'kill -9 $$'`)
	s.expect(exitNotFound, "remutex run n -- no-such-command", "no-such-command")
	s.expect(exitNotFound, "remutex run n -- ./no-such-file")
	s.expect(exitCannotRun, "remutex run n -- ./redis.conf", "redis.conf")
	s.expect(exitCannotRun, "remutex run n -- /")
	s.expect(1, "remutex show n")
}

func TestABusyLock(t *testing.T) {
	s := newShell(t)
	mu := s.locks.Mutex("n")
	mu.Lock()
	for flags, status := range map[string]int{"-n": 1, "-w 0": 1, "-w 0.001": 1, "-w .2": 1, "-w 100ms -E 42": 42, "-nE0": 0} {
		if output := s.expect(status, "remutex run "+flags+" n -- echo ran"); output != "" {
			t.Errorf("%s printed %q", flags, output)
		}
	}
	s.awaitWaiters("n", 0)

	interrupted := s.start("exec remutex run n -- echo ran")
	s.awaitWaiters("n", 1)
	s.ok(interrupted.Process.Signal(syscall.SIGTERM))
	interrupted.diesOf(syscall.SIGTERM)
	if lock, _ := s.locks.Inspect(t.Context(), "n"); lock.Waiters != 0 {
		t.Error("it kept its place in line")
	}

	killed := s.start("exec remutex run n -- echo ran")
	s.awaitWaiters("n", 1)
	s.ok(killed.Process.Kill())
	if output := killed.rest(); output != "" {
		t.Errorf("a waiter that was killed printed %q", output)
	}
	s.awaitWaiters("n", 0)

	waiter := s.start("exec remutex run -w 2m n -- echo ran")
	s.awaitWaiters("n", 1)
	mu.Unlock()
	if output := waiter.rest(); output != "ran\n" {
		t.Errorf("away from a terminal it printed %q", output)
	}
	waiter.exits(0)
}

func TestACronJobOnFiveHostsRunsOnce(t *testing.T) {
	s := newShell(t)
	output := s.expect(0, "for host in 1 2 3 4 5; do remutex run -n -E 0 --min-hold 1m job -- echo ran & done; wait; "+
		"remutex run -n job -- echo ran; remutex show job", "min-hold")
	if strings.Count(output, "ran\n") != 1 {
		t.Errorf("got\n%s", output)
	}
}

func TestACronJobWaitsOutAClosureLongerThanItWaitsForAnAnswer(t *testing.T) {
	s := newShell(t)
	s.closeFor(reachTimeout + time.Second)
	s.expect(0, "remutex run -n n -- echo ran", "ran")
}

func TestRedisCannotBeReached(t *testing.T) {
	s := newShell(t)
	s.ok(s.server.Freeze())
	s.expect(exitUnavailable, "remutex run -w 1 n -- echo ran", "unavailable")
	s.server.Kill()
	for _, command := range []string{"run n -- true", "run -n n -- true", "ls", "show n", "revoke n"} {
		s.expect(exitUnavailable, "remutex "+command, "refused")
	}
}

func TestAClosedStderrDoesNotKillTheWrapper(t *testing.T) {
	s := newShell(t)
	r := s.start(`{ remutex run --ttl 2 n -- sh -c 'echo in; sleep 600; :'; echo "status $?" >&3; } 3>&2 2>&1 | { head -1; exec <&-; echo closed; }`)
	r.await("closed")
	s.expect(0, "remutex revoke n")
	r.await("status 75")
	r.rest()
}

func TestALossFoundAtTheUnlockIsReported(t *testing.T) {
	s := newShell(t)
	r := s.start("exec remutex run n -- sh -c 'echo in; cat'")
	r.await("in")
	s.server.Admin.Del(t.Context(), "remutex:n")
	s.ok(r.input.Close())
	r.exits(exitLost)
}

func TestAWaitOutlastsAServerThatIsDownAtFirst(t *testing.T) {
	s := bareShell(t)
	s.server.Kill()
	s.expect(exitUnavailable, "remutex run -w 0.3 n true", "refused")
	r := s.start("exec remutex run -w 1m n echo ran")
	r.await("refused")
	s.ok(s.server.Revive())
	r.await("ran\n")
	r.exits(0)
}

func TestFlagsSetTheirOptions(t *testing.T) {
	s := newShell(t)
	s.expect(exitLost, "remutex run --max-hold 0.5 a sleep 600", "as long as --max-hold allows")
	s.expect(0, "remutex run -n a true")
	s.expect(exitUnavailable, "remutex run -n --restart-grace 1h b true", "--restart-grace asks for")
	s.expect(exitUnavailable, "remutex run -w 1 --replica-acks 1 c true", "replica")
}

func TestLimit(t *testing.T) {
	s := newShell(t)
	const job = "exec remutex run --limit 2 n -c 'echo in; cat'"
	first := s.start(job)
	first.await("in")
	s.start(job).await("in")
	for _, flags := range []string{"--limit 2", "-s", "-x"} {
		s.expect(exitBusy, "remutex run -n "+flags+" n true")
	}
	s.expect(0, "remutex run -n --limit 3 n true")
	third := s.start(job)
	s.awaitWaiters("n", 1)
	s.ok(first.input.Close())
	third.await("in")
}
