package main

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/Shopify/toxiproxy/v2/toxics"
	"github.com/rs/zerolog"

	"github.com/remutex/remutex/internal/redistest"
)

// The directions of a connection, by toxiproxy's names.
const (
	requests = "upstream"
	replies  = "downstream"
)

// network is one worker's proxies, one for each server.
type network struct {
	proxies map[*redistest.Server]*toxiproxy.Proxy
	routes  map[string]string
	toxics  atomic.Int64
	// reservations keep others off the proxies' ports, which a redirect gives up for a moment.
	reservations []net.PacketConn
}

func newNetwork(group *redistest.Group) (*network, error) {
	n := &network{proxies: map[*redistest.Server]*toxiproxy.Proxy{}, routes: map[string]string{}}
	owner := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	for _, s := range slices.Concat(group.Servers, group.SentinelNodes) {
		port, reservation, err := redistest.ReservePort()
		if err != nil {
			n.close()
			return nil, err
		}
		n.reservations = append(n.reservations, reservation)
		proxy := toxiproxy.NewProxy(owner, s.Addr, fmt.Sprint("127.0.0.1:", port), s.Addr)
		if err := proxy.Start(); err != nil {
			n.close()
			return nil, err
		}
		n.proxies[s], n.routes[s.Public()] = proxy, proxy.Listen
	}
	return n, nil
}

func (n *network) close() {
	for _, proxy := range n.proxies {
		proxy.Stop()
	}
	for _, reservation := range n.reservations {
		_ = reservation.Close()
	}
}

// poison applies a toxic to the connections to servers, or with nil to all, while
// during runs. "SERVER" in its attributes stands for each proxy's server.
func (n *network) poison(servers []*redistest.Server, toxic, attributes string, during func() error, directions ...string) (err error) {
	for s, proxy := range n.proxies {
		if servers != nil && !slices.Contains(servers, s) {
			continue
		}
		for _, direction := range directions {
			name := fmt.Sprint(n.toxics.Add(1))
			_, addErr := proxy.Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"name":%q,"type":%q,"stream":%q,"attributes":{%s}}`,
				name, toxic, direction, strings.ReplaceAll(attributes, "SERVER", proxy.Upstream))))
			err = errors.Join(err, addErr)
			defer func() { err = errors.Join(err, proxy.Toxics.RemoveToxic(ctx, name)) }()
		}
	}
	return errors.Join(err, during())
}

func (n *network) cut(servers []*redistest.Server, during func() error) error {
	return n.poison(servers, "timeout", "", during, requests, replies)
}

// redirect sends what was meant for one server to another, as a change of DNS does.
func (n *network) redirect(from, to *redistest.Server) error {
	proxy := n.proxies[from]
	// toxiproxy closes its port and opens it anew. A child that is being started has a copy of it until it execs.
	var err error
	waitErr := redistest.Await("the port "+proxy.Listen, func() bool {
		err = proxy.Update(&toxiproxy.Proxy{Listen: proxy.Listen, Upstream: to.Addr, Enabled: true})
		return !errors.Is(err, syscall.EADDRINUSE)
	})
	return errors.Join(waitErr, err)
}

// repeat is a toxic that sends script calls a second time, later and on a
// connection of their own.
type repeat struct {
	Server string
	Within time.Duration
}

func init() { toxics.Register("repeat", new(repeat)) }

func (t *repeat) Pipe(stub *toxics.ToxicStub) {
	for {
		select {
		case <-stub.Interrupt:
			return
		case chunk := <-stub.Input:
			if chunk == nil {
				stub.Close()
				return
			}
			if data := slices.Clone(chunk.Data); bytes.Contains(data, []byte("evalsha")) && rand.IntN(4) == 0 {
				time.AfterFunc(50*time.Millisecond+rand.N(t.Within), func() { t.send(data) })
			}
			stub.Output <- chunk
		}
	}
}

// send does its best: the server may be down by now.
func (t *repeat) send(data []byte) {
	conn, err := net.Dial("tcp", t.Server)
	if err != nil {
		return
	}
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = conn.Write(data)
	_, _ = conn.Read(make([]byte, 1))
	_ = conn.Close()
}
