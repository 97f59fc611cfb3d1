// Package ticket writes and reads the text by which a hold passes to another process.
//
// A ticket is a letter for its kind, and then for each lock 8 characters of a hash of
// its key and a secret of 26, all in base32. It has no key in it: the caller names the
// lock, so no ticket can point anywhere else. Only Redis knows what a secret is worth.
package ticket

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"strings"
)

// Kind is what a ticket lets its bearer do.
type Kind byte

// The kinds.
const (
	Detached Kind = 'D' // resume one hold
	Lent     Kind = 'L' // enter some holds as a borrower
)

const (
	// MaxLocks keeps a ticket under 4,400 bytes, which any HTTP server accepts in a header.
	MaxLocks = 128

	alphabet  = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"
	tagLen    = 8
	secretLen = 26
	entryLen  = tagLen + secretLen
)

// Ticket is well formed, or else empty.
type Ticket string

// NewSecret returns 130 random bits.
func NewSecret() string { return rand.Text()[:secretLen] }

// The secret of a loan starts with a letter for what it lends. That of a reader or a permit
// goes on with 11 characters that name its seat in the lock, and has 70 random bits after those.
const (
	Writer = 'W'
	Reader = 'R'
	Permit = 'P'
	// Covered is for a reader inside a write hold. The rest of its secret is that hold's.
	Covered = 'C'

	seatLen = 11
)

// NewLoan returns the secret of a loan. lockOwner is the owner id of the lease that took the lock or the seat.
func NewLoan(lends byte, lockOwner string) string {
	start := string(lends)
	if lends != Writer {
		start += SeatOfOwner(lockOwner)
	}
	return start + NewSecret()[len(start):]
}

// ForReading returns the secret with which only readers enter the write hold that has this one.
func ForReading(secret string) string { return string(Covered) + secret[1:] }

// SeatOfOwner returns what the secrets of that lease's seat have in common.
func SeatOfOwner(owner string) string { return hash(owner, seatLen) }

// SeatOfSecret returns the same from one of those secrets, or "" from "".
func SeatOfSecret(secret string) string {
	if secret == "" {
		return ""
	}
	return secret[1 : 1+seatLen]
}

// Parse returns the empty Ticket unless text is one of this kind. Space around it is ignored.
func Parse(text string, kind Kind) Ticket {
	if len(text) > 2*MaxLocks*entryLen {
		return ""
	}
	text = strings.TrimSpace(text)
	locks := len(text) / entryLen
	if len(text)%entryLen != 1 || Kind(text[0]) != kind || locks == 0 || locks > MaxLocks || kind == Detached && locks > 1 ||
		strings.Trim(text, alphabet) != "" {
		return ""
	}
	return Ticket(text)
}

// New returns a ticket for one lock.
func New(kind Kind, key, secret string) Ticket { return Ticket(string(kind) + tag(key) + secret) }

// Join returns a ticket for t's locks, and for those of other that t lacks.
func (t Ticket) Join(other Ticket) Ticket {
	if t == "" {
		return other
	}
	for i := 1; i < len(other); i += entryLen {
		if t.find(string(other[i:i+tagLen])) == "" {
			t += other[i : i+entryLen]
		}
	}
	return t
}

// Locks returns how many t is for.
func (t Ticket) Locks() int { return len(t) / entryLen }

// Secret returns that for the lock with this key, or "".
func (t Ticket) Secret(key string) string { return t.find(tag(key)) }

func (t Ticket) find(tag string) string {
	for i := 1; i < len(t); i += entryLen {
		if string(t[i:i+tagLen]) == tag {
			return string(t[i+tagLen : i+entryLen])
		}
	}
	return ""
}

func tag(key string) string { return hash(key, tagLen) }

func hash(text string, length int) string {
	sum := sha256.Sum256([]byte(text))
	return base32.StdEncoding.EncodeToString(sum[:10])[:length]
}
