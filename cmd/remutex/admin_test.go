//go:build unix

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

func TestLsAndShow(t *testing.T) {
	s := newShell(t)
	const hostile = "a\x1b[2J\n\u009b\xff"
	for _, name := range []string{"job:2", "job:1", hostile} {
		s.locks.Mutex(name).Lock()
	}
	s.locks.Mutex("job:1", remutex.WithPrefix("other*:")).Lock()
	lock, err := s.locks.Inspect(t.Context(), "job:1")
	s.ok(err)

	table := s.expect(0, "remutex ls", "NAME", `"a\x1b[2J\n\u009b\xff"`, fmt.Sprint(lock.Host, ":", os.Getpid()), fmt.Sprint(lock.Fence))
	lines := s.expect(0, "remutex ls --json", `"name_base64":"YRtbMkoKwpv/"`)
	if strings.Count(table, "\n") != 4 || strings.Count(lines, "\n") != 3 || strings.ContainsAny(table+lines, "\x1b\u009b") {
		t.Errorf("got\n%s%s", table, lines)
	}
	s.expect(0, `remutex ls 'job:*' | cut -d' ' -f1 | tr '\n' ,`, "NAME,job:1,job:2,")
	s.expect(0, `remutex --prefix 'other*:' ls | cut -d' ' -f1 | tr '\n' ,`, "NAME,job:1,")
	s.expect(0, "remutex show job:1", lock.Owner, "held")
	s.expect(1, "remutex show free", "not held")
	var shown jsonLock
	s.ok(json.Unmarshal([]byte(s.expect(0, "remutex show --json job:1")), &shown))
	if shown.Owner != lock.Owner || shown.Fence != lock.Fence || !shown.Since.Equal(lock.Since) || shown.Count != 1 || shown.LeaseLeftMS <= 0 {
		t.Errorf("got %+v, want %+v", shown, lock)
	}
}

func TestRevokeReturnsOnceTheHoldHasEnded(t *testing.T) {
	s := newShell(t)
	s.expect(1, "remutex revoke n", "not held")
	holder := s.start(`exec remutex run --ttl 3 n -- sh -c 'trap "touch stopped; exit" TERM; echo in; sleep 60 & wait'`)
	holder.await("in")
	next := s.start("exec remutex run n -- sh -c 'ls stopped; cat'")
	s.awaitWaiters("n", 1)
	s.expect(1, "remutex revoke --owner another n", "has ended")
	s.expect(0, "remutex revoke n && ls stopped", "revoked n from")
	holder.exits(exitLost)
	next.await("stopped")
	s.ok(next.input.Close())
	next.exits(0)
}

func TestNotesStayText(t *testing.T) {
	s := newShell(t)
	s.write("note", "March\t\x1b]0;x\a\n\u202e")
	output := s.expect(0, `remutex run --note "$(cat note)" n -c 'remutex ls; remutex show n; remutex show --json n'`,
		`"note":"March\t\u001b]0;x\u0007\n\u202e"`)
	if strings.Count(output, `"March\t\x1b]0;x\a\n\u202e"`) != 2 || strings.ContainsAny(output, "\t\x1b\a\u202e") {
		t.Errorf("got %q", output)
	}
	if output := s.expect(exitNotFound, `remutex run n "./$(cat note)"`, `\x1b`); strings.Contains(output, "\x1b") {
		t.Errorf("got %q", output)
	}
}

func TestStatus(t *testing.T) {
	s := newShell(t)
	s.expect(0, "remutex status | tr -s ' '", "SERVER "+s.server.Addr, "STATE open", "FAILOVER protected: there is no replica")
	s.expect(0, "remutex status --replica-acks 0", "NOT PROTECTED: --replica-acks 0 waits for no replica")
	s.expect(0, "remutex status --restart-grace 1h", "closed for ", "that --restart-grace asks for")
	var status struct {
		Addr              string
		Restart, Failover protection
		ClosedFor         int `json:"closed_for_ms"`
	}
	s.ok(json.Unmarshal([]byte(s.expect(0, "remutex status --json --replica-acks 0 --restart-grace 1h")), &status))
	if status.Addr != s.server.Addr || !status.Restart.Active || status.Failover.Active || status.ClosedFor < 3_000_000 {
		t.Errorf("got %+v", status)
	}
	s.server.Kill()
	s.expect(exitUnavailable, "remutex status", "no answer", "refused")
	s.expect(exitUnavailable, "remutex status --json", `"error":"`)
}

func TestLsAndShowSayThatTheServerIsClosed(t *testing.T) {
	s := newShell(t)
	s.locks.Mutex("held").Lock()
	if output := s.expect(0, "remutex ls; remutex show held"); strings.Contains(output, "closed") {
		t.Errorf("got\n%s", output)
	}
	s.closeFor(25 * time.Second)
	for command, status := range map[string]int{"ls": 0, "ls --json": 0, "show held": 0, "show free": 1} {
		s.expect(status, "remutex "+command+" >/dev/null", "is closed", "--ttl sets this wait")
	}
}

func (s shell) closeFor(d time.Duration) {
	s.ok(s.server.Admin.HSet(s.Context(), "remutex:remutex-ledger:0", "closed", time.Now().Add(d).UnixMicro()).Err())
}

func TestLsAndShowKnowEachKind(t *testing.T) {
	s := newShell(t)
	ctx := t.Context()
	held := func(h *remutex.Hold, err error) *remutex.Hold { s.ok(err); return h }
	seat := held(s.locks.Mutex("detached", remutex.WithNote("seat")).Acquire(ctx))
	s.ok(redistest.Await("the note", func() bool { lock, _ := s.locks.Inspect(ctx, "detached"); return lock.Note != "" }))
	_, err := seat.Detach(ctx, time.Hour)
	if !errors.Is(err, remutex.ErrUnavailable) { // which only says that the answer took over a second
		s.ok(err)
	}
	s.ok(redistest.Await("the detached hold", func() bool { lock, _ := s.locks.Inspect(ctx, "detached"); return lock.Detached }))
	held(s.locks.Semaphore("pool", 5, remutex.WithNote("big")).Acquire(ctx, 3))
	s.expect(0, "remutex run --limit 5 --min-hold 1h --note used pool true")

	// The columns that vary are cut out.
	s.expect(0, `remutex run -s --note report doc remutex ls | tr -s ' ' | cut -d' ' -f1,4,8-`, "detached 0 detached mutex seat\n",
		"doc 1 held readers", "doc 1 held reader report\n", "pool 4/5 held semaphore", "pool 3 held permit big\n", "pool 1 min-hold permit used\n")
	var pool jsonLock
	s.ok(json.Unmarshal([]byte(s.expect(0, "remutex show --json pool")), &pool))
	if pool.Kind != "semaphore" || pool.Capacity != 5 || len(pool.Holders) != 2 || pool.Holders[0].Permits+pool.Holders[1].Permits != 4 {
		t.Fatalf("got %+v", pool)
	}
	s.expect(0, "remutex show pool", pool.Owner, pool.Holders[0].Owner, pool.Holders[1].Owner, fmt.Sprint(":", os.Getpid(), " "))
}

func TestRevokeOneReaderOrAll(t *testing.T) {
	s := newShell(t)
	var readers []running
	for i := range 3 {
		readers = append(readers, s.start(fmt.Sprintf("exec remutex run -s --note %d n -c 'echo in; cat'", i)))
		readers[i].await("in")
	}
	s.expect(1, "remutex revoke --owner another n", "has ended", "readers (3)")
	s.expect(0, `remutex revoke --owner $(remutex show n | awk '$9 == "reader" && $11 == "0" { print $10 }') n`, "revoked n from")
	readers[0].exits(exitLost)
	s.expect(0, "remutex show --json n", `"count":2,`, `"revoked":false`)
	s.expect(0, "remutex revoke n && remutex run -n n true", "readers (2)")
	readers[1].exits(exitLost)
	readers[2].exits(exitLost)
}
