package redistest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// MasterName is what the Sentinel calls its primary.
const MasterName = "primary"

// Group is servers that work together.
type Group struct {
	// Servers hold data. The first half of a replicated group start as primaries.
	Servers []*Server
	// Sentinel is nil unless the group came from StartSentinel.
	Sentinel *Server
}

// Close stops them all.
func (g *Group) Close() {
	for _, s := range g.Servers {
		s.Close()
	}
	if g.Sentinel != nil {
		g.Sentinel.Close()
	}
}

// Addrs returns the addresses of Servers.
func (g *Group) Addrs() []string {
	var addrs []string
	for _, s := range g.Servers {
		addrs = append(addrs, s.Addr)
	}
	return addrs
}

func startGroup(size int, args []string, connect func(*Group) error) (*Group, error) {
	g := &Group{}
	for range size {
		// Pings carry the replication offset forward, which shows that a link works.
		s, err := Start(append([]string{"--repl-ping-replica-period", "1"}, args...)...)
		if err != nil {
			g.Close()
			return nil, err
		}
		g.Servers = append(g.Servers, s)
	}
	if err := connect(g); err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// StartPair starts a primary and its replica.
func StartPair(args ...string) (*Group, error) { return startGroup(2, args, replicate) }

func replicate(g *Group) error {
	err := g.Servers[1].Admin.Do(context.Background(), "replicaof", "127.0.0.1", g.Servers[0].Port).Err()
	if err != nil {
		return err
	}
	return g.Servers[0].AwaitReplica()
}

// StartSentinel starts a pair and one Sentinel, which fails over after a second.
func StartSentinel(args ...string) (*Group, error) {
	return startGroup(2, args, func(g *Group) (err error) {
		if err := replicate(g); err != nil {
			return err
		}
		config := fmt.Sprintf("sentinel monitor %[1]s 127.0.0.1 %[2]s 1\n"+
			"sentinel down-after-milliseconds %[1]s 1000\nsentinel failover-timeout %[1]s 2000\n", MasterName, g.Servers[0].Port)
		if g.Sentinel, err = start(config, []string{"--sentinel"}); err != nil {
			return err
		}
		_, err = g.AwaitSentinel()
		return err
	})
}

// AwaitSentinel waits until the Sentinel could fail over, and returns its primary.
func (g *Group) AwaitSentinel() (primary *Server, err error) {
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: g.Sentinel.Addr})
	defer func() { err = errors.Join(err, sentinel.Close()) }()
	err = Await("the Sentinel", func() bool {
		master := sentinel.Master(context.Background(), MasterName).Val()
		replicas := sentinel.Replicas(context.Background(), MasterName).Val()
		i := slices.IndexFunc(g.Servers, func(s *Server) bool { return s.Port == master["port"] })
		if i < 0 || master["flags"] != "master" || len(replicas) != 1 {
			return false
		}
		primary = g.Servers[i]
		r := replicas[0]
		return r["flags"] == "slave" && r["master-link-status"] == "ok" && r["master-port"] == primary.Port
	})
	if err != nil {
		return nil, err
	}
	return primary, primary.AwaitReplica()
}

const shards = 3

// StartCluster starts three primaries.
func StartCluster(args ...string) (*Group, error) { return startCluster(shards, args) }

// StartReplicatedCluster starts three primaries with a replica each.
func StartReplicatedCluster(args ...string) (*Group, error) { return startCluster(2*shards, args) }

func startCluster(size int, args []string) (*Group, error) {
	args = append([]string{
		"--cluster-enabled", "yes", "--cluster-node-timeout", "1500", "--cluster-require-full-coverage", "no",
		"--cluster-allow-replica-migration", "no", "--cluster-replica-validity-factor", "0",
	}, args...)
	return startGroup(size, args, func(g *Group) error {
		ctx := context.Background()
		var err error
		for i, s := range g.Servers {
			err = errors.Join(err, s.Admin.Do(ctx, "cluster", "set-config-epoch", i+1).Err())
			if i < shards {
				err = errors.Join(err, s.Admin.ClusterAddSlotsRange(ctx, i*16384/shards, (i+1)*16384/shards-1).Err())
			}
			for _, earlier := range g.Servers[:i] {
				err = errors.Join(err, s.Admin.ClusterMeet(ctx, "127.0.0.1", earlier.Port).Err())
			}
		}
		for i, replica := range g.Servers[shards:] {
			id := g.Servers[i].NodeID()
			err = errors.Join(err, Await("a node to meet its primary", func() bool {
				return replica.Admin.ClusterReplicate(ctx, id).Err() == nil
			}))
		}
		if err != nil {
			return err
		}
		return g.AwaitCluster()
	})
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
		if err == nil && len(g.Servers) > shards && s.Info("replication", "role") == "master" {
			err = s.AwaitReplica()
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
		if primary != nil && s.Info("replication", "master_port") == primary.Port {
			replica = s
		}
	}
	return slot, primary, replica
}

// MoveSlot moves key's slot to another primary, one key at a time. It calls
// step after each stage, while the slot is on two nodes.
func (g *Group) MoveSlot(key string, step func()) error {
	ctx := context.Background()
	slot, from, _ := g.Shard(key)
	others := slices.DeleteFunc(slices.Clone(g.Servers), func(s *Server) bool {
		return s == from || s.Info("replication", "role") != "master"
	})
	to := others[0]
	err := errors.Join(
		to.Admin.Do(ctx, "cluster", "setslot", slot, "importing", from.NodeID()).Err(),
		from.Admin.Do(ctx, "cluster", "setslot", slot, "migrating", to.NodeID()).Err())
	for err == nil {
		step()
		var keys []string
		if keys, err = from.Admin.ClusterGetKeysInSlot(ctx, slot, 1).Result(); len(keys) == 0 {
			break
		}
		err = from.Admin.Do(ctx, "migrate", "127.0.0.1", to.Port, keys[0], 0, 5000, "replace").Err()
	}
	for _, s := range []*Server{to, from, others[1]} {
		err = errors.Join(err, s.Admin.Do(ctx, "cluster", "setslot", slot, "node", to.NodeID()).Err())
	}
	if err != nil {
		return err
	}
	return g.AwaitCluster()
}
