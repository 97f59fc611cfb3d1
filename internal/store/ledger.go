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
	stem := strings.TrimRightFunc(key, func(r rune) bool { return '0' <= r && r <= '9' })
	return len(stem) < len(key) && strings.HasSuffix(stem, ledgerName)
}

// firstLedger is the only one on a server that is no Cluster.
func firstLedger(prefix string) string { return prefix + ledgerName + "0" }

// ledgerIn names the ledger of a Cluster slot: the lowest-numbered one that
// hashes to it. Unlike a hash tag, that works whatever braces the prefix holds.
func ledgerIn(prefix string, slot uint16) string {
	stem := prefix + ledgerName
	if hashTag(stem) != stem {
		return firstLedger(prefix) // the prefix puts every key in one slot
	}
	// The checksum of stem + digits is that of stem + as many zero bytes, xor that
	// of the digits alone. So one table for each length serves every prefix.
	sum := crc16(0, stem)
	for digits := 1; ; digits++ {
		sum = crc16(sum, "\x00")
		if found := lowestNumbers[digits]()[(slot^sum)%slotCount]; found != 0 {
			return stem + strconv.Itoa(int(found-1))
		}
	}
}

// lowestNumbers has, for each count of digits and each slot, one more than the
// lowest such number that hashes there, or 0. Those of six digits reach every slot.
var lowestNumbers = func() (tables [7]func() *[slotCount]uint32) {
	for digits, from, to := 1, 0, 10; digits < len(tables); digits, from, to = digits+1, to, to*10 {
		tables[digits] = sync.OnceValue(func() *[slotCount]uint32 {
			var table [slotCount]uint32
			for n, found := from, 0; n < to && found < slotCount; n++ {
				if at := &table[crc16(0, strconv.Itoa(n))%slotCount]; *at == 0 {
					*at, found = uint32(n+1), found+1
				}
			}
			return &table
		})
	}
	return tables
}()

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
