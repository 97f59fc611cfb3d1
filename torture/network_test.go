package main

import (
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/remutex/remutex/internal/redistest"
)

func TestARedirectGetsItsPortBackWhileProcessesStart(t *testing.T) {
	servers := []*redistest.Server{{Addr: "127.0.0.1:1", PublicPort: "1"}, {Addr: "127.0.0.1:2", PublicPort: "2"}}
	n, err := newNetwork(&redistest.Group{Servers: servers})
	if err != nil {
		t.Fatal(err)
	}
	defer n.close()
	var starters sync.WaitGroup
	defer starters.Wait()
	var started atomic.Int64
	for range 4 {
		starters.Go(func() {
			for started.Add(1) < 200 {
				if err := exec.Command("true").Run(); err != nil {
					t.Error(err)
				}
			}
		})
	}
	for i := 0; started.Load() < 200; i++ {
		if err := n.redirect(servers[0], servers[i%2]); err != nil {
			t.Fatal(err)
		}
	}
}
