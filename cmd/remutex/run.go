package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// This file reads the command line of `remutex run`, which includes flock's.

func runCommand(s *server, role role) *cobra.Command {
	j := &job{server: s, busyStatus: exitBusy}
	cmd := &cobra.Command{
		Use:   "run [flags] NAME {COMMAND [ARG...] | -c LINE}",
		Short: "Run a command while holding a lock",
		Long: `Wait for the lock NAME, run COMMAND or have $SHELL run LINE, and release the lock.
It takes the command lines of flock(1).

COMMAND gets REMUTEX_NAME and the fencing token REMUTEX_FENCE. If the lock is
lost, COMMAND and its descendants get SIGTERM, and after --grace SIGKILL.

Exit status: that of COMMAND, or 128 + its signal; 1 (or -E) busy; 64 usage;
69 Redis cannot be reached; 75 lock lost; 126 cannot run; 127 not found.`,
		Example: `  remutex run -w 2m deploy ./deploy.sh production
  remutex run -n -E 0 --min-hold 10m nightly ./report.sh   # in cron, on every host
  remutex run --limit 3 backups -c 'pg_dump app | gzip >app.gz'`,
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if j.given("version") {
				_, err := fmt.Println("remutex version", version())
				return err
			}
			if err := j.parse(cmd.Flags(), args); err != nil {
				return err
			}
			return role.run(j)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows COMMAND is its own
	flags.SetNormalizeFunc(flockSpelling)
	flags.SortFlags = false
	// As in flock, the last of these three counts.
	flags.BoolFuncP("shared", "s", "lock as a reader, beside other readers", func(string) error { j.shared = true; return nil })
	flags.BoolFuncP("exclusive", "x", "lock alone, which is the default; also -e", func(string) error { j.shared = false; return nil })
	flags.BoolFuncP("-e", "e", "", func(string) error { j.shared = false; return nil })
	flags.Int64Var(&j.limit, "limit", 0, "let at most `N` run at once")
	flags.BoolVarP(&j.nonblock, "nonblock", "n", false, "fail rather than wait; also --nb")
	flags.VarP((*seconds)(&j.wait), "wait", "w", "fail after waiting this long: seconds, or a duration such as 2m; also --timeout")
	flags.FuncP("conflict-exit-code", "E", "exit `status` when the lock is busy (default 1)", j.setBusyStatus)
	flags.Var((*seconds)(&j.minHold), "min-hold", "keep others out this long, even if COMMAND ends sooner")
	flags.Var((*seconds)(&j.maxHold), "max-hold", "give up the lock, and stop COMMAND, after this long")
	flags.StringVar(&j.note, "note", "", "`text` for ls and show to print")
	flags.Var((*seconds)(&j.grace), "grace", "time from SIGTERM to SIGKILL on a loss (default and most: a tenth of the TTL)")
	j.addTo(flags)
	flags.BoolVar(&s.verbose, "verbose", false, "say what happens, and what the server does not offer")
	flags.BoolP("close", "o", false, "accepted for flock's sake: what COMMAND leaves behind never keeps the lock")
	flags.BoolP("version", "V", false, "print the version")
	flags.BoolP("unlock", "u", false, "")
	flags.BoolP("no-fork", "F", false, "")
	for _, name := range []string{"-e", "unlock", "no-fork"} {
		flags.Lookup(name).Hidden = true
	}
	return cmd
}

// flockFlags maps each long option of flock to its name here.
var flockFlags = map[string]string{
	"shared": "shared", "exclusive": "exclusive", "unlock": "unlock", "nonblocking": "nonblock", "nb": "nonblock",
	"timeout": "wait", "wait": "wait", "conflict-exit-code": "conflict-exit-code", "close": "close", "no-fork": "no-fork",
	"verbose": "verbose", "help": "help", "version": "version",
}

// flockSpelling accepts what getopt_long does: any start of an option that no other shares.
func flockSpelling(_ *pflag.FlagSet, typed string) pflag.NormalizedName {
	var meant []string
	for long, name := range flockFlags {
		if strings.HasPrefix(long, typed) {
			meant = append(meant, name)
		}
	}
	if len(meant) == 1 {
		return pflag.NormalizedName(meant[0])
	}
	return pflag.NormalizedName(typed)
}

func (j *job) setBusyStatus(text string) error {
	status, err := strconv.ParseUint(text, 10, 8)
	if err != nil {
		return errors.New("give a number from 0 to 255")
	}
	j.busyStatus = int(status)
	return nil
}

// parse takes the arguments from NAME on, and checks them against the flags.
func (j *job) parse(flags *pflag.FlagSet, args []string) (err error) {
	if len(args) > 0 {
		j.name = args[0]
		if j.argv, err = commandIn(flags, args[1:]); err != nil {
			return err
		}
	}
	_, notNumber := strconv.Atoi(j.name)
	switch {
	case j.given("unlock"):
		return errors.New("-u cannot work across machines: a lock lasts as long as its command. To free another's, use 'remutex revoke'")
	case j.given("no-fork"):
		return errors.New("-F cannot work across machines: remutex must stay to renew the lock, and to stop the command if it is lost")
	case len(j.argv) == 0 && notNumber == nil:
		return errors.New("a file descriptor cannot be locked across machines: nobody would renew the lock. Give a NAME and a COMMAND")
	case len(j.argv) == 0:
		return errors.New("run needs a NAME, and then a COMMAND or -c LINE")
	case j.given("limit") && j.limit < 1:
		return errors.New("--limit must be at least 1")
	case j.given("limit") && j.shared:
		return errors.New("-s lets any number in, so it does not go with --limit")
	}
	j.nonblock = j.nonblock || j.given("wait") && j.wait == 0
	return nil
}

// commandIn returns the command in what follows NAME. More flags may come first, and a "--".
func commandIn(flags *pflag.FlagSet, args []string) ([]string, error) {
	if len(args) == 0 || args[0] != "-c" && args[0] != "--command" {
		line := flags.StringP("command", "c", "", "") // not a flag before NAME, as in flock
		flags.Lookup("command").Hidden = true
		switch err := flags.Parse(args); {
		case flags.Changed("help"):
			return nil, pflag.ErrHelp
		case err != nil || !flags.Changed("command"):
			return flags.Args(), err
		}
		args = append([]string{"-c", *line}, flags.Args()...)
	}
	if len(args) != 2 {
		return nil, fmt.Errorf("%s takes exactly one argument, a line for the shell", args[0])
	}
	return shellCommand(args[1]), nil
}
