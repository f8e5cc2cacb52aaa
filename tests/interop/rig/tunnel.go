package rig

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"tailscale.com/tailcfg"
)

// Tunnel is one end of `relayd tunnel`, with the WireGuard behind it.
type Tunnel struct {
	*WireGuard
	// NodeKey is what `relayd keygen` printed.
	NodeKey string
	// Local is the address that stands for the peer.
	Local netip.AddrPort
	// Log is the tunnel's, once it has started.
	Log *Log

	host    *Host
	keyFile string
}

// NewTunnel makes the keys, and starts only WireGuard.
func NewTunnel(t testing.TB, host *Host) *Tunnel {
	keyFile := filepath.Join(t.TempDir(), "key")
	printed, err := Command(program(), "keygen", keyFile).Output()
	Check(t, err)
	local := netip.AddrPortFrom(Loopback, FreePort())
	return &Tunnel{StartWireGuard(t, host), strings.TrimSpace(string(printed)), local, nil, host, keyFile}
}

// Start runs the tunnel to one peer through a DERP server.
func (tn *Tunnel) Start(server *tailcfg.DERPNode, peer *Tunnel) {
	tn.t.Helper()
	command := tn.host.Command(program(), "tunnel", fmt.Sprintf("https://%s:%d", server.HostName, server.DERPPort),
		"--pin", server.CertName, "--key", tn.keyFile, "--peer", fmt.Sprint(peer.NodeKey, "=", tn.Local),
		"--to", netip.AddrPortFrom(Loopback, tn.Port).String())
	tn.Log = StartProcess(tn.t, command, func() bool { return true }).Log
	tn.Log.Await(tn.t, tn.Local.String())
}
