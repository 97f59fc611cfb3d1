package faulttest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

var withHosted = flag.Bool("hosted", false, "run the tests behind proxies; with -run Hosted, as their load upsets the timing of the others")

func hosted(t *testing.T) {
	if !*withHosted {
		t.Skip("needs -hosted")
	}
}

// Servers that lack one thing each, beside the profiles of whole services.
var (
	noInfo          = redistest.Profile{Refused: refusing("INFO"), RefusedInScripts: refusing("INFO")}
	infoOnlyOutside = redistest.Profile{RefusedInScripts: refusing("INFO")}
	noReplicationID = redistest.Profile{Info: redistest.Without("master_replid2?")}
	noReplicasShown = redistest.Profile{Info: redistest.Without("role", "connected_slaves", "slave%d+", "master_repl[%w_]*", "repl_[%w_]*")}
	noWait          = redistest.Profile{Refused: refusing("WAIT")}
)

// refusing uses words that no server does.
func refusing(command string) map[string]string {
	return map[string]string{command: "ERR not on your plan"}
}

// startBehind puts profile in front of the layout's primaries, or of as many servers as it has shards.
func startBehind(t *testing.T, profile redistest.Profile, layout redistest.Layout, args ...string) *rig {
	r := start(t, layout, slices.Concat(profile.Args, args)...)
	shards := max(1, profile.Shards)
	for len(r.Servers) < shards {
		_, err := r.AddServer()
		r.ok(err)
	}
	r.proxy = redistest.RunProxy(t, profile, r.Servers[:shards]...)
	r.front = r.Network.Expose(t, r.proxy)
	return r
}

// serverOf returns the one that has the lock called name.
func (r *rig) serverOf(name string) *redistest.Server {
	i := slices.IndexFunc(r.Servers, func(s *redistest.Server) bool { return s.Admin.Exists(ctx, "remutex:"+name).Val() == 1 })
	r.that(i >= 0, "no server has %s", name)
	return r.Servers[i]
}

// workOut has processes contend for names under several prefixes, renew and list.
func (r *rig) workOut(processes ...*process) {
	prefixes, names := []string{"remutex:", "a:", "b:", "c:", "{d}:"}, []string{"x", "y", "z"}
	var wg sync.WaitGroup
	for _, prefix := range prefixes {
		for _, name := range names {
			var inside atomic.Int64
			for _, p := range processes {
				wg.Go(func() {
					waiting, cancel := context.WithTimeout(ctx, 20*time.Second) // less than a closure of a TTL
					defer cancel()
					for range 5 {
						if err := p.Mutex(name, remutex.WithPrefix(prefix)).Do(waiting, func(context.Context) error {
							defer inside.Add(-1)
							if inside.Add(1) > 1 {
								return errors.New("two holders")
							}
							return p.rdb.Ping(ctx).Err() // the work
						}); err != nil {
							r.Error(err)
							return
						}
					}
				})
			}
		}
	}
	wg.Wait()

	var holds []*hold
	for i := range 20 {
		holds = append(holds, processes[0].hold(fmt.Sprint("held:", i), remutex.WithTTL(2*time.Second)))
	}
	holds[0].lasts(2500 * time.Millisecond)
	listed := 0
	for _, err := range processes[1].List(ctx, "held:*") {
		r.ok(err)
		listed++
	}
	r.that(listed == len(holds), "%d of %d locks are listed", listed, len(holds))
	for _, h := range holds {
		got, err := processes[1].try(h.name)
		r.that(!got && err == nil, "got %v, %v", got, err)
		h.keptAndUnlocked()
	}
}

func TestHostedEachServiceWorksWithNoOptionSet(t *testing.T) {
	hosted(t)
	type outcome struct{ protections, missing string }
	const all = "restart failover partition eviction"
	outcomes := map[string]outcome{
		"Redis 6.0":                    {all, ""},
		"Azure Cache":                  {all, "INFO has no replication id"},
		"Redis Cloud":                  {"restart failover eviction", "no replication id|no eviction policy|WAIT is not available"},
		"Redis Enterprise with shards": {all, "no replication id|no eviction policy"},
		"ElastiCache Serverless":       {"", "no run id|no eviction policy|WAIT is not available"},
		"Upstash":                      {"eviction", "no run id"},
		"Aliyun proxy":                 {all, "PUBLISH is not available"},
		"Envoy":                        {all, "SUBSCRIBE is not available"},
	}
	each(t, redistest.Profiles, func(t *testing.T, profile redistest.Profile) {
		want := outcomes[strings.ReplaceAll(t.Name()[strings.Index(t.Name(), "/")+1:], "_", " ")]
		r := startBehind(t, profile, alone)
		options := r.Options()
		options.IsClusterMode = profile.VirtualNode
		p, wrapped := r.processWith(options), r.process()
		wrapped.Client = wrapped.newClient(hidden{wrapped.rdb})
		r.workOut(p, r.process(), wrapped)

		s, missing := p.status(), strings.FieldsFunc(want.missing, func(c rune) bool { return c == '|' })
		r.that(active(s) == want.protections && len(s.Missing) == len(missing), "got %+v", s)
		for i, part := range missing {
			r.that(strings.Contains(s.Missing[i], part) && strings.Count(p.log.String(), part) == 1, "no %q in %q, or in the log", part, s.Missing)
		}
		r.that(strings.Count(p.log.String(), "\n") == strings.Count(p.log.String(), "limits what locks"), "it has logged a fault")
	})
}

func TestHostedAProxyInFrontOfACluster(t *testing.T) {
	hosted(t)
	r := startBehind(t, redistest.Profiles["Envoy"], cluster)
	r.workOut(r.process(), r.process())
}

func TestHostedARestartBehindEachServiceCostsNoHoldAndLetsNobodyIn(t *testing.T) {
	hosted(t)
	profiles := maps.Clone(redistest.Profiles)
	profiles["no INFO"], profiles["INFO only outside scripts"] = noInfo, infoOnlyOutside
	each(t, profiles, func(t *testing.T, profile redistest.Profile) {
		r := startBehind(t, profile, alone)
		h := r.process(remutex.WithTTL(8 * time.Second)).hold("n")
		server := r.serverOf("n")
		r.restartEmpty(server)
		waiter := h.rival(r.process(remutex.WithTTL(time.Second)))
		r.within(2*time.Second, func() { h.isOn(server) })
		h.lasts(3 * time.Second)
		h.keptAndUnlocked()
		waiter.enters()
	})
}

func TestHostedAHolderOutOfReachIsToldBeforeAServerThatForgotOpens(t *testing.T) {
	hosted(t)
	const ttl = 5 * time.Second
	type forgetting struct {
		profile  redistest.Profile
		snapshot bool
		rival    func(*rig) *process
	}
	knowing := func(r *rig) *process {
		p := r.process(remutex.WithTTL(time.Second))
		got, err := p.try("n")
		r.that(!got && err == nil, "got %v, %v", got, err)
		return p
	}
	stranger := func(r *rig) *process { return r.process(remutex.WithTTL(ttl)) }
	careful := func(r *rig) *process { return r.process(remutex.WithRestartGrace(ttl)) }
	fixedRun := redistest.Profile{RefusedInScripts: refusing("INFO"), Info: append(redistest.With("run_id", "proxy"), noReplicationID.Info...)}
	each(t, map[string]forgetting{
		"no INFO, empty":                     {noInfo, false, knowing},
		"no INFO, snapshot":                  {noInfo, true, knowing},
		"no INFO, a restart grace":           {noInfo, false, careful},
		"slots and no run id, snapshot":      {redistest.Profiles["ElastiCache Serverless"], true, knowing},
		"slots and no run id, restart grace": {redistest.Profiles["ElastiCache Serverless"], false, careful},
		"a proxy's own run id, snapshot":     {fixedRun, true, knowing},
		"INFO only outside, empty":           {infoOnlyOutside, false, knowing},
		"INFO only outside, snapshot":        {infoOnlyOutside, true, stranger},
		"no replication id, empty":           {noReplicationID, false, knowing},
		"no replication id, snapshot":        {noReplicationID, true, stranger},
		"both, snapshot":                     {redistest.Profiles["Redis Enterprise with shards"], true, stranger},
	}, func(t *testing.T, c forgetting) {
		r := startBehind(t, c.profile, alone)
		p := r.process(remutex.WithTTL(ttl))
		if p.visit("n"); c.snapshot {
			r.ok(r.Servers[0].Admin.Save(ctx).Err())
		}
		h := p.hold("n")
		rival := c.rival(r)
		r.Network.Cut(h.machine)
		r.ok(r.Servers[0].Restart())
		h.rival(rival).enters()
	})
}

func TestHostedACopyThatLacksOnlyRenewalsIsSeenToBeOld(t *testing.T) {
	hosted(t)
	const ttl = 3 * time.Second
	r := startBehind(t, noInfo, alone)
	h := r.process(remutex.WithTTL(ttl)).hold("n")
	r.ok(r.Servers[0].Admin.Save(ctx).Err())
	waiter := h.rival(r.process(remutex.WithTTL(ttl)))
	h.lasts(ttl) // so the lock has expired in the snapshot
	r.Network.Cut(h.machine)
	r.ok(r.Servers[0].Restart())
	waiter.enters()
}

func TestHostedARenewalDoesNotMakeAnOldCopyLookNew(t *testing.T) {
	hosted(t)
	r := startBehind(t, noInfo, alone)
	bystander := r.process(remutex.WithTTL(6 * time.Second)).hold("other")
	r.ok(r.Servers[0].Admin.Save(ctx).Err())
	r.Network.Cut(bystander.machine)
	h, rival := r.process(remutex.WithTTL(6*time.Second)).hold("n"), r.process(remutex.WithTTL(time.Second))
	got, err := rival.try("n")
	r.that(!got && err == nil, "got %v, %v", got, err)
	r.Network.Cut(bystander.machine, h.machine)
	r.ok(r.Servers[0].Restart())
	expiry := func() time.Duration { return r.Servers[0].Admin.PTTL(ctx, "remutex:other").Val() }
	before := expiry()
	r.Network.Cut(h.machine)
	r.eventually("the bystander's renewal", func() bool { return expiry() > before })
	h.rival(rival).enters()
}

func TestHostedTheRenewalAfterAHandOverRaisesTheMark(t *testing.T) {
	hosted(t)
	r := startBehind(t, noInfo, alone)
	first := r.process(remutex.WithTTL(15 * time.Second)).hold("n")
	next := first.rival(r.process(remutex.WithTTL(15 * time.Second)))
	first.awaitLine(1)
	mark := func() string { return r.Servers[0].Admin.HGet(ctx, ledger, "mark").Val() }
	first.keptAndUnlocked()
	h := next.enters()
	r.eventually("the renewal", func() bool { return r.Servers[0].Admin.PTTL(ctx, "remutex:n").Val() > 10*time.Second })
	r.that(mark() > r.Servers[0].Admin.HGet(ctx, "remutex:n", "since").Val(), "a copy from before it would look whole")
	h.keptAndUnlocked()
}

func TestHostedPrefixesThatMoveToDifferentShardsBothGoOn(t *testing.T) {
	hosted(t)
	r := startBehind(t, redistest.Profile{}, alone)
	other, err := r.AddServer()
	r.ok(err)
	var prefixes [2]string // one for each half of the slots
	for i := 0; slices.Contains(prefixes[:], ""); i++ {
		prefixes[redistest.Slot(fmt.Sprint(i, ":remutex-ledger:0"))/8192] = fmt.Sprint(i, ":")
	}
	p := r.process(remutex.WithTTL(2 * time.Second))
	p.visit("n", remutex.WithPrefix(prefixes[0]))
	p.visit("n", remutex.WithPrefix(prefixes[1]))
	r.proxy.SwitchTo(r.Servers[0], other)
	waiting, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	results := make(chan error)
	for _, prefix := range prefixes {
		go func() {
			var err error
			for i := 0; i < 100 && err == nil; i++ {
				err = p.Mutex("n", remutex.WithPrefix(prefix)).Do(waiting, func(context.Context) error { return nil })
			}
			results <- err
		}()
	}
	r.ok(errors.Join(<-results, <-results))
}

// The other server has the scripts, so the rival's first one runs there before INFO shows the switch.
func TestHostedAGrantOnAServerThatWasNotExpectedDoesNotCount(t *testing.T) {
	hosted(t)
	const ttl = 3 * time.Second
	r := startBehind(t, infoOnlyOutside, alone)
	other, err := r.AddServer()
	r.ok(err)
	rival := r.process(remutex.WithTTL(ttl))
	rival.visit("n")
	h := r.process(remutex.WithTTL(ttl)).hold("n")
	r.ok(r.proxy.LoadScripts(other))
	r.Network.Cut(h.machine)
	r.proxy.SwitchTo(other)
	h.rival(rival).enters()
}

// Without replication ids, each prefix's ledger names another run as the one before this.
func TestHostedPrefixesThatSawDifferentRestartsLeaveEachOtherAlone(t *testing.T) {
	hosted(t)
	r := startBehind(t, redistest.Profiles["Redis Enterprise with shards"], alone)
	impatient := []remutex.Option{remutex.WithRestartGrace(0), remutex.WithPrefix("{a}:")}
	for _, prefixes := range [][]string{{"{a}:", "{b}:"}, {"{a}:"}} {
		for _, prefix := range prefixes {
			r.process(append(impatient, remutex.WithPrefix(prefix))...).status()
		}
		r.ok(errors.Join(r.Servers[0].Admin.Save(ctx).Err(), r.Servers[0].Restart()))
	}
	p := r.process(impatient...)
	r.process(remutex.WithPrefix("{b}:")).status() // so that both closures run at once
	h := p.hold("n")
	p.hold("n", remutex.WithPrefix("{b}:"))
	before := r.scriptCalls()
	h.lasts(2 * time.Second)
	r.that(r.scriptCalls()-before < 50, "%d calls", r.scriptCalls()-before)
}

// The replica has the scripts, so the rival's first one runs before anything shows the failover.
func TestHostedAFailoverBehindAProxyLetsNobodyIn(t *testing.T) {
	hosted(t)
	type failover struct {
		profile redistest.Profile
		isNew   bool
	}
	both := redistest.Profile{RefusedInScripts: refusing("INFO"), Info: noReplicationID.Info}
	each(t, map[string]failover{
		"INFO only outside":              {infoOnlyOutside, false},
		"no replication id":              {noReplicationID, false},
		"no replication id, a new rival": {noReplicationID, true},
		"both, a new rival":              {both, true},
		"no replicas shown, a new rival": {noReplicasShown, true},
		"no WAIT, a new rival":           {noWait, true},
	}, func(t *testing.T, c failover) {
		r := startBehind(t, c.profile, pair)
		primary, replica := r.Servers[0], r.Servers[1]
		p, rival := r.process(remutex.WithTTL(20*time.Second)), r.process(remutex.WithTTL(time.Second))
		p.visit("n")
		rival.visit("n")
		r.eventually("the replica", func() bool {
			return primary.Admin.Wait(ctx, 1, time.Second).Val() == 1 && replica.Admin.Exists(ctx, "remutex:n").Val() == 0
		})
		r.ok(r.proxy.LoadScripts(replica))
		r.Network.Cut(replica.Machine)
		h := p.hold("n")
		if rival.status(); c.isNew {
			rival = r.process(remutex.WithTTL(time.Second))
		}
		r.Network.Cut(replica.Machine, h.machine)
		primary.Kill()
		r.ok(replica.Promote())
		r.proxy.SwitchTo(replica)
		h.rival(rival).enters()
	})
}

// Without replication ids only a ledger shows a promotion, and a new prefix has none.
func TestHostedANewPrefixDoesNotEndTheWaitAfterAFailover(t *testing.T) {
	hosted(t)
	r := startBehind(t, noReplicationID, pair)
	primary, replica := r.Servers[0], r.Servers[1]
	brief, newPrefix := remutex.WithTTL(time.Second), remutex.WithPrefix("new:")
	p := r.process(brief)
	p.visit("n")
	r.eventually("the replica", func() bool {
		return primary.Admin.Wait(ctx, 1, time.Second).Val() == 1 && replica.Admin.Exists(ctx, ledger).Val() == 1 &&
			replica.Admin.Exists(ctx, "remutex:n").Val() == 0
	})
	r.Network.Cut(replica.Machine)
	h := p.hold("n", remutex.WithTTL(20*time.Second))
	r.Network.Cut(replica.Machine, h.machine)
	primary.Kill()
	r.ok(replica.Promote())
	r.proxy.SwitchTo(replica)

	rival := r.process(brief)
	rival.status()
	r.process(brief).visit("n", newPrefix)
	soon, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_, _ = rival.Mutex("other", newPrefix).TryLockContext(soon) // it has read that prefix's record
	h.rival(rival).enters()
}

func TestHostedEvictionOnAServerThatDoesNotTellItsPolicy(t *testing.T) {
	hosted(t)
	type eviction struct {
		profile redistest.Profile
		policy  string
	}
	noPolicy := redistest.Profile{Info: redistest.Without("maxmemory_policy")}
	noCount := redistest.Profile{Info: redistest.Without("maxmemory_policy", "evicted_keys")}
	each(t, map[string]eviction{
		"volatile":              {noPolicy, "volatile-lru"},
		"allkeys":               {noPolicy, "allkeys-lru"},
		"allkeys, and no count": {noCount, "allkeys-lru"},
		"allkeys, and no INFO":  {noInfo, "allkeys-lru"},
		"allkeys, with slots":   {redistest.Profiles["Redis Enterprise with shards"], "allkeys-lru"},
		"volatile, with slots":  {redistest.Profiles["ElastiCache Serverless"], "volatile-lru"},
	}, func(t *testing.T, c eviction) {
		r := startBehind(t, c.profile, alone, "--maxmemory-policy", c.policy)
		h := r.process(remutex.WithTTL(8 * time.Second)).hold("n")
		r.turnOver()
		got, err := r.process(remutex.WithTTL(time.Second)).try("n")
		r.that(!got && err == nil, "got %v, %v", got, err)
		h.keptAndUnlocked()
		r.that(strings.Contains(h.log.String(), "no eviction policy") || strings.Contains(h.log.String(), "INFO is not"), "no warning")
	})
}

func TestHostedWithoutARunIDOnlyTheFirstSlotWaits(t *testing.T) {
	hosted(t)
	r := startBehind(t, redistest.Profiles["ElastiCache Serverless"], alone)
	r.within(2500*time.Millisecond, func() { r.process().visit("first") })
	for i := range 10 {
		r.within(time.Second, func() { r.process().visit(fmt.Sprint(i)) }) // less than any closure
	}
}

func TestHostedAReplicaThatCannotBeWaitedForLags(t *testing.T) {
	hosted(t)
	each(t, map[string]redistest.Layout{
		"a pair": pair, "Sentinel": watched, "Cluster": {Cluster: true, Replicas: 1, DownAfter: 5 * time.Second},
	}, func(t *testing.T, layout redistest.Layout) {
		r := start(t, layout)
		for _, s := range r.Servers {
			r.ok(s.Admin.Do(ctx, "acl", "setuser", "app", "on", ">secret", "~*", "&*", "+@all", "-wait").Err())
		}
		restricted := func() *process {
			options := r.Options()
			options.Username, options.Password = "app", "secret"
			return r.processWith(options)
		}
		p := restricted()
		r.within(4500*time.Millisecond, func() { p.visit("n") })
		r.within(0, func() { p.visit("n") })
		r.within(0, func() { r.process().visit("n") }) // it has caused no pause for others
		s := restricted().status()
		r.that(s.Lagging && s.Failover.Active && strings.Contains(s.Failover.Detail, "8s"), "got %+v", s)

		_, err := p.try("n", remutex.WithReplicaAcks(1))
		r.that(err != nil && !errors.Is(err, remutex.ErrUnavailable) && strings.Contains(err.Error(), "refuses WAIT"), "got %v", err)

		h := p.hold("held")
		r.Network.Cut(h.machine)
		r.within(8*time.Second, func() { <-h.ctx.Done() })
	})
}

func TestHostedAnIdlePrefixDoesNotVouchForAServerThatComesBack(t *testing.T) {
	hosted(t)
	const ttl = 3 * time.Second
	r := startBehind(t, redistest.Profile{}, alone)
	other, err := r.AddServer()
	r.ok(err)
	p, rival := r.process(remutex.WithTTL(ttl)), r.process(remutex.WithTTL(ttl))
	rival.visit("n", remutex.WithPrefix("idle:"))
	rival.visit("n")
	r.proxy.SwitchTo(other)
	rival.visit("n")
	h := p.hold("n")
	r.Network.Cut(h.machine)
	r.proxy.SwitchTo(r.Servers[0])
	h.rival(rival).enters()
}

func TestWhatWasMissingIsAskedForAgain(t *testing.T) {
	slow(t)
	r := startBehind(t, noInfo, alone)
	p := r.process()
	h := p.hold("n")
	r.proxy.Become(redistest.Profile{})
	h.lasts(55 * time.Second)
	r.eventually("a record", func() bool { return r.Servers[0].Admin.HExists(ctx, ledger, "server").Val() })
	h.keptAndUnlocked()
}
