package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// tieToParent has cmd die with this process, and its orphans become ours rather
// than init's. It returns the children that this process has already.
func tieToParent(cmd *exec.Cmd) (children []int) {
	runtime.LockOSThread() // the death signal follows the thread that forked
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) // without it, only early orphans escape
	list, _ := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/children", os.Getpid()))
	for word := range strings.FieldsSeq(string(list)) {
		pid, _ := strconv.Atoi(word)
		children = append(children, pid)
	}
	return children
}

// livingProcesses maps each process to its parent.
func livingProcesses() map[int]int {
	parents := map[int]int{}
	paths, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range paths {
		stat, _ := os.ReadFile(path) // empty if the process has ended
		// The line is "pid (name) state parent ...", and the name can hold anything.
		if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > 1 && fields[0] != "Z" {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			parents[pid], _ = strconv.Atoi(fields[1])
		}
	}
	return parents
}
