package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/remutex/remutex"
)

// noticeShare is the part of its TTL that a holder has between learning of a
// loss and a rival's entry.
const noticeShare = 10

// job is one `remutex run`: it takes the lock, runs the command, and releases the lock.
type job struct {
	*server
	leaseFlags
	name, note                    string
	argv                          []string
	shared, nonblock              bool
	limit                         int64 // 0 unless the lock is a semaphore
	wait, minHold, maxHold, grace time.Duration
	busyStatus                    int

	locks    *remutex.Client
	signals  <-chan os.Signal
	released bool
}

// catchSignals returns those that are for the command.
func catchSignals() chan os.Signal {
	signals := make(chan os.Signal, 16)
	for _, sig := range forwarded {
		if !signal.Ignored(sig) { // as under nohup; the command inherits that
			signal.Notify(signals, sig)
		}
	}
	// A message to a closed stderr must not kill this process and leave the command unwatched.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return signals
}

func (j *job) run(signals <-chan os.Signal) (err error) {
	j.signals = signals
	j.settleTimes()
	j.locks, err = j.connect(append(j.options(), remutex.WithMinHold(j.minHold), remutex.WithMaxHold(j.maxHold), remutex.WithNote(j.note))...)
	if err != nil {
		return err
	}
	// A command that cannot run should not use up a minimum hold.
	path, err := lookPath(j.argv[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return cannotRun(err)
	}
	defer j.close()

	hold, err := j.enter()
	if err != nil {
		return err
	}
	result := j.supervise(hold, path)
	err = hold.Release()
	if j.released = err == nil; errors.Is(err, remutex.ErrLost) {
		return exit{status: exitLost, err: result.err} // the library has logged why
	}
	return result
}

// lookPath searches where execvp does if there is no PATH, as under `env -i`.
func lookPath(program string) (string, error) {
	if _, set := os.LookupEnv("PATH"); !set && os.Setenv("PATH", "/bin:/usr/bin") == nil {
		defer func() { _ = os.Unsetenv("PATH") }() // the command does not inherit it
	}
	return exec.LookPath(program)
}

// settleTimes makes the grace fit into the notice that the TTL gives of a loss.
func (j *job) settleTimes() {
	if !j.given("ttl") {
		j.ttl = max(j.enclosingTTL(), min(j.grace, 24*time.Hour)*noticeShare)
	}
	notice := j.ttl / noticeShare
	if j.grace > notice {
		j.say("--grace is cut to %v, a tenth of --ttl, to end the command before anybody else can lock", notice)
	}
	if j.grace > notice || !j.given("grace") {
		j.grace = notice
	}
}

// supervise runs the command until it ends, or ends it when the hold does.
func (j *job) supervise(hold *remutex.Hold, path string) exit {
	if err := errors.Join(os.Setenv("REMUTEX_NAME", j.name), os.Setenv("REMUTEX_FENCE", strconv.FormatInt(hold.Fence(), 10))); err != nil {
		return cannotRun(err)
	}
	j.report("executing %s", printable(j.argv[0]))
	family := newFamily()
	held := hold.Context(context.Background()) // made last, since that notices a pause past the lease
	if held.Err() != nil {
		return failed(context.Cause(held))
	}
	if err := family.start(path, j.argv); err != nil {
		return cannotRun(&fs.PathError{Op: "executing", Path: path, Err: err})
	}
	result, interrupted := family.wait(held, j.signals)
	grace := j.grace
	switch {
	case held.Err() != nil:
		result = exit{status: exitLost, err: fmt.Errorf("the lock %s was lost, so the command was stopped", printable(j.name))}
	case result.signal == syscall.SIGKILL:
		grace = 0
	case result.signal == 0 && !interrupted:
		family.dismiss()
		return result
	}
	// A shell that is killed leaves its children working, so they are ended too.
	if err := family.end(held, grace); err != nil {
		result.err = errors.Join(result.err, err)
	}
	return result
}

// report prints what flock --verbose does, and on stdout as it does.
func (j *job) report(format string, args ...any) {
	if j.verbose {
		fmt.Printf("remutex: "+format+"\n", args...)
	}
}

// close gives up a place in line, but does not wait long for a silent server.
func (j *job) close() {
	closed := make(chan struct{})
	go func() {
		_ = j.locks.Close() // what it leaves expires
		close(closed)
	}()
	patience := 500 * time.Millisecond
	if j.released {
		patience = 3 * time.Second // a failover may have lost the release
	}
	select {
	case <-closed:
	case <-time.After(patience):
	}
}

func cannotRun(err error) exit {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exit{status: exitNotFound, err: err}
	}
	return exit{status: exitCannotRun, err: err}
}
