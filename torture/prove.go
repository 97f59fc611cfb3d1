package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
)

// A proof is a fault that one protection alone stands against. The checker must
// pass the library as it is, and fail it with that protection edited out.
type proof struct {
	protection string
	// The edit, in a file under the library's folder; none if the store is at fault.
	file, from, to string
	topology       topology
	ttl            time.Duration
	fault          func(blow) error
	finding        error
}

// cutOff keeps the holder away from Redis through fault and the rest of its lease.
func cutOff(fault func(blow) error) func(blow) error {
	return func(b blow) error {
		return b.worker.network.partition(func() error { return errors.Join(fault(b), b.wait(), b.wait()) })
	}
}

var proofs = []proof{
	{
		"notice before expiry", "lease.go", "return g.Start + g.Lease - ", "return g.Start + 2*g.Lease - ",
		standalone, 3 * time.Second, cutOff(func(blow) error { return nil }), errTwoHolders,
	},
	{
		"grace after a restart", "internal/store/server.go", "case f.run == none || lastHeard == 0:", "case lastHeard >= 0:",
		standalone, 5 * time.Second, cutOff(blow.restartEmpty), errTwoHolders,
	},
	{
		"guards against eviction", "lua/guard.lua", "local guarded = ledger and", "local guarded = false and",
		standalone, 5 * time.Second, cutOff(blow.squeeze), errTwoHolders,
	},
	{
		"replica acknowledgement", "internal/store/request.go", "r.replicas = flag(r.replicated)", "r.replicas = 0",
		sentinel, 24 * time.Second, func(b blow) error {
			// The holder renews on a primary that its replica no longer follows.
			err := b.replica.Admin.Do(ctx, "client", "pause", time.Minute.Milliseconds(), "write").Err()
			time.Sleep(b.ttl * 3 / 4)
			// The old primary stays down: its restart would bring a grace period.
			b.length = b.ttl * 3 / 4
			return errors.Join(err, b.worker.network.partition(b.killPrimary))
		}, errTwoHolders,
	},
	{"the store's check of tokens", "", "", "", standalone, time.Second, func(b blow) error {
		b.length = 4 * b.ttl
		return b.freezeWorker()
	}, errLateWrite},
}

func proveChecker() error {
	dir, err := os.MkdirTemp("", "remutex-proof-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// Compiling must not starve a running holder, so it comes first.
	binaries := make([]string, len(proofs))
	for i, p := range proofs {
		if binaries[i] = self; p.file != "" {
			binaries[i] = filepath.Join(dir, fmt.Sprint("worker", i))
			if err := p.build(binaries[i]); err != nil {
				return fmt.Errorf("%s: %w", p.protection, err)
			}
		}
	}
	var all errgroup.Group
	for i, p := range proofs {
		all.Go(func() error {
			if err := p.play(self, false); err != nil {
				return fmt.Errorf("with %s: %w", p.protection, err)
			}
			fmt.Printf("ok   with %s: nothing found\n", p.protection)
			return nil
		})
		all.Go(func() error {
			err := p.play(binaries[i], p.file == "")
			if !errors.Is(err, p.finding) {
				return errors.Join(fmt.Errorf("without %s, the checker did not find: %w", p.protection, p.finding), err)
			}
			fmt.Printf("ok   without %s: %v\n", p.protection, err)
			return nil
		})
	}
	return all.Wait()
}

func (p proof) play(binary string, gullible bool) error {
	r := &round{seed: 1, topology: p.topology, ttl: p.ttl, policy: "volatile-lru", binary: binary, squatter: true}
	r.history.gullible = gullible
	return r.play(func() error {
		b, err := r.aim(r.workers[0], slowLock)
		if err != nil {
			return err
		}
		b.length = p.ttl
		return errors.Join(p.fault(b), r.recover())
	})
}

// build compiles this program against the edited library, which stays as it is on disk.
func (p proof) build(binary string) error {
	original, err := filepath.Abs(filepath.Join("..", p.file))
	if err != nil {
		return err
	}
	source, err := os.ReadFile(original)
	if err != nil {
		return err
	}
	if bytes.Count(source, []byte(p.from)) != 1 {
		return fmt.Errorf("%s does not have %q exactly once", p.file, p.from)
	}
	edited, overlay := binary+filepath.Ext(p.file), binary+".json"
	replacement, err := json.Marshal(map[string]map[string]string{"Replace": {original: edited}})
	if err := errors.Join(err, os.WriteFile(overlay, replacement, 0o600),
		os.WriteFile(edited, bytes.Replace(source, []byte(p.from), []byte(p.to), 1), 0o600)); err != nil {
		return err
	}
	build := exec.Command("go", "build", "-overlay", overlay, "-o", binary, ".")
	build.Stderr = os.Stderr
	return build.Run()
}
