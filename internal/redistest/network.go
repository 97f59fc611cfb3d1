package redistest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// Network carries the traffic between machines, so that it can be cut. Each
// server is reached through a relay, which knows the caller by the loopback
// address that it calls from.
type Network struct {
	mu        sync.Mutex
	changed   sync.Cond
	machines  []*Machine
	side      []*Machine // cut off from all others
	wires     map[*wire]struct{}
	listeners []net.Listener
	closed    bool
	relays    sync.WaitGroup
}

// Machine is a server's or a client's place in a Network.
type Machine struct {
	ip  net.IP
	off bool // guarded by Network.mu
}

// wire is one relayed connection.
type wire struct {
	from, to *Machine // from is nil for a caller that is no Machine
	conn     net.Conn
	dead     bool
}

func newNetwork() *Network {
	n := &Network{wires: map[*wire]struct{}{}}
	n.changed.L = &n.mu
	return n
}

// NewMachine adds a machine, on the side of all that are not cut off.
func (n *Network) NewMachine() *Machine {
	n.mu.Lock()
	defer n.mu.Unlock()
	number := len(n.machines) + 2
	m := &Machine{ip: net.IPv4(127, 0, byte(number/250), byte(number%250+1))}
	n.machines = append(n.machines, m)
	return m
}

// Dial connects from m. It is a go-redis Dialer.
func (m *Machine) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if strings.HasPrefix(addr, ":") { // how one of go-redis's Sentinel clients writes a loopback address
		addr = "127.0.0.1" + addr
	}
	return (&net.Dialer{LocalAddr: &net.TCPAddr{IP: m.ip}}).DialContext(ctx, network, addr)
}

// Cut parts these machines from all others, in place of any earlier cut. Nothing
// tells either side, and what was sent arrives when the cut is over, as with TCP.
func (n *Network) Cut(side ...*Machine) { n.change(func() { n.side = side }) }

// Heal ends the cut.
func (n *Network) Heal() { n.Cut() }

// Strand silences m's connections for good, as a firewall does that forgets them.
// New ones work. It returns how many there were.
func (n *Network) Strand(m *Machine) (count int) {
	n.change(func() {
		for w := range n.wires {
			if w.from == m {
				w.dead = true
				count++
			}
		}
	})
	return count
}

// Kill closes m's connections and refuses new ones, as if its process had ended.
func (n *Network) Kill(m *Machine) {
	n.change(func() {
		m.off = true
		for w := range n.wires {
			if w.from == m {
				_ = w.conn.Close()
			}
		}
	})
}

func (n *Network) change(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
	n.changed.Broadcast()
}

func (n *Network) close() {
	n.change(func() {
		n.closed = true
		for _, l := range n.listeners {
			_ = l.Close()
		}
		for w := range n.wires {
			_ = w.conn.Close()
		}
	})
	n.relays.Wait()
}

// relay forwards the public port to the machine's own.
func (n *Network) relay(public, own int, to *Machine) error {
	listener, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(public))
	if err != nil {
		return err
	}
	n.change(func() { n.listeners = append(n.listeners, listener) })
	n.relays.Go(func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err == nil {
				n.relays.Go(func() { n.carry(&wire{to: to, conn: conn}, fmt.Sprint("127.0.0.1:", own)) })
			}
		}
	})
	return nil
}

func (n *Network) carry(w *wire, addr string) {
	n.change(func() {
		ip := w.conn.RemoteAddr().(*net.TCPAddr).IP
		if i := slices.IndexFunc(n.machines, func(m *Machine) bool { return m.ip.Equal(ip) }); i >= 0 {
			w.from = n.machines[i]
		}
		n.wires[w] = struct{}{}
	})
	defer n.change(func() { delete(n.wires, w); _ = w.conn.Close() })
	if !n.await(w) {
		return
	}
	server, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	var pumps sync.WaitGroup
	pumps.Go(func() { n.pump(w, w.conn, server) })
	n.pump(w, server, w.conn)
	pumps.Wait()
}

func (n *Network) pump(w *wire, from, to net.Conn) {
	defer func() { _, _ = from.Close(), to.Close() }()
	for buf := make([]byte, 16<<10); ; {
		count, err := from.Read(buf)
		if !n.await(w) || err != nil {
			return
		}
		if _, err := to.Write(buf[:count]); err != nil {
			return
		}
	}
}

// await blocks while w is cut, and reports whether it may go on.
func (n *Network) await(w *wire) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	for !n.closed && (w.from == nil || !w.from.off) {
		if !w.dead && slices.Contains(n.side, w.from) == slices.Contains(n.side, w.to) {
			return true
		}
		n.changed.Wait()
	}
	return false
}

// Expose returns an address at which machines reach p through the network.
func (n *Network) Expose(t testing.TB, p *Proxy) string {
	t.Helper()
	public, twin, err := ReservePort()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = twin.Close() })
	if err := n.relay(public, int(netip.MustParseAddrPort(p.Addr).Port()), n.NewMachine()); err != nil {
		t.Fatal(err)
	}
	return fmt.Sprint("127.0.0.1:", public)
}
