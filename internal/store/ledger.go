package store

import (
	"strconv"
	"strings"
	"sync"
)

const (
	ledgerName = "remutex-ledger:"
	slotCount  = 16384
)

// IsLedger reports whether key is the name of a ledger under any prefix.
func IsLedger(key string) bool {
	stem := strings.TrimRight(key, "0123456789")
	return len(stem) < len(key) && strings.HasSuffix(stem, ledgerName)
}

func firstLedger(prefix string) string { return prefix + ledgerName + "0" }

// ledgers names the bookkeeping keys. A single server has ledger 0. In a
// Cluster, a slot has the lowest-numbered ledger that hashes to it. Unlike a
// hash tag, that works whatever braces the prefix holds.
type ledgers struct {
	mu       sync.Mutex
	byPrefix map[string]*slotTable
}

type slotTable struct {
	tried  uint32
	number [slotCount]uint32 // plus one; 0 until found
}

func (l *ledgers) forSlot(prefix string, slot uint16) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	table := l.byPrefix[prefix]
	if table == nil {
		if l.byPrefix == nil {
			l.byPrefix = map[string]*slotTable{}
		}
		table = &slotTable{}
		l.byPrefix[prefix] = table
	}
	stem := prefix + ledgerName
	if hashTag(stem) != stem {
		return firstLedger(prefix) // the prefix puts every key in one slot
	}
	for sum := crc16(0, stem); table.number[slot] == 0; table.tried++ {
		if at := crc16(sum, strconv.Itoa(int(table.tried))) % slotCount; table.number[at] == 0 {
			table.number[at] = table.tried + 1
		}
	}
	return stem + strconv.Itoa(int(table.number[slot]-1))
}

func slotOf(key string) uint16 { return crc16(0, hashTag(key)) % slotCount }

// hashTag returns the part of key that Cluster hashes.
func hashTag(key string) string {
	_, rest, _ := strings.Cut(key, "{")
	if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
		return tag
	}
	return key
}

// crc16 continues the XMODEM checksum sum over s. go-redis does not export its own.
func crc16(sum uint16, s string) uint16 {
	for i := range len(s) {
		x := sum>>8 ^ uint16(s[i])
		x ^= x >> 4
		sum = sum<<8 ^ x<<12 ^ x<<5 ^ x
	}
	return sum
}
