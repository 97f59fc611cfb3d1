package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"
)

// terminating are the signals that ask for the whole job to end.
var terminating = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}

// noticeError is a loss that says how long rivals still stay out. While a replica
// lags, that can be less than a tenth of the TTL.
type noticeError interface {
	error
	Notice() time.Duration
}

// supervise runs the command until it and the runs nested in it have ended, or
// ends them when held does. heirs is nil in a run that is itself nested.
func (j *job) supervise(held context.Context, h hold, heirs *register, path string, argv []string) error {
	if held.Err() != nil {
		return failed(context.Cause(held))
	}
	env := append(os.Environ(), "REMUTEX_NAME="+j.name, fmt.Sprint("REMUTEX_FENCE=", h.fence), j.bequeath(h))
	family, err := startFamily(&exec.Cmd{Path: path, Args: argv, Env: env, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr})
	if err != nil {
		return cannotRun(err)
	}
	var (
		status     int
		terminated bool
		done       <-chan struct{} // nil while the command runs
		grace      = min(j.grace, h.ttl/noticeShare)
	)
	for held.Err() == nil {
		select {
		case sig := <-j.signals:
			family.forward(sig)
			terminated = terminated || slices.Contains(terminating, sig)
		case <-family.suspended:
			if !family.suspend(held) {
				grace = 0 // a rival may have been inside for long
			}
		case status = <-family.exited:
			terminated, done = terminated || family.killed, heirs.emptied()
		case <-done:
			if held.Err() == nil {
				return exit{status: status}
			}
		case <-held.Done():
		}
		if terminated && done != nil {
			family.end(grace) // a shell that is killed leaves its children working
		}
	}
	if errors.Is(context.Cause(held), errOvertaken) {
		grace = 0
	}
	if loss, ok := errors.AsType[noticeError](context.Cause(held)); ok {
		grace = min(grace, loss.Notice())
	}
	family.end(grace)
	return exit{exitLost, fmt.Errorf("the lock %s was lost, so the command was stopped", printable(j.name))}
}
