//go:build unix

package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/remutex/remutex/internal/redistest"
)

var slow = flag.Bool("slow", false, "also wait out a failover")

func TestNoPasswordIsPrinted(t *testing.T) {
	s := newShell(t)
	s.ok(s.server.Admin.Do(t.Context(), "acl", "setuser", "app", "on", ">s3cret/x", "+@all", "~*").Err())
	at := "@" + s.server.Addr
	for line, status := range map[string]int{
		"remutex ls --redis redis://app:s3cret%2Fx" + at:                                0,
		"remutex ls --redis redis://app:s3cret" + at:                                    exitUnavailable,
		"remutex run --redis redis://app:s3cret" + at + " n -- true":                    exitUnavailable,
		"remutex ls --redis redis://app:s3cret/x" + at:                                  exitUsage,
		"remutex ls --redis 'redis://app:s3cret%zz" + at + "'":                          exitUsage,
		"remutex redis://app:s3cret" + at:                                               exitUsage,
		"remutex run -w redis://app:s3cret" + at + " n -- true":                         exitUsage,
		"remutex ls -redis=app:s3cret" + at:                                             exitUsage,
		"REDIS_URL=redis://app:s3cret" + at + " remutex --help":                         0,
		"remutex show n --redis 'redis+sentinel://:s3cret" + at + "?password=s3cret&x'": exitUsage,
	} {
		if output := s.expect(status, line); strings.Contains(output, "s3cret") {
			t.Errorf("%s printed\n%s", line, output)
		}
	}
}

// locksThrough checks that run, ls and status all work with a URL.
func (s shell) locksThrough(url, certificate string) {
	s.Helper()
	if runtime.GOOS == "darwin" && certificate != "" {
		s.Skip("macOS ignores SSL_CERT_FILE")
	}
	s.expect(0, fmt.Sprintf("export REDIS_URL='%s' SSL_CERT_FILE='%s'; remutex run the-lock remutex ls && remutex status", url, certificate),
		"the-lock", "open")
}

// startWith starts a server that has more than the default lines in its configuration.
func (s shell) startWith(config string, args ...string) *redistest.Server {
	server := redistest.Run(s, redistest.Start)
	server.Kill()
	config = fmt.Sprintf("port %s\nbind 127.0.0.1\ndir %q\n%s", server.Port, server.Dir, config)
	s.ok(os.WriteFile(filepath.Join(server.Dir, "redis.conf"), []byte(config), 0o600))
	s.ok(server.Revive(args...))
	return server
}

// tlsPort returns a port that stays reserved for the test, and the settings to serve TLS on it.
func (s shell) tlsPort(certificate string) (port, config string) {
	reserved := redistest.Run(s, redistest.Start)
	reserved.Kill()
	return reserved.Port, fmt.Sprintf("tls-port %s\ntls-cert-file %[2]q\ntls-key-file %[2]q\ntls-ca-cert-file %[2]q\ntls-auth-clients no\n",
		reserved.Port, certificate)
}

func (s shell) do(server *redistest.Server, command string) {
	s.Helper()
	var args []any
	for word := range strings.FieldsSeq(command) {
		args = append(args, word)
	}
	s.ok(server.Admin.Do(s.Context(), args...).Err())
}

func TestURLsOfOneServer(t *testing.T) {
	s := bareShell(t)
	certificate := redistest.RunTLS(t).CertFile
	port, tls := s.tlsPort(certificate)
	server := s.startWith(tls + "unixsocket socket\n")
	s.do(server, "acl setuser app on >secret ~* &* +@all")
	for _, url := range []string{server.Addr, "redis://app:secret@" + server.Addr, "valkey://" + server.Addr, "unix://" + server.Dir + "/socket"} {
		s.locksThrough(url, "")
	}
	s.locksThrough("rediss://127.0.0.1:"+port, certificate)
	s.locksThrough("valkeys://app:secret@127.0.0.1:"+port, certificate)
	s.expect(exitUnavailable, "remutex run -w 1m --redis rediss://127.0.0.1:"+port+" n true", "certificate")
}

func TestURLsWithTLSForSentinelAndCluster(t *testing.T) {
	t.Parallel()
	certificate := redistest.RunTLS(t).CertFile
	t.Run("Sentinel", func(t *testing.T) {
		s := bareShell(t)
		port, tls := s.tlsPort(certificate)
		primary := s.startWith(tls + "repl-diskless-sync-delay 0\nrepl-ping-replica-period 1\nuser app on >data-secret ~* &* +@all\n")
		s.ok(s.server.Follow(primary))
		s.ok(primary.AwaitReplicas(1))
		sentinelPort, tls := s.tlsPort(certificate)
		s.startWith(tls+"tls-replication yes\nuser watcher on >sentinel-secret &* +@all\nsentinel monitor main 127.0.0.1 "+port+" 1\n", "--sentinel")
		url := "rediss+sentinel://watcher:%s@127.0.0.1:" + sentinelPort + "/2?master_name=main&username=app&password=%s"
		s.locksThrough(fmt.Sprintf(url, "sentinel-secret", "data-secret"), certificate)
		s.expect(exitUnavailable, fmt.Sprintf("SSL_CERT_FILE=%s remutex ls --redis '"+url+"'", certificate, "sentinel-secret", "wrong"), "WRONGPASS")
	})
	t.Run("Cluster", func(t *testing.T) {
		s := bareShell(t)
		port, tls := s.tlsPort(certificate)
		node := s.startWith(tls + "tls-cluster yes\ncluster-enabled yes\ncluster-announce-ip 127.0.0.1\n")
		s.ok(node.Admin.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
		s.locksThrough("rediss+cluster://127.0.0.1:"+port, certificate)
	})
}

// The rows of the table "The smallest ACL" in docs/failures.md.
const (
	aclBase     = "acl setuser app reset on >secret resetchannels ~remutex:* -@all +evalsha +eval +time +pttl +pexpire +del +exists +type +hget +hmget +hset +hdel +hrandfield"
	aclFaults   = " +info +wait +pubsub|numsub"
	aclSentinel = " &__sentinel__:hello +psubscribe +ping"
	aclWakeups  = " &remutex:* +publish +subscribe +ping"
	aclCluster  = " +cluster|slots +cluster|shards +cluster|myid +asking"
)

func TestEachRowOfTheACL(t *testing.T) {
	s := newShell(t)
	as := "export REDIS_URL=app:secret@" + s.server.Addr + "; "
	const nested = "remutex run --note why n remutex run n remutex show n"

	s.do(s.server, aclBase)
	if output := s.expect(0, as+nested, "why"); strings.Contains(output, "limits") {
		t.Errorf("cron would mail\n%s", output)
	}
	s.expect(0, as+"remutex run --verbose n true", "the server limits what locks can rely on")
	s.expect(0, as+"remutex status", "MISSING", "INFO", "NOT PROTECTED")
	s.expect(exitUnavailable, as+"remutex ls", "NOPERM")
	s.expect(exitUnavailable, as+"remutex show --redis $REDIS_URL/3 n", "NOPERM")

	s.do(s.server, aclBase+" -time +pexpireat +persist -hrandfield +hscan")
	s.expect(0, as+nested, "why")

	s.do(s.server, aclBase+aclFaults+aclWakeups+" +copy +scan +select")
	s.locksThrough("app:secret@"+s.server.Addr+"/3", "")
	s.ok(s.server.Admin.Do(t.Context(), "acl", "log", "reset").Err())
	mu := s.locks.Mutex("m")
	mu.Lock()
	waiter := s.start(as + "exec remutex run m remutex status")
	s.awaitWaiters("m", 1)
	s.ok(redistest.Await("its subscription", func() bool { return len(s.server.Admin.PubSubChannels(t.Context(), "remutex:*").Val()) > 0 }))
	mu.Unlock()
	if output := waiter.rest(); strings.Contains(output, "MISSING") || !strings.Contains(output, "open") {
		t.Errorf("got\n%s", output)
	}
}

func TestSentinelWithItsACL(t *testing.T) {
	s := bareShell(t)
	group := redistest.Run(t, redistest.StartSentinel)
	s.do(group.Servers[0], aclBase+aclFaults+aclSentinel+" +scan")
	for _, scheme := range []string{"redis", "valkey"} {
		url := scheme + "+sentinel://" + group.SentinelNodes[0].Addr + "?username=app&password=secret&master_name=" + redistest.MasterName
		s.locksThrough(url, "")
		s.expect(0, "remutex status --json --redis '"+url+"'", `"addr":"primary"`, `"replicas":1`, `"sentinels":1`, `"partition":{"active":true`)
	}
}

func TestClusterWithItsACL(t *testing.T) {
	s := bareShell(t)
	group := redistest.Run(t, redistest.StartCluster)
	for _, server := range group.Servers {
		s.do(server, aclBase+aclFaults+aclCluster+" +scan")
	}
	url := "+cluster://app:secret@" + group.Addrs()[0] + "?addr=" + group.Addrs()[1]
	s.locksThrough("redis"+url, "")
	s.expect(0, "remutex status --redis 'valkey"+url+"'", group.Addrs()...)
}

func TestAWaitFollowsAFailoverPastSilentServers(t *testing.T) {
	if !*slow {
		t.Skip("needs -slow")
	}
	s := bareShell(t)
	group := redistest.Run(t, redistest.Layout{Replicas: 1, Sentinels: 3}.Start)
	run := fmt.Sprintf("exec remutex run --redis 'redis+sentinel://%s?master_name=%s&addr=%s&addr=%s' ",
		group.SentinelAddrs()[0], redistest.MasterName, group.SentinelAddrs()[1], group.SentinelAddrs()[2])
	holder := s.start(run + "n -c 'echo in; cat'")
	holder.await("in")
	early := s.start(run + "--verbose -w 55 n echo ran")
	early.await("waiting for n")
	s.ok(group.Servers[0].Freeze())
	s.ok(group.SentinelNodes[0].Freeze())
	late := s.start(run + "-w 55 n echo ran")
	s.ok(redistest.Await("the promotion", group.Servers[1].IsPrimary))
	s.ok(holder.input.Close())
	early.await("ran\n")
	late.await("ran\n")
}
