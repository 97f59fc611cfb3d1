package redistest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// MasterName is what the Sentinel calls its primary.
const MasterName = "primary"

// Layout describes a group of servers.
type Layout struct {
	// Replicas is how many each primary has.
	Replicas, Sentinels int
	// Cluster makes it three shards.
	Cluster bool
	// DownAfter is how long a primary may be silent before it is replaced; 1.5 s if zero.
	DownAfter time.Duration
	// Wired runs all traffic through a Network. That needs more loopback addresses
	// than 127.0.0.1, which Linux has.
	Wired bool
}

// Common layouts.
var (
	StartPair              = Layout{Replicas: 1}.Start
	StartSentinel          = Layout{Replicas: 1, Sentinels: 1}.Start
	StartCluster           = Layout{Cluster: true}.Start
	StartReplicatedCluster = Layout{Cluster: true, Replicas: 1}.Start
)

const shards = 3

// Group is servers that work together.
type Group struct {
	Layout
	// Servers hold data. Those that start as primaries come first.
	Servers       []*Server
	SentinelNodes []*Server
	// Network is nil unless the layout is wired.
	Network *Network

	args []string
}

// Start starts the servers, with args on their command lines, and waits until they work together.
func (l Layout) Start(args ...string) (*Group, error) {
	l.DownAfter = cmp.Or(l.DownAfter, 1500*time.Millisecond)
	// Pings carry the replication offset forward, which shows that a link works.
	g, size := &Group{Layout: l, args: []string{"--repl-ping-replica-period", "1"}}, 1+l.Replicas
	if l.Wired {
		g.Network = newNetwork()
	}
	connect := g.replicate
	if l.Cluster {
		size, connect = size*shards, g.formCluster
		g.args = append(g.args, "--cluster-enabled", "yes", "--cluster-node-timeout", fmt.Sprint(l.DownAfter.Milliseconds()),
			"--cluster-require-full-coverage", "no", "--cluster-allow-replica-migration", "no", "--cluster-replica-validity-factor", "0")
	}
	g.args = append(g.args, args...)
	var err error
	for len(g.Servers) < size && err == nil {
		_, err = g.AddServer()
	}
	if err == nil {
		err = connect()
	}
	if err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// AddServer starts one more server like the others, and connects it to none.
func (g *Group) AddServer(args ...string) (*Server, error) {
	s, err := start(g.Network, "", slices.Concat(g.args, args))
	if err == nil {
		g.Servers = append(g.Servers, s)
	}
	return s, err
}

// Close stops them all.
func (g *Group) Close() {
	for _, s := range slices.Concat(g.Servers, g.SentinelNodes) {
		s.Close()
	}
	if g.Network != nil {
		g.Network.close()
	}
}

// Addrs returns the public addresses of Servers.
func (g *Group) Addrs() []string { return publicAddrs(g.Servers) }

// SentinelAddrs returns those of SentinelNodes.
func (g *Group) SentinelAddrs() []string { return publicAddrs(g.SentinelNodes) }

func publicAddrs(servers []*Server) (addrs []string) {
	for _, s := range servers {
		addrs = append(addrs, s.Public())
	}
	return addrs
}

// Options returns those of a client of the whole group.
func (g *Group) Options() *redis.UniversalOptions {
	switch {
	case g.Cluster:
		return &redis.UniversalOptions{Addrs: g.Addrs(), IsClusterMode: true}
	case g.Sentinels > 0:
		return &redis.UniversalOptions{Addrs: g.SentinelAddrs(), MasterName: MasterName}
	}
	return &redis.UniversalOptions{Addrs: g.Addrs()[:1]}
}

func (g *Group) replicate() (err error) {
	for _, replica := range g.Servers[1:] {
		err = errors.Join(err, replica.Follow(g.Servers[0]))
	}
	if err = errors.Join(err, g.Servers[0].AwaitReplicas(g.Replicas)); err != nil || g.Sentinels == 0 {
		return err
	}
	config := fmt.Sprintf("sentinel monitor %[1]s 127.0.0.1 %[2]s %[3]d\nsentinel down-after-milliseconds %[1]s %[4]d\n"+
		"sentinel failover-timeout %[1]s 3000\n", MasterName, g.Servers[0].PublicPort, g.Sentinels/2+1, g.DownAfter.Milliseconds())
	for range g.Sentinels {
		sentinel, err := start(g.Network, config, []string{"--sentinel"})
		if err != nil {
			return err
		}
		g.SentinelNodes = append(g.SentinelNodes, sentinel)
	}
	_, err = g.AwaitSentinels()
	return err
}

// AwaitSentinels waits until all Sentinels agree and could fail over, and returns their primary.
func (g *Group) AwaitSentinels() (primary *Server, err error) {
	err = Await("the Sentinels", func() bool {
		primary = g.primaryOf(g.SentinelNodes[0])
		return primary != nil && !slices.ContainsFunc(g.SentinelNodes[1:], func(s *Server) bool { return g.primaryOf(s) != primary })
	})
	if err != nil {
		return nil, err
	}
	return primary, primary.AwaitReplicas(g.Replicas)
}

// primaryOf returns the primary that sentinel names, or nil unless it finds all in order.
func (g *Group) primaryOf(sentinel *Server) *Server {
	ctx := context.Background()
	master, replicas := redis.NewMapStringStringCmd(ctx, "sentinel", "master", MasterName),
		redis.NewMapStringStringSliceCmd(ctx, "sentinel", "replicas", MasterName)
	if errors.Join(sentinel.Admin.Process(ctx, master), sentinel.Admin.Process(ctx, replicas)) != nil {
		return nil
	}
	// A Sentinel takes a tool that follows the stream for a replica on port 0, for ever.
	m, known := master.Val(), slices.DeleteFunc(replicas.Val(), func(r map[string]string) bool { return r["port"] == "0" })
	i := slices.IndexFunc(g.Servers, func(s *Server) bool { return s.PublicPort == m["port"] })
	if i < 0 || m["flags"] != "master" || m["num-other-sentinels"] != fmt.Sprint(g.Sentinels-1) || len(known) != g.Replicas {
		return nil
	}
	for _, r := range known {
		if r["flags"] != "slave" || r["master-link-status"] != "ok" || r["master-port"] != m["port"] {
			return nil
		}
	}
	return g.Servers[i]
}

func (g *Group) formCluster() (err error) {
	ctx := context.Background()
	for i, s := range g.Servers {
		err = errors.Join(err, s.Admin.Do(ctx, "cluster", "set-config-epoch", i+1).Err())
		if i < shards {
			err = errors.Join(err, s.Admin.ClusterAddSlotsRange(ctx, i*16384/shards, (i+1)*16384/shards-1).Err())
		}
		for _, earlier := range g.Servers[:i] {
			err = errors.Join(err, s.Admin.ClusterMeet(ctx, "127.0.0.1", earlier.PublicPort).Err())
		}
	}
	for i, replica := range g.Servers[shards:] {
		id := g.Servers[i%shards].NodeID()
		err = errors.Join(err, Await("a node to meet its primary", func() bool {
			return replica.Admin.ClusterReplicate(ctx, id).Err() == nil
		}))
	}
	if err != nil {
		return err
	}
	return g.AwaitCluster()
}

// NodeID returns the server's id in its Cluster.
func (s *Server) NodeID() string { return s.Admin.ClusterMyID(context.Background()).Val() }

func (s *Server) slots() []redis.ClusterSlot {
	return s.Admin.ClusterSlots(context.Background()).Val() //nolint:staticcheck // Redis 6.2 has no CLUSTER SHARDS
}

// AwaitCluster waits until all nodes agree on the slots, and every replica is up.
func (g *Group) AwaitCluster() error {
	ctx := context.Background()
	err := Await("the Cluster", func() bool {
		var views []string
		for _, s := range g.Servers {
			nodes, info := s.Admin.ClusterNodes(ctx).Val(), s.Admin.ClusterInfo(ctx).Val()
			if !strings.Contains(info, "cluster_state:ok") || !strings.Contains(info, "cluster_slots_ok:16384") ||
				strings.Contains(nodes, "fail") || strings.Contains(nodes, "handshake") ||
				strings.Count(nodes, "master") != shards || strings.Count(nodes, "slave") != len(g.Servers)-shards {
				return false
			}
			var view string
			for _, slots := range s.slots() {
				view += fmt.Sprint(slots.Start, slots.End, slots.Nodes[0].ID)
			}
			views = append(views, view)
		}
		return len(slices.Compact(views)) == 1
	})
	for _, s := range g.Servers {
		if err == nil && s.IsPrimary() {
			err = s.AwaitReplicas(g.Replicas)
		}
	}
	return err
}

// Shard returns key's slot, the primary that serves it, and its replica if it has one.
func (g *Group) Shard(key string) (slot int, primary, replica *Server) {
	slot = int(g.Servers[0].Admin.ClusterKeySlot(context.Background(), key).Val())
	for _, slots := range g.Servers[0].slots() {
		if slots.Start <= slot && slot <= slots.End {
			primary = g.Servers[slices.Index(g.Addrs(), slots.Nodes[0].Addr)]
		}
	}
	for _, s := range g.Servers {
		if primary != nil && s.Info("replication", "master_port") == primary.PublicPort {
			replica = s
		}
	}
	return slot, primary, replica
}

// MoveSlot moves key's slot to another primary, one key at a time. It calls
// step after each stage, while the slot is on two nodes.
func (g *Group) MoveSlot(key string, step func()) error {
	slot, from, _ := g.Shard(key)
	to := g.Servers[slices.IndexFunc(g.Servers, func(s *Server) bool { return s != from && s.IsPrimary() })]
	if err := g.MoveSlotTo(slot, from, to, step); err != nil {
		return err
	}
	return g.AwaitCluster()
}

// MoveSlotTo is MoveSlot between two given primaries.
func (g *Group) MoveSlotTo(slot int, from, to *Server, step func()) error {
	ctx := context.Background()
	err := errors.Join(
		to.Admin.Do(ctx, "cluster", "setslot", slot, "importing", from.NodeID()).Err(),
		from.Admin.Do(ctx, "cluster", "setslot", slot, "migrating", to.NodeID()).Err())
	for err == nil {
		step()
		var keys []string
		if keys, err = from.Admin.ClusterGetKeysInSlot(ctx, slot, 1).Result(); len(keys) == 0 {
			break
		}
		err = from.Admin.Do(ctx, "migrate", "127.0.0.1", to.Port, keys[0], 0, 5000).Err()
	}
	others := slices.DeleteFunc(slices.Clone(g.Servers), func(s *Server) bool { return s == to || s == from || !s.IsPrimary() })
	for _, s := range append([]*Server{to, from}, others...) {
		err = errors.Join(err, s.Admin.Do(ctx, "cluster", "setslot", slot, "node", to.NodeID()).Err())
	}
	return err
}
