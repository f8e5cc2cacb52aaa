package interop

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/net/packet"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

// traffic runs through a relay without end.
type traffic struct {
	relay *rig.Relay
	// delivered only rises.
	delivered func() int64
	// session changes if the clients have had to make a new one.
	session func() string
	// udpBytes is the metric that shows that it goes by UDP.
	udpBytes string
}

var traffics = map[string]func(testing.TB) traffic{
	"tailscaled": tailscaledTraffic, "hub": hubTraffic, "forward": forwardTraffic, "tunnel": tunnelTraffic,
}

func endpointsOf(relay *rig.Relay) string {
	var text strings.Builder
	for _, endpoint := range relay.Sessions().Endpoints {
		fmt.Fprintln(&text, endpoint.VNI, endpoint.Sides[0].Address, endpoint.Sides[1].Address)
	}
	return text.String()
}

// vnisOf leaves out the addresses, since a client binds anew if a busy host makes the restart take seconds.
func vnisOf(relay *rig.Relay) (text string) {
	for _, endpoint := range relay.Sessions().Endpoints {
		text += fmt.Sprintln(endpoint.VNI)
	}
	return text
}

func tailscaledTraffic(t testing.TB) traffic {
	internet := rig.NewInternet(t)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{PeerRelayGrants: true})
	relay := tailnet.StartRelay("auto", rig.AsUnit(t, rig.Options{}))
	tailnet.AwaitRelay()
	a, b := tailnet.JoinDaemon(internet.AttachNAT().Attach(), "a"), tailnet.JoinDaemon(internet.AttachNAT().Attach(), "b")
	a.AwaitPath(b, true)
	b.AwaitPath(a, true)
	address := netip.AddrPortFrom(b.IP, 9)
	receiver, sender := b.Host.ListenUDP(address), a.Host.DialUDP(address)
	var delivered atomic.Int64
	go func() {
		for ; t.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
			sender.Write(make([]byte, 1000))
		}
	}()
	go func() {
		for _, err := receiver.Read(nil); err == nil; _, err = receiver.Read(make([]byte, 1)) {
			delivered.Add(1)
		}
	}()
	return traffic{relay, delivered.Load, func() string { return vnisOf(relay) }, forwardedBytes}
}

func hubPair(t testing.TB) (relay *rig.Relay, nat *rig.Host, a, b *rig.WireGuard) {
	internet := rig.NewInternet(t)
	nat = internet.AttachNAT()
	a, b = rig.StartWireGuard(t, nat.Attach()), rig.StartWireGuard(t, internet.Attach())
	flags := rig.Flags{"wireguard-hub": {":51820"}, "wireguard-peer": {a.PublicKey(), b.PublicKey()}}
	relay = rig.StartRelay(t, "auto", rig.AsUnit(t, rig.Options{Host: internet, Flags: flags}))
	a.Call(b, relayPort(51820))
	rig.Eventually(t, "the first call", func() bool { return relay.Metric(droppedPackets, `reason="member_absent"`) > 0 })
	b.Call(a, relayPort(51820))
	rig.Eventually(t, "a session", func() bool { return relay.Metric(hubSessions) > 0 })
	return relay, nat, a, b
}

func hubTraffic(t testing.TB) traffic {
	relay, _, a, b := hubPair(t)
	return traffic{relay, a.Transfer(b).Done, a.Handshakes, hubBytes}
}

func forwardTraffic(t testing.TB) traffic {
	internet := rig.NewInternet(t)
	home := internet.Attach()
	server, client := rig.StartWireGuard(t, home), rig.StartWireGuard(t, internet.AttachNAT().Attach())
	flags := rig.Flags{"wireguard-forward": {fmt.Sprint(":443=", netip.AddrPortFrom(home.Address, server.Port))}}
	relay := rig.StartRelay(t, "auto", rig.AsUnit(t, rig.Options{Host: internet, Flags: flags}))
	server.Accept(client)
	client.Call(server, relayPort(443))
	session := func() string { return fmt.Sprint(client.Handshakes(), server.Endpoint(client)) }
	return traffic{relay, client.Transfer(server).Done, session, forwarderBytes}
}

func tunnelTraffic(t testing.TB) traffic {
	internet := rig.NewInternet(t)
	a, b := rig.NewTunnel(t, internet.AttachNAT().Attach()), rig.NewTunnel(t, internet.AttachNAT().Attach())
	flags := rig.Flags{"allow-keys-file": {rig.WritePublicFile(t, a.NodeKey+"\n"+b.NodeKey)}}
	relay := rig.StartRelay(t, "auto", rig.AsUnit(t, rig.Options{Host: internet, Flags: flags}))
	transfer := transferThrough(relay.Region().Nodes[0], a, b, func() { relay.AwaitMetric(2, derpClients) })
	return traffic{relay, transfer.Done, func() string { return a.Handshakes() + vnisOf(relay) }, forwardedBytes}
}

// awaitKernel waits until the traffic arrives, and the kernel carries it.
func (tr traffic) awaitKernel(t testing.TB) {
	t.Helper()
	delivered, carried := tr.delivered(), tr.relay.Metric(kernelBytes)
	rig.Eventually(t, "traffic in the kernel", func() bool {
		return tr.delivered() > delivered+100 && tr.relay.Metric(kernelBytes) > carried+100_000 && tr.relay.Metric(tr.udpBytes) > 0
	})
}

var interruptions = []struct {
	name  string
	cause func(*rig.Relay)
}{
	{"restart", (*rig.Relay).Restart},
	{"kill", func(relay *rig.Relay) { relay.Kill(); relay.Start() }},
	{"reload", func(relay *rig.Relay) { relay.Reload() }},
}

// A crash may lose what changed within this time.
const saveTime = 2 * time.Second

func TestSessionsOutliveTheProcess(t *testing.T) {
	t.Parallel()
	for name, start := range traffics {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			traffic := start(t)
			traffic.awaitKernel(t)
			for _, interruption := range interruptions {
				time.Sleep(saveTime)
				before := traffic.session()
				interruption.cause(traffic.relay)
				traffic.awaitKernel(t)
				rig.Equal(t, "the session after a "+interruption.name, traffic.session(), before)
			}
		})
	}
}

// roam gives an idle member's NAT another port, and returns how long after its next keep-alive it is reached.
func roam(t testing.TB) time.Duration {
	relay, nat, a, b := hubPair(t)
	// Until both have been heard, and the hub no longer takes either for a recent caller.
	time.Sleep(31 * time.Second)
	nat.Remap()
	rig.Eventually(t, "a keep-alive from the new port", func() bool {
		return relay.Metric(droppedPackets, `reason="unknown_index"`) > 0
	})
	start, transfer := time.Now(), b.Transfer(a)
	rig.Eventually(t, "the member to be reached", func() bool { return transfer.Done() > 0 })
	return time.Since(start)
}

func TestHubFindsAnIdleMemberThatRoams(t *testing.T) {
	t.Parallel()
	roam(t)
}

func TestAReloadAddsAndRemovesATailnet(t *testing.T) {
	t.Parallel()
	first, second := grantingTailnet(t), grantingTailnet(t)
	table := func(name string, tailnet *rig.Tailnet) string {
		const form = "[[tailnet]]\nname = %q\ncontrol-url = %q\nauth-key-file = %q\nnode-name = %q\n"
		return fmt.Sprintf(form, name, tailnet.Control.BaseURL(), rig.WriteFile(t, authKey), rig.RelayName)
	}
	home, lab := table("home", first), table("lab", second)
	config := rig.WriteFile(t, home)
	relay := rig.StartRelay(t, "auto", rig.Options{Flags: rig.Flags{"config": {config}}})
	for _, tailnet := range []*rig.Tailnet{first, second} {
		tailnet.Control.DERPMap = relay.DERPMap()
		tailnet.Start()
	}
	staying := joinPair(t, first, relay)
	staying.awaitUDP()
	before := endpointsOf(relay)

	rig.Check(t, os.WriteFile(config, []byte(home+lab), 0o600))
	rig.Contains(t, "the outcome", relay.Reload(), "changed: tailnet\n")
	joinPair(t, second, relay).awaitUDP()
	rig.Check(t, os.WriteFile(config, []byte(home), 0o600))
	relay.Reload()
	rig.Equal(t, "endpoints", endpointsOf(relay), before)
	relay.AwaitMetric(2, "relayd_derp_closed_connections_total", `reason="revoked"`)
	staying.moveFileOverUDP(1 << 20)
}

// BenchmarkInterruptions reports how long traffic stops. Run it with `cargo xtask bench-restarts`.
func BenchmarkInterruptions(b *testing.B) {
	for name, start := range traffics {
		b.Run(name, func(b *testing.B) {
			traffic := start(b)
			traffic.awaitKernel(b)
			time.Sleep(saveTime)
			for _, interruption := range interruptions {
				gap := make(chan time.Duration)
				watch, cancel := context.WithTimeout(b.Context(), 3500*time.Millisecond)
				defer cancel()
				go func() { gap <- longestGapUntil(traffic.delivered, watch.Done()) }()
				began := time.Now()
				interruption.cause(traffic.relay)
				b.ReportMetric(time.Since(began).Seconds()*1e3, interruption.name+"-took-ms")
				b.ReportMetric((<-gap).Seconds()*1e3, interruption.name+"-gap-ms")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
	b.Run("restore", benchmarkRestore)
	b.Run("roam", func(b *testing.B) {
		b.ReportMetric(roam(b).Seconds(), "s-past-keep-alive")
		b.ReportMetric(0, "ns/op")
	})
}

// benchmarkRestore compares a start with 10,000 bound endpoints with one that has none.
func benchmarkRestore(b *testing.B) {
	const count = 10_000
	relay := rig.StartRelay(b, "auto", rig.Options{Flags: rig.Flags{"log-level": {"warn"}}})
	timeStart := func() time.Duration {
		relay.Stop()
		began := time.Now()
		relay.Start()
		return time.Since(began)
	}
	empty := timeStart()
	first, second := rig.DialUDP(b, relayPort(relay.PeerRelayPort)), rig.DialUDP(b, relayPort(relay.PeerRelayPort))
	var from, to *rig.Leg
	for range count {
		keyA, keyB := key.NewDisco(), key.NewDisco()
		allocated := relay.Allocate(keyA.Public(), keyB.Public())
		from, to = rig.NewLegOn(first, allocated, keyA), rig.NewLegOn(second, allocated, keyB)
		from.Send(from.AskToBind())
		to.Send(to.AskToBind())
	}
	full := timeStart()
	rig.Equal(b, "endpoints", relay.Metric(endpoints), count)
	datagram := from.Frame(packet.GeneveProtocolWireGuard, nil)
	from.Send(datagram)
	to.Expect(datagram)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(empty.Seconds()*1e3, "empty-start-ms")
	b.ReportMetric((full-empty).Seconds()*1e3, "more-ms")
}
