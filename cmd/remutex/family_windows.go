package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

var forwarded = []os.Signal{os.Interrupt, syscall.SIGTERM}

// family is the command and its descendants.
type family struct {
	command   *os.Process
	exited    chan int
	killed    bool           // never
	suspended chan os.Signal // nil
}

func startFamily(cmd *exec.Cmd) (*family, error) {
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	f := &family{command: cmd.Process, exited: make(chan int, 1)}
	go func() {
		_ = cmd.Wait() // the state says how it ended
		f.exited <- cmd.ProcessState.ExitCode()
	}()
	return f, nil
}

// forward does nothing: the console sends its events to the command as well.
func (*family) forward(os.Signal) {}

// end kills the tree at once, since Windows has no SIGTERM.
func (f *family) end(time.Duration) {
	_ = exec.Command("taskkill", "/F", "/T", "/PID", strconv.Itoa(f.command.Pid)).Run()
	_ = f.command.Kill() // in case that failed
}

func (*family) suspend(context.Context) bool { return true }

func lockFile(*os.File, bool) error { return errors.ErrUnsupported }
