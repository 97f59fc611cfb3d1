package redistest

import (
	"os/exec"
	"syscall"
)

// DieWithParent keeps cmd from outliving a test that crashes or times out.
func DieWithParent(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
