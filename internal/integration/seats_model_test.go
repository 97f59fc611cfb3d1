package integration

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/remutex/remutex/internal/store"
	. "github.com/remutex/remutex/internal/testworld"
)

// This test stands in for the client, and runs the scripts itself: late, again, and after
// evictions and restarts. No holder may lose its lock, enter out of turn, or break the hash.

const (
	scriptedKey      = "remutex:n"
	scriptedCapacity = 4
)

type scriptedLease struct {
	id, kind string // kind is "writer", or that of a seat
	weight   int
	fence    int64
	held     bool
	over     bool
	survived bool // it was last confirmed before a restart
}

type script struct {
	*World
	random   *rand.Rand
	kinds    []string
	policy   string
	run      int
	closed   bool
	leases   []*scriptedLease
	late     []func()
	greatest int64
	snapshot map[string]string
	trace    []string
}

func (s *script) check(holds bool, format string, args ...any) {
	s.Helper()
	s.That(holds, "%s: %s\nafter %s", s.trace[0], fmt.Sprintf(format, args...), strings.Join(s.trace[max(0, len(s.trace)-20):], "; "))
}

func digitOf(b bool) int { return map[bool]int{true: 1}[b] }

// send runs one operation, and returns whether it was done, and its fencing token.
func (s *script) send(l scriptedLease, op store.Kind, keep int) (done bool, fence int64) {
	kind, ms, detail, arg := op, 30000, "", l.id
	last := l.fence * int64(digitOf(l.survived))
	switch op {
	case store.Acquire:
		detail = "30000 0 listens 0"
	case store.Renew:
		arg = fmt.Sprintf("0 1 %d %d %d %s", l.fence, l.fence, digitOf(l.survived), l.id)
	default:
		if ms = keep; l.kind != "writer" {
			arg = fmt.Sprint(last, " ", l.id)
		} else if last != 0 {
			detail = fmt.Sprint(last)
		}
	}
	if l.kind != "writer" {
		action := map[store.Kind]string{store.Acquire: "takeSeat", store.Renew: "renewSeat", store.Release: "leaveSeat"}[op]
		kind, detail = store.Shared, fmt.Sprintf("%s %s %d %d - 30000 0 listens", action, l.kind, l.weight, scriptedCapacity*digitOf(l.kind == "semaphore"))
	}
	header := fmt.Sprintf("01001 00%d - - %08d %08[2]d - 30000 -", digitOf(s.closed), s.run)
	values, err := s.Admin.EvalSha(ctx, Scripts[kind].SHA, []string{testLedger, scriptedKey}, s.policy, header, ms, detail, arg).Slice()
	s.OK(err)
	s.trace = append(s.trace, fmt.Sprint(op, " ", l.id, " ", l.kind, l.weight, " ", values[3:]))
	s.checkHash()
	if len(values) == 3 {
		return true, values[1].(int64)
	}
	_, failed := values[4].(string)
	s.check(!failed, "the script failed")
	if list, ok := values[4].([]any); ok && list[0] == int64(1) {
		return true, list[2].(int64)
	}
	return false, 0
}

func (s *script) checkHash() {
	fields, weight := s.Admin.HGetAll(ctx, scriptedKey).Val(), 0
	for field, value := range fields {
		switch prefix, id, _ := strings.Cut(field, ":"); prefix {
		case "next":
			s.check(fields["prev:"+value] == id, "a ring is broken at %s: %v", field, fields)
		case "prev":
			s.check(fields["next:"+value] == id, "a ring is broken at %s: %v", field, fields)
		case "seat":
			n, _ := strconv.Atoi(strings.Fields(value)[1])
			weight += n
		}
	}
	s.check(weight == 0 && !strings.Contains(fields["owner"], "@") || fields["count"] == fmt.Sprint(weight), "the seats weigh %d: %v", weight, fields)
}

// request is send, and also keeps a copy that may run later. A client releases again when that is answered.
func (s *script) request(l *scriptedLease, op store.Kind, keep int) (done bool, fence int64) {
	sent := *l
	s.late = append(s.late, func() {
		if s.send(sent, op, keep); l.over && op != store.Release {
			s.send(*l, store.Release, 0)
		}
	})
	return s.send(sent, op, keep)
}

func (s *script) renew(l *scriptedLease) {
	done, _ := s.request(l, store.Renew, 0)
	s.check(done, "%s has lost its lock", l.id)
	l.survived = false
}

func (s *script) release(l *scriptedLease) {
	keep := 3 * digitOf(l.held && l.kind == "semaphore" && s.random.IntN(4) == 0)
	l.held, l.over = false, true
	s.request(l, store.Release, keep)
}

func (s *script) acquire(l *scriptedLease) {
	done, fence := s.request(l, store.Acquire, 0)
	if !done {
		return
	}
	weight := l.weight
	for _, other := range s.leases {
		if other.held {
			weight += other.weight
			s.check(other.kind == l.kind && (l.kind == "reader" || l.kind == "semaphore" && weight <= scriptedCapacity), "%s is beside %s", l.id, other.id)
		}
	}
	s.check(l.kind != "writer" || fence > s.greatest, "the token %d follows %d", fence, s.greatest)
	l.held, l.survived, l.fence, s.greatest = true, false, fence, max(s.greatest, fence)
}

// reclaim is what the clients do while a server that has forgotten something is closed.
func (s *script) reclaim() {
	s.closed = true
	for _, i := range s.random.Perm(len(s.leases)) {
		switch l := s.leases[i]; {
		case l.over:
			s.send(*l, store.Release, 0)
		case s.random.IntN(5) == 0:
			s.release(l)
		case l.held:
			s.renew(l)
		}
	}
	s.closed = false
}

func (s *script) restart() {
	s.trace, s.late = append(s.trace, "restart"), nil
	s.Admin.FlushAll(ctx)
	for key, dump := range s.snapshot {
		s.Admin.Restore(ctx, key, time.Minute, dump) // which fails for a key that was not there
	}
	s.run++
	for _, l := range s.leases {
		l.survived = l.held
	}
	s.reclaim()
}

func (s *script) evict(keys ...string) {
	s.trace = append(s.trace, fmt.Sprint("evict ", keys))
	if s.Admin.Del(ctx, keys...); keys[0] == testLedger {
		s.Admin.HSet(ctx, testLedger, "evicted", "1")
		s.reclaim()
	}
}

func (s *script) step() {
	live := slices.DeleteFunc(slices.Clone(s.leases), func(l *scriptedLease) bool { return l.over })
	switch n := s.random.IntN(100); {
	case len(live) == 0 || n < 15 && len(live) < 6:
		l := &scriptedLease{id: fmt.Sprint("h:1:c:", len(s.leases)), kind: s.kinds[s.random.IntN(len(s.kinds))], weight: 1}
		if s.leases = append(s.leases, l); l.kind == "semaphore" {
			l.weight += s.random.IntN(3)
		}
	case n < 75:
		switch l := live[s.random.IntN(len(live))]; {
		case s.random.IntN(4) == 0:
			s.release(l)
		case l.held:
			if s.renew(l); l.kind == "writer" && s.random.IntN(3) == 0 {
				l.kind = "reader"
				s.renew(l)
			}
		default:
			s.acquire(l)
		}
	case n < 86 && len(s.late) > 0:
		s.late[len(s.late)-1-s.random.IntN(min(12, len(s.late)))]()
	case n < 94 && s.policy != "":
		s.evict([][]string{{scriptedKey}, {scriptedKey}, {scriptedKey}, {testLedger}, {testLedger, scriptedKey}}[s.random.IntN(5)]...)
	case n < 97:
		s.trace = append(s.trace, "save")
		s.snapshot = map[string]string{scriptedKey: s.Admin.Dump(ctx, scriptedKey).Val(), testLedger: s.Admin.Dump(ctx, testLedger).Val()}
	default:
		s.restart()
	}
}

func loadScripts(w *World) {
	for _, kind := range []store.Kind{store.Acquire, store.Renew, store.Release, store.Shared} {
		w.OK(w.Admin.ScriptLoad(ctx, Scripts[kind].Source).Err())
	}
}

func TestAWaiterThatGivesUpAfterTheLedgerWasLostGetsNoTwoSeats(t *testing.T) {
	OnServer(t, func(w *World) {
		loadScripts(w)
		s := &script{World: w, run: 1, policy: "allkeys-lru", trace: []string{"start"}}
		for i, kind := range []string{"reader", "writer", "reader"} {
			s.leases = append(s.leases, &scriptedLease{id: fmt.Sprint("h:1:c:", i), kind: kind, weight: 1})
			s.acquire(s.leases[i])
		}
		w.Admin.Del(ctx, testLedger)
		w.Admin.HSet(ctx, testLedger, "evicted", "1")
		s.release(s.leases[1])
		s.release(s.leases[2])
		s.renew(s.leases[0])
		Equal(w, w.Field("n", "count"), "1")
	})
}

var scriptSeeds = flag.Uint64("seeds", 40, "how many random runs of the scripts to make")

func TestTheScriptsOfAllKindsAgreeInAnyOrder(t *testing.T) {
	OnServer(t, func(w *World) {
		loadScripts(w)
		mixes := []string{"reader reader writer", "reader writer semaphore", "writer semaphore semaphore", "semaphore"}
		for seed := range *scriptSeeds {
			w.Admin.FlushAll(ctx)
			s := &script{
				World: w, random: rand.New(rand.NewPCG(seed, 0)), run: 1, trace: []string{fmt.Sprint("seed ", seed)},
				policy: []string{"", "volatile-lru"}[seed%2], kinds: strings.Fields(mixes[seed/2%4]),
			}
			for range 100 {
				s.step()
			}
		}
	})
}
