// Package bench measures relays between real tailscaled nodes. Run it with `cargo xtask bench-clients` and `bench-links`.
package bench

import (
	"flag"
	"io"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/ipn"
	"tailscale.com/tstest/integration/testcontrol"
)

const warmUp = 1500 * time.Millisecond

var (
	measured   = flag.Duration("for", 5*time.Second, "how long each stream is measured")
	roundTrip  = flag.Duration("round-trip", 0, "the receiver's distance from the relay")
	relayFlags = flag.String("flags", "", "more flags for relayd, as in io=epoll,batch-delay=0")
)

func TestMain(m *testing.M) {
	rig.Main(m)
}

// defaults leaves every choice to relayd.
func defaults(host *rig.Host) rig.Options {
	flags := rig.Flags{"shards": nil}
	for setting := range strings.SplitSeq(*relayFlags, ",") {
		if name, value, ok := strings.Cut(setting, "="); ok {
			flags[name] = []string{value}
		}
	}
	return rig.Options{Host: host, Flags: flags}
}

// network is a relay's host, which forwards nothing, so that the clients' hosts cannot reach each other.
type network struct {
	internet *rig.Host
	tailnet  *rig.Tailnet
	process  *rig.Process
	// relayd is nil for Tailscale's relays.
	relayd       *rig.Relay
	hasPeerRelay bool
}

func startDerper(b *testing.B, grants bool) network {
	internet := rig.NewInternet(b)
	derper := rig.StartDerperOn(b, internet)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{DERPMap: derper.DERPMap, PeerRelayGrants: grants})
	tailnet.Start()
	return network{internet: internet, tailnet: tailnet, process: derper.Process}
}

func derperAlone(b *testing.B) network {
	return startDerper(b, false)
}

func relaydDERP(b *testing.B) network {
	internet := rig.NewInternet(b)
	relay := rig.StartRelay(b, "auto", defaults(internet))
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{DERPMap: relay.DERPMap()})
	tailnet.Start()
	return network{internet, tailnet, relay.Process, relay, false}
}

func tailscalePeerRelay(b *testing.B) network {
	n := startDerper(b, true)
	relay := n.tailnet.JoinDaemon(n.internet, rig.RelayName)
	address := netip.AddrPortFrom(rig.HostV4, rig.FreePort())
	_, err := relay.Client.EditPrefs(b.Context(), &ipn.MaskedPrefs{
		Prefs:                         ipn.Prefs{RelayServerPort: new(address.Port()), RelayServerStaticEndpoints: []netip.AddrPort{address}},
		RelayServerPortSet:            true,
		RelayServerStaticEndpointsSet: true,
	})
	rig.Check(b, err)
	n.tailnet.AwaitRelay()
	return network{n.internet, n.tailnet, relay.Process, nil, true}
}

func relaydPeerRelay(b *testing.B) network {
	return relaydWith(b, nil)
}

func relaydWith(b *testing.B, flags rig.Flags) network {
	internet := rig.NewInternet(b)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{PeerRelayGrants: true})
	options := defaults(internet)
	maps.Copy(options.Flags, flags)
	relay := tailnet.StartRelay("auto", options)
	tailnet.AwaitRelay()
	return network{internet, tailnet, relay.Process, relay, true}
}

func BenchmarkStream(b *testing.B) {
	b.Run("derper", func(b *testing.B) { measure(b, derperAlone(b)) })
	b.Run("relayd-derp", func(b *testing.B) { measure(b, relaydDERP(b)) })
	b.Run("tailscale-peer-relay", func(b *testing.B) { measure(b, tailscalePeerRelay(b)) })
	b.Run("relayd-peer-relay", func(b *testing.B) { measure(b, relaydPeerRelay(b)) })
}

// measure reports on one TCP stream between two new nodes.
func measure(b *testing.B, n network) {
	internet, tailnet, relay, viaPeerRelay := n.internet, n.tailnet, n.process, n.hasPeerRelay
	attach := internet.Attach
	if *roundTrip > 0 {
		attach = func() *rig.Host {
			host, _ := internet.AttachBy(rig.Shape{RoundTrip: *roundTrip})
			return host
		}
	}
	sender, receiver := tailnet.JoinDaemon(internet.Attach().HearsOneAddress(), "a"), tailnet.JoinDaemon(attach().HearsOneAddress(), "b")
	sender.AwaitPath(receiver, viaPeerRelay)
	receiver.AwaitPath(sender, viaPeerRelay)
	stream := sender.Stream(b, receiver, rig.RandomBytes(128<<10))
	receive(b, stream, warmUp)

	delays := make(chan []time.Duration)
	near, far := sender.Connect(b, receiver)
	go io.Copy(far, far)
	go func() { delays <- roundTrips(near) }()
	cpuBefore, machineBefore, start := relay.CPUTime(), machineCPU(b), time.Now()
	gigabytes := receive(b, stream, *measured) / 1e9
	cpu, elapsed := (relay.CPUTime() - cpuBefore).Seconds(), time.Since(start).Seconds()

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(gigabytes*8e3/elapsed, "Mbit/s")
	b.ReportMetric(cpu/gigabytes, "relay-CPU-s/GB")
	b.ReportMetric((machineCPU(b)-machineBefore)/gigabytes, "machine-CPU-s/GB")
	sorted := <-delays
	b.ReportMetric(sorted[len(sorted)/2].Seconds()*1e3, "median-RTT-ms")
	sender.AwaitPath(receiver, viaPeerRelay)
}

// roundTrips times one byte there and back on a connection beside the stream.
func roundTrips(echoed net.Conn) (delays []time.Duration) {
	echoed.SetDeadline(time.Now().Add(rig.Patience))
	for end, message := time.Now().Add(*measured), []byte{0}; time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
		start := time.Now()
		echoed.Write(message)
		echoed.Read(message)
		delays = append(delays, time.Since(start))
	}
	slices.Sort(delays)
	return delays
}

// machineCPU is the busy seconds of all CPUs. It includes what the kernel forwards, and both clients.
func machineCPU(b *testing.B) (seconds float64) {
	stat, err := os.ReadFile("/proc/stat")
	rig.Check(b, err)
	fields := strings.Fields(string(stat))
	// User, nice, system, irq and softirq.
	for _, column := range []int{1, 2, 3, 6, 7} {
		ticks, err := strconv.ParseFloat(fields[column], 64)
		rig.Check(b, err)
		seconds += ticks / 100
	}
	return seconds
}

func receive(b *testing.B, stream net.Conn, duration time.Duration) (bytes float64) {
	rig.Check(b, stream.SetReadDeadline(time.Now().Add(rig.Patience)))
	buffer := make([]byte, 128<<10)
	for end := time.Now().Add(duration); time.Now().Before(end); {
		n, err := io.ReadFull(stream, buffer)
		rig.Check(b, err)
		bytes += float64(n)
	}
	return bytes
}
