//go:build linux

package main

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/remutex/remutex/internal/redistest"
)

// startFamily runs a command whose descendants ignore SIGTERM, and leave their parent, their
// process group and their session. All share a local file lock, which shows whether any is alive.
func (s shell) startFamily(run string) (r running, keeper int) {
	s.need("flock")
	s.write("family", `exec 9>alive; flock 9; mkfifo ready
		stubborn='trap "" TERM; echo >ready; exec sleep 60'
		sh -c "$stubborn" & cat ready
		setsid sh -c "$stubborn" & cat ready
		(setsid sh -c "($stubborn) &" &); cat ready
		trap 'echo terminated' TERM
		echo "keeper $PPID"; read line; sleep 60`)
	r = s.start("exec " + run + " ./family")
	keeper, err := strconv.Atoi(strings.Fields(r.await("keeper"))[1])
	s.ok(err)
	return r, keeper
}

// familyIsGoneForTheNextHolder waits for the lock, and looks as soon as it has it.
func (s shell) familyIsGoneForTheNextHolder() {
	s.Helper()
	alive, err := os.Open(s.server.Dir + "/alive")
	s.ok(err)
	defer func() { _ = alive.Close() }()
	s.ok(s.locks.Mutex("n").LockContext(s.Context()))
	if syscall.Flock(int(alive.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
		s.Error("a descendant of the command is alive beside the next holder")
	}
}

func TestNoDescendantOutlivesTheLock(t *testing.T) {
	t.Parallel()
	wrapper := func(wrapper, _ int) int { return wrapper }
	group := func(wrapper, _ int) int { return -wrapper }
	keeper := func(_, keeper int) int { return keeper }
	// Where the TTL is an hour, the next holder shows that the lock was released as well.
	for name, c := range map[string]struct {
		run    string
		target func(wrapper, keeper int) int
		signal syscall.Signal
	}{
		"SIGKILL to the wrapper":    {"remutex run --ttl 1h n", wrapper, syscall.SIGKILL},
		"SIGABRT to the wrapper":    {"remutex run --ttl 1h n", wrapper, syscall.SIGABRT},
		"SIGKILL to the group":      {"remutex run --ttl 1h n", group, syscall.SIGKILL},
		"SIGHUP to the wrapper":     {"remutex run --ttl 1h --grace 0.1 n", wrapper, syscall.SIGHUP},
		"SIGKILL to the keeper":     {"remutex run --ttl 3 n", keeper, syscall.SIGKILL},
		"SIGKILL around nested run": {"remutex run --ttl 3 n remutex run n", wrapper, syscall.SIGKILL},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShell(t)
			r, keeper := s.startFamily(c.run)
			s.ok(syscall.Kill(c.target(r.Process.Pid, keeper), c.signal))
			s.familyIsGoneForTheNextHolder()
		})
	}
}

func TestADescendantThatKeepsForkingIsCaught(t *testing.T) {
	s := newShell(t)
	s.need("flock")
	s.write("hop", "test -e hop -a $1 -gt 0 && { sh hop $(($1 - 1)) & }")
	s.write("hopping", "exec 9>alive; flock 9; sh hop 20000; echo $PPID; cat")
	r := s.start("exec remutex run n ./hopping")
	keeper, err := strconv.Atoi(strings.TrimSpace(r.await("\n")))
	s.ok(err)
	s.ok(syscall.Kill(keeper, syscall.SIGKILL))
	r.diesOf(syscall.SIGKILL)
	s.expect(0, "flock -n alive true; gone=$?; rm hop; exit $gone")
}

func TestASignalToTheGroupEndsTheFamilyEvenIfTheWrapperIsSlowToReportIt(t *testing.T) {
	s := newShell(t)
	s.write("job", "exec 9>alive; flock 9; trap '' TERM; sleep 60 & exec "+s.echoCommand())
	r := s.start("exec remutex run --grace 0 n ./job")
	r.awaitEcho()
	s.ok(r.Process.Signal(syscall.SIGSTOP))
	s.awaitStop(r.Process.Pid)
	s.ok(syscall.Kill(-r.Process.Pid, syscall.SIGTERM))
	r.await(report(syscall.SIGTERM))
	s.ok(r.input.Close())
	s.familyIsGoneForTheNextHolder()
}

func TestAStoppedRunKeepsItsLockPastTheLease(t *testing.T) {
	s := newShell(t)
	r, keeper := s.startFamily("remutex run --ttl 3 --grace 0 n") // a full grace would leave only 30 ms to die in
	for _, pid := range []int{r.Process.Pid, keeper} {            // the wrapper too, so that the keeper's stop can be seen
		s.ok(syscall.Kill(pid, syscall.SIGSTOP))
		s.awaitStop(pid)
	}
	s.ok(r.Process.Signal(syscall.SIGCONT))
	s.ok(redistest.Await("the wrapper to continue the keeper", func() bool { return stateOf(keeper) != "T" }))
	s.ok(syscall.Kill(-r.Process.Pid, syscall.SIGSTOP))
	s.expect(exitBusy, "remutex run -w 3.5 n true")
	// And it still answers a loss.
	s.expect(0, "remutex revoke n")
	s.familyIsGoneForTheNextHolder()
	s.ok(syscall.Kill(-r.Process.Pid, syscall.SIGCONT))
	r.exits(exitLost)
}

func TestCtrlZAndFg(t *testing.T) {
	s := newShell(t)
	s.need("bash")
	mu := s.locks.Mutex("n")
	mu.Lock()
	r := s.startOnTerminal("HISTFILE= exec bash --norc --noediting -i")
	r.send("stty tostop; remutex run --ttl 3 n " + s.echoCommand() + " | cat\n")
	r.await("waiting for n")
	r.send("\x1a")
	r.await("Stopped")
	r.send("fg\n")
	mu.Unlock()
	_, command := r.awaitEcho()

	r.send("\x1a")
	r.await("Stopped")
	s.awaitStop(command) // bash does not wait for that, and the command could still read the next line
	r.send("remutex run -w 3.5 n true 2>/dev/null; echo rival $?\n")
	r.await("rival 1")
	r.send("fg\nhello\n")
	r.await("read hello")
	r.send("\x04")
	s.ok(redistest.Await("the release", func() bool { _, err := s.locks.Inspect(t.Context(), "n"); return err != nil }))
}

// awaitStop waits for every thread of the process.
func (s shell) awaitStop(pid int) {
	s.Helper()
	s.ok(redistest.Await("the stop", func() bool {
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		s.ok(err)
		return !slices.ContainsFunc(threads, func(thread os.DirEntry) bool {
			id, _ := strconv.Atoi(thread.Name())
			return stateOf(id) != "T"
		})
	}))
}

func stateOf(pid int) string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // empty if it is gone
	_, rest, _ := strings.Cut(string(status), "\nState:\t")
	state, _, _ := strings.Cut(rest, " ")
	return state
}

func TestOnLossTheFamilyEndsBeforeARivalEnters(t *testing.T) {
	s := newShell(t)
	s.do(s.server, "acl setuser holder on nopass +@all ~*")
	r, _ := s.startFamily("remutex --redis holder:secret@" + s.server.Addr + " run --ttl 5 --grace 1h n 2>log")
	s.do(s.server, "acl setuser holder -@all")
	s.familyIsGoneForTheNextHolder()
	r.await("terminated")
	r.exits(exitLost)
	s.expect(0, "cat log", "--grace is cut to 500ms", "the command was stopped")
}

func TestKillingByNameSparesTheKeeper(t *testing.T) {
	s := newShell(t)
	_, keeper := s.startFamily("remutex run n")
	names := s.expect(0, fmt.Sprintf("cat /proc/%d/comm /proc/%[1]d/cmdline", keeper), keeperName+"\n"+keeperName)
	if strings.Contains(names, "remutex") || strings.Contains(names, "family") {
		t.Errorf("got %q", names)
	}
}

func TestTheCommandDiesEvenIfWrapperAndKeeperAreKilledTogether(t *testing.T) {
	s := newShell(t)
	r := s.start("exec remutex run n -c 'echo keeper $PPID; exec sleep 600'")
	keeper, err := strconv.Atoi(strings.Fields(r.await("keeper"))[1])
	s.ok(err)
	s.ok(r.Process.Signal(syscall.SIGSTOP))
	s.awaitStop(r.Process.Pid)
	s.ok(syscall.Kill(keeper, syscall.SIGKILL))
	s.ok(r.Process.Kill())
	r.rest()
}

func TestDaemonsOutliveACommandThatEndsByItself(t *testing.T) {
	s := newShell(t)
	s.expect(0, `mkfifo later; remutex run n -c '(cat later; echo daemon) &' && remutex run -n n -c 'echo >later'`, "daemon")
}
