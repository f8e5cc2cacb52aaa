package rig

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"
	"tailscale.com/tsnet"
	"tailscale.com/types/key"
)

// A stock client looks for a peer relay on its first packet to a peer, and then no more often than this.
const pathDiscoveryInterval = 30 * time.Second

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
		AuthKey:    n.Control.RequireAuthKey,
		Logf:       log.Logf,
		UserLogf:   log.Logf,
	}
	Check(n.t, server.Start())
	n.t.Cleanup(func() { server.Close() })
	status, err := server.Up(Context(n.t))
	Check(n.t, err)
	return &Node{server, status.TailscaleIPs[0], n.t}
}

// JoinPair starts two nodes and waits until each can reach the other.
func (n *Tailnet) JoinPair() (a, b *Node) {
	n.t.Helper()
	a, b = n.Join("a"), n.Join("b")
	a.AwaitPeer(b)
	b.AwaitPeer(a)
	return a, b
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

// AwaitPeerRelay pings until the pong comes `via peer-relay`, and returns the VNI. The relay must be at
// the given port.
func (n *Node) AwaitPeerRelay(peer *Node, port uint16) (vni uint32) {
	n.t.Helper()
	var path string
	poll(n.t, "a pong via peer-relay", Patience+2*pathDiscoveryInterval, 100*time.Millisecond, func() bool {
		path = n.Ping(peer).PeerRelay
		return path != ""
	})
	_, id, _ := strings.Cut(path, fmt.Sprintf(":%d:vni:", port))
	if _, err := fmt.Sscan(id, &vni); err != nil {
		n.t.Fatalf("the pong came via %s, and not port %d", path, port)
	}
	return vni
}

// MoveTo gives the node another UDP port. To a relay that looks like a new NAT mapping.
func (n *Node) MoveTo(port uint16) {
	n.Sys().MagicSock.Get().SetPreferredPort(port)
}

// Key is the node key.
func (n *Node) Key() key.NodePublic {
	n.t.Helper()
	client, err := n.LocalClient()
	Check(n.t, err)
	status, err := client.StatusWithoutPeers(Context(n.t))
	Check(n.t, err)
	return status.Self.PublicKey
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
