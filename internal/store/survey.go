package store

import (
	"cmp"
	"context"
	"errors"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/server"
)

// A survey reads a server's state, lets internal/server judge it, and writes the
// judgement back for all other clients. It costs one round trip if they agree.

const (
	// recordTries is how often a survey tries to write a record that others keep changing.
	recordTries = 3
	// The search for a Cluster node's home ledger looks at so many names, and reads so many.
	homeCandidates, homeReads = 4096, 32
)

// surveyor makes the round trips of one survey.
type surveyor struct {
	*Store
	connection
	ledger string
}

// survey brings the knowledge of c's node up to date. key is a lock that is there.
func (s *Store) survey(c connection, key string) error {
	v := &surveyor{Store: s, connection: c}
	own := firstLedger(c.prefix)
	if s.sharded.Load() {
		own = s.ledgers.forSlot(c.prefix, slotOf(key))
	}
	var report server.Report
	var held server.Time
	var err error
	if s.cluster == nil {
		// Behind a wrapper, only its run tells which node has answered.
		if v.ledger = own; c.bare {
			v.ledger = key // which is not where its ledger is
		}
		if report, held, err = v.read(); err != nil || report.Cluster && s.nodes.adopt(c.trip, &report) {
			return err
		}
	}
	if s.cluster != nil || report.Cluster && v.ledger != firstLedger(c.prefix) || c.bare {
		if report, held, err = v.readHome(report.Run, own); err != nil {
			return err
		}
	}
	if report.Run != "" {
		s.sighted.Store(true)
	}
	var before string
	if report.Run != "" && !s.nodes.knows(&report.Facts) {
		before = v.predecessor()
		if !report.OnRecord() {
			if report.Settled, err = v.isMarkedSettled(&report.Facts); err != nil {
				return err
			}
		}
	}
	for try := 0; ; try++ {
		p, record, opens := s.nodes.learn(c.trip, before, v.ledger, report)
		// A ledger that is made on the node that imports its slot would block the one that is on its way.
		importing := c.asking && v.ledger == own
		if report.Run == "" || record == report.Record || try == recordTries || importing {
			s.nodes.noteStored(p, c.prefix, stamps{record.Stamp, held})
			s.warnOfGaps(&report, c.trip)
			s.watch.poke()
			return nil
		}
		if record.Settled && (!report.OnRecord() || !report.Record.Settled) {
			_ = v.run("eval", settledMark(&report.Facts)).Err() // without it, somebody may wait once more
		}
		report, held, err = v.read(report.History, int64(held), int64(record.Stamp), encodeRecord(record), int64(opens))
		if err != nil {
			return err
		}
	}
}

// readHome reads the ledger that keeps the record of the node, which behind a
// wrapper is the one with this run. Events befall a whole node, so in a Cluster all
// clients must use the same one of its many ledgers: that with the lowest number.
func (v *surveyor) readHome(run, fallback string) (server.Report, server.Time, error) {
	for n, reads := 0, 0; n < homeCandidates && reads < homeReads; n++ {
		if v.ledger = v.prefix + ledgerName + strconv.Itoa(n); v.cluster != nil && v.addressOf(v.ledger) != v.node {
			continue
		}
		reads++
		home, homeStamp, err := v.read()
		switch {
		case err == nil && (v.cluster != nil || home.Run == run):
			return home, homeStamp, nil
		case err != nil && v.cluster != nil && !isRedirect(err):
			return home, 0, err
		}
	}
	v.ledger = fallback // which knows less, and so makes clients wait more
	return v.read()
}

// addressOf returns where the cluster client would send key, or "".
func (s *Store) addressOf(key string) string {
	primary, err := s.cluster.MasterForKey(context.Background(), key)
	if err != nil {
		return ""
	}
	return primary.Options().Addr
}

// predecessor returns the name of a node whose slots have gone to this one, or "".
// A server that was restarted or promoted may have an address of its own.
func (v *surveyor) predecessor() string {
	if v.cluster != nil {
		for name, ledger := range v.nodes.ledgers() {
			if name != v.node && v.addressOf(ledger) == v.node {
				return name
			}
		}
	}
	return ""
}

// read runs lua/survey.lua, and returns its report and the ledger's stamp.
func (v *surveyor) read(args ...any) (server.Report, server.Time, error) {
	sent, script := v.Now(), &v.scripts[surveyKind]
	cmd := v.run("evalsha", script.SHA, args...)
	if redis.HasErrorPrefix(cmd.Err(), "NOSCRIPT") {
		cmd = v.run("eval", script.Source, args...)
	}
	values, err := cmd.Slice()
	if err != nil {
		return server.Report{}, 0, err
	}
	report, stamp := decodeReport(values)
	report.Sent, report.Received = sent, v.Now()
	return report, stamp, nil
}

func (v *surveyor) run(command, script string, args ...any) *redis.Cmd {
	ctx := v.connection.ctx
	cmd := redis.NewCmd(ctx, append([]any{command, script, 1, v.ledger}, args...)...)
	err := v.exec(v.connection.rdb, func(pipe redis.Pipeliner) {
		if v.asking {
			pipe.Do(ctx, "asking")
		}
		_ = pipe.Process(ctx, cmd) // queueing never fails
	})
	if cmd.Val() == nil {
		cmd.SetErr(cmp.Or(cmd.Err(), err))
	}
	return cmd
}

// settledMark is a script that does nothing. A client runs it once the server's
// first closure is over, which leaves it in the script cache. Unlike a ledger
// that outlasts FLUSHALL, eviction and the move of a slot, but not a restart.
func settledMark(f *server.Facts) string {
	return "return 1 -- remutex: settled " + f.Run + " " + f.Parent
}

func (v *surveyor) isMarkedSettled(f *server.Facts) (bool, error) {
	err := v.run("evalsha", redis.NewScript(settledMark(f)).Hash()).Err()
	if redis.HasErrorPrefix(err, "NOSCRIPT") {
		return false, nil
	}
	return err == nil, err
}

// warnOfGaps says which protections the server does not allow.
func (s *Store) warnOfGaps(r *server.Report, t trip) {
	if r.Refusal != "" {
		s.warnOnce("remutex: INFO is not available, so locks are not protected against a restart, "+
			"allkeys eviction or, without WithReplicaAcks, a failover", errors.New(r.Refusal))
	}
	if r.EvictsAnyKey() {
		s.warnOnce("remutex: the server may evict any key, so a lock may have to wait 2 s after an eviction",
			errors.New("maxmemory-policy is "+r.Policy))
	}
	if r.Sentinels < 0 && len(r.Replicas) > 0 && !r.Cluster && t.acks == AutoAcks && t.class < checks {
		s.warnOnce(deafWarning, errors.New("PUBSUB NUMSUB is denied"))
	}
}

const deafWarning = "remutex: the Sentinels' channel is not available, so a replica that lags stops all locking, " +
	"and a primary that is cut off from its replicas goes on granting locks"
