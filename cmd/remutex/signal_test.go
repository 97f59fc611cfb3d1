//go:build unix

package main

import (
	"bufio"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// echoSignalsArg has the test binary run echoSignals, which prints each signal and
// each line of input, and ends with its input.
const echoSignalsArg = "echo-signals"

func echoSignals() {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, forwarded...)
	fmt.Println("pids", os.Getppid(), os.Getpid())
	go func() {
		for sig := range signals {
			fmt.Printf("signal %d.\n", sig)
		}
	}()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fmt.Println("read", lines.Text())
	}
	syscall.Exit(3) // under -race, os.Exit takes a second
}

func (s shell) echoCommand() string {
	self, err := os.Executable()
	s.ok(err)
	return fmt.Sprintf("'%s' %s", self, echoSignalsArg)
}

// awaitEcho returns the parent and the id of echoSignals, once the run around it is passing on signals.
func (r running) awaitEcho() (keeper, command int) {
	r.Helper()
	_, pids, _ := strings.Cut(r.await("pids "), "pids ")
	_, err := fmt.Sscan(pids, &keeper, &command)
	r.ok(err)
	r.flushSignals(keeper)
	return keeper, command
}

// flushSignals sends SIGALRM through wrapper, and returns all output up to its arrival.
// Any signal that wrapper had before, and passes on, comes first.
func (r running) flushSignals(wrapper int) string {
	r.Helper()
	r.ok(syscall.Kill(wrapper, syscall.SIGALRM))
	return r.await(report(syscall.SIGALRM))
}

func report(sig syscall.Signal) string { return "signal " + strconv.Itoa(int(sig)) + "." }

// arrivesOnce follows the sending of sig.
func (r running) arrivesOnce(sig syscall.Signal, wrapper int) {
	r.Helper()
	r.await(report(sig))
	// Two signals that are passed on together may arrive in either order, hence the second flush.
	if output := r.flushSignals(wrapper) + r.flushSignals(wrapper); strings.Contains(output, report(sig)) {
		r.Errorf("%v arrived twice", sig)
	}
}

func TestEachSignalArrivesOnce(t *testing.T) {
	t.Parallel()
	all := []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2}
	for name, c := range map[string]struct {
		before  string
		signals []syscall.Signal
	}{
		"plain":            {"", all},
		"nested":           {"remutex run n ", all[3:4]},
		"in another group": {"setsid ", all[3:4]},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShell(t)
			if c.before == "setsid " {
				s.need("setsid")
			}
			r := s.start("exec remutex run n " + c.before + s.echoCommand())
			keeper, _ := r.awaitEcho()
			wrapper := r.Process.Pid
			for _, sig := range c.signals {
				for _, target := range []int{-wrapper, wrapper} {
					s.ok(syscall.Kill(target, sig))
					r.arrivesOnce(sig, wrapper)
				}
			}
			s.ok(syscall.Kill(keeper, syscall.SIGTERM)) // the process that ls shows
			r.arrivesOnce(syscall.SIGTERM, wrapper)
			s.ok(r.input.Close())
			r.exits(3)
			s.expect(1, "remutex show n")
		})
	}
}

func TestTheWrapperDiesOfTheCommandsSignal(t *testing.T) {
	s := newShell(t)
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGSEGV, syscall.SIGUSR1, syscall.SIGPIPE, syscall.SIGKILL} {
		s.start(fmt.Sprintf("ulimit -c unlimited; exec remutex run -n n sh -c 'ulimit -c 0; kill -%d $$'", sig)).diesOf(sig)
	}
	s.start("exec remutex run -n n -c 'exit 130'").exits(130)
}

func TestOnATerminal(t *testing.T) {
	s := newShell(t)
	mu := s.locks.Mutex("n")
	mu.Lock()
	r := s.startOnTerminal("exec remutex run n " + s.echoCommand() + " </dev/tty")
	host, _ := os.Hostname()
	r.await(fmt.Sprintf("waiting for n, held by %s:%d for ", host, os.Getpid()))
	mu.Unlock()
	r.awaitEcho()
	for key, sig := range map[string]syscall.Signal{"\x03": syscall.SIGINT, "\x1c": syscall.SIGQUIT} {
		r.send(key)
		r.arrivesOnce(sig, r.Process.Pid)
	}
	// One that is not from the terminal has not reached the command, although that is in the foreground.
	s.ok(r.Process.Signal(syscall.SIGINT))
	r.arrivesOnce(syscall.SIGINT, r.Process.Pid)
	// No shell could continue this job, so Ctrl-Z must not stop it.
	r.send("\x1ahello\n")
	r.await("read hello")
	r.flushSignals(r.Process.Pid)
	r.send("\x04")
	r.exits(3)
}

func TestCtrlCStopsTheCallingScript(t *testing.T) {
	s := newShell(t)
	s.need("bash")
	s.locks.Mutex("busy").Lock()
	for name, phrase := range map[string]string{"free": "in", "busy": "waiting"} {
		r := s.startOnTerminal(`exec bash -c 'remutex run ` + name + ` sh -c "echo in; exec cat"; exit 9'`)
		r.await(phrase)
		r.send("\x03")
		r.diesOf(syscall.SIGINT)
	}
	s.expect(1, "remutex show free")
}
