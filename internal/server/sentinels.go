package server

import (
	"slices"
	"strings"
	"time"
)

// A primary under Sentinel does not stop when it is cut off or replaced. While
// all its replicas acknowledge, none has been promoted. Otherwise the client
// listens to the hellos that each Sentinel publishes on the primary, and trusts
// it only for as long as they show that it is still in office.

// HelloChannel is where Sentinels publish their view. Each also listens there.
const HelloChannel = "__sentinel__:hello"

const (
	// helloEvery is how often a Sentinel publishes.
	helloEvery = 2 * time.Second
	// sentinelDelay is longer than a Sentinel takes to see a promotion that it has ordered.
	sentinelDelay = 1400 * time.Millisecond
	// voiceMemory is how long a Sentinel's view matters after it has fallen silent.
	voiceMemory = 30 * time.Second
	// deafFor is how long the client does not ask again for a channel that was denied.
	deafFor = time.Minute
)

// view is the primary that a Sentinel names. Each failover has a higher epoch.
type view struct {
	epoch   int64
	address string
}

// voice is what one Sentinel last said.
type voice struct {
	view
	arrived Instant
	spoke   Instant // a time at or after which it still held a view that has arrived
}

type sentinelState struct {
	// inOffice is a time before which no replica of this server was promoted.
	inOffice Instant
	replaced bool

	listening Instant // when the client began to
	voices    map[string]*voice
	agreed    *view // the first that enough Sentinels had, which names this server

	uncounted bool // the server would not say how many there are
	deafUntil Instant
}

// confirm records that all replicas still followed this server at sent.
func (s *sentinelState) confirm(sent Instant) {
	if s.inOffice = max(s.inOffice, sent); s.replaced && sent > s.latestArrival() {
		s.replaced, s.agreed = false, nil
	}
}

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
	return !s.facts.Cluster && (s.sentinels.uncounted || now < s.sentinels.deafUntil)
}

// Replaced reports that the Sentinels name another primary.
func (s *Server) Replaced() bool { return s.sentinels.replaced }

// Deafen records that the server denied the Sentinels' channel.
func (s *Server) Deafen(now Instant) { s.sentinels.deafUntil = now + deafFor }

func (s *Server) underSentinels(now Instant) bool { return s.Sentinels() > 0 && !s.Deaf(now) }

// NeedsHellos reports whether the client should pass the Sentinels' hellos to Hear.
func (s *Server) NeedsHellos(now Instant) bool { return s.underSentinels(now) && s.InDoubt(now) }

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
	if s.sentinels.uncounted = rep.Sentinels < 0; s.sentinels.uncounted || rep.Cluster {
		return
	}
	if rep.Sentinels != r.Listeners {
		r.Listeners, r.ListenersSince = rep.Sentinels, rep.Now
	}
	steady := rep.Now.sub(r.ListenersSince)
	// Sentinels reconnect while a server is frozen, so for a moment it may count each several times.
	more := r.Listeners > r.Sentinels && (r.Sentinels == 0 || steady >= helloEvery)
	// While replicas lag, fewer Sentinels is what the losing side of a partition sees.
	fewer := r.Listeners < r.Sentinels && steady >= replicaMemory && r.LagBegan == 0 && !s.InDoubt(rep.Received)
	if more || fewer {
		r.Sentinels = r.Listeners
	}
}

// Listen records that the client begins to listen for hellos, after a time without.
func (s *Server) Listen(now Instant) { s.sentinels.listening, s.sentinels.voices = now, nil }

// Hear takes a hello: "ip,port,id,current epoch,name,primary's ip,primary's port,its epoch".
func (s *Server) Hear(hello string, now Instant) {
	parts, st := strings.Split(hello, ","), &s.sentinels
	if len(parts) != 8 {
		return
	}
	v := st.voices[parts[2]]
	// Hellos that were held up, by a frozen server or by the network, come late
	// and in a burst. Only one that keeps the rhythm is as new as it looks.
	switch {
	case v == nil:
		if st.voices == nil {
			st.voices = map[string]*voice{}
		}
		v = &voice{}
		if st.voices[parts[2]] = v; now-st.listening <= helloEvery*3/2 {
			v.spoke = now
		}
	case now-v.arrived > helloEvery*3/2:
		if v.spoke == v.arrived {
			v.spoke += helloEvery
		}
	case now-v.arrived >= helloEvery/2:
		v.spoke = now
	}
	v.view, v.arrived = view{parseInt(parts[7]), parts[5] + ":" + parts[6]}, now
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
	if enough := max(1, (s.Sentinels()+1)/2); !st.replaced && len(spoke) >= enough {
		slices.Sort(spoke)
		st.inOffice, st.agreed = max(st.inOffice, spoke[len(spoke)-enough]), &newest
	}
}
