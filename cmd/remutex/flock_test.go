//go:build linux

package main

import (
	"regexp"
	"testing"
)

// $LOCK is flock, and then remutex run.
var flockLines = []string{
	`$LOCK f echo -n --help -- -c`,
	`$LOCK -- f sh -c 'exit 7'`,
	`$LOCK "$PWD/a path" printf '[%s]' '' '*'; $LOCK . echo folder; $LOCK 9 echo a name`,
	`echo typed | $LOCK f -c 'cat; echo $0 | tr a-z A-Z; exit 3'`,
	`SHELL=/bin/echo $LOCK f --command 'a line'; SHELL= $LOCK f -c 'echo $0'`,
	`$LOCK f ./bare one 'two words'; PATH=$PWD:$PATH $LOCK f bare found; PATH=.:$PATH $LOCK f bare here`,
	`set -- $LOCK; env -u PATH "$(command -v $1)" $2 f printenv PATH`,
	`$LOCK -xo f echo a; $LOCK -en f echo b; $LOCK --exclusive --close f echo c; $LOCK -w1 -E0 f echo d; $LOCK -w 1e3 f echo e`,
	`{ $LOCK f sh -c 'kill -USR1 $$'; } 2>/dev/null`,
	`$LOCK -V >/dev/null && $LOCK --version >/dev/null && $LOCK -h >/dev/null && $LOCK --help >/dev/null`,
	`$LOCK --verbose f true`,
	`./self-locking argument`,

	// The lock is busy.
	`HOLD -x; for flag in -n --nb --nonblock --nonblocking --nonb -nE9 '-w 0' '-w .01' '-n -w 60' -xn -sn; do $LOCK $flag f echo ran; echo $?; done`,
	`HOLD -x; for flag in --timeout=0.01 '--wait 1e-2' '--time 0'; do $LOCK $flag --conflict-exit-code 010 f echo ran; echo $?; done`,
	`HOLD -x; $LOCK --verbose -n f true 2>&1 | tail -1; $LOCK --verbose -w .01 f true 2>&1 | tail -1`,
	`HOLD -s; for flag in -s --shared --sh '-x -s' -x -e '-s -x' -se ''; do $LOCK -n $flag f echo ran; echo $?; done`,

	// The line is wrong.
	`for line in '' f 'f -c' 'f -c a b' '-c true f' '-w' '-w soon f true' '-E 256 f true' '-E x f true' '--n f true' '--ver f true' '-z f true'
	 do $LOCK $line; echo $?; done`,
}

func TestTheSameLinesThroughFlock(t *testing.T) {
	s := newShell(t)
	s.need("flock")
	s.write("bare", `echo "no #! line:" "$@" $#`)
	s.write("self-locking", `[ "${INSIDE}" != "$0" ] && exec env INSIDE="$0" $LOCK -en "$0" "$0" "$@" || :; echo "locked $1"`)
	// HOLD has another process hold the lock until the line ends.
	const hold = `HOLD() { rm -f in out; mkfifo in out; $LOCK $1 f -c 'echo >in; cat out' & cat in; trap 'echo >out; wait' EXIT; }; `
	varying := regexp.MustCompile(`(?m)^(flock|remutex): |\d+\.\d{6}`)
	for _, line := range flockLines {
		through := func(program string) string {
			cmd := s.command(hold + line + "; echo status $?")
			cmd.Env = append(cmd.Env, "LOCK="+program)
			output, err := cmd.Output()
			s.ok(err)
			return varying.ReplaceAllString(string(output), "")
		}
		if want, got := through("flock"), through("remutex run"); got != want {
			t.Errorf("%s\nflock:\n%sremutex run:\n%s", line, want, got)
		}
	}
}
