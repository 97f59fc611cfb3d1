package main

import (
	"bytes"
	"cmp"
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
	policy         string
	lends          bool // the holder exports its hold
	fault          func(blow) error
	finding        error
}

// cutOff keeps the holder away from Redis through fault, and for d more.
func cutOff(d time.Duration, fault func(blow) error) func(blow) error {
	return func(b blow) error {
		return b.impair(b.worker, func() error {
			return b.worker.network.cut(nil, func() error { defer time.Sleep(d); return fault(b) })
		})
	}
}

// restartAmongStrangers restarts the server with nobody but the holder to remember it.
func restartAmongStrangers(away time.Duration) func(blow) error {
	return func(b blow) error {
		defer time.Sleep(4 * time.Second)
		return cutOff(away, func(b blow) error {
			return b.restart(func() (err error) {
				for _, p := range b.workers[1:] {
					err = errors.Join(err, b.replace(p))
				}
				return err
			})
		})(b)
	}
}

// failOverToStalled has the holder renew for d on a primary that its replica no
// longer follows, and then lose sight of both.
func failOverToStalled(d time.Duration) func(blow) error {
	return func(b blow) error {
		b.sicken()
		err := b.replica.Admin.Do(ctx, "client", "pause", time.Minute.Milliseconds(), "write").Err()
		time.Sleep(d)
		b.length = promotionWait + discoveryTime
		return errors.Join(err, cutOff(0, blow.killPrimary)(b))
	}
}

// moveHolderFirst promotes the replica and sends the holder there, while its
// rivals have the old primary for 3 s more.
func moveHolderFirst(b blow) error {
	b.sicken()
	err := errors.Join(b.replaced(0, b.replica.Promote), b.worker.network.redirect(b.primary, b.replica))
	time.Sleep(3 * time.Second)
	b.group.Network.Heal()
	for _, p := range b.workers[1:] {
		err = errors.Join(err, p.network.redirect(b.primary, b.replica))
	}
	return errors.Join(err, b.primary.Follow(b.replica))
}

// leaveToBorrowers gives the holder's ticket to two workers, and has it unlock while one is inside.
func leaveToBorrowers(b blow) error {
	offer, err := b.history.await("a ticket", func(e event) bool { return e.Kind == exportEvent })
	if err != nil {
		return err
	}
	b.send(offer)
	b.send(offer)
	_, err = b.history.await("a borrower", func(e event) bool { return e.Kind == enterEvent && e.Loan != "" })
	time.Sleep(2 * time.Second)
	defer time.Sleep(2 * time.Second)
	return errors.Join(err, b.worker.stdin.Close())
}

const (
	borrowFile   = "lua/borrow.lua"
	closureFile  = "internal/server/closure.go"
	replicasFile = "internal/server/replicas.go"
	defaultTTL   = 30 * time.Second
)

var proofs = []proof{
	{
		protection: "notice before expiry", finding: errTwoHolders,
		file: "internal/lease/lease.go", from: "return g.Start + g.Length - ", to: "return g.Start + 2*g.Length - ",
		topology: standalone, ttl: 3 * time.Second, fault: cutOff(6*time.Second, func(blow) error { return nil }),
	},
	{
		protection: "the closure of a server that is known to have restarted", finding: errTwoHolders,
		file: closureFile, from: "if forgot != 0 {", to: "if false {",
		topology: standalone, ttl: 10 * time.Second, fault: cutOff(12*time.Second, blow.restartEmpty),
	},
	{
		protection: "the closure of a server that looks new", finding: errTwoHolders,
		file: closureFile, from: "closeUntil(r.Seen.add(ReclaimTime), Started)", to: "",
		topology: standalone, ttl: 15 * time.Second, fault: restartAmongStrangers(700 * time.Millisecond),
	},
	{
		protection: "holders that watch their server", finding: errTwoHolders,
		file: "watchdog.go", from: "now + store.WatchAfter", to: "0",
		topology: standalone, ttl: defaultTTL, fault: restartAmongStrangers(0),
	},
	{
		protection: "guards against eviction", finding: errTwoHolders,
		file: "lua/lib/sweep.lua", from: "local guarded = ledger and", to: "local guarded = false and",
		topology: standalone, ttl: 5 * time.Second, policy: "volatile-lru", fault: cutOff(10*time.Second, blow.squeeze),
	},
	{
		protection: "the closure of an evicted ledger", finding: errTwoHolders,
		file: "lua/lib/ledger.lua", from: "forgot or '2000'", to: "forgot or '0'",
		topology: standalone, ttl: defaultTTL, policy: "allkeys-lru", fault: func(b blow) error {
			defer time.Sleep(3 * time.Second)
			return b.worker.network.cut(nil, func() error { defer time.Sleep(850 * time.Millisecond); return b.squeeze() })
		},
	},
	{
		protection: "short leases", finding: errTwoHolders,
		file: "internal/store/conclude.go", from: "op.Grant.Length, op.Grant.Short = t.Limit, true", to: "",
		topology: sentinel, ttl: defaultTTL, fault: failOverToStalled(21 * time.Second),
	},
	{
		protection: "the closure after a promotion", finding: errTwoHolders,
		file: closureFile, from: "closeUntil(r.Seen.add(PromotionTime), Promoted)", to: "",
		topology: cluster, ttl: 10 * time.Second, fault: failOverToStalled(11 * time.Second),
	},
	{
		protection: "listening to the Sentinels", finding: errTwoHolders,
		file: "internal/server/sentinels.go", from: "return s.Sentinels() > 0 && !s.Deaf(now)", to: "return false",
		topology: sentinels, ttl: 6 * time.Second, fault: blow.partition,
	},
	{
		protection: "the pause when a replica leaves", finding: errTwoHolders,
		file: closureFile, from: "closeUntil(r.LagBegan.add(pauseTime), ReplicaLags)", to: "",
		topology: byHand, ttl: 2 * time.Second, fault: moveHolderFirst,
	},
	{
		protection: "the longer expiry while a replica lags", finding: errTwoHolders,
		file: replicasFile, from: "if p.lagging && !p.cluster {", to: "if false {",
		topology: byHand, ttl: 2 * time.Second, fault: func(b blow) error {
			b.sicken()
			b.group.Network.Cut(b.replica.Machine)
			time.Sleep(replicaWait + 2*time.Second)
			return moveHolderFirst(b)
		},
	},
	{
		protection: "a lock that outlasts its lender", finding: errTwoHolders,
		file: borrowFile, from: "if #group == 0 then", to: "if #group == 0 or borrows == '0' then",
		topology: standalone, ttl: defaultTTL, lends: true, fault: leaveToBorrowers,
	},
	{
		protection: "borrowers that take turns", finding: errTwoBorrowers,
		file: borrowFile, from: "top > level or", to: "",
		topology: standalone, ttl: defaultTTL, lends: true, fault: leaveToBorrowers,
	},
	{
		protection: "renewals that count although a replica lags", finding: errNeedlessLoss,
		file: replicasFile, from: "case p.fixed, ", to: "case true, ",
		topology: sentinel, ttl: 6 * time.Second, fault: func(b blow) error { b.length = 2 * b.ttl; return b.freezeReplica() },
	},
	{
		protection: "a pause that is not repeated", finding: errLongWait,
		file: replicasFile, from: "case lagging && r.LagBegan == 0:", to: "case lagging:",
		topology: sentinel, ttl: 6 * time.Second, fault: func(b blow) error {
			b.sicken()
			b.replica.Kill()
			time.Sleep(3 * replicaWait)
			return errors.Join(b.replica.Revive(), b.replica.Follow(b.primary))
		},
	},
	{
		protection: "the store's check of tokens", finding: errLateWrite,
		topology: standalone, ttl: 2 * time.Second, fault: func(b blow) error { b.length = 3 * b.ttl; return b.freezeWorker() },
	},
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
	r := &round{
		seed: 1, topology: p.topology, ttl: p.ttl, policy: cmp.Or(p.policy, "noeviction"), binary: binary,
		squatter: true, lends: p.lends, downAfter: downAfter / 2,
	}
	r.history.gullible = gullible
	return r.play(func() error {
		r.history.awaitFreeLock()
		b, err := r.aim(r.workers[0], slowLock, 0)
		if err != nil {
			return err
		}
		b.length = p.ttl
		err = p.fault(b)
		return errors.Join(err, b.finish())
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
	// Without debugging information it links sooner.
	build := exec.Command("go", "build", "-ldflags=-w", "-overlay", overlay, "-o", binary, ".")
	build.Stderr = os.Stderr
	return build.Run()
}
