package server

import (
	"cmp"
	"strconv"
	"strings"
	"time"
)

// Source is where a server answers INFO.
type Source uint8

// The sources.
const (
	InScripts Source = iota
	// OutsideScripts is as good, since INFO can follow a script on its connection.
	OutsideScripts
	Nowhere
	// Embedded is miniredis, which cannot restart, fail over or evict.
	Embedded
)

// Facts is what INFO said. A hosted server or a proxy may leave out any of it.
type Facts struct {
	Source Source
	// Run names the server's process, or is empty.
	Run string
	// History is the replication id, or empty. Parent is the one that the server
	// followed as a replica, if it has been promoted; see also [Report.DeduceParent].
	History, Parent string
	// Boot is no earlier than the start of the process. If the server tells its uptime,
	// it is at most a second later. With neither that nor a run id it is zero.
	Boot    Time
	Cluster bool
	NodeID  string // in a Cluster, if it is known
	// StartedEmpty is true if the server is known to have loaded nothing from disk.
	StartedEmpty bool
	// JustLoaded is true if it is known to have loaded keys, and to have started within othersTTL.
	JustLoaded bool

	// Policy is the eviction policy, or empty if the server never evicts.
	Policy string
	// Evictions is how many keys it has evicted; negative if it does not say.
	Evictions int64

	// Followers is how many connections receive the replication stream; negative if it does not say.
	Followers int
	// Replicas has the addresses of those that could be promoted. Online of them
	// have been sent the data, and Behind says that one is known to lack some.
	Replicas []string
	Online   int
	Behind   bool
	// Silence is the longest that one of them has not been heard from.
	Silence time.Duration
	// HadReplica says that a replica may have been attached lately, and Syncs is
	// how often one has attached.
	HadReplica bool
	Syncs      int64
}

// UnknownPolicy stands for the eviction policy of a server that does not tell it.
const UnknownPolicy = "unknown"

// Promoted reports whether the server has been a replica.
func (f *Facts) Promoted() bool { return f.Parent != "" }

// EvictsAnyKey reports whether the server may evict a ledger, which has no expiry.
func (f *Facts) EvictsAnyKey() bool {
	return f.Policy != "" && !strings.HasPrefix(f.Policy, "volatile-")
}

// HidesRestarts reports that the server could lose its data with nothing in INFO
// to show it, so that only the ledgers can. An INFO that has no replication id,
// and that scripts cannot read, is made up by a proxy for the servers behind it.
func (f *Facts) HidesRestarts() bool {
	return f.Source != Embedded && (f.Run == "" || f.Source == OutsideScripts && f.History == "")
}

// HidesEvictions reports that the server tells neither whether it may evict a ledger, nor whether it has.
func (f *Facts) HidesEvictions() bool { return f.Policy == UnknownPolicy && f.Evictions < 0 }

// MayLoseLedgers reports whether holders must check each of their ledgers, and not just the server.
func (f *Facts) MayLoseLedgers() bool { return f.EvictsAnyKey() || f.HidesRestarts() }

// Claim is a line of INFO that must still be there for a request to count.
type Claim struct{ Section, Line string }

// Claims returns what lua/lib/server.lua checks, for a server on which it cannot.
func (f *Facts) Claims(policy bool) (claims []Claim) {
	if f.Followers >= 0 {
		claims = append(claims, Claim{"replication", "connected_slaves:" + strconv.Itoa(f.Followers) + "\r"})
	}
	if f.History != "" {
		claims = append(claims, Claim{"replication", "master_replid:" + f.History})
	} else if f.Run != "" {
		claims = append(claims, Claim{"server", "run_id:" + f.Run})
	}
	if policy {
		claims = append(claims, Claim{"memory", "maxmemory_policy:" + cmp.Or(f.Policy, "noeviction")})
	}
	return claims
}

// ParseFacts reads INFO, with its command statistics. now is the server's time at about that moment.
func ParseFacts(info string, source Source, now Time) Facts {
	if strings.HasPrefix(info, "# Clients") && !strings.Contains(info, "_version:") {
		return Facts{Source: Embedded, Followers: -1}
	}
	fields := map[string]string{}
	for line := range strings.SplitSeq(info, "\r\n") {
		if name, value, ok := strings.Cut(line, ":"); ok {
			fields[name] = value
		}
	}
	number := func(name string) int64 { return parseInt(fields[name]) }
	count := func(name string) int64 { return parseInt(cmp.Or(fields[name], "-1")) }
	calls := func(command string) int64 { return parseInt(attribute(fields["cmdstat_"+command], "calls")) }
	id := func(name string) string {
		if strings.Trim(fields[name], "0") == "" {
			return "" // zeros stand for none
		}
		return fields[name]
	}

	f := Facts{Source: source, Run: id("run_id"), Cluster: fields["cluster_enabled"] == "1", Followers: int(count("connected_slaves"))}
	if f.Run != "" && f.Followers >= 0 {
		f.History = id("master_replid")
	}
	switch uptime := count("uptime_in_seconds"); {
	case uptime >= 0 && (source == InScripts || f.History != ""): // a proxy's says nothing of the servers behind it
		// The uptime is a difference of whole seconds, so the start may lie anywhere in its second.
		seconds := cmp.Or(number("server_time_usec"), int64(now)) / 1e6
		f.Boot = min(now, Time(seconds*1e6).add(time.Duration(1-uptime)*time.Second))
		f.JustLoaded = number("rdb_last_load_keys_loaded") > 0 && now.sub(f.Boot) < othersTTL
	case f.Run != "":
		f.Boot = now
	}
	f.StartedEmpty = fields["rdb_last_load_keys_loaded"] == "0" && fields["aof_enabled"] == "0"

	// From Redis 7 on, a primary that loads its own snapshot has a second id too.
	wasReplica := fields["total_net_repl_input_bytes"] != "0" || calls("replicaof")+calls("slaveof") > 0
	if f.History != "" && wasReplica {
		f.Parent = id("master_replid2")
	}

	if policy := fields["maxmemory_policy"]; policy != "noeviction" {
		f.Policy = cmp.Or(policy, UnknownPolicy)
	}
	f.Evictions = count("evicted_keys")

	// Replicas attach with PSYNC. redis-cli --rdb and --replica use SYNC, and leave a backlog too.
	f.Syncs = calls("psync")
	onlyTools := f.Syncs == 0 && calls("sync") > 0
	f.HadReplica = fields["repl_backlog_active"] == "1" && !onlyTools
	for i := range f.Followers {
		f.addFollower(fields["slave"+strconv.Itoa(i)], number("master_repl_offset"))
	}
	return f
}

func (f *Facts) addFollower(line string, primaryOffset int64) {
	port, offset := attribute(line, "port"), parseInt(attribute(line, "offset"))
	// A proxy may show a replica without its address.
	if port == "0" && offset == 0 && attribute(line, "ip") != "0.0.0.0" {
		return // a tool: it cannot be promoted, and WAIT does not count it
	}
	f.Replicas = append(f.Replicas, attribute(line, "ip")+":"+port)
	f.Silence = max(f.Silence, time.Duration(parseInt(attribute(line, "lag"))+1)*time.Second)
	online := cmp.Or(attribute(line, "state"), "online") == "online"
	if online {
		f.Online++
	}
	// One that is still loading is "online" already, but has acknowledged nothing.
	if !online || offset == 0 && primaryOffset > 0 {
		f.Behind = true
	}
}

// attribute returns one value of a list like "ip=10.0.0.1,port=6379".
func attribute(list, name string) string {
	_, rest, _ := strings.Cut(","+list, ","+name+"=")
	value, _, _ := strings.Cut(rest, ",")
	return value
}

// parseInt reads what is missing as zero.
func parseInt(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}
