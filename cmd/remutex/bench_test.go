//go:build unix

package main

import (
	"fmt"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/remutex/remutex"
)

// BenchmarkRunTrue times `remutex run` from its start to its exit.
func BenchmarkRunTrue(b *testing.B) {
	s := newShell(b)
	for b.Loop() {
		s.ok(exec.Command(binary, "--redis", s.server.Addr, "run", "n", "--", "true").Run())
	}
}

func BenchmarkLs100000(b *testing.B) {
	s := newShell(b)
	var wg sync.WaitGroup
	for g := range 200 {
		wg.Go(func() {
			for i := range 500 {
				s.locks.Mutex(fmt.Sprint("order:", g*500+i), remutex.WithTTL(time.Hour)).Lock()
			}
		})
	}
	wg.Wait()
	for b.Loop() {
		s.expect(0, "remutex ls | wc -l", "100001")
	}
}
