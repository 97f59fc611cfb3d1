package main

import (
	"bytes"
	"fmt"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/remutex/remutex"
)

// lockPrinter writes locks to stdout as a table or as JSON lines.
type lockPrinter struct {
	json   bool
	owners bool // a column for the owner id
	headed bool
}

type jsonLock struct {
	Name        string       `json:"name"`
	NameBase64  []byte       `json:"name_base64,omitempty"` // for a name that JSON cannot carry
	Kind        string       `json:"kind"`
	State       string       `json:"state"`
	Owner       string       `json:"owner"`
	Host        string       `json:"host"`
	PID         int          `json:"pid"`
	Since       time.Time    `json:"since"`
	Count       int          `json:"count"`
	Capacity    int64        `json:"capacity,omitempty"`
	Fence       int64        `json:"fence"`
	LeaseLeftMS milliseconds `json:"lease_left_ms"`
	Waiters     int          `json:"waiters"`
	Revoked     bool         `json:"revoked"`
	Note        string       `json:"note"`
	Holders     []jsonHolder `json:"holders,omitempty"`
}

type jsonHolder struct {
	Owner       string       `json:"owner"`
	Host        string       `json:"host"`
	PID         int          `json:"pid"`
	Permits     int64        `json:"permits"`
	Fence       int64        `json:"fence"`
	LeaseLeftMS milliseconds `json:"lease_left_ms"`
	State       string       `json:"state"`
	Note        string       `json:"note"`
}

func (p *lockPrinter) print(locks []remutex.LockInfo) error {
	var page bytes.Buffer
	var rows [][]string
	if !p.json && !p.headed {
		rows, p.headed = append(rows, p.row([]string{"NAME", "HOLDER", "FOR", "COUNT", "LEASE", "WAITERS", "FENCE", "STATE", "KIND"}, "OWNER", "NOTE")), true
	}
	for _, lock := range locks {
		if p.json {
			appendJSON(&page, jsonOf(lock))
		} else {
			rows = append(rows, p.rowsOf(lock)...)
		}
	}
	appendTable(&page, rows)
	return printPage(&page)
}

func (p *lockPrinter) row(cells []string, owner, note string) []string {
	if p.owners {
		cells = append(cells, printable(owner))
	}
	return append(cells, printable(note))
}

// rowsOf returns one row for the lock, and one for each of its readers or permits.
func (p *lockPrinter) rowsOf(l remutex.LockInfo) [][]string {
	name, holder, count, kind, holderKind := printable(l.Name), "-", strconv.Itoa(l.Count), "readers", "reader"
	switch l.Kind {
	case remutex.KindSemaphore:
		count, kind, holderKind = fmt.Sprintf("%d/%d", l.Count, l.Capacity), "semaphore", "permit"
	case remutex.KindMutex:
		holder, kind = holderOf(l), "mutex"
	}
	rows := [][]string{p.row([]string{name, holder, age(l).String(), count, round(l.LeaseLeft).String(),
		strconv.Itoa(l.Waiters), fmt.Sprint(l.Fence), lockState(l), kind}, l.Owner, l.Note)}
	for _, h := range l.Holders() {
		rows = append(rows, p.row([]string{name, process(h.Host, h.PID), "-", fmt.Sprint(max(h.Permits, 1)), round(h.LeaseLeft).String(),
			"-", fmt.Sprint(h.Fence), holderState(h), holderKind}, h.Owner, h.Note))
	}
	return rows
}

func jsonOf(l remutex.LockInfo) jsonLock {
	lock := jsonLock{
		Name: l.Name, Kind: l.Kind.String(), State: lockState(l), Owner: l.Owner, Host: l.Host, PID: l.PID, Since: l.Since.UTC(),
		Count: l.Count, Capacity: l.Capacity, Fence: l.Fence, LeaseLeftMS: inMilliseconds(l.LeaseLeft), Waiters: l.Waiters,
		Revoked: l.Revoked, Note: l.Note,
	}
	if !utf8.ValidString(l.Name) {
		lock.NameBase64 = []byte(l.Name)
	}
	for _, h := range l.Holders() {
		lock.Holders = append(lock.Holders, jsonHolder{
			Owner: h.Owner, Host: h.Host, PID: h.PID, Permits: h.Permits, Fence: h.Fence,
			LeaseLeftMS: inMilliseconds(h.LeaseLeft), State: holderState(h), Note: h.Note,
		})
	}
	return lock
}

func lockState(l remutex.LockInfo) string {
	switch {
	case l.Revoked:
		return "revoked"
	case l.Detached:
		return "detached"
	case l.Count == 0:
		return "min-hold"
	}
	return "held"
}

func holderState(h remutex.HolderInfo) string {
	switch {
	case h.Revoked:
		return "revoked"
	case h.Released:
		return "min-hold"
	}
	return "held"
}

// holderOf says who has the lock, for use in a sentence.
func holderOf(l remutex.LockInfo) string {
	switch l.Kind {
	case remutex.KindReader:
		return fmt.Sprintf("its readers (%d)", l.Count)
	case remutex.KindSemaphore:
		return fmt.Sprintf("the holders of its permits (%d of %d)", l.Count, l.Capacity)
	}
	return process(l.Host, l.PID)
}

func process(host string, pid int) string { return printable(host) + ":" + strconv.Itoa(pid) }

func age(l remutex.LockInfo) time.Duration { return round(max(0, time.Since(l.Since))) }
