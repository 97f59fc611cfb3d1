//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// descendants are the processes below this one. Only one goroutine may reap and signal
// them: a child that is not reaped stays in the process table, so a search that finds no
// child proves that none is left, however fast they fork and exit.
type descendants struct {
	strangers []int // children that this process had before, from the shell that became it
	members   []int
	grew      time.Time // when the latest member was found
}

func adoptDescendants() *descendants {
	adoptOrphans()
	return &descendants{strangers: childrenOf(os.Getpid())}
}

// noticeError is a loss that says how long rivals still stay out. While a replica
// lags, that can be less than a tenth of the TTL.
type noticeError interface {
	error
	Notice() time.Duration
}

// end sends SIGTERM, and after grace SIGKILL, and returns when all have ended. Some may
// withstand that, as those of another user do. It waits for them for as long as the lock is
// held, so that they do not work beside the next holder.
func (d *descendants) end(held context.Context, grace time.Duration) error {
	killAt := time.Now().Add(grace)
	for sig := unix.SIGTERM; ; sig = 0 {
		// The lock may also be lost during the grace.
		if loss, ok := errors.AsType[noticeError](context.Cause(held)); ok && loss.Notice() < time.Until(killAt) {
			killAt = time.Now().Add(loss.Notice())
		}
		if time.Until(killAt) <= 0 || !d.signal(sig) {
			break
		}
		time.Sleep(min(20*time.Millisecond, time.Until(killAt)))
	}
	for d.grew = time.Now(); ; {
		d.killBelow(os.Getpid())
		switch {
		case !d.signal(unix.SIGKILL):
			return nil
		case time.Since(d.grew) < time.Second:
			time.Sleep(2 * time.Millisecond)
		case held.Err() == nil:
			time.Sleep(200 * time.Millisecond)
		default:
			return fmt.Errorf("processes %v of the command could not be killed", d.members)
		}
	}
}

// killBelow catches a descendant that keeps forking and exiting, which would outrun signal's
// search of the whole process table. It kills each before it lists its children, so it can have no more.
func (d *descendants) killBelow(parent int) {
	for _, pid := range childrenOf(parent) {
		if !slices.Contains(d.strangers, pid) {
			_ = unix.Kill(pid, unix.SIGKILL) // signal finds those that are left
			d.killBelow(pid)
		}
	}
}

// signal sends sig to every descendant, and reports whether there is one.
func (d *descendants) signal(sig syscall.Signal) bool {
	hasChildren := reap(func(int, syscall.WaitStatus) {})
	parents, self := processParents(), os.Getpid()
	// Earlier members count too: where orphans cannot be adopted, their parent is init by now.
	d.members = slices.DeleteFunc(d.members, func(pid int) bool { return errors.Is(unix.Kill(pid, 0), unix.ESRCH) })
	for found := true; found; {
		found = false
		for pid, parent := range parents {
			ours := parent == self && !slices.Contains(d.strangers, pid) || slices.Contains(d.members, parent)
			if ours && !slices.Contains(d.members, pid) {
				d.members, d.grew, found = append(d.members, pid), time.Now(), true
			}
		}
	}
	for _, pid := range d.members {
		_ = unix.Kill(pid, sig) // it may just have ended
	}
	return len(d.members) > 0 || hasChildren && len(d.strangers) == 0 // the table may hide another user's
}

// reap calls ended for each child that has, and reports whether any is left.
func reap(ended func(pid int, status syscall.WaitStatus)) bool {
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil || pid == 0:
			return err == nil
		default:
			ended(pid, status)
		}
	}
}

func exitOf(status syscall.WaitStatus) exit {
	if status.Signaled() {
		return killedBy(status.Signal())
	}
	return exit{status: status.ExitStatus()}
}

func inGroup(pid, group int) bool {
	found, err := syscall.Getpgid(pid)
	return err == nil && found == group
}
