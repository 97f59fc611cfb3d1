package faulttest

import (
	"fmt"
	"os"
	"sync"
	"time"
)

// turn is held by the test that is next to begin.
var turn sync.Mutex

// awaitTurn lets the tests begin one by one, each once the cores are half idle. A hundred
// that all begin at once can starve a slow machine for longer than their locks last.
func (r *rig) awaitTurn() {
	const (
		sample = 50 * time.Millisecond
		// samples bounds the wait on a machine that something else keeps busy.
		samples = 10
	)
	turn.Lock()
	defer turn.Unlock()
	for range samples {
		busy, idle := r.cpuTimes()
		time.Sleep(sample)
		if busyNow, idleNow := r.cpuTimes(); idleNow-idle >= busyNow-busy {
			return
		}
	}
}

// cpuTimes returns how long all cores have been busy and idle, in the kernel's ticks.
func (r *rig) cpuTimes() (busy, idle int64) {
	stat, err := os.ReadFile("/proc/stat")
	r.ok(err)
	// Niced work and waits for a disk give way to a test, so they count as idle.
	var user, nice, system, unused, disk, hardIRQ, softIRQ, stolen int64
	_, err = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &unused, &disk, &hardIRQ, &softIRQ, &stolen)
	r.ok(err)
	return user + system + hardIRQ + softIRQ + stolen, nice + unused + disk
}
