package interop

import (
	"net/netip"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/net/netcheck"
	"tailscale.com/net/netmon"
	"tailscale.com/net/stun"
)

func TestSTUNAnswersFromEveryAddress(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		// Enough source ports to reach both shards.
		const sockets = 8
		hosts := []netip.Addr{rig.HostV4, rig.SecondHostV4, rig.HostV6}
		for _, host := range hosts {
			for range sockets {
				socket, sent := rig.DialUDP(t, netip.AddrPortFrom(host, relay.STUNPort)), stun.NewTxID()
				socket.Send([]byte("not STUN"))
				socket.Send(stun.Request(sent))
				answered, mapped, err := stun.ParseResponse(socket.Receive())
				rig.Check(t, err)
				rig.Equal(t, "transaction", answered, sent)
				rig.Equal(t, "mapped address", mapped, socket.Address())
			}
		}
		relay.AwaitMetric(float64(sockets*len(hosts)), stunReplies)
		relay.AwaitMetric(float64(sockets*len(hosts)), droppedPackets, `service="stun"`)
	})
}

// netcheckUntil repeats `tailscale netcheck` until it is satisfied, as its own timeouts are short.
func netcheckUntil(t *testing.T, relay *rig.Relay, options *netcheck.GetReportOpts, satisfied func(*netcheck.Report) bool) {
	t.Helper()
	ctx, derpMap := rig.Context(t), relay.DERPMap()
	client := netcheck.Client{NetMon: netmon.NewStatic(), Logf: rig.NewLog(t, "netcheck").Logf}
	rig.Check(t, client.Standalone(ctx, ""))
	rig.Eventually(t, "netcheck to choose the relay", func() bool {
		report, err := client.GetReport(ctx, derpMap, options)
		return err == nil && report.PreferredDERP == derpMap.RegionIDs()[0] && satisfied(report)
	})
}

func TestNetcheckOverIPv4(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		netcheckUntil(t, rig.StartRelay(t, driver, rig.Options{}), nil, func(report *netcheck.Report) bool {
			return report.UDP && report.GlobalV4.Addr() == rig.HostV4
		})
	})
}

func TestNetcheckOverIPv6(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{Hostname: rig.HostV6.String()})
		netcheckUntil(t, relay, nil, func(report *netcheck.Report) bool {
			return report.UDP && report.GlobalV6.Addr() == rig.HostV6
		})
	})
}

func TestNetcheckOverHTTPS(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{Flags: rig.Flags{"stun": {"off"}}})
		netcheckUntil(t, relay, &netcheck.GetReportOpts{OnlyTCP443: true}, func(report *netcheck.Report) bool {
			return !report.UDP
		})
	})
}
