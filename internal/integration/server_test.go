package integration

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

// shortTTL is for tests that must see a lease run out on a real server.
const shortTTL = 3 * time.Second

func TestAfterARestartNobodyEntersBeforeTheHolderIsTold(t *testing.T) {
	t.Parallel()
	for _, snapshot := range []bool{false, true} {
		t.Run(fmt.Sprint("snapshot=", snapshot), func(t *testing.T) {
			OnServer(t, func(w *World) {
				holder, rival := w.Process(WithTTL(2*shortTTL)), w.WithDefaultGrace().Process(WithTTL(MinTTL*5))
				mu := holder.Mutex("n")
				w.Free(mu)
				w.Free(rival.Mutex("n")) // which hears of the holder's longer TTL
				if snapshot {
					w.OK(w.Admin.Save(ctx).Err())
				}
				mu.Lock()
				holder.Link.Refuse()
				w.OK(w.Server.Restart())
				if snapshot {
					rival = w.WithDefaultGrace().ColdProcess(&redis.Options{}, WithTTL(MinTTL*5)) // the snapshot tells it
				}
				w.OK(<-w.EnterAfter(mu.Context(ctx), rival.Mutex("n")))
				holder.Link.Heal()
				w.Is(mu.UnlockContext(ctx), ErrLost)
			})
		})
	}
}

func TestAHolderKeepsItsLockThroughARestart(t *testing.T) {
	t.Parallel()
	for _, snapshot := range []bool{false, true} {
		t.Run(fmt.Sprint("snapshot=", snapshot), func(t *testing.T) {
			OnServer(t, func(w *World) {
				p, rival := w.Process(WithTTL(shortTTL)), w.Process(WithTTL(shortTTL)).Mutex("n")
				mu, unlocked := p.Mutex("n"), p.Mutex("unlocked before its renewal")
				rival.Lock()
				if snapshot {
					w.OK(w.Admin.Save(ctx).Err()) // with an earlier holder in it
				}
				rival.Unlock()
				mu.Lock()
				mu.Lock()
				unlocked.Lock()
				owner, fence := w.Field("n", "owner"), FenceOf(mu)
				w.OK(w.Server.Restart())
				w.OK(unlocked.UnlockContext(ctx))
				w.Outlast(mu, 2)
				Equal(w, w.Field("n", "owner")+w.Field("n", "count"), owner+"2")
				w.OK(mu.UnlockContext(ctx))
				w.OK(mu.UnlockContext(ctx))
				w.OK(rival.LockContext(w.Patiently()))
				w.That(FenceOf(rival) > fence, "the token went back")
				rival.Unlock()
			})
		})
	}
}

// Without a link in between, go-redis sees that its connection is dead and
// dials again, so the first request after the restart goes through.
func TestTheFirstRequestAfterARestart(t *testing.T) {
	OnServer(t, func(w *World) {
		connect := func() Process {
			return w.WithDefaultGrace().OnNew(redis.NewClient(&redis.Options{Addr: w.Server.Addr}))
		}
		holder, rival := connect(), connect()
		w.Free(rival.Mutex("short", WithTTL(time.Second)))
		holder.Mutex("unlocked").Lock()
		holder.Mutex("n").Lock()
		w.OK(w.Server.Restart())
		// The rival has not heard of the holder's TTL, but asks for the same.
		w.Is(Try(ctx, rival.Mutex("n")), ErrUnavailable)
		w.OK(holder.Mutex("unlocked").UnlockContext(ctx))
	})
}

func TestAReplyFromBeforeTheRestartCostsNoHold(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.Process()
		mu, renewal := p.Mutex("n"), p.Link.Tap(store.Renew, Reply)
		mu.Lock()
		met := Async(func() error {
			<-renewal.Caught
			defer renewal.Pass()
			if err := w.Server.Restart(); err != nil {
				return err
			}
			return Try(ctx, p.Mutex("other", WithRestartGrace(time.Minute)))
		})
		w.OK(mu.LockContext(ctx))
		w.Is(<-met, ErrUnavailable)
		w.OK(mu.UnlockContext(ctx))
		w.OK(mu.UnlockContext(ctx))
	})
}

func TestARenewalThatRunsAfterTheReleaseRestoresNothing(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n")
		mu.Lock()
		w.OK(w.Server.Restart())
		w.Is(Try(ctx, p.Mutex("other", WithRestartGrace(time.Minute))), ErrUnavailable) // the client meets the new run
		w.OK(w.Admin.ScriptLoad(ctx, Scripts[store.Renew].Source).Err())
		renewal := p.Link.Tap(store.Renew, Request)
		nested, cancel := context.WithCancel(ctx)
		go func() { <-renewal.Caught; cancel() }()
		w.OK(mu.LockContext(nested))
		w.OK(mu.UnlockContext(ctx))
		releases := len(p.Link.Sent(store.Release))
		w.OK(mu.UnlockContext(ctx))
		renewal.Pass()
		w.OK(p.Close())
		Equal(w, w.Exists("n"), false)
		w.That(len(p.Link.Sent(store.Release)) > releases+1, "the late renewal restored nothing, so this shows nothing")
	})
}

func TestAGrantSinceTheRestartIsALoss(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n")
		mu.Lock()
		p.Link.Refuse()
		w.OK(w.Server.Restart())
		w.Free(w.ColdProcess(&redis.Options{}).Mutex("n")) // it was told not to wait
		p.Link.Heal()
		w.Is(mu.LockContext(ctx), ErrLost)
		w.Is(mu.UnlockContext(ctx), ErrLost)
	})
}

func TestFlushAllMakesNobodyWait(t *testing.T) {
	Everywhere(t, func(w *World) {
		p := w.Process()
		p.Mutex("held").Lock()
		w.Admin.FlushAll(ctx)
		w.Admin.ScriptFlush(ctx)
		if err := p.Mutex("held").UnlockContext(ctx); hidesRestarts(w, p) {
			w.OK(err) // it has put its lock back
		} else {
			w.Is(err, ErrLost)
		}
		w.Free(p.Mutex("n"))
	})
}

// evict fills the server's memory until key is gone, and then makes room again.
func evict(w *World, key string) {
	w.OK(w.Admin.ConfigSet(ctx, "maxmemory", "4mb").Err())
	value := strings.Repeat("x", 50<<10)
	for i := 0; w.Admin.Exists(ctx, key).Val() == 1; i++ {
		w.That(i < 50000, "%s was not evicted", key)
		w.Admin.Set(ctx, fmt.Sprint("fill:", i), value, time.Hour)
	}
	w.OK(w.Admin.ConfigSet(ctx, "maxmemory", "0").Err())
}

func TestAnEvictedLockStaysClosed(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"volatile-ttl", "volatile-random"} {
		t.Run(policy, func(t *testing.T) {
			OnServer(t, func(w *World) {
				holder := w.Process(WithTTL(shortTTL))
				mu := holder.Mutex("n")
				mu.Lock()
				holder.Link.Refuse()
				evict(w, "remutex:n")
				w.OK(<-w.EnterAfter(mu.Context(ctx), w.ColdProcess(&redis.Options{}, WithTTL(shortTTL)).Mutex("n")))
				holder.Link.Heal()
				w.Is(mu.UnlockContext(ctx), ErrLost)
			}, "--maxmemory-policy", policy)
		})
	}
}

func TestALedgerThatIsEvictedJustAfterItWasFoundNewIsClosed(t *testing.T) {
	OnServer(t, func(w *World) {
		holder, rival := w.Process(WithPrefix("warm:")), w.Process(WithPrefix("warm:"))
		mu := holder.Mutex("n", WithPrefix(DefaultPrefix))
		// The rival's first request finds no ledger, and its second says that none was evicted.
		rival.Link.Tap(store.Acquire, Request).Pass()
		second := rival.Link.Tap(store.Acquire, Request)
		tried := Async(func() error { return Try(ctx, rival.Mutex("n", WithPrefix(DefaultPrefix))) })
		<-second.Caught
		mu.Lock()
		holder.Link.Silence()
		evict(w, "remutex:n")
		evict(w, testLedger)
		answer := rival.Link.Tap(store.Acquire, Reply)
		second.Pass()
		<-answer.Caught
		answer.Pass()
		holder.Link.Heal()
		w.Is(<-tried, ErrBusy)
	}, "--maxmemory-policy", "allkeys-random")
}

func TestALongTTLThatWasOnlyAskedForDoesNotProlongTheGrace(t *testing.T) {
	OnServer(t, func(w *World) {
		mu := w.WithDefaultGrace().Process(WithTTL(shortTTL)).Mutex("n")
		w.Free(mu)
		w.OK(w.Admin.Save(ctx).Err())
		w.OK(w.Server.Restart())
		w.Is(Try(ctx, w.WithDefaultGrace().ColdProcess(&redis.Options{}, WithTTL(time.Hour)).Mutex("n")), ErrUnavailable)
		w.OK(<-Visit(w.Within(3*shortTTL), mu, nil))
	})
}

func TestAHolderGetsItsEvictedLockBack(t *testing.T) {
	OnServer(t, func(w *World) {
		p, rival := w.Process(), w.Process().Mutex("n")
		mu := p.Mutex("n")
		mu.Lock()
		evict(w, "remutex:n")
		w.Busy(rival)
		w.OK(mu.LockContext(ctx))
		Equal(w, w.Field("n", "count"), "2")
		mu.Unlock()
		evict(w, "remutex:n")
		w.OK(mu.UnlockContext(ctx))
		w.Free(rival)
		w.That(!strings.Contains(fmt.Sprint(w.Admin.HKeys(ctx, testLedger).Val()), "guard"), "a guard is left")
	}, "--maxmemory-policy", "volatile-ttl")
}

func TestTheGuardsOfCrashedHoldersAreSwept(t *testing.T) {
	OnServer(t, func(w *World) {
		mu := w.Process().Mutex("n")
		w.OK(w.Admin.ConfigSet(ctx, "maxmemory-policy", "volatile-lru").Err()) // noticed while in use
		for i := range 100 {
			w.Admin.HSet(ctx, testLedger, fmt.Sprint("guard:remutex:", i), "1 host:1:A:1")
		}
		w.Eventually("the sweep", func() bool { w.Free(mu); return w.Admin.HLen(ctx, testLedger).Val() < 12 })
	})
}

func TestAFullServerRenewsAndReleasesButDoesNotGrant(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.Process()
		mu := p.Mutex("n")
		mu.Lock()
		w.OK(w.Admin.ConfigSet(ctx, "maxmemory", "1").Err())
		w.Is(Try(ctx, p.Mutex("other")), ErrUnavailable)
		w.OK(mu.LockContext(ctx))
		Equal(w, w.Field("n", "count"), "2")
		w.OK(mu.UnlockContext(ctx))
		w.OK(mu.UnlockContext(ctx))
		Equal(w, w.Exists("n") || w.Exists("other"), false)
	})
}

// smallestACL is the rule of docs/failures.md.
const smallestACL = "resetchannels ~remutex:* -@all +evalsha +eval +time +pttl +pexpire +del +exists +type " +
	"+hget +hmget +hset +hdel +hrandfield"

func user(w *World, name, rules string) *redis.Options {
	args := []any{"acl", "setuser", name, "on", ">secret"}
	for rule := range strings.FieldsSeq(rules) {
		args = append(args, rule)
	}
	w.OK(w.Admin.Do(ctx, args...).Err())
	return &redis.Options{Username: name, Password: "secret"}
}

// workOut has the processes lock, nest, wait and hand over.
func workOut(w *World, processes ...Process) {
	w.Helper()
	mu := processes[0].Mutex("n")
	w.OK(mu.LockContext(w.Patiently()))
	var waiters []<-chan error
	for _, p := range processes[1:] {
		waiters = append(waiters, w.EnterAfter(mu.Context(ctx), p.Mutex("n")))
	}
	w.Eventually("the waiters", func() bool {
		info, _ := processes[0].Inspect(ctx, "n")
		return info.Waiters == len(waiters)
	})
	w.OK(mu.Do(ctx, func(context.Context) error { return nil }))
	w.OK(mu.UnlockContext(ctx))
	for _, done := range waiters {
		w.OK(<-done)
	}

	first, last := processes[0], processes[len(processes)-1]
	lender := permits(w, ctx, first.Semaphore("n", 1), 1)
	reading := ask(w, reader(last))
	awaitLine(w, first, 1)
	borrower := permits(w, lend(w, first, lender.Share(ctx), last), last.Semaphore("n", 1), 1)
	w.OK(errors.Join(lender.Release(), borrower.Release(), reading.await(w).Release()))
}

func TestARestrictedUserCanLock(t *testing.T) {
	OnServer(t, func(w *World) {
		a, b := w.ColdProcess(user(w, "a", smallestACL)), w.ColdProcess(user(w, "b", smallestACL))
		workOut(w, a, b)
		workOut(w, b, a)
		Equal(w, a.Log.Count("INFO is not available")+a.Log.Count("PUBLISH is not available"), 2)
		Equal(w, a.Log.Count("\n"), 1)

		// Another library's lock is never handed over, so it is not polled for faster.
		w.Admin.Set(ctx, "remutex:string", "theirs", 0)
		before := a.Link.RoundTrips()
		w.Is(a.Mutex("string").LockContext(w.Within(300*time.Millisecond)), context.DeadlineExceeded)
		w.That(a.Link.RoundTrips()-before < 10, "%d requests", a.Link.RoundTrips()-before)

		// A full user, who keeps no guards here, clears those of a restricted one.
		operator := w.Process()
		w.Free(a.Mutex("cron", WithMinHold(time.Hour)))
		info, err := operator.Inspect(ctx, "cron")
		w.OK(errors.Join(err, operator.Revoke(ctx, info)))
		w.Free(a.Mutex("cron"))

		full := w.ColdProcess(user(w, "c", smallestACL+" &remutex:* +info +wait +publish +subscribe +ping +pubsub"))
		workOut(w, w.Process(), full)
		w.AwaitSubscribers(1)
		Equal(w, full.Log.Count("\n"), 0)
	})
}

func TestADeniedKeyFailsOnlyItsOwnLock(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.ColdProcess(user(w, "a", "+@all ~remutex:remutex-ledger:* ~remutex:ok*"))
		var wg sync.WaitGroup
		for i := range 40 {
			wg.Go(func() {
				name := []string{"ok", "denied"}[i%2] + fmt.Sprint(i)
				for range 10 {
					err := <-Visit(w.Patiently(), p.Mutex(name), nil)
					if (err != nil) != (i%2 == 1) || err != nil && !redis.IsPermissionError(err) {
						w.Errorf("%s: %v", name, err)
					}
				}
			})
		}
		wg.Wait()
		err := w.ColdProcess(user(w, "b", "+@all ~* -hset")).Mutex("n").LockContext(w.Patiently())
		w.That(err != nil, "it locked without HSET")
		w.IsNot(err, context.DeadlineExceeded)
	})
}

func TestProtocolsAndDatabases(t *testing.T) {
	OnServer(t, func(w *World) {
		workOut(w, w.ColdProcess(&redis.Options{Protocol: 2, DB: 3}), w.ColdProcess(&redis.Options{Protocol: 3, DB: 3}),
			w.ColdProcess(&redis.Options{Protocol: 2, DB: 3}))
		Equal(w, w.Admin.DBSize(ctx).Val(), 0)
	})
}

func TestTLS(t *testing.T) {
	t.Parallel()
	w, server := &World{T: t}, redistest.RunTLS(t)
	connect := func(roots *x509.CertPool) Process {
		return w.OnNew(redis.NewClient(&redis.Options{Addr: server.Addr, TLSConfig: &tls.Config{RootCAs: roots}}))
	}
	roots := x509.NewCertPool()
	err := connect(roots.Clone()).Mutex("n").LockContext(w.Patiently())
	w.That(err != nil && strings.Contains(err.Error(), "certificate"), "got %v", err)
	w.IsNot(err, context.DeadlineExceeded)
	roots.AddCert(server.Certificate)
	workOut(w, connect(roots), connect(roots))
}

// hidesRestarts reports a server whose ledgers are all that would show one.
func hidesRestarts(w *World, p Process) bool {
	status, err := p.Status(ctx)
	w.OK(err)
	return strings.Contains(strings.Join(status[0].Missing, " "), "a new prefix waits")
}
