package server

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A primary under Sentinel does not stop when it is cut off or replaced. While
// all its replicas acknowledge, none has been promoted. Otherwise the client
// listens to the "hellos", the messages in which each Sentinel names the primary
// every 2 s, and trusts this server only for as long as they show that it is still
// "in office": that no replica has been promoted in its place.

// HelloChannel is where Sentinels publish their view. Each also listens there.
const HelloChannel = "__sentinel__:hello"

const (
	// helloEvery is how often a Sentinel publishes.
	helloEvery = 2 * time.Second
	// sentinelDelay is longer than a Sentinel takes to see a promotion that it has ordered.
	sentinelDelay = 1400 * time.Millisecond
	// demotionTime is longer than Sentinels leave a primary alone that they do not name.
	demotionTime = 25 * time.Second
	// deadConnectionTime is longer than Linux takes to give up on a connection.
	deadConnectionTime = 20 * time.Minute
	// voiceMemory is how long a Sentinel's view matters after it has fallen silent.
	voiceMemory = 30 * time.Second
)

// view is the primary that a Sentinel names. Each failover has a higher epoch.
type view struct {
	epoch   int64
	address string
}

func (v view) String() string { return strconv.FormatInt(v.epoch, 10) + " " + v.address }

// voice is what one Sentinel last said.
type voice struct {
	view
	arrived Instant
	stated  Instant // when it last gave that view
	spoke   Instant // a time at or after which it still held a view that has arrived
}

type sentinelState struct {
	// inOffice is a time before which no replica of this server was promoted.
	inOffice Instant
	// withoutHellos is the latest such time that is known from the replicas, or from the server before this one.
	withoutHellos Instant
	replaced      bool

	listening Instant // when the client began to
	voices    map[string]*voice
	vouched   Instant // when enough of them last named this server
	agreed    *view   // the view in which they did
	unclear   *view   // one that enough have, and that may name this server or a replica of it
}

// confirm records that all replicas still followed this server at sent.
func (s *sentinelState) confirm(sent Instant) {
	s.withoutHellos = max(s.withoutHellos, sent)
	if s.inOffice = max(s.inOffice, sent); s.replaced && sent > s.latestArrival() {
		s.replaced, s.agreed = false, nil
	}
}

// forgetVouching takes back what the hellos have shown.
func (s *sentinelState) forgetVouching() { s.inOffice, s.vouched, s.agreed = s.withoutHellos, 0, nil }

func (s *sentinelState) latestArrival() (latest Instant) {
	for _, v := range s.voices {
		latest = max(latest, v.arrived)
	}
	return latest
}

// Sentinels returns how many Sentinels watch the server, reachable or not.
func (s *Server) Sentinels() int { return max(s.record.Sentinels, s.record.Listeners) }

// Deaf reports that the client may not count the Sentinels, or listen to them.
// It then goes on only while a replica that is online acknowledges.
func (s *Server) Deaf(now Instant) bool {
	return !s.facts.Cluster && (s.can.Lacks(PubSub, now) || s.can.Lacks(PSubscribe, now))
}

// Replaced reports that the Sentinels name another primary.
func (s *Server) Replaced() bool { return s.sentinels.replaced }

func (s *Server) underSentinels(now Instant) bool { return s.Sentinels() > 0 && !s.Deaf(now) }

// NeedsHellos reports whether the client should pass the Sentinels' hellos to Hear.
func (s *Server) NeedsHellos(now Instant) bool {
	r := &s.record
	uncounted := r.Listeners > r.Sentinels && s.clock(now).sub(r.ListenersSince) < voiceMemory
	return s.underSentinels(now) && (s.InDoubt(now) || r.Unvouched || uncounted)
}

// inOfficeAt reports whether the server is known to have been the primary at t,
// and not known to have been replaced since. Without Sentinels that is assumed.
func (s *Server) inOfficeAt(t, now Instant) bool {
	return !s.underSentinels(now) || !s.sentinels.replaced && s.sentinels.inOffice != 0 && s.sentinels.inOffice >= t
}

// sentinelsAgree reports that there are none, or that they have just named this server.
func (s *Server) sentinelsAgree(now Instant) bool {
	return s.Sentinels() == 0 || !s.Deaf(now) && s.inOfficeAt(now-overlapTime, now)
}

func (s *Server) followSentinels(rep Report) {
	r := &s.record
	if rep.Sentinels < 0 || rep.Cluster {
		return
	}
	r.countListeners(rep.Now)
	if rep.Sentinels != r.Listeners {
		r.Listeners, r.ListenersSince = rep.Sentinels, rep.Now
	}
	// Unless all replicas follow, fewer Sentinels is what the losing side of a partition sees.
	followed := s.Replicas() == 0 || s.replicas.acked != 0 && rep.Received-s.replicas.acked < overlapTime
	fewer := r.Listeners < r.Sentinels && rep.Now.sub(r.ListenersSince) >= replicaMemory && followed && r.LagBegan == 0 && !r.Unvouched
	if fewer {
		r.SentinelLeft = rep.Now
	}
	if fewer || r.Sentinels == 0 {
		r.Sentinels = r.Listeners
	}
	r.Sentinels = max(r.Sentinels, s.sentinels.speaking(rep.Received))
}

// countListeners takes those that have stayed for long to be Sentinels.
// A connection that has died silently counts as a listener until TCP gives up on it.
func (r *Record) countListeners(now Time) {
	if now.sub(r.ListenersSince) >= deadConnectionTime {
		r.Sentinels = max(r.Sentinels, r.Listeners)
	}
}

// speaking returns how many Sentinels are being heard.
func (s *sentinelState) speaking(now Instant) (n int) {
	for _, v := range s.voices {
		if now-v.arrived <= helloEvery*3/2 {
			n++
		}
	}
	return n
}

// Listen records that the client begins to listen for hellos, after a time without.
func (s *Server) Listen(now Instant) {
	s.sentinels.listening, s.sentinels.voices, s.sentinels.unclear = now, nil, nil
}

// heardNews reports that the Sentinels have said something that the record should show.
func (s *Server) heardNews(now Instant) bool {
	r, st := &s.record, &s.sentinels
	return st.unclear != nil && st.unclear.String() != r.Unclear ||
		st.vouched > s.received && (r.Unvouched || st.speaking(now) > r.Sentinels)
}

// recordVouching shares what the Sentinels have said, so that other clients wait less for them.
func (s *Server) recordVouching(rep Report) {
	r, st := &s.record, &s.sentinels
	if st.vouched != 0 && rep.Received-st.vouched < overlapTime && !st.replaced {
		if r.Unvouched = false; st.agreed != nil && rep.Now >= r.settles() {
			r.Name = st.agreed.address
		}
	}
	if st.unclear != nil && st.unclear.String() != r.Unclear {
		r.Unclear, r.UnclearSince = st.unclear.String(), rep.Now
	}
	st.unclear = nil
	if r.LagBegan == 0 && !s.Unwaitable(rep.Received) || s.Sentinels() == 0 {
		return
	}
	var known Time
	if st.inOffice != 0 {
		known = rep.Now.add(st.inOffice - rep.Received)
	}
	if len(rep.Replicas) >= s.Replicas() && rep.Online == len(rep.Replicas) && !r.Unvouched {
		known = max(known, rep.Now.add(-rep.Silence))
	}
	if known.sub(r.InOffice) > PromotionTime/3 {
		r.InOffice = known
	}
}

// Hear takes a hello: "ip,port,id,current epoch,name,primary's ip,primary's port,its epoch".
func (s *Server) Hear(hello string, now Instant) {
	parts, st := strings.Split(hello, ","), &s.sentinels
	if len(parts) != 8 {
		return
	}
	v, said := st.voices[parts[2]], view{parseInt(parts[7]), parts[5] + ":" + parts[6]}
	// Hellos that were held up, by a frozen server or by the network, come late
	// and in a burst. Only one that keeps the rhythm is as new as it looks.
	inRhythm := v != nil && now-v.arrived >= helloEvery/2 && now-v.arrived <= helloEvery*3/2
	switch {
	case v == nil:
		if st.voices == nil {
			st.voices = map[string]*voice{}
		}
		v = &voice{}
		// A first one will do only if the server was in office too lately to have been replaced.
		lately := s.record.InOffice
		if st.inOffice != 0 {
			lately = max(lately, s.clock(st.inOffice))
		}
		if st.voices[parts[2]] = v; now-st.listening <= helloEvery*3/2 && s.clock(now).sub(lately) < PromotionTime {
			v.spoke = now
		}
	case inRhythm:
		v.spoke = now
	case now-v.arrived > helloEvery && v.spoke == v.arrived:
		v.spoke += helloEvery
	}
	// An epoch falls only if the Sentinel is set up anew. Otherwise that hello was held up.
	if v.arrived = now; said.epoch >= v.epoch || inRhythm && now-v.stated > voiceMemory/3 {
		v.view, v.stated = said, now
	}
	s.weighVoices(now)
}

func (s *Server) weighVoices(now Instant) {
	st, newest := &s.sentinels, view{epoch: -1}
	for id, v := range st.voices {
		if now-v.arrived > voiceMemory {
			delete(st.voices, id)
		} else if v.epoch > newest.epoch {
			newest = v.view
		}
	}
	// Just after its promotion the Sentinels still name the primary before this one.
	if s.record.Parent != "" && !s.record.Settled {
		st.agreed = nil
	}
	st.replaced = slices.Contains(strings.Fields(s.record.Addresses), newest.address) ||
		st.agreed != nil && newest.epoch > st.agreed.epoch && newest.address != st.agreed.address

	var spoke []Instant
	for _, v := range st.voices {
		if v.epoch == newest.epoch && v.spoke != 0 {
			spoke = append(spoke, v.spoke)
		}
	}
	// A failover needs the votes of a majority, which the rest do not have.
	enough := max(1, (s.Sentinels()+1)/2)
	if st.replaced || len(spoke) < enough {
		return
	}
	slices.Sort(spoke)
	latest := spoke[len(spoke)-enough]
	outlasted := newest.String() == s.record.Unclear && s.clock(latest).sub(s.record.UnclearSince) >= demotionTime
	if s.mayNameAReplica(newest) && !outlasted {
		st.unclear = &newest
		return
	}
	st.inOffice, st.vouched, st.agreed = max(st.inOffice, latest), max(st.vouched, latest), &newest
}

// mayNameAReplica reports whether there has been a failover, and it may have gone
// to a replica whose address is not on record. So it is for an old primary that
// comes back empty. A server cannot tell its own address.
func (s *Server) mayNameAReplica(v view) bool {
	switch r := &s.record; {
	case v.epoch == 0:
		return false
	case r.Name != "":
		return v.address != r.Name
	case r.Parent != "" && (!r.Settled || s.facts.Syncs == 0):
		return false // it has just been promoted, or has had no replica since
	case r.Unvouched:
		return true
	}
	known := 0
	for address := range strings.FieldsSeq(s.record.Addresses) {
		if isIP(address) == isIP(v.address) { // a host name and an IP cannot be compared
			known++
		}
	}
	return known < s.Replicas()
}

func isIP(address string) bool {
	_, err := netip.ParseAddr(address[:max(0, strings.LastIndex(address, ":"))])
	return err == nil
}
