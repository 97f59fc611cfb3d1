// Command remutex runs commands under a distributed lock, as flock(1) does under
// a local one, and shows and revokes locks.
package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime/debug"
	"syscall"

	"github.com/redis/go-redis/v9/logging"
	"github.com/spf13/cobra"

	"github.com/remutex/remutex"
)

// Exit statuses, those from 64 to 75 as in sysexits(3).
const (
	exitBusy        = 1
	exitUsage       = 64
	exitUnavailable = 69
	exitLost        = 75
	exitCannotRun   = 126
	exitNotFound    = 127
	exitSignal      = 128
)

// exit ends the program with a status, and with a message if it has an error.
type exit struct {
	status int
	err    error
	signal syscall.Signal // to die of, where the system allows it
}

func (e exit) Error() string { return fmt.Sprint("exit status ", e.status) }

func killedBy(sig syscall.Signal) exit { return exit{status: exitSignal + int(sig), signal: sig} }

// failed gives an error of the library its status.
func failed(err error) exit {
	status := exitUnavailable
	switch {
	case errors.Is(err, remutex.ErrInvalid):
		status = exitUsage
	case errors.Is(err, remutex.ErrNotHeld):
		status = 1
	case errors.Is(err, remutex.ErrLost):
		status = exitLost
	}
	return exit{status: status, err: err}
}

// mistypedLogin finds a password in an argument that a usage error quotes.
var mistypedLogin = regexp.MustCompile(`:[^:]*@`)

func main() {
	logging.Disable() // go-redis's faults reach us as errors
	role, args := takeRole()
	s := &server{stderr: &messages{to: os.Stderr}}
	root := rootCommand(s, role)
	root.SetArgs(args)
	cmd, err := root.ExecuteC()
	e, ok := errors.AsType[exit](err)
	switch {
	case err != nil && !ok:
		s.say("%s", mistypedLogin.ReplaceAllString(err.Error(), ":***@"))
		s.say("try '%s --help'", cmd.CommandPath())
		e.status = exitUsage
	case e.err != nil:
		s.say("%v", e.err)
	}
	role.exit(e)
}

func rootCommand(s *server, role role) *cobra.Command {
	root := &cobra.Command{
		Use:   "remutex",
		Short: "Run commands under a lock on Redis, and look after such locks",
		Long: `Run commands under a lock on Redis, and look after such locks.

The server is --redis, or else $REDIS_URL, or else localhost:
  redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]
  redis+cluster://[[USER]:PASSWORD@]HOST:PORT[?addr=HOST:PORT...]
  redis+sentinel://HOST:PORT[/DB]?master_name=NAME[&addr=HOST:PORT...][&password=PASSWORD]
  unix:///PATH
For TLS, start with rediss in place of redis. valkey and valkeys mean the same.`,
		Example: `  remutex run -n --min-hold 10m nightly ./report.sh
  remutex ls 'order:*'
  remutex revoke nightly`,
		Version:           version(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{HiddenDefaultCmd: true},
		RunE: func(*cobra.Command, []string) error {
			return errors.New("say what to do: run, ls, show, revoke or status")
		},
	}
	root.SetErr(s.stderr)
	// $REDIS_URL is not the flag's default, which the help would print.
	root.PersistentFlags().StringVar(&s.url, "redis", "", "the server's `URL` (default $REDIS_URL, or localhost)")
	root.PersistentFlags().StringVar(&s.prefix, "prefix", "remutex:", "the `text` before each lock's name in its key")
	root.AddCommand(runCommand(s, role), lsCommand(s), showCommand(s), revokeCommand(s), statusCommand(s))
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
