package bench

import (
	"context"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"syscall"
	"testing"

	"relayd/interop/rig"
	_ "tailscale.com/feature/relayserver"
	"tailscale.com/ipn"
	"tailscale.com/tsnet"
	"tailscale.com/util/must"
)

// With this first argument, the test binary is Tailscale's peer relay.
const (
	peerRelayCommand = "tailscale-peer-relay"
	peerRelayReady   = "the peer relay is on"
)

// startPeerRelay runs Tailscale's peer relay in a process of its own, so that its CPU time can be told apart.
func startPeerRelay(b *testing.B, tailnet *rig.Tailnet, port uint16) *rig.Process {
	program, err := os.Executable()
	rig.Check(b, err)
	address := netip.AddrPortFrom(rig.HostV4, port)
	command := rig.Command(program, peerRelayCommand, tailnet.Control.BaseURL(), b.TempDir(), address.String())
	process := rig.StartProcess(b, command, func() bool { return true })
	process.Log.Await(b, peerRelayReady)
	tailnet.AwaitRelay()
	return process
}

// runPeerRelay is a node with the extension and the settings that make tailscaled a peer relay.
func runPeerRelay(args []string) {
	controlURL, state, address := args[0], args[1], netip.MustParseAddrPort(args[2])
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	rig.ConfigureClients()
	node := &tsnet.Server{Hostname: rig.RelayName, Dir: state, ControlURL: controlURL, Logf: log.Printf}
	defer node.Close()
	must.Get(node.Up(ctx))
	must.Get(must.Get(node.LocalClient()).EditPrefs(ctx, &ipn.MaskedPrefs{
		Prefs:                         ipn.Prefs{RelayServerPort: new(address.Port()), RelayServerStaticEndpoints: []netip.AddrPort{address}},
		RelayServerPortSet:            true,
		RelayServerStaticEndpointsSet: true,
	}))
	log.Print(peerRelayReady)
	<-ctx.Done()
}
