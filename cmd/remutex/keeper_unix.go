//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// A process can do nothing about its own SIGKILL or SIGSTOP, so a run is two processes,
// each of which covers for the other:
//
//	wrapper         what the user started; it passes on signals and the exit status
//	└─ keeper       holds the lock, and has left the job's process group and session
//	   ├─ command   in the job's process group, as under flock
//	   └─ witness   in that group too; see witness_unix.go
//
//	The wrapper, or the whole group, is killed:   the keeper kills the family, and then releases the lock.
//	The wrapper, or the whole group, is stopped:  the keeper goes on renewing.
//	The keeper is killed:                         the wrapper kills the family, before the lease runs out.
//	The keeper is stopped:                        the wrapper continues it.
//
// They share a socket. The wrapper sends its arguments, and then each signal that it gets, as JSON.
// The keeper sends one byte when it ends in good order: the signal for the wrapper to die of, or 0.

// keeperName and the keeper's arguments have nothing of the wrapper's in them, so that
// whoever kills by name or by command line does not kill both.
const keeperName = "lock-keeper"

// role is the part that this process plays. Every process but the keeper has the zero role.
type role struct {
	wrapper *os.File
	signals <-chan os.Signal // the keeper's and the wrapper's; SIGKILL says that the wrapper has died
}

// takeRole also returns the command line, which a keeper gets from its wrapper.
func takeRole() (role, []string) {
	if len(os.Args) != 2 || os.Args[0] != keeperName {
		return role{}, os.Args[1:]
	}
	signals := catchSignals()
	nameProcess(keeperName)
	fd, _ := strconv.Atoi(os.Args[1])
	syscall.CloseOnExec(fd)
	wrapper := os.NewFile(uintptr(fd), "the wrapper")
	fromWrapper := json.NewDecoder(wrapper)
	var words [][]byte // a JSON string cannot carry every argument
	if fromWrapper.Decode(&words) != nil {
		os.Exit(exitCannotRun) // the wrapper has died already
	}
	go func() {
		for sig := syscall.Signal(0); fromWrapper.Decode(&sig) == nil; {
			signals <- sig
		}
		signals <- syscall.SIGKILL
	}()
	var args []string
	for _, word := range words {
		args = append(args, string(word))
	}
	return role{wrapper, signals}, args
}

func (r role) run(j *job) error {
	if r.wrapper != nil {
		return j.run(r.signals)
	}
	signals, family := catchSignals(), adoptDescendants()
	pid, keeper, err := startKeeper()
	if err != nil {
		return exit{status: exitCannotRun, err: fmt.Errorf("starting %s to keep the lock: %w", ownProgram(), err)}
	}
	go tellKeeper(keeper, signals)
	result := awaitKeeper(pid)
	var sig [1]byte
	if n, _ := keeper.Read(sig[:]); n == 1 {
		return exit{status: result.status, signal: syscall.Signal(sig[0])}
	}
	// Nobody renews the lock any more.
	lost, cancel := context.WithCancel(context.Background())
	cancel()
	result.err = family.end(lost, 0)
	return result
}

func startKeeper() (pid int, socket *os.File, err error) {
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return 0, nil, err
	}
	// The keeper's end keeps its number. As descriptor 3, it would replace one that is meant for the command.
	defer func() { _ = syscall.Close(ends[1]) }()
	syscall.CloseOnExec(ends[0])
	pid, err = syscall.ForkExec(ownProgram(), []string{keeperName, strconv.Itoa(ends[1])}, &syscall.ProcAttr{Env: os.Environ(), Files: standardStreams})
	return pid, os.NewFile(uintptr(ends[0]), "the keeper"), err
}

// tellKeeper ignores a failed write: the keeper has ended then, which awaitKeeper finds.
func tellKeeper(keeper *os.File, signals <-chan os.Signal) {
	var words [][]byte
	for _, arg := range os.Args[1:] {
		words = append(words, []byte(arg))
	}
	toKeeper := json.NewEncoder(keeper)
	_ = toKeeper.Encode(words)
	for sig := range signals {
		_ = toKeeper.Encode(sig)
	}
}

// awaitKeeper reaps other children too, since this process may be a container's first.
func awaitKeeper(keeper int) exit {
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, syscall.WUNTRACED, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return exit{status: exitLost}
		case pid != keeper:
		case status.Exited() || status.Signaled():
			return exitOf(status)
		case !inGroup(keeper, syscall.Getpgrp()): // until it leaves the group it only waits, and Ctrl-Z may stop that
			_ = unix.Kill(keeper, unix.SIGCONT)
		}
	}
}

func (r role) exit(e exit) {
	switch {
	case r.wrapper != nil:
		_, _ = r.wrapper.Write([]byte{byte(e.signal)}) // it may have died
	case e.signal != 0:
		// A shell stops its script at Ctrl-C only if its child dies of the signal. Go cannot give
		// most signals their default action back, but an exec does. If it fails, the status must do.
		_ = syscall.Exec(posixShell, []string{"sh", "-c", fmt.Sprintf("ulimit -c 0; kill -%d $$; exit %d", e.signal, e.status)}, nil)
	}
	os.Exit(e.status)
}
