package server

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"time"
)

// This file simulates a primary, its replica, three Sentinels and the clients of
// one lock, in steps of 100 ms. It does for the model what the store and the
// scripts do, and knows what really happened. Some clients also use another prefix.

const step = 100 * time.Millisecond

// data is what a server stores, replicates and saves.
type data struct {
	record   Record
	side     Record // that of another prefix, which is seldom used and takes no lock
	grantRun string
	term     string
	owner    int
	since    Instant
	expires  Instant
}

type machine struct {
	data
	address, run, history, parent string
	boot                          Instant
	marked                        map[string]bool // by parent
	syncs                         int64

	replica *machine // attached to it
	stalled bool     // that replica takes nothing
	// hears is how many Sentinels reach it, and names the view that they publish there.
	hears int
	names view
}

type client struct {
	id      int
	ttl     time.Duration
	at      *machine // nil while it reaches none
	sleeps  Instant  // until then
	known   *Server
	met     Instant
	hearing bool

	owner                          int // of its lease; 0 if it holds none
	since, heard, trusted, renewAt Instant
}

type world struct {
	*rand.Rand
	now         Instant
	sentinels   int
	twoPrefixes bool
	// What the servers lack.
	noReplicationID, noWait bool

	epoch   int64
	primary *machine
	clients []*client
	names   int

	losses         int
	longestClosure time.Duration
	err            error
}

func (w *world) name() string { w.names++; return fmt.Sprint(w.names) }

// time is the servers' clock, which need not agree with the clients'.
func (w *world) time(at Instant) Time { return Time(1.7e15).add(at) }

func (w *world) between(lo, hi time.Duration) time.Duration {
	return lo + time.Duration(w.Int64N(int64((hi-lo)/step)+1))*step
}

func (w *world) boot(m *machine, from data) {
	*m = machine{data: from, address: m.address, run: w.name(), history: w.name(), boot: w.now, hears: m.hears, names: m.names}
	m.marked = map[string]bool{}
}

func (w *world) attach(primary, replica *machine) {
	primary.replica, primary.stalled = replica, false
	primary.syncs++
	replica.data, replica.history, replica.replica = primary.data, primary.history, nil
}

func (w *world) promote(m *machine) {
	w.epoch++
	w.primary.replica = nil
	m.parent, m.history = m.history, w.name()
	m.hears, m.names, w.primary = w.sentinels, view{w.epoch, m.address}, m
}

// report reads one of m's two ledgers.
func (w *world) report(m *machine, ledger *Record) Report {
	f := Facts{
		Run: m.run, History: m.history, Parent: m.parent, Boot: w.time(m.boot),
		Syncs: m.syncs, HadReplica: m.syncs > 0 || m.parent != "",
	}
	if w.noReplicationID {
		f.History, f.Parent = "", ""
	}
	if m.replica != nil {
		f.Followers, f.Online, f.Replicas = 1, 1, []string{m.replica.address}
	}
	r := Report{Facts: f, Now: w.time(w.now), Sentinels: m.hears, Record: *ledger, Sent: w.now, Received: w.now}
	if ledger == &m.record {
		r.GrantRun, r.GrantedAt = m.grantRun, w.time(m.since)
	}
	r.DeduceParent()
	r.Settled = m.marked[r.Parent] && !r.OnRecord()
	return r
}

// survey is the store's, and fails if the client and the ledger do not come to agree.
func (w *world) survey(c *client, ledger *Record) {
	var r Report
	for range 3 {
		r = w.report(c.at, ledger)
		if c.known == nil || !c.known.Is(&r.Facts) {
			can := new(Abilities)
			if w.noWait {
				can.Refuse(Wait, "no", 1000*time.Hour)
			}
			c.known, c.met, c.hearing = Meet(r, c.known, c.ttl, can), w.now, false
		}
		if c.known.Learn(r); *c.known.Record() == r.Record {
			return
		}
		if *ledger = *c.known.Record(); ledger.Settled {
			c.at.marked[r.Parent] = true
		}
	}
	w.err = cmp.Or(w.err, fmt.Errorf("a client wrote\n%+v, and then\n%+v", r.Record, *ledger))
}

// useSide has c survey another prefix: the same as last time, or a new one.
func (w *world) useSide(c *client) {
	if w.IntN(2) == 0 {
		c.at.side = Record{}
	}
	w.survey(c, &c.at.side)
}

// believe surveys if a script would find the client's belief wrong.
func (w *world) believe(c *client) {
	k, r := c.known, w.report(c.at, &c.at.record)
	if k == nil || k.Facts().History != r.History || k.Facts().Run != r.Run || k.Facts().Followers != r.Followers ||
		k.Record().Stamp != r.Record.Stamp || k.Outdated(w.now) || w.now-k.Surveyed() > 5*time.Second {
		w.survey(c, &c.at.record)
	}
	c.known.Heard(w.now)
}

// write replicates what a request wrote, and judges it.
func (w *world) write(c *client, p Plan) Trust {
	m, acked := c.at, 0
	if m.replica != nil && !m.stalled {
		m.replica.data, acked = m.data, min(1, p.Wait)
	}
	t := c.known.Judge(p, acked, true, w.now)
	if needs := c.known.NeedsHellos(w.now); needs != c.hearing {
		if c.hearing = needs; needs {
			c.known.Listen(w.now)
		}
	}
	return t
}

func (c *client) trust(t Trust, now Instant) {
	lease := min(c.ttl, cmp.Or(t.Limit, c.ttl))
	c.heard, c.trusted, c.renewAt = now, max(c.trusted, now+lease), now+lease/3
}

func (w *world) acquire(c *client) {
	m, closure := c.at, c.known.Closure(Caller{c.ttl, AutoGrace, AutoAcks}, w.now)
	if w.longestClosure = max(w.longestClosure, closure.Left); closure.Cause != 0 || m.expires > w.now {
		return
	}
	p := c.known.Plan(AutoAcks, false, w.now)
	w.names++
	m.owner, m.since, m.expires, m.grantRun, m.term = w.names, w.now, w.now+p.Expiry(c.ttl), m.run, m.run+"/"+m.parent
	if t := w.write(c, p); t.GrantErr == nil {
		c.owner, c.since, c.trusted = m.owner, w.now, 0
		c.trust(t, w.now)
	} else {
		m.expires = 0
	}
}

func (w *world) renew(c *client) {
	m, p := c.at, c.known.Plan(AutoAcks, false, w.now)
	if m.owner != c.owner || m.expires <= w.now {
		if c.heard >= c.met || m.term == m.run+"/"+m.parent || m.expires > w.now && m.since >= c.since {
			c.trusted = 0
			return
		}
		m.owner, m.since = c.owner, c.since
	}
	m.expires = w.now + p.Expiry(c.ttl)
	if t := w.write(c, p); t.RenewalErr == nil {
		c.trust(t, w.now)
	}
}

// act is one step of one client. Holders check twice a second.
func (w *world) act(c *client) {
	if c.owner != 0 && w.now >= c.trusted {
		c.owner = 0
		w.losses++
	}
	if c.at == nil || c.owner == 0 && w.now < c.sleeps {
		return
	}
	if c.hearing && w.now%helloEvery == 0 {
		for i := range c.at.hears {
			c.known.Hear(fmt.Sprintf("ip,1,%d,0,name,host,%s,%d", i, c.at.names.address[len("host:"):], c.at.names.epoch), w.now)
		}
	}
	checks := (w.now+time.Duration(c.id)*step)%(5*step) == 0
	switch {
	case c.owner == 0 && w.IntN(400) == 0:
		*c = client{id: c.id, ttl: c.ttl, at: c.at} // a new process takes its place
		if w.twoPrefixes && w.IntN(2) == 0 {
			w.useSide(c)
		}
	case w.twoPrefixes && w.IntN(2000) == 0:
		w.useSide(c)
	case c.owner == 0 && w.IntN(800) == 0:
		c.sleeps, c.hearing = w.now+w.between(0, 3*time.Minute), false
	case c.owner == 0 && w.IntN(2) == 0:
		w.believe(c)
		w.acquire(c)
	case c.owner != 0 && w.IntN(200) == 0:
		if c.at.owner == c.owner {
			c.at.expires = 0
		}
		c.owner = 0
	case c.owner != 0 && (checks || w.now >= c.renewAt):
		if w.believe(c); w.now >= c.renewAt || c.heard < c.met {
			w.renew(c)
		}
	}
	if checks && c.known != nil && c.known.InDoubt(w.now) {
		w.believe(c)
		w.write(c, c.known.Plan(AutoAcks, true, w.now))
	}
}

// run lets d pass, with the clients acting in a random order. No margin is taken
// off a lease: two may not even be trusted at once.
func (w *world) run(d time.Duration) {
	for end := w.now + d; w.now < end; {
		w.now += step
		w.Shuffle(len(w.clients), func(i, j int) { w.clients[i], w.clients[j] = w.clients[j], w.clients[i] })
		holders := 0
		for _, c := range w.clients {
			if w.act(c); c.owner != 0 && w.now < c.trusted {
				holders++
			}
		}
		if holders > 1 {
			w.err = cmp.Or(w.err, fmt.Errorf("two holders at %v", w.now))
		}
	}
}

// send points some of the clients at m: each with a chance of one in n.
func (w *world) send(m *machine, n int) {
	for _, c := range w.clients {
		if w.IntN(n) == 0 {
			c.at = m
		}
	}
}
