package rig

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"
)

// Daemon is a real tailscaled with a TUN device, on a host of its own.
type Daemon struct {
	*Process
	Host   *Host
	Client *local.Client
	IP     netip.Addr
}

// JoinDaemon starts tailscaled on the host, and waits until it is logged in and has a home region.
func (n *Tailnet) JoinDaemon(host *Host, name string, env ...string) *Daemon {
	n.t.Helper()
	// A test's own directory can be too long for a socket's name.
	state, err := os.MkdirTemp("", "tailscaled")
	Check(n.t, err)
	n.t.Cleanup(func() { os.RemoveAll(state) })
	socket := filepath.Join(state, "socket")
	command := host.Command(os.Getenv("INTEROP_TAILSCALED"), "--statedir", state, "--socket", socket, "--no-logs-no-support")
	command.Env = append(append(command.Env, env...), "TS_DISABLE_PORTMAPPER=1", "TS_LOGS_DIR="+state)
	d := &Daemon{Host: host, Client: &local.Client{Socket: socket, UseSocketOnly: true}}
	d.Process = StartProcess(n.t, command, func() bool {
		_, err := d.Client.StatusWithoutPeers(n.t.Context())
		return err == nil
	})
	prefs := &ipn.Prefs{ControlURL: n.Control.BaseURL(), Hostname: name, WantRunning: true}
	Check(n.t, d.Client.Start(Context(n.t), ipn.Options{UpdatePrefs: prefs, AuthKey: n.Control.RequireAuthKey}))
	Check(n.t, d.Client.StartLoginInteractive(Context(n.t)))
	Eventually(n.t, name+" to log in", func() bool {
		status, err := d.Client.StatusWithoutPeers(n.t.Context())
		if err != nil || status.BackendState != ipn.Running.String() {
			return false
		}
		d.IP = status.TailscaleIPs[0]
		return true
	})
	return d
}

// AwaitPath pings until the pong comes via a peer relay, or via DERP.
func (d *Daemon) AwaitPath(peer *Daemon, viaPeerRelay bool) (pong *ipnstate.PingResult) {
	d.t.Helper()
	d.AwaitHome(peer)
	what := fmt.Sprint("a pong with peer-relay ", viaPeerRelay)
	poll(d.t, what, Patience+pathDiscoveryInterval, 100*time.Millisecond, func() bool {
		ctx, cancel := context.WithTimeout(d.t.Context(), time.Second)
		defer cancel()
		var err error
		pong, err = d.Client.Ping(ctx, peer.IP, tailcfg.PingDisco)
		return err == nil && pong.Err == "" && pong.Endpoint == "" && (pong.PeerRelay != "") == viaPeerRelay
	})
	return pong
}

// AwaitHome waits until the node knows its peer's home. One that calls sooner looks for a relay again only after 30 s.
func (d *Daemon) AwaitHome(peer *Daemon) {
	d.t.Helper()
	Eventually(d.t, "the peer's home", func() bool {
		status, err := d.Client.Status(d.t.Context())
		Check(d.t, err)
		for _, known := range status.Peer {
			if known.TailscaleIPs[0] == peer.IP && known.Relay != "" {
				return true
			}
		}
		return false
	})
}

// KeepPinging gives the node something to send until the test ends.
func (d *Daemon) KeepPinging(peer *Daemon) {
	socket := d.Host.DialUDP(netip.AddrPortFrom(peer.IP, 9))
	go func() {
		for ; d.t.Context().Err() == nil; time.Sleep(200 * time.Millisecond) {
			socket.Write(make([]byte, 1000))
		}
	}()
}

// Metronome sends a small datagram to the peer every 20 ms until the test ends, and counts those that arrive.
func (d *Daemon) Metronome(to *Daemon) (arrived func() int64) {
	address := netip.AddrPortFrom(to.IP, FreePort())
	listener, socket, count := to.Host.ListenUDP(address), d.Host.DialUDP(address), new(atomic.Int64)
	go func() {
		for ; d.t.Context().Err() == nil; time.Sleep(20 * time.Millisecond) {
			socket.Write(make([]byte, 100))
		}
	}()
	go func() {
		for packet := make([]byte, 100); ; count.Add(1) {
			if _, err := listener.Read(packet); err != nil {
				return
			}
		}
	}()
	return count.Load
}

// AwaitMore waits until a count, such as a metronome's, has grown by 25.
func AwaitMore(t testing.TB, what string, count func() int64) {
	t.Helper()
	before := count()
	Eventually(t, what, func() bool { return count() > before+25 })
}

// Stream returns the receiving end of a TCP connection that this node keeps full with a repeated chunk.
func (d *Daemon) Stream(t testing.TB, to *Daemon, chunk []byte) (receiving net.Conn) {
	sending, receiving := d.Connect(t, to)
	go keepWriting(sending, chunk)
	return receiving
}

// StreamUnder is Stream under a congestion control of this name.
func (d *Daemon) StreamUnder(t testing.TB, congestion string, to *Daemon, chunk []byte) (receiving net.Conn) {
	sending, receiving := d.Connect(t, to)
	raw, err := sending.(*net.TCPConn).SyscallConn()
	Check(t, err)
	Check(t, raw.Control(func(fd uintptr) {
		err = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, congestion)
	}))
	Check(t, err)
	go keepWriting(sending, chunk)
	return receiving
}

func keepWriting(conn net.Conn, chunk []byte) {
	for {
		if _, err := conn.Write(chunk); err != nil {
			return
		}
	}
}

// Connect returns both ends of a TCP connection over the tailnet.
func (d *Daemon) Connect(t testing.TB, to *Daemon) (near, far net.Conn) {
	t.Helper()
	address := netip.AddrPortFrom(to.IP, FreePort())
	listener, err := to.Host.Listen(address)
	Check(t, err)
	defer listener.Close()
	near, err = d.Host.Dial(address)
	Check(t, err)
	far, err = listener.Accept()
	Check(t, err)
	t.Cleanup(func() { near.Close(); far.Close() })
	return near, far
}
