//go:build unix

package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

var forwarded = []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM}

// family is the command and its descendants. They stay in this process's group,
// so that the terminal, job control and pipelines treat them as under flock.
type family struct {
	command   *os.Process
	exited    chan int
	killed    bool // the command ended by a signal; set before exited is sent to
	suspended chan os.Signal
	strangers []int // children that this process had before, from the shell that became it
	members   []int
}

func startFamily(cmd *exec.Cmd) (*family, error) {
	f := &family{exited: make(chan int, 1), suspended: make(chan os.Signal, 1), strangers: tieToParent(cmd)}
	signal.Notify(f.suspended, unix.SIGTSTP)
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	f.command = cmd.Process
	go f.reap()
	return f, nil
}

// reap waits for any child, since adopted orphans need that too.
func (f *family) reap() {
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, 0, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return
		case pid != f.command.Pid:
		case status.Signaled():
			f.killed = true
			f.exited <- exitSignal + int(status.Signal())
		default:
			f.exited <- status.ExitStatus()
		}
	}
}

func (f *family) forward(sig os.Signal) {
	if (sig == unix.SIGINT || sig == unix.SIGQUIT) && inForeground(f.command.Pid) {
		return // the terminal has sent it to the command as well
	}
	_ = f.command.Signal(sig) // it may just have ended
}

// suspend answers Ctrl-Z. The renewals stop with this process, so the whole
// family must, also those that the terminal does not reach. It returns once this
// process is continued, and reports whether the lock is still held.
func (f *family) suspend(held context.Context) bool {
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, unix.SIGCONT)
	defer signal.Stop(continued)
	time.Sleep(100 * time.Millisecond) // for an editor to restore the terminal
	f.signal(unix.SIGSTOP)
	_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	<-continued
	select {
	case <-held.Done():
		return false
	case <-time.After(20 * time.Millisecond): // an overdue watchdog has run by then
		f.signal(unix.SIGCONT)
		return true
	}
}

// inForeground reports whether the terminal's keys reach both this process and pid.
func inForeground(pid int) bool {
	tty, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer func() { _ = tty.Close() }()
	foreground, err := unix.IoctlGetInt(int(tty.Fd()), unix.TIOCGPGRP)
	group, _ := syscall.Getpgid(pid)
	return err == nil && foreground == syscall.Getpgrp() && foreground == group
}

// end returns when all have ended, or a second after SIGKILL if some will not.
func (f *family) end(grace time.Duration) {
	const poll = 5 * time.Millisecond
	killAt := time.Now().Add(grace)
	f.signal(unix.SIGTERM)
	for time.Until(killAt) > 0 && f.signal(0) {
		time.Sleep(min(4*poll, time.Until(killAt)))
	}
	// One that forks as it is killed is caught in the next pass.
	for limit := time.Now().Add(time.Second); f.signal(unix.SIGKILL) && time.Until(limit) > 0; {
		time.Sleep(poll)
	}
}

// signal sends sig to every living member, and reports whether there is one.
func (f *family) signal(sig syscall.Signal) bool {
	parents := livingProcesses()
	// Earlier members count too: an orphan's parent may be init by now.
	members := slices.DeleteFunc(f.members, func(pid int) bool { _, lives := parents[pid]; return !lives })
	for grew := true; grew; {
		grew = false
		for pid, parent := range parents {
			ours := parent == os.Getpid() && !slices.Contains(f.strangers, pid) || slices.Contains(members, parent)
			if ours && !slices.Contains(members, pid) {
				members, grew = append(members, pid), true
			}
		}
	}
	f.members = members
	if len(parents) == 0 {
		return f.command.Signal(sig) == nil // no process table to read
	}
	for _, pid := range members {
		_ = unix.Kill(pid, sig) // it may just have ended
	}
	return len(members) > 0
}

// lockFile takes flock(2) on file: shared without waiting, or exclusive.
func lockFile(file *os.File, exclusive bool) error {
	if exclusive {
		return unix.Flock(int(file.Fd()), unix.LOCK_EX)
	}
	return unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB)
}
