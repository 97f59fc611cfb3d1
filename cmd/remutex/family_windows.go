package main

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/windows"
)

var forwarded = []os.Signal{os.Interrupt, syscall.SIGTERM}

func shellCommand(line string) []string {
	return []string{cmp.Or(os.Getenv("ComSpec"), "cmd.exe"), "/c", line}
}

// family is the command and its descendants.
type family struct {
	command *exec.Cmd
	job     windows.Handle
}

// newFamily puts this process into a job object, which its descendants inherit,
// and which kills them all when this process ends. Without one, only end kills them.
func newFamily() *family {
	f := &family{}
	f.job, _ = windows.CreateJobObject(nil, nil)
	f.setLimits(windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)
	_ = windows.AssignProcessToJobObject(f.job, windows.CurrentProcess())
	return f
}

func (f *family) setLimits(flags uint32) {
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = flags
	_, _ = windows.SetInformationJobObject(f.job, windows.JobObjectExtendedLimitInformation, uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
}

func (f *family) start(path string, argv []string) error {
	f.command = &exec.Cmd{Path: path, Args: argv, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	return f.command.Start()
}

// wait returns when the command or held ends. It passes on no signal: the console sends its events to the command as well.
func (f *family) wait(held context.Context, signals <-chan os.Signal) (result exit, interrupted bool) {
	exited := make(chan struct{})
	go func() {
		_ = f.command.Wait() // the state says how it ended
		close(exited)
	}()
	select {
	case <-exited:
		result.status = f.command.ProcessState.ExitCode()
	case <-held.Done():
	}
	return result, len(signals) > 0
}

// end kills the tree at once, since Windows has no SIGTERM. Orphans die when this process exits.
func (f *family) end(context.Context, time.Duration) error {
	_ = exec.Command("taskkill", "/F", "/T", "/PID", strconv.Itoa(f.command.Process.Pid)).Run()
	_ = f.command.Process.Kill() // in case that failed
	return nil
}

// dismiss lets the daemons that the command has left go on.
func (f *family) dismiss() { f.setLimits(0) }
