//go:build unix

package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// witness is a shell in the job's process group that tells which signals it has had.
// The wrapper cannot tell a signal to itself, which it must pass on, from one to its
// group or from the terminal, which the command has had too. Only the latter reach the witness.
type witness struct {
	socket  *os.File // nil if it could not be started, and then every signal is passed on
	reports *bufio.Reader
	pid     int
	asked   int
	seen    map[os.Signal]bool
}

// witnessScript prints the number of each signal, and repeats each line that it reads, until
// its input ends. A signal makes read fail just as the end does; again tells them apart.
func witnessScript() string {
	script := "trap '' TSTP TTIN TTOU; "
	for _, sig := range forwarded {
		script += fmt.Sprintf("trap 'again=1; echo %d' %[1]d; ", sig)
	}
	return script + `while again=; read -r line && echo "$line" || [ "$again" ]; do :; done`
}

func startWitness(sys *syscall.SysProcAttr) *witness {
	w := &witness{seen: map[os.Signal]bool{}}
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return w
	}
	defer func() { _ = syscall.Close(ends[1]) }()
	syscall.CloseOnExec(ends[0])
	_ = syscall.SetNonblock(ends[0], true) // which gives the file deadlines
	socket, theirs := os.NewFile(uintptr(ends[0]), "the witness"), uintptr(ends[1])
	w.pid, err = syscall.ForkExec(posixShell, []string{"signal-witness", "-c", witnessScript()},
		&syscall.ProcAttr{Files: []uintptr{theirs, theirs, theirs}, Sys: sys})
	if err == nil {
		w.socket, w.reports = socket, bufio.NewReader(socket)
	}
	return w
}

// forgetLine marks the place in the witness's reports up to which they do not count.
const forgetLine = "forget\n"

// forget drops the signals that the witness has had so far. It does not wait for the witness to start.
func (w *witness) forget() {
	_, _ = w.socket.WriteString(forgetLine) // one that is missing or dead reports nothing more
}

// ask learns of all the signals that the witness has had so far. The shell runs its traps
// before it repeats the question. If it is stopped or dead, or held ends, ask learns less.
func (w *witness) ask(held context.Context) {
	if w.socket == nil {
		return
	}
	_ = w.socket.SetDeadline(time.Now().Add(time.Second))
	defer context.AfterFunc(held, func() { _ = w.socket.SetDeadline(time.Now()) })()
	w.asked++
	question := fmt.Sprintf("question %d\n", w.asked)
	_, err := w.socket.WriteString(question)
	for line := ""; err == nil && line != question; {
		line, err = w.reports.ReadString('\n')
		if sig, err := strconv.Atoi(strings.TrimSpace(line)); err == nil {
			w.seen[syscall.Signal(sig)] = true
		} else if line == forgetLine {
			clear(w.seen)
		}
	}
}

// take reports whether the witness has had sig since the last take.
func (w *witness) take(sig os.Signal) bool {
	defer delete(w.seen, sig)
	return w.seen[sig]
}

// stop reaps it too, since a container's first process may not.
func (w *witness) stop() {
	if w.socket == nil {
		return
	}
	// If it has been reaped already, its id may be another's.
	if pid, err := syscall.Wait4(w.pid, nil, syscall.WNOHANG, nil); pid == 0 && err == nil {
		_ = syscall.Kill(w.pid, syscall.SIGKILL)
		_, _ = syscall.Wait4(w.pid, nil, 0, nil)
	}
}
