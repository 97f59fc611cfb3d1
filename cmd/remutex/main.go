// Command remutex runs commands under a distributed lock, as flock(1) does under
// a local one, and shows and revokes locks.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime/debug"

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
}

func (e exit) Error() string { return fmt.Sprint("exit status ", e.status) }

// failed gives an error of the library its status.
func failed(err error) error {
	switch {
	case errors.Is(err, remutex.ErrInvalid):
		return exit{exitUsage, err}
	case errors.Is(err, remutex.ErrNotHeld):
		return exit{1, err}
	case errors.Is(err, remutex.ErrLost):
		return exit{exitLost, err}
	}
	return exit{exitUnavailable, err}
}

// mistypedLogin finds a password in an argument that a usage error quotes.
var mistypedLogin = regexp.MustCompile(`:[^:]*@`)

func main() {
	logging.Disable() // go-redis's faults reach us as errors
	s := &server{stderr: &redactor{to: os.Stderr}}
	cmd, err := rootCommand(s).ExecuteContextC(context.Background())
	if err == nil {
		return
	}
	e, ok := errors.AsType[exit](err)
	if !ok {
		s.say("%s", mistypedLogin.ReplaceAllString(err.Error(), ":***@"))
		s.say("try '%s --help'", cmd.CommandPath())
		os.Exit(exitUsage)
	}
	if e.err != nil {
		s.say("%v", e.err)
	}
	os.Exit(e.status)
}

func rootCommand(s *server) *cobra.Command {
	root := &cobra.Command{
		Use:   "remutex",
		Short: "Run commands under a lock on Redis, and look after such locks",
		Long: `Run commands under a lock on Redis, and look after such locks.

The server is --redis, or else $REDIS_URL, or else localhost:
  redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]
  redis+cluster://[[USER]:PASSWORD@]HOST:PORT[?addr=HOST:PORT...]
  redis+sentinel://HOST:PORT[/DB]?master_name=NAME[&addr=HOST:PORT...][&password=PASSWORD]
  unix:///PATH
For TLS, start with rediss in place of redis.`,
		Example: `  remutex run -n --min-hold 10m nightly -- ./report.sh
  remutex ls 'order:*'
  remutex revoke nightly`,
		Version:           version(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{HiddenDefaultCmd: true},
		RunE:              func(*cobra.Command, []string) error { return errors.New("say what to do: run, ls, show or revoke") },
	}
	root.SetErr(s.stderr)
	// $REDIS_URL is not the flag's default, which the help would print.
	root.PersistentFlags().StringVar(&s.url, "redis", "", "the server's `URL` (default $REDIS_URL, or localhost)")
	root.PersistentFlags().StringVar(&s.prefix, "prefix", "remutex:", "the `text` before each lock's name in its key")
	root.AddCommand(runCommand(s), lsCommand(s), showCommand(s), revokeCommand(s))
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
