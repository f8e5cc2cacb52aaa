// Package soak holds a relay under load and abuse for minutes. Run it with `cargo xtask soak`.
package soak

import (
	"context"
	"flag"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/net/packet"
	"tailscale.com/types/key"
)

const (
	fewClients, allClients = 1_500, 15_000
	slowLogins, stalled    = 200, 20

	memory, files = "relayd_resident_memory_bytes", "relayd_open_files"
)

var (
	duration = flag.Duration("duration", 10*time.Minute, "how long the load lasts")
	driver   = flag.String("io", "auto", "the relay's driver")
)

func TestMain(m *testing.M) {
	if plan := os.Getenv(checkedVariable); plan != "" {
		runCheckedTraffic(plan)
		return
	}
	rig.Main(m)
}

func BenchmarkSoak(b *testing.B) {
	relay := rig.StartRelay(b, rig.Driver(*driver), rig.Options{Flags: rig.Flags{"log-level": {"warn"}}})
	clients := &crowd{b: b, region: relay.Region(), members: make([]atomic.Pointer[member], allClients)}
	checkGrowth(b, relay, clients)

	ctx, cancel := context.WithTimeout(b.Context(), *duration)
	defer cancel()
	var actors sync.WaitGroup
	repeat := func(count int, interval time.Duration, act func()) {
		for range count {
			actors.Go(func() { every(ctx, interval, func() bool { act(); return true }) })
		}
	}
	left, right := boundPair(b, relay)
	repeat(4, 2*time.Millisecond, clients.sendOne)
	repeat(2, 40*time.Millisecond, func() { clients.replace(rand.N(allClients)) })
	repeat(slowLogins, time.Second, func() { logInSlowly(ctx, relay) })
	repeat(stalled, time.Second, func() { clients.stall(ctx) })
	for _, port := range []uint16{relay.STUNPort, relay.PeerRelayPort} {
		socket := rig.DialUDP(b, netip.AddrPortFrom(rig.HostV4, port))
		repeat(1, time.Millisecond, func() { socket.Write(junk(left.Frame(packet.GeneveProtocolWireGuard, nil))) })
	}

	// One pair on each protocol must lose nothing at all.
	first, second := rig.Dial(b, clients.region), rig.Dial(b, clients.region)
	samples, rounds := map[string][]float64{}, 0
	every(ctx, 10*time.Millisecond, func() bool {
		first.Deliver(second, rig.RandomBytes(1400))
		left.Deliver(right, rig.RandomBytes(1400))
		right.Deliver(left, rig.RandomBytes(1400))
		if rounds++; rounds%500 == 0 {
			for _, name := range []string{memory, files} {
				samples[name] = append(samples[name], relay.Metric(name))
			}
		}
		return true
	})
	actors.Wait()

	for _, name := range []string{memory, files} {
		third := len(samples[name]) / 3
		middle, last := slices.Max(samples[name][third:2*third]), slices.Max(samples[name][2*third:])
		b.Logf("%s: at most %.0f in the middle third, and %.0f in the last", name, middle, last)
		if last > 1.05*middle {
			b.Errorf("%s does not level off: %.0f", name, samples[name])
		}
	}
	first.Close()
	second.Close()
	checkAccounts(b, relay, clients)
}

// checkGrowth logs every client in, and compares what the first tenth cost with what the rest cost.
func checkGrowth(b *testing.B, relay *rig.Relay, clients *crowd) {
	costOfEach := func(from, to int) (bytes float64, cpu, wall time.Duration) {
		bytesBefore, cpuBefore, start, count := relay.Metric(memory), relay.CPUTime(), time.Now(), to-from
		clients.fill(from, to)
		cpu, wall = (relay.CPUTime()-cpuBefore)/time.Duration(count), time.Since(start)/time.Duration(count)
		bytes = (relay.Metric(memory) - bytesBefore) / float64(count)
		b.Logf("clients %d to %d cost %.0f bytes, %v of CPU and %v each", from, to, bytes, cpu, wall)
		return bytes, cpu, wall
	}
	fewBytes, fewCPU, fewWall := costOfEach(0, fewClients)
	bytes, cpu, wall := costOfEach(fewClients, allClients)
	if bytes > 1.25*fewBytes || cpu > fewCPU*3/2 || wall > fewWall*3/2 {
		b.Error("clients cost more the more there are")
	}
	if clients.failedLogins.Load() > 0 {
		b.Fatal("not every client got in; the limit on open files must be over 16,000")
	}
}

func boundPair(b *testing.B, relay *rig.Relay) (left, right *rig.Leg) {
	leftKey, rightKey := key.NewDisco(), key.NewDisco()
	endpoint, address := relay.Allocate(leftKey.Public(), rightKey.Public()), netip.AddrPortFrom(rig.HostV4, relay.PeerRelayPort)
	left, right = rig.NewLeg(b, endpoint, leftKey, address), rig.NewLeg(b, endpoint, rightKey, address)
	left.Bind()
	right.Bind()
	return left, right
}

// checkAccounts closes every client. The relay must then have written or dropped each packet that it read.
func checkAccounts(b *testing.B, relay *rig.Relay, clients *crowd) {
	for place := range clients.members {
		clients.members[place].Load().Close()
	}
	relay.AwaitMetric(0, "relayd_derp_clients")
	const drops, closes = "relayd_dropped_packets_total", "relayd_derp_closed_connections_total"
	received, written := relay.Metric("relayd_derp_received_packets_total"), relay.Metric("relayd_derp_sent_packets_total")
	dropped := relay.Metric(drops, `service="derp"`) - relay.Metric(drops, `reason="control_lane_full"`)
	b.Logf("the crowd sent %d packets and got %d", clients.sent.Load(), clients.intact.Load())
	b.Logf("%.0f logins, %.0f slow ones and %.0f stalled readers closed, %.0f junk datagrams",
		relay.Metric("relayd_derp_logins_total"), relay.Metric(closes, `reason="login_timeout"`),
		relay.Metric(closes, `reason="write_stalled"`),
		relay.Metric(drops, `service="stun"`)+relay.Metric(drops, `service="peer_relay"`))
	rig.Equal(b, "packets written or dropped", written+dropped, received)
	rig.Equal(b, "corrupt or misdelivered packets", clients.wrong.Load(), 0)
	rig.Equal(b, "failed logins", clients.failedLogins.Load(), 0)
	rig.Equal(b, "99.9% of the crowd's packets arrived", clients.intact.Load() >= clients.sent.Load()*999/1000, true)
	rig.Eventually(b, "the descriptors to be closed", func() bool { return relay.Metric(files) < 100 })
}
