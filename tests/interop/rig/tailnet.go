package rig

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"time"

	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"
	"tailscale.com/tsnet"
	"tailscale.com/tstest/integration/testcontrol"
)

// Tailnet is Tailscale's test control server.
type Tailnet struct {
	Control *testcontrol.Server
	t       testing.TB
}

// StartTailnet serves control, which must have a DERP map.
func StartTailnet(t testing.TB, control *testcontrol.Server) *Tailnet {
	control.Logf = NewLog(t, "the control server").Logf
	control.HTTPTestServer = httptest.NewUnstartedServer(control)
	control.HTTPTestServer.Start()
	t.Cleanup(control.HTTPTestServer.Close)
	return &Tailnet{control, t}
}

// Node is a whole Tailscale client that never takes a direct path.
type Node struct {
	*tsnet.Server
	IP netip.Addr
	t  testing.TB
}

// Join starts a node and waits until it is logged in.
func (n *Tailnet) Join(name string) *Node {
	n.t.Helper()
	log := NewLog(n.t, "node "+name)
	server := &tsnet.Server{
		Hostname:   name,
		Dir:        n.t.TempDir(),
		ControlURL: n.Control.BaseURL(),
		Logf:       log.Logf,
		UserLogf:   log.Logf,
	}
	Check(n.t, server.Start())
	n.t.Cleanup(func() { server.Close() })
	status, err := server.Up(Context(n.t))
	Check(n.t, err)
	return &Node{server, status.TailscaleIPs[0], n.t}
}

// AwaitPeer waits until the node knows the peer's home region, without which it cannot reach it.
func (n *Node) AwaitPeer(peer *Node) {
	n.t.Helper()
	client, err := n.LocalClient()
	Check(n.t, err)
	Eventually(n.t, n.Hostname+" to learn the home of "+peer.Hostname, func() bool {
		status, err := client.Status(Context(n.t))
		Check(n.t, err)
		for _, known := range status.Peer {
			if known.HostName == peer.Hostname && known.Relay != "" {
				return true
			}
		}
		return false
	})
}

// Ping is `tailscale ping`, repeated until it is answered. The result tells the path.
func (n *Node) Ping(peer *Node) (result *ipnstate.PingResult) {
	n.t.Helper()
	client, err := n.LocalClient()
	Check(n.t, err)
	Eventually(n.t, "a pong from "+peer.Hostname, func() bool {
		ctx, cancel := context.WithTimeout(n.t.Context(), time.Second)
		defer cancel()
		result, err = client.Ping(ctx, peer.IP, tailcfg.PingDisco)
		return err == nil && result.Err == ""
	})
	return result
}

// Download fetches a file of random bytes from a peer over the tailnet, and compares checksums.
func (n *Node) Download(from *Node, size int) {
	n.t.Helper()
	file, port := RandomBytes(size), fmt.Sprint(FreePort())
	listener, err := from.Listen("tcp", ":"+port)
	Check(n.t, err)
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.Write(file) })}
	go server.Serve(listener)
	defer server.Close()

	client := n.HTTPClient()
	client.Timeout = Patience
	response, err := client.Get("http://" + net.JoinHostPort(from.IP.String(), port))
	Check(n.t, err)
	defer response.Body.Close()
	checksum := sha256.New()
	_, err = io.Copy(checksum, response.Body)
	Check(n.t, err)
	Equal(n.t, "SHA-256 of the download", [sha256.Size]byte(checksum.Sum(nil)), sha256.Sum256(file))
}
