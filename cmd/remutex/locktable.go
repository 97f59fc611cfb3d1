package main

import (
	"bytes"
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
	Owner       string       `json:"owner"`
	Host        string       `json:"host"`
	PID         int          `json:"pid"`
	Since       time.Time    `json:"since"`
	Count       int          `json:"count"`
	Fence       int64        `json:"fence"`
	LeaseLeftMS milliseconds `json:"lease_left_ms"`
	Waiters     int          `json:"waiters"`
	Revoked     bool         `json:"revoked"`
	Note        string       `json:"note"`
}

func (p *lockPrinter) print(locks []remutex.LockInfo) error {
	var page bytes.Buffer
	var rows [][]string
	if !p.json && !p.headed {
		rows, p.headed = append(rows, p.row([]string{"NAME", "HOLDER", "FOR", "COUNT", "LEASE", "WAITERS", "FENCE", "STATE"}, "OWNER", "NOTE")), true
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

func (p *lockPrinter) rowsOf(l remutex.LockInfo) [][]string {
	state := "held"
	if l.Revoked {
		state = "revoked"
	} else if l.Count == 0 {
		state = "min-hold"
	}
	return [][]string{p.row([]string{printable(l.Name), holderOf(l), age(l).String(), strconv.Itoa(l.Count), round(l.LeaseLeft).String(),
		strconv.Itoa(l.Waiters), strconv.FormatInt(l.Fence, 10), state}, l.Owner, l.Note)}
}

func jsonOf(l remutex.LockInfo) jsonLock {
	lock := jsonLock{
		Name: l.Name, Owner: l.Owner, Host: l.Host, PID: l.PID, Since: l.Since.UTC(), Count: l.Count, Fence: l.Fence,
		LeaseLeftMS: inMilliseconds(l.LeaseLeft), Waiters: l.Waiters, Revoked: l.Revoked, Note: l.Note,
	}
	if !utf8.ValidString(l.Name) {
		lock.NameBase64 = []byte(l.Name)
	}
	return lock
}

func holderOf(l remutex.LockInfo) string { return printable(l.Host) + ":" + strconv.Itoa(l.PID) }

func age(l remutex.LockInfo) time.Duration { return round(max(0, time.Since(l.Since))) }
