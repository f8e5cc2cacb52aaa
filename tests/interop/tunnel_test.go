package interop

import (
	"fmt"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/tailcfg"
)

// transferThrough starts both tunnels. b's WireGuard has no endpoint, so only --to can lead to it.
func transferThrough(server *tailcfg.DERPNode, a, b *rig.Tunnel, awaitLogins func()) *rig.Transfer {
	a.Start(server, b)
	b.Start(server, a)
	awaitLogins()
	b.Accept(a.WireGuard)
	a.Call(b.WireGuard, a.Local)
	return a.Transfer(b.WireGuard)
}

func TestTunnelOutlastsUDPBeingBlockedAndReturnsToIt(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		internet := rig.NewInternet(t)
		hotel := internet.AttachNAT()
		a, b := rig.NewTunnel(t, hotel.Attach()), rig.NewTunnel(t, internet.AttachNAT().Attach())
		flags := rig.Flags{"allow-keys-file": {rig.WriteFile(t, a.NodeKey+"\n"+b.NodeKey)}, "bridge": {"off"}}
		relay := rig.StartRelay(t, driver, rig.Options{Host: internet, Flags: flags})
		transfer := transferThrough(relay.Region().Nodes[0], a, b, func() { relay.AwaitMetric(2, derpClients) })

		// The idle path carries probes, but less than ten chunks' worth.
		awaitPath := func(when, busy, idle string) {
			t.Helper()
			rig.Eventually(t, "only "+busy+" to grow "+when, func() bool {
				busyBefore, idleBefore := relay.Metric(busy), relay.Metric(idle)
				transfer.Advance(when)
				return relay.Metric(busy)-busyBefore > 1.5*stepBytes && relay.Metric(idle)-idleBefore < 10*rig.ChunkBytes
			})
		}
		awaitPath("at first", forwardedBytes, derpSentBytes)
		unblock := hotel.BlockUDP()
		awaitPath("while UDP is blocked", derpSentBytes, forwardedBytes)
		unblock()
		awaitPath("once UDP is back", forwardedBytes, derpSentBytes)
		rig.Equal(t, "logins", relay.Metric(derpLogins), 2)
	})
}

func TestTunnelOnTLSFollowsItsHostToANewAddress(t *testing.T) {
	t.Parallel()
	internet := rig.NewInternet(t)
	laptop := internet.Attach()
	a, b := rig.NewTunnel(t, laptop), rig.NewTunnel(t, internet.Attach())
	flags := rig.Flags{"allow-keys-file": {rig.WriteFile(t, a.NodeKey+"\n"+b.NodeKey)}, "peer-relay": {"off"}}
	relay := rig.StartRelay(t, "auto", rig.Options{Host: internet, Flags: flags})
	transfer := transferThrough(relay.Region().Nodes[0], a, b, func() { relay.AwaitMetric(2, derpClients) })
	transfer.Advance("at first")
	laptop.Move()
	a.Log.Await(t, "connecting again, because the route to the relay")
	transfer.Advance("after the move")
}

func TestTunnelThroughDerper(t *testing.T) {
	t.Parallel()
	derpMap := rig.StartDerper(t).DERPMap
	server := derpMap.Regions[derpMap.RegionIDs()[0]].Nodes[0]
	// A handshake that comes before a login is lost, and WireGuard sends another.
	transferThrough(server, rig.NewTunnel(t, nil), rig.NewTunnel(t, nil), func() {}).Advance("through derper")
}

// BenchmarkIdleTunnel counts the frames on the link of a host whose tunnel carries only keep-alives.
func BenchmarkIdleTunnel(b *testing.B) {
	const watched, month = 4 * time.Minute, 30 * 24 * time.Hour
	internet := rig.NewInternet(b)
	router := internet.AttachNAT()
	laptop := router.Attach()
	near, far := rig.NewTunnel(b, laptop), rig.NewTunnel(b, internet.AttachNAT().Attach())
	flags := rig.Flags{"allow-keys-file": {rig.WriteFile(b, near.NodeKey+"\n"+far.NodeKey)}}
	relay := rig.StartRelay(b, "auto", rig.Options{Host: internet, Flags: flags})
	near.Start(relay.Region().Nodes[0], far)
	far.Start(relay.Region().Nodes[0], near)
	relay.AwaitMetric(2, derpClients)
	// As PersistentKeepalive = 25 does.
	go func(socket *rig.Socket) {
		for ; b.Context().Err() == nil; time.Sleep(25 * time.Second) {
			socket.Write(append([]byte{4}, make([]byte, 31)...))
		}
	}(laptop.DialUDP(near.Local))
	carried := func() (bytes float64) {
		printed, err := router.Command("awk", "/uplink/ { print $2 + $10 }", "/proc/net/dev").Output()
		rig.Check(b, err)
		fmt.Sscan(string(printed), &bytes)
		return bytes
	}
	time.Sleep(time.Minute)
	before := carried()
	time.Sleep(watched)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric((carried()-before)/1e6*float64(month/watched), "MB/month")
}
