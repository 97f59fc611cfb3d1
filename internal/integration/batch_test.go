package integration

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

const testLedger = "remutex:remutex-ledger:0"

// claim is one lock of a batch, and the owner id that it is asked for with.
type claim struct{ name, owner string }

// runScript makes one call on exactly these claims, which a Client's timing cannot promise.
func runScript(w *World, rdb redis.UniversalClient, kind store.Kind, policy string, claims ...claim) []any {
	w.Helper()
	keys, args := []string{testLedger}, []any{policy, "01000 000 - - - - - 30000 -", 0, ""}
	if kind == store.Acquire {
		args[2], args[3] = 30000, "30000 1 0"
	}
	for _, c := range claims {
		keys, args = append(keys, DefaultPrefix+c.name), append(args, c.owner)
	}
	results, err := rdb.Eval(ctx, Scripts[kind].Source, keys, args...).Slice()
	w.OK(err)
	return results
}

// inOneCall returns the places, from 1, of the claims that did not simply succeed.
func inOneCall(w *World, rdb redis.UniversalClient, kind store.Kind, policy string, claims ...claim) string {
	w.Helper()
	results := runScript(w, rdb, kind, policy, claims...)
	var places []any
	for i := 3; i < len(results); i += 2 {
		places = append(places, results[i])
	}
	return fmt.Sprint(places)
}

// justGranted checks that each claim has a hash of its own, with nothing else in it.
func justGranted(w *World, claims ...claim) {
	w.Helper()
	for _, c := range claims {
		key := DefaultPrefix + c.name
		Equal(w, fmt.Sprint(slices.Sorted(maps.Keys(w.Admin.HGetAll(ctx, key).Val()))), "[count fence owner since]")
		Equal(w, w.Field(c.name, "owner"), c.owner)
		Equal(w, w.Field(c.name, "count"), "1")
		left := w.Admin.PTTL(ctx, key).Val()
		w.That(left > 0 && left <= 30*time.Second, "%s expires in %v", key, left)
	}
}

func TestABatchGrantsOnlyItsFreeLocks(t *testing.T) {
	Everywhere(t, func(w *World) {
		w.Admin.Set(ctx, "remutex:string", "theirs", 0)
		Equal(w, inOneCall(w, w.Admin, store.Acquire, "", claim{"held", "x:1"}), "[]")
		a, b, c, d := claim{"a", "p:1"}, claim{"b", "p:2"}, claim{"c", "p:3"}, claim{"d", "p:4"}
		Equal(w, inOneCall(w, w.Admin, store.Acquire, "", a, b, claim{"held", "p:5"}, c, claim{"string", "p:6"}, d), "[3 5]")
		justGranted(w, a, b, c, d)
		Equal(w, w.Field("held", "owner"), "x:1")
		Equal(w, w.Admin.Get(ctx, "remutex:string").Val(), "theirs")

		Equal(w, inOneCall(w, w.Admin, store.Release, "", a, b), "[]")
		Equal(w, inOneCall(w, w.Admin, store.Release, "", c, claim{"d", "stale:1"}), "[2]")
		Equal(w, w.Exists("a") || w.Exists("b") || w.Exists("c"), false)
		justGranted(w, d)
	})
}

// A waiter that was copied into another lock's line would be told that it has its own.
func TestABatchCopiesNoLine(t *testing.T) {
	Everywhere(t, func(w *World) {
		b := claim{"b", "p:3"}
		Equal(w, inOneCall(w, w.Admin, store.Acquire, "", claim{"a", "p:1"}, claim{"a", "p:2"}, b), "[2]")
		Equal(w, w.Field("a", "next:"), "p:2")
		justGranted(w, b)
	})
}

func TestABatchKeepsAndRespectsGuards(t *testing.T) {
	Everywhere(t, func(w *World) {
		const policy = "volatile-lru"
		a, b := claim{"a", "p:1"}, claim{"b", "p:2"}
		Equal(w, inOneCall(w, w.Admin, store.Acquire, policy, a, b), "[]")
		w.Admin.Del(ctx, "remutex:a", "remutex:b") // as an eviction would
		c := claim{"c", "q:1"}
		Equal(w, inOneCall(w, w.Admin, store.Acquire, policy, c, claim{"b", "q:2"}, claim{"a", "q:3"}), "[2 3]")

		Equal(w, inOneCall(w, w.Admin, store.Acquire, policy, a, b), "[]")
		Equal(w, inOneCall(w, w.Admin, store.Release, policy, a, b, c), "[]")
		Equal(w, fmt.Sprint(w.Admin.HMGet(ctx, testLedger, "guard:remutex:a", "guard:remutex:b", "guard:remutex:c").Val()), "[<nil> <nil> <nil>]")
	})
}

// A client that cannot read INFO keeps guards, also for those that it hands over to.
func TestAReleaseClearsAGuardThatItsCallerWouldNotKeep(t *testing.T) {
	Everywhere(t, func(w *World) {
		first, second := claim{"n", "p:1"}, claim{"n", "q:1"}
		Equal(w, inOneCall(w, w.Admin, store.Acquire, "unknown", first, second), "[2]")
		Equal(w, inOneCall(w, w.Admin, store.Release, "unknown", first), "[]")
		Equal(w, inOneCall(w, w.Admin, store.Release, "", second), "[]")
		Equal(w, inOneCall(w, w.Admin, store.Acquire, "unknown", claim{"n", "p:2"}), "[]")
	})
}

func TestAnErrorInABatchCostsNoLaterLockItsToken(t *testing.T) {
	Everywhere(t, func(w *World) {
		w.Admin.HSet(ctx, "remutex:broken", "owner", "x", "count", 0, "fence", 1, "since", 1, "spare", "no number")
		results := runScript(w, w.Admin, store.Acquire, "", claim{"broken", "p:1"}, claim{"n", "p:2"})
		Equal(w, len(results), 5)
		Equal(w, fmt.Sprint(results[0]), w.Field("n", "fence"))
	})
}

func TestABatchDoesWithoutCopy(t *testing.T) {
	OnServer(t, func(w *World) {
		rdb, _ := w.Connect(user(w, "a", smallestACL))
		a, b := claim{"a", "p:1"}, claim{"b", "p:2"}
		Equal(w, inOneCall(w, rdb, store.Acquire, "", a, b), "[]")
		justGranted(w, a, b)
	})
}

func TestAFullBatchDoesNotWaitForTheOneBeforeIt(t *testing.T) {
	InFakeTime(t, func(w *World) {
		const fullBatch = 16
		p := w.Process()
		before, hung := p.Link.RoundTrips(), p.Link.Tap(store.Acquire, Reply)
		var wg sync.WaitGroup
		for i := range 1 + fullBatch {
			Equal(w, p.Link.RoundTrips()-before, min(i, 1))
			wg.Go(func() { w.OK(p.Mutex(strconv.Itoa(i)).LockContext(ctx)) })
			synctest.Wait() // the clock stands still, so no timer sends them
		}
		Equal(w, p.Link.RoundTrips()-before, 2)
		Equal(w, w.Admin.DBSize(ctx).Val(), 1+fullBatch+1) // with the ledger
		hung.Pass()
		wg.Wait()
	})
}
