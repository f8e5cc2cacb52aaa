// Package bench measures relays between real tailscaled nodes. Run it with `cargo xtask bench-clients`.
package bench

import (
	"flag"
	"io"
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

// The clients' hosts cannot reach each other, since the relay's host forwards nothing.
func BenchmarkStream(b *testing.B) {
	withDerper := func(b *testing.B, grants bool) (*rig.Host, *rig.Tailnet, *rig.Derper) {
		internet := rig.NewInternet(b)
		derper := rig.StartDerperOn(b, internet)
		tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{DERPMap: derper.DERPMap, PeerRelayGrants: grants})
		tailnet.Start()
		return internet, tailnet, derper
	}
	b.Run("derper", func(b *testing.B) {
		internet, tailnet, derper := withDerper(b, false)
		measure(b, internet, tailnet, derper.Process, false)
	})
	b.Run("relayd-derp", func(b *testing.B) {
		internet := rig.NewInternet(b)
		relay := rig.StartRelay(b, "auto", defaults(internet))
		tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{DERPMap: relay.DERPMap()})
		tailnet.Start()
		measure(b, internet, tailnet, relay.Process, false)
	})
	b.Run("tailscale-peer-relay", func(b *testing.B) {
		internet, tailnet, _ := withDerper(b, true)
		relay := tailnet.JoinDaemon(internet, rig.RelayName)
		address := netip.AddrPortFrom(rig.HostV4, rig.FreePort())
		_, err := relay.Client.EditPrefs(b.Context(), &ipn.MaskedPrefs{
			Prefs:                         ipn.Prefs{RelayServerPort: new(address.Port()), RelayServerStaticEndpoints: []netip.AddrPort{address}},
			RelayServerPortSet:            true,
			RelayServerStaticEndpointsSet: true,
		})
		rig.Check(b, err)
		tailnet.AwaitRelay()
		measure(b, internet, tailnet, relay.Process, true)
	})
	b.Run("relayd-peer-relay", func(b *testing.B) {
		internet := rig.NewInternet(b)
		tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{PeerRelayGrants: true})
		relay := tailnet.StartRelay("auto", defaults(internet))
		tailnet.AwaitRelay()
		measure(b, internet, tailnet, relay.Process, true)
	})
}

// measure reports on one TCP stream between two new nodes.
func measure(b *testing.B, internet *rig.Host, tailnet *rig.Tailnet, relay *rig.Process, viaPeerRelay bool) {
	attach := internet.Attach
	if *roundTrip > 0 {
		attach = func() *rig.Host { return internet.AttachFar(*roundTrip) }
	}
	sender, receiver := tailnet.JoinDaemon(internet.Attach(), "a"), tailnet.JoinDaemon(attach(), "b")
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
