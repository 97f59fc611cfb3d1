package faulttest

import (
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

// addSlowReplica attaches a replica that takes a minute to load.
func (r *rig) addSlowReplica() {
	for i := range 600 {
		r.ok(r.Servers[0].Admin.Set(ctx, fmt.Sprint("data:", i), strings.Repeat("x", 2000), 0).Err())
	}
	replica, err := r.AddServer("--key-load-delay", "100000")
	r.ok(errors.Join(err, replica.Follow(r.Servers[0])))
	r.eventually("it to attach", func() bool { return r.Servers[0].Info("replication", "connected_slaves") == fmt.Sprint(r.Replicas+1) })
}

func (r *rig) runTool(args ...string) *exec.Cmd {
	tool := exec.Command("redis-cli", append([]string{"-p", r.Servers[0].Port}, args...)...)
	redistest.DieWithParent(tool)
	r.ok(tool.Start())
	r.Cleanup(func() { _, _ = tool.Process.Kill(), tool.Wait() })
	return tool
}

func TestASickReplicaCostsNoHoldAndOneShortWait(t *testing.T) {
	type sickness struct {
		layout redistest.Layout
		begin  func(r *rig, replica *redistest.Server)
	}
	freeze := func(r *rig, replica *redistest.Server) { r.ok(replica.Freeze()) }
	kill := func(_ *rig, replica *redistest.Server) { replica.Kill() }
	load := func(r *rig, _ *redistest.Server) { r.addSlowReplica() }
	each(t, map[string]sickness{
		"the first is added and loads": {alone, load},
		"a second is added and loads":  {watched, load},
		"frozen":                       {pair, freeze},
		"frozen, under Sentinel":       {redistest.Layout{Replicas: 2, Sentinels: 3, DownAfter: never}, freeze},
		"frozen, in a Cluster":         {redistest.Layout{Cluster: true, Replicas: 1, DownAfter: 5 * time.Second}, freeze},
		"gone, under Sentinel":         {watched, kill},
		"restarting": {watched, func(r *rig, replica *redistest.Server) {
			r.ok(errors.Join(replica.Restart(), replica.Follow(r.Servers[0])))
		}},
		"a tool follows": {alone, func(r *rig, _ *redistest.Server) {
			r.runTool("--replica")
			r.eventually("it to attach", func() bool { return r.Servers[0].Info("replication", "connected_slaves") == "1" })
		}},
	}, func(t *testing.T, s sickness) {
		r := start(t, s.layout)
		p, other := r.process(), r.prompt() // go-redis may ask a frozen node for its first map of the slots
		usual, brief := p.hold("{n}usual"), p.hold("{n}brief", remutex.WithTTL(4*time.Second))
		waiter := usual.rival(r.process())
		_, replica := r.shard("{n}")
		s.begin(r, replica)
		r.within(4*time.Second, func() { other.visit("{n}free") })
		later := other.hold("{n}later")
		for range 5 { // longer than a short lease is trusted
			brief.lasts(time.Second)
			r.within(0, func() { other.visit("{n}free") })
		}
		brief.keptAndUnlocked()
		later.keptAndUnlocked()
		usual.keptAndUnlocked()
		r.within(time.Second, func() { waiter.enters() })
	})
}

func TestLeasesCountInFullAgainOnceTheReplicaHasCaughtUp(t *testing.T) {
	r := start(t, pair)
	p := r.process()
	h := p.hold("n")
	r.ok(r.Servers[1].Freeze())
	r.eventually("the lag", func() bool { return p.status().Lagging })
	r.ok(r.Servers[1].Thaw())
	later := p.hold("later")
	r.stall(r.Servers[0], 6*time.Second) // which a short lease does not outlast
	later.keptAndUnlocked()
	h.keptAndUnlocked()
}

func TestABackupIsNoReplica(t *testing.T) {
	r := start(t, alone)
	r.ok(r.runTool("--rdb", r.TempDir()+"/backup.rdb").Wait())
	status := r.process().status()
	r.that(status.Replicas == 0 && !status.Lagging, "got %+v", status)
}

func TestAShortReadTimeoutDoesNotTurnALagIntoAnOutage(t *testing.T) {
	r := start(t, pair)
	options := r.Options()
	options.ReadTimeout = 450 * time.Millisecond
	p := r.processWith(options)
	p.visit("n")
	r.ok(r.Servers[1].Freeze())
	r.within(4*time.Second, func() { p.visit("n") })
}

func TestWithoutTheSentinelsChannelAReplicaMustAcknowledge(t *testing.T) {
	each(t, map[string]string{"to count": "-pubsub", "to listen": "-psubscribe"}, func(t *testing.T, denial string) {
		r := start(t, watched)
		r.ok(r.Servers[0].Admin.Do(ctx, "acl", "setuser", "app", "on", ">secret", "~*", "&*", "+@all", denial).Err())
		p := r.processWith(&redis.UniversalOptions{
			Addrs: r.SentinelAddrs(), MasterName: redistest.MasterName, Username: "app", Password: "secret",
		}, remutex.WithTTL(3*time.Second))
		h := p.hold("n")
		r.ok(r.Servers[1].Freeze())
		<-h.ctx.Done()
		r.that(strings.Count(p.log.String(), "a primary that is cut off from its replicas goes on granting") == 1, "no single warning")
		r.that(!p.status().Partition.Active, "the status hides it")
		r.ok(r.Servers[1].Thaw())
		p.visit("other")
	})
}

// The rules are those of docs/failures.md.
func TestTheDocumentedACLKeepsEveryProtection(t *testing.T) {
	each(t, map[string]redistest.Layout{
		"Sentinel": watched, "Cluster": {Cluster: true, Replicas: 1, DownAfter: 5 * time.Second},
	}, func(t *testing.T, layout redistest.Layout) {
		rules := "resetchannels ~remutex:* -@all +evalsha +eval +time +pttl +pexpire +del +exists +type +hget +hmget +hset +hdel " +
			"+hrandfield +info +wait +pubsub|numsub &remutex:* +publish +subscribe &__sentinel__:hello +psubscribe +ping"
		if layout.Cluster {
			rules = strings.Replace(rules, "&__sentinel__:hello +psubscribe", "+cluster|slots +cluster|shards +cluster|myid +asking", 1)
		}
		r := start(t, layout)
		if strings.HasPrefix(r.Servers[0].Info("server", "redis_version"), "6.") {
			rules = regexp.MustCompile(`\|\w+`).ReplaceAllString(rules, "")
		}
		command := []any{"acl", "setuser", "app", "on", ">secret"}
		for rule := range strings.FieldsSeq(rules) {
			command = append(command, rule)
		}
		for _, s := range r.Servers {
			r.ok(s.Admin.Do(ctx, command...).Err())
		}
		options := r.Options()
		options.Username, options.Password, options.ReadTimeout = "app", "secret", time.Second
		p := r.processWith(options)
		p.visit("n")
		r.that(active(p.status()) == "restart failover partition eviction", "got %+v", p.status())
		_, replica := r.shard("n")
		r.ok(replica.Freeze())
		r.within(4*time.Second, func() { p.visit("n") })
		r.that(!strings.Contains(p.log.String(), "not available"), "it has warned")
	})
}

// A snapshot that is saved after a tool has followed the stream gives the next run a backlog, as a replica would.
func TestABackupBeforeARestartIsNoReplica(t *testing.T) {
	r := start(t, alone, "--repl-diskless-sync-delay", "0")
	server := r.Servers[0]
	r.process().visit("n")
	r.runTool("--replica")
	r.eventually("a snapshot with a backlog", func() bool {
		return server.Info("replication", "repl_backlog_active") == "1" && server.Admin.Save(ctx).Err() == nil
	})
	r.ok(server.Restart())
	s := r.process().status()
	r.that(s.Replicas == 0 && !s.Lagging, "got %+v", s)
}
