//go:build unix

package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestANestedRunReenters(t *testing.T) {
	s := newShell(t)
	s.expect(0, `remutex run a -- sh -c 'outer=$REMUTEX_FENCE; inner=$(remutex run b -- remutex run -n a -- printenv REMUTEX_FENCE);
		test "$inner" = "$outer" && remutex show a'`)
	s.expect(0, "remutex run --ttl 9 a remutex run b remutex run a remutex show --json a | grep -E 'lease_left_ms.:[0-9]{1,4},'")

	// A run that comes after the enclosing hold has no claim.
	ticket := strings.TrimSpace(s.expect(0, "remutex run a -- printenv "+ticketEnv))
	s.locks.Mutex("a").Lock()
	s.expect(exitBusy, fmt.Sprintf("%s='%s' remutex run -n a -- true", ticketEnv, ticket))
}

func TestNestedRunsSideBySideExcludeEachOther(t *testing.T) {
	s := newShell(t)
	s.write("job", `mkfifo in out
		remutex run n -c 'echo >in; cat out; echo first' &
		cat in; remutex run -n n echo beside; echo "try $?"
		remutex run n echo second &
		echo >out; wait`)
	if got := strings.Fields(s.expect(0, "remutex run n ./job")); strings.Join(got, " ") != "try 1 first second" {
		t.Errorf("got %q", got)
	}
}

func TestANestedRunInTheBackgroundKeepsTheLock(t *testing.T) {
	s := newShell(t)
	r := s.start(`mkfifo in out; remutex run n -c 'remutex run n -c "echo >in; cat out; echo done" & cat in'; echo "left $?"`)
	r.await("left 0")
	s.expect(exitBusy, "remutex run -n n true")
	s.expect(0, "echo >out")
	r.await("done")
	r.rest()
	s.expect(0, "remutex run -n n true")
}

func TestATicketForAnotherServerOrDatabaseCostsNoWait(t *testing.T) {
	s := newShell(t)
	// With this TTL, any wait for the ticket's hold would outlast the test.
	s.expect(0, `remutex run --ttl 1h n -c 'remutex run -n --redis $REDIS_URL/1 n -c "test \$REMUTEX_FENCE != $REMUTEX_FENCE"'`)
}

func TestANestedRunLivesThroughARestart(t *testing.T) {
	s := bareShell(t) // the restart closes the server for the longest TTL that it has seen
	r := s.start(`exec remutex run --ttl 4 n remutex run n -c 'echo in; read line; remutex run -n n echo again'`)
	r.await("in")
	s.ok(s.server.Restart())
	r.send("\n")
	r.await("again")
	r.exits(0)
}

func TestNestedReadersAndPermits(t *testing.T) {
	s := newShell(t)
	s.expect(0, "remutex run n remutex run -ns n remutex run -ns n echo ran", "ran")
	s.expect(0, "remutex run --limit 1 n remutex run -n --limit 1 n echo ran", "ran")
	s.expect(exitUsage, "remutex run -s n remutex run n true")

	// A reader enters again although a writer waits.
	reader := s.start("exec remutex run -s n -c 'echo in; read line; remutex run -ns n echo again'")
	reader.await("in")
	writer := s.start("exec remutex run n echo wrote")
	s.awaitWaiters("n", 1)
	reader.send("\n")
	reader.await("again")
	writer.await("wrote")
}
