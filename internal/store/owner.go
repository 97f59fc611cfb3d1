package store

import (
	"crypto/rand"
	"fmt"
	"os"
	"strconv"
	"strings"
)

// An owner id is host:pid:client:number, and only the host may hold a colon.

func newClientID() string {
	host, _ := os.Hostname() // only a label, so it may be empty
	return fmt.Sprintf("%s:%d:%s", host, os.Getpid(), rand.Text()[:16])
}

// NewOwner returns an owner id that no lease has had. The scripts derive
// this client's channel from it.
func (s *Store) NewOwner() string {
	var number [16]byte
	return s.id + ":" + string(strconv.AppendUint(number[:0], s.leases.Add(1), 36))
}

// Origin returns the process that made owner, or zeros if it has another form.
func Origin(owner string) (host string, pid int) {
	parts := strings.Split(owner, ":")
	if len(parts) < 4 {
		return "", 0
	}
	pid, _ = strconv.Atoi(parts[len(parts)-3])
	return strings.Join(parts[:len(parts)-3], ":"), pid
}

// IsSharedOwner reports whether owner stands for all the seats of a shared lock, and not for a lease.
func IsSharedOwner(owner string) bool { return !strings.Contains(owner, ":") }
