//go:build !linux

package redistest

import "os/exec"

// DieWithParent does nothing: only Linux can tie a child to its parent.
func DieWithParent(*exec.Cmd) {}
