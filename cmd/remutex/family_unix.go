//go:build unix

package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	posixShell = "/bin/sh"
	// gatherTime is how long a signal waits for copies of itself. systemd and timeout(1)
	// signal the wrapper first, and all of the job's processes a moment later.
	gatherTime = 50 * time.Millisecond
)

var (
	// terminating are the signals that ask for the whole job to end.
	terminating     = []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM}
	forwarded       = append([]os.Signal{unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM}, terminating...)
	standardStreams = []uintptr{0, 1, 2}
)

func shellCommand(line string) []string {
	return []string{cmp.Or(os.Getenv("SHELL"), posixShell), "-c", line}
}

// family is the command and its descendants, as the keeper sees them. They are in the
// wrapper's process group, so that the terminal, job control and pipelines treat them as under flock.
type family struct {
	*descendants
	group      int // the wrapper's; 0 if its leader is outside this PID namespace
	command    int
	witness    *witness
	childEnded chan os.Signal
}

func newFamily() *family {
	f := &family{descendants: adoptDescendants(), group: syscall.Getpgrp(), childEnded: make(chan os.Signal, 1)}
	signal.Notify(f.childEnded, unix.SIGCHLD)
	if f.group != 0 { // or else the command could not join it, and must inherit it
		leaveGroup()
	}
	// A child that the group's Ctrl-Z stops before its exec blocks this process, so no command may be running yet.
	f.witness = startWitness(f.joining())
	return f
}

// leaveGroup comes before there is a command, so that a SIGKILL to the wrapper's group
// always leaves somebody to end the descendants that have left it.
func leaveGroup() {
	// The leader of a group may not call setsid, so the new group is founded by a child that does nothing else.
	founder, err := syscall.ForkExec(ownProgram(), []string{"remutex", "--version"}, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{Setpgid: true}})
	if err == nil {
		_ = syscall.Setpgid(0, founder) // if it fails, start leaves the group a moment later
		_ = unix.Kill(founder, unix.SIGKILL)
	}
}

func (f *family) start(path string, argv []string) (err error) {
	attr := &syscall.ProcAttr{Env: os.Environ(), Files: standardStreams, Sys: f.joining()}
	dieWithParent(attr.Sys)
	if f.command, err = syscall.ForkExec(path, argv, attr); errors.Is(err, syscall.ENOEXEC) {
		// As execvp does for a script without a #! line.
		f.command, err = syscall.ForkExec(posixShell, append([]string{posixShell, path}, argv[1:]...), attr)
	}
	if err != nil {
		return err
	}
	f.members = []int{f.command} // even if the process table cannot be read
	f.witness.forget()           // the command has missed any signal so far
	// The kernel takes a parent in another group of the same session for a shell with job control.
	// It would let Ctrl-Z stop the job where no shell can continue it, as under `ssh -t`.
	_, _ = unix.Setsid()
	return nil
}

func (f *family) joining() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: f.group != 0, Pgid: f.group}
}

// wait passes on signals until the command or held ends, or the wrapper dies.
// interrupted says that the job has had a signal that asks it to end.
func (f *family) wait(held context.Context, signals <-chan os.Signal) (result exit, interrupted bool) {
	defer f.witness.stop()
	var gathered []os.Signal
	var due <-chan time.Time
	for exited := false; !exited; {
		select {
		case <-held.Done():
			return exit{}, interrupted
		case sig := <-signals:
			if sig == unix.SIGKILL {
				return killedBy(unix.SIGKILL), true
			}
			if len(gathered) == 0 {
				due = time.After(gatherTime)
			}
			if !slices.Contains(gathered, sig) {
				gathered = append(gathered, sig)
			}
			interrupted = interrupted || slices.Contains(terminating, sig)
		case <-due:
			f.forward(held, gathered)
			gathered = nil
		case <-f.childEnded:
			reap(func(pid int, status syscall.WaitStatus) {
				if pid == f.command {
					result, exited = exitOf(status), true
				}
			})
		}
	}
	// The command may have answered Ctrl-C sooner than the wrapper could report it. That
	// matters only if it has left descendants, and asking would slow a short run.
	if slices.ContainsFunc(childrenOf(os.Getpid()), func(pid int) bool { return pid != f.witness.pid }) {
		f.witness.ask(held)
	}
	return result, interrupted || slices.ContainsFunc(terminating, f.witness.take)
}

// forward sends the command those signals that have not reached it through its process group.
func (f *family) forward(held context.Context, signals []os.Signal) {
	f.witness.ask(held)
	for _, sig := range signals {
		if !f.witness.take(sig) || !inGroup(f.command, f.group) {
			_ = unix.Kill(f.command, sig.(syscall.Signal)) // it may just have ended
		}
	}
}

// dismiss lets the daemons that the command has left go on.
func (*family) dismiss() {}
