package main

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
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
	proxies []*toxiproxy.Proxy
	routes  map[string]string
}

func newNetwork(group *redistest.Group) (*network, error) {
	n, addrs := &network{routes: map[string]string{}}, group.Addrs()
	if group.Sentinels > 0 {
		addrs = append(addrs, group.SentinelNodes[0].Addr)
	}
	owner := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	for _, addr := range addrs {
		proxy := toxiproxy.NewProxy(owner, addr, "127.0.0.1:0", addr)
		if err := proxy.Start(); err != nil {
			n.close()
			return nil, err
		}
		n.proxies, n.routes[addr] = append(n.proxies, proxy), proxy.Listen
	}
	return n, nil
}

func (n *network) close() {
	for _, proxy := range n.proxies {
		proxy.Stop()
	}
}

// poison applies a toxic in the given directions while during runs. "SERVER" in
// its attributes stands for each proxy's server.
func (n *network) poison(toxic, attributes string, during func() error, directions ...string) (err error) {
	for _, proxy := range n.proxies {
		for _, direction := range directions {
			_, addErr := proxy.Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"type":%q,"stream":%q,"attributes":{%s}}`,
				toxic, direction, strings.ReplaceAll(attributes, "SERVER", proxy.Upstream))))
			err = errors.Join(err, addErr)
		}
		defer proxy.Toxics.ResetToxics(ctx)
	}
	return errors.Join(err, during())
}

func (n *network) partition(during func() error) error {
	return n.poison("timeout", "", during, requests, replies)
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
