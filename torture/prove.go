package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
)

// A proof is a fault that one protection alone stands against. The checker must
// pass the library as it is, and fail it with that protection turned off.
type proof struct {
	protection string
	// The edit, in a file under the library's folder; none if the store is at fault. In to, FROM stands
	// for from, and OFF is true while the protection is turned off. Until then to must change nothing.
	file, from, to string
	topology       topology
	ttl            time.Duration
	policy         string
	side           side // the holder's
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

// leaveToRivals is no fault: the rivals need only time to ask.
func leaveToRivals(b blow) error {
	b.length = 5 * time.Second
	return b.wait()
}

const (
	borrowFile   = "lua/borrow.lua"
	closureFile  = "internal/server/closure.go"
	replicasFile = "internal/server/replicas.go"
	skipped      = "if !OFF { FROM }"
	defaultTTL   = 30 * time.Second
)

var proofs = []proof{
	{
		protection: "notice before expiry", finding: errTwoHolders,
		file: "internal/lease/lease.go", from: "return g.Start + g.Length - ", to: "if OFF { g.Start += g.Length }; FROM",
		topology: standalone, ttl: 3 * time.Second, fault: cutOff(6*time.Second, func(blow) error { return nil }),
	},
	{
		protection: "the closure of a server that is known to have restarted", finding: errTwoHolders,
		file: closureFile, from: "if forgot != 0 {", to: "if !OFF && forgot != 0 {",
		topology: standalone, ttl: 10 * time.Second, fault: cutOff(12*time.Second, blow.restartEmpty),
	},
	{
		protection: "the closure of a server that looks new", finding: errTwoHolders,
		file: closureFile, from: "closeUntil(r.Seen.add(ReclaimTime), Started)", to: skipped,
		topology: standalone, ttl: 15 * time.Second, fault: restartAmongStrangers(700 * time.Millisecond),
	},
	{
		protection: "holders that watch their server", finding: errTwoHolders,
		file: "watchdog.go", from: "l.watchAt = now + store.WatchAfter", to: "FROM; if OFF { l.watchAt = 0 }",
		topology: standalone, ttl: defaultTTL, fault: restartAmongStrangers(0),
	},
	{
		protection: "guards against eviction", finding: errTwoHolders,
		file: "lua/lib/sweep.lua", from: "local guarded = ledger and", to: "FROM not OFF and",
		topology: standalone, ttl: 5 * time.Second, policy: "volatile-lru", fault: cutOff(10*time.Second, blow.squeeze),
	},
	{
		protection: "the closure of an evicted ledger", finding: errTwoHolders,
		file: "lua/lib/ledger.lua", from: "forgot or '2000'", to: "OFF and (forgot or '0') or FROM",
		topology: standalone, ttl: defaultTTL, policy: "allkeys-lru", fault: func(b blow) error {
			defer time.Sleep(3 * time.Second)
			return b.worker.network.cut(nil, func() error { defer time.Sleep(850 * time.Millisecond); return b.squeeze() })
		},
	},
	{
		protection: "short leases", finding: errTwoHolders,
		file: "internal/store/conclude.go", from: "op.Grant.Length, op.Grant.Short = t.Limit, true", to: skipped,
		topology: sentinel, ttl: defaultTTL, fault: failOverToStalled(21 * time.Second),
	},
	{
		protection: "the closure after a promotion", finding: errTwoHolders,
		file: closureFile, from: "closeUntil(r.Seen.add(PromotionTime), Promoted)", to: skipped,
		topology: cluster, ttl: 10 * time.Second, fault: failOverToStalled(11 * time.Second),
	},
	{
		protection: "listening to the Sentinels", finding: errTwoHolders,
		file: "internal/server/sentinels.go", from: "return s.Sentinels() > 0 && !s.Deaf(now)", to: "FROM && !OFF",
		topology: sentinels, ttl: 6 * time.Second, fault: blow.partition,
	},
	{
		protection: "the pause when a replica leaves", finding: errTwoHolders,
		file: closureFile, from: "closeUntil(r.LagBegan.add(pauseTime), ReplicaLags)", to: skipped,
		topology: byHand, ttl: 2 * time.Second, fault: moveHolderFirst,
	},
	{
		protection: "the longer expiry while a replica lags", finding: errTwoHolders,
		file: replicasFile, from: "if p.lagging && !p.cluster {", to: "if !OFF && p.lagging && !p.cluster {",
		topology: byHand, ttl: 2 * time.Second, fault: func(b blow) error {
			b.sicken()
			b.group.Network.Cut(b.replica.Machine)
			time.Sleep(replicaWait + 2*time.Second)
			return moveHolderFirst(b)
		},
	},
	{
		protection: "a lock that outlasts its lender", finding: errTwoHolders,
		file: borrowFile, from: "if #group == 0 then", to: "if #group == 0 or OFF and borrows == '0' then",
		topology: standalone, ttl: defaultTTL, lends: true, fault: leaveToBorrowers,
	},
	{
		protection: "borrowers that take turns", finding: errTwoBorrowers,
		file: borrowFile, from: "top > level or", to: "not OFF and FROM",
		topology: standalone, ttl: defaultTTL, lends: true, fault: leaveToBorrowers,
	},
	{
		protection: "a read lock that lasts until its last reader leaves", finding: errWriterAmongReaders,
		file: "lua/lib/seats.lua", from: "lock.used = lock.used - seat.weight", to: "FROM if OFF then lock.used = 0 end",
		topology: standalone, ttl: defaultTTL, side: reading, fault: leaveToRivals,
	},
	{
		protection: "permits that must all fit", finding: errOverCapacity,
		file: "lua/lib/admit.lua", from: "lock.used + weight <=", to: "lock.used + (OFF and 1 or weight) <=",
		topology: standalone, ttl: defaultTTL, side: permitted, fault: leaveToRivals,
	},
	{
		protection: "renewals that count although a replica lags", finding: errNeedlessLoss,
		file: replicasFile, from: "case p.fixed, ", to: "FROM OFF, ",
		topology: sentinel, ttl: 6 * time.Second, fault: func(b blow) error { b.length = 2 * b.ttl; return b.freezeReplica() },
	},
	{
		protection: "a pause that is not repeated", finding: errLongWait,
		file: replicasFile, from: "case lagging && r.LagBegan == 0:", to: "case lagging && (OFF || r.LagBegan == 0):",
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
	binary, err := buildWithSwitches(dir)
	if err != nil {
		return err
	}
	var all errgroup.Group
	for _, p := range proofs {
		all.Go(func() error {
			err := p.play(binary, "")
			return verdict(err == nil, "with "+p.protection, err)
		})
		all.Go(func() error {
			err := p.play(binary, p.protection)
			return verdict(errors.Is(err, p.finding), "without "+p.protection, err)
		})
	}
	return all.Wait()
}

// verdict prints each result as it comes, so that one failure hides no other.
func verdict(ok bool, what string, found error) error {
	if found == nil {
		found = errors.New("nothing found")
	}
	if !ok {
		fmt.Printf("FAIL %s: %v\n", what, found)
		return errors.New("a proof failed")
	}
	fmt.Printf("ok   %s: %v\n", what, found)
	return nil
}

func (p proof) play(binary, without string) error {
	r := &round{
		seed: 1, topology: p.topology, ttl: p.ttl, policy: cmp.Or(p.policy, "noeviction"), binary: binary,
		squatter: true, without: without, side: p.side, lends: p.lends, downAfter: downAfter / 2,
	}
	r.history.gullible = without != "" && p.file == ""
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
