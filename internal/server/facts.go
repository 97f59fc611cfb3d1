package server

import (
	"strconv"
	"strings"
	"time"
)

// Facts is what INFO said.
type Facts struct {
	// Run names the server's process. If it is empty, nothing is known of the
	// server, and Refusal says why.
	Run     string
	Refusal string
	// History is the replication id. Parent is the one that the server followed
	// as a replica, if it has been promoted.
	History, Parent string
	// Boot is no earlier than the start of the process, and at most a second later.
	Boot    Time
	Cluster bool
	NodeID  string // in a Cluster, if it is known
	// StartedEmpty is true if the server is known to have loaded nothing from disk.
	StartedEmpty bool

	// Policy is the eviction policy, or empty if the server never evicts.
	Policy    string
	Evictions int64

	// Followers is how many connections receive the replication stream.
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
func (f *Facts) EvictsAnyKey() bool { return strings.HasPrefix(f.Policy, "allkeys") }

// Embedded reports miniredis, which answers INFO but cannot restart, fail over or evict.
func (f *Facts) Embedded() bool { return f.Run == "" && f.Refusal == "" }

// ParseFacts reads INFO, with its command statistics, or the error that it gave.
// now is the server's time just after it.
func ParseFacts(info string, now Time) Facts {
	fields := map[string]string{}
	for line := range strings.SplitSeq(info, "\r\n") {
		if name, value, ok := strings.Cut(line, ":"); ok {
			fields[name] = value
		}
	}
	number := func(name string) int64 { return parseInt(fields[name]) }
	calls := func(command string) int64 { return parseInt(attribute(fields["cmdstat_"+command], "calls")) }

	f := Facts{Run: fields["run_id"], History: fields["master_replid"]}
	switch {
	case strings.HasPrefix(info, "# Clients"):
		return Facts{}
	case f.Run == "" || f.History == "":
		refusal, _, _ := strings.Cut(info, "\r")
		if refusal == "" || strings.HasPrefix(refusal, "#") {
			refusal = "INFO lacks run_id or master_replid"
		}
		return Facts{Refusal: refusal, Policy: UnknownPolicy}
	}

	// The uptime is a difference of whole seconds, so the start may lie anywhere in its second.
	seconds := number("server_time_usec") / 1e6
	if seconds == 0 {
		seconds = int64(now) / 1e6
	}
	f.Boot = min(now, Time(seconds*1e6).add(time.Duration(1-number("uptime_in_seconds"))*time.Second))
	f.Cluster = fields["cluster_enabled"] == "1"
	f.NodeID = fields["node_id"]
	f.StartedEmpty = fields["rdb_last_load_keys_loaded"] == "0" && fields["aof_enabled"] == "0"

	// From Redis 7 on, a primary that loads its own snapshot has a second id too.
	wasReplica := fields["total_net_repl_input_bytes"] != "0" || calls("replicaof")+calls("slaveof") > 0
	if parent := fields["master_replid2"]; strings.Trim(parent, "0") != "" && wasReplica {
		f.Parent = parent
	}

	if policy := fields["maxmemory_policy"]; policy != "noeviction" {
		f.Policy = policy
	}
	f.Evictions = number("evicted_keys")

	// Replicas attach with PSYNC. redis-cli --rdb and --replica use SYNC, and leave a backlog too.
	f.Syncs = calls("psync")
	onlyTools := f.Syncs == 0 && calls("sync") > 0
	f.HadReplica = fields["repl_backlog_active"] == "1" && !onlyTools
	f.Followers = int(number("connected_slaves"))
	for i := range f.Followers {
		f.addFollower(fields["slave"+strconv.Itoa(i)], number("master_repl_offset"))
	}
	return f
}

func (f *Facts) addFollower(line string, primaryOffset int64) {
	port, offset := attribute(line, "port"), parseInt(attribute(line, "offset"))
	if port == "0" && offset == 0 {
		return // a tool: it cannot be promoted, and WAIT does not count it
	}
	f.Replicas = append(f.Replicas, attribute(line, "ip")+":"+port)
	f.Silence = max(f.Silence, time.Duration(parseInt(attribute(line, "lag"))+1)*time.Second)
	online := attribute(line, "state") == "online"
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
