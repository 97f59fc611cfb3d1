//go:build unix && !linux

package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

func ownProgram() string {
	path, _ := os.Executable() // starting "" fails too
	return path
}

// macOS cannot rename a process, and has no death signal and no subreaper.

func nameProcess(string)                 {}
func dieWithParent(*syscall.SysProcAttr) {}
func adoptOrphans()                      {}
func childrenOf(int) []int               { return nil }

// processParents maps each living process to its parent.
func processParents() map[int]int {
	ps := exec.Command("/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "state=")
	table, _ := ps.Output()
	parents := map[int]int{}
	for line := range strings.Lines(string(table)) {
		var pid, parent int
		var state string
		if _, err := fmt.Sscan(line, &pid, &parent, &state); err == nil && pid != ps.Process.Pid && state[0] != 'Z' {
			parents[pid] = parent
		}
	}
	return parents
}
