//go:build unix && !linux

package main

import (
	"fmt"
	"os/exec"
	"strings"
)

// tieToParent does nothing: macOS has no death signal and no subreaper.
func tieToParent(*exec.Cmd) (children []int) { return nil }

// livingProcesses maps each process to its parent.
func livingProcesses() map[int]int {
	ps := exec.Command("/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "state=")
	table, _ := ps.Output() // reap may have taken its status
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
