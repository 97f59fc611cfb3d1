package integration

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2/server"
	"github.com/redis/go-redis/v9"

	. "github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
	. "github.com/remutex/remutex/internal/testworld"
)

// handOverTime returns how long after a hold of 10 ms the rival gets the lock.
func handOverTime(w *World, holder, rival Process) time.Duration {
	mu := holder.Mutex("n")
	mu.Lock()
	var entered time.Time
	waiter := Visit(ctx, rival.Mutex("n"), func(context.Context) { entered = time.Now() })
	time.Sleep(10 * time.Millisecond)
	unlocked := time.Now()
	mu.Unlock()
	w.OK(<-waiter)
	return entered.Sub(unlocked)
}

func TestWithoutPubSubWaitersPollAndAskAgainLater(t *testing.T) {
	for _, command := range []string{"PUBLISH", "SUBSCRIBE"} {
		t.Run(command, func(t *testing.T) {
			InFakeTime(t, func(w *World) {
				var allowed atomic.Bool
				w.OK(w.Admin.Ping(ctx).Err()) // which starts the server
				w.Mini.Server().SetPreHook(func(c *server.Peer, name string, _ ...string) bool {
					refused := name == command && !allowed.Load()
					if refused {
						c.WriteError("ERR upgrade your plan")
					}
					return refused
				})
				holder, rival := w.Process(), w.Process()
				for range 3 {
					took := handOverTime(w, holder, rival)
					w.That(took > 0 && took <= 10*time.Millisecond, "it took %v", took)
				}
				Equal(w, rival.Log.Count(command+" is not available, so waiters poll"), 1)
				Equal(w, rival.Log.Count("\n"), 1)

				allowed.Store(true)
				synctest.Sleep(time.Minute)
				Equal(w, handOverTime(w, holder, rival), 0)
			})
		})
	}
}

func TestAFinalRefusalEndsTheWaitAndNamesTheCommand(t *testing.T) {
	t.Parallel()
	const check = "ERR bad lua script for redis cluster, first parameter of redis.call/redis.pcall must be a single literal string"
	for name, c := range map[string]struct {
		args     []string
		acl      string
		refused  map[string]string
		mentions string
	}{
		"renamed":         {args: []string{"--rename-command", "PEXPIRE", ""}, mentions: "refuses PEXPIRE in a script: allow it"},
		"denied":          {acl: "~* +@all -hmget", mentions: "refuses HMGET in a script: allow it"},
		"denied to grant": {acl: "~* +@all -pttl", mentions: "refuses PTTL in a script: allow it"},
		"no clock":        {acl: "~* +@all -time -persist", mentions: "refuses PERSIST in a script: allow it"},
		"no keys":         {acl: "~other:* +@all", mentions: `allow it, and the keys under "remutex:"`},
		"no scripts":      {acl: "~* +@all -@scripting", mentions: "refuses EVAL: allow it"},
		"by a proxy":      {refused: map[string]string{"EVAL": "unsupported command 'eval'"}, mentions: "refuses EVAL: allow it"},
		"a script check":  {refused: map[string]string{"EVAL": check, "EVALSHA": check}, mentions: "turn off the proxy's check of scripts"},
	} {
		t.Run(name, func(t *testing.T) {
			Behind(t, redistest.Profile{Refused: c.refused, Args: c.args}, func(w *World) {
				options := &redis.Options{}
				if c.acl != "" {
					options = user(w, "a", c.acl)
				}
				if c.refused == nil {
					w = WorldOf(w.T, w.Server)
				}
				mu := w.ColdProcess(options).Mutex("n")
				err := mu.LockContext(w.Patiently())
				w.That(err != nil && strings.Contains(err.Error(), c.mentions), "got %v", err)
				w.IsNot(err, ErrUnavailable)
				w.That(PanicOf(mu.Lock) != nil, "no panic")
				Equal(w, w.Admin.PTTL(ctx, testLedger).Val() < 0, true)
			})
		})
	}
}

func TestAHolderGetsPastCommandsThatAreTakenAway(t *testing.T) {
	OnServer(t, func(w *World) {
		p := w.ColdProcess(user(w, "a", "~* &* +@all"))
		mu := p.Mutex("n")
		mu.Lock()
		before := time.Now().UnixMicro()
		user(w, "a", "-time -hrandfield -copy -info")
		w.OK(mu.LockContext(ctx))
		Equal(w, w.Field("n", "count"), "2")
		w.OK(mu.UnlockContext(ctx))
		w.OK(mu.UnlockContext(ctx))

		// The clock that stands in for TIME is right, and leaves the ledger without an expiry.
		w.OK(w.Admin.Do(ctx, "acl", "log", "reset").Err())
		mu.Lock()
		w.That(FenceOf(mu) > before-1000 && FenceOf(mu) < time.Now().UnixMicro()+1000, "the token is %d, at %d", FenceOf(mu), before)
		mu.Unlock()
		Equal(w, w.Admin.PTTL(ctx, testLedger).Val(), -1)
		Equal(w, len(w.Admin.ACLLog(ctx, 10).Val()), 0) // it does not keep trying them
		workOut(w, p, w.Process())
	}, "--maxmemory-policy", "volatile-lru")
}

func TestGuardsAreSweptWithoutHRANDFIELD(t *testing.T) {
	Behind(t, redistest.Profiles["Redis 6.0"], func(w *World) {
		mu := w.Process().Mutex("n")
		for i := range 1000 {
			w.Admin.HSet(ctx, testLedger, fmt.Sprint("guard:remutex:", i), "1 host:1:A:1")
		}
		w.Eventually("the sweep", func() bool { w.Free(mu); return w.Admin.HLen(ctx, testLedger).Val() < 12 })
	})
}
