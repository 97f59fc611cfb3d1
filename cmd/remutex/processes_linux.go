package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// ownProgram is this very program, even if an upgrade has replaced its file.
func ownProgram() string { return "/proc/self/exe" }

// nameProcess sets the name that ps shows, which would be "exe".
func nameProcess(name string) { _ = os.WriteFile("/proc/self/comm", []byte(name), 0) }

// dieWithParent is for when the wrapper and the keeper are killed together.
func dieWithParent(sys *syscall.SysProcAttr) {
	runtime.LockOSThread() // the death signal follows the thread that forked
	sys.Pdeathsig = syscall.SIGKILL
}

// adoptOrphans has the orphans among this process's descendants become its children
// rather than init's.
func adoptOrphans() {
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) // Linux has had it since 3.4
}

// childrenOf is quick, but finds only those of the process's first thread. Adopted orphans are among them.
func childrenOf(parent int) (children []int) {
	list, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", parent))
	for word := range strings.FieldsSeq(string(list)) {
		pid, _ := strconv.Atoi(word)
		children = append(children, pid)
	}
	return children
}

// processParents maps each process to its parent. It includes zombies, whose other threads may still run.
func processParents() map[int]int {
	parents := map[int]int{}
	paths, _ := filepath.Glob("/proc/[0-9]*")
	for _, path := range paths {
		stat, _ := os.ReadFile(path + "/stat") // empty if the process is gone
		// The line is "pid (name) state parent ...", and the name can hold anything.
		if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > 1 {
			pid, _ := strconv.Atoi(filepath.Base(path))
			parents[pid], _ = strconv.Atoi(fields[1])
		}
	}
	return parents
}
