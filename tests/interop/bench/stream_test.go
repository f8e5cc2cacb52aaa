// Package bench measures relays between stock clients. Run it with `cargo xtask bench-clients`.
package bench

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/tstest/integration/testcontrol"
)

const (
	warmUp   = time.Second
	measured = 7 * time.Second
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == peerRelayCommand {
		runPeerRelay(os.Args[2:])
		return
	}
	rig.Main(m)
}

func BenchmarkStream(b *testing.B) {
	// Otherwise clients would pick a family by chance, and rows would differ in more than the relay.
	rig.RemoveHostV6(b)
	b.Run("derper", func(b *testing.B) {
		derper := rig.StartDerper(b)
		measure(b, rig.StartTailnet(b, &testcontrol.Server{DERPMap: derper.DERPMap}), derper.Process, 0)
	})
	b.Run("relayd-derp", func(b *testing.B) {
		relay := rig.StartRelay(b, "auto", defaultShards)
		measure(b, rig.StartTailnet(b, &testcontrol.Server{DERPMap: relay.DERPMap()}), relay.Process, 0)
	})
	b.Run("tailscale-peer-relay", func(b *testing.B) {
		control := &testcontrol.Server{DERPMap: rig.StartDerper(b).DERPMap, PeerRelayGrants: true}
		tailnet, port := rig.StartTailnet(b, control), rig.FreePort()
		measure(b, tailnet, startPeerRelay(b, tailnet, port), port)
	})
	b.Run("relayd-peer-relay", func(b *testing.B) {
		tailnet := rig.NewTailnet(b, &testcontrol.Server{PeerRelayGrants: true})
		relay := tailnet.StartRelay("auto", defaultShards)
		tailnet.AwaitRelay()
		measure(b, tailnet, relay.Process, relay.PeerRelayPort)
	})
}

var defaultShards = rig.Options{Flags: rig.Flags{"shards": nil}}

// measure reports on one TCP stream between two new nodes: via the peer relay at udpPort, or DERP if that is 0.
func measure(b *testing.B, tailnet *rig.Tailnet, relay *rig.Process, udpPort uint16) {
	sender, receiver := tailnet.JoinPair()
	if udpPort != 0 {
		sender.AwaitPeerRelay(receiver, udpPort)
		receiver.AwaitPeerRelay(sender, udpPort)
	}
	stream := openStream(b, sender, receiver)
	defer stream.Close()
	receive(b, stream, warmUp)

	cpuBefore, start := relay.CPUTime(), time.Now()
	bytes := receive(b, stream, measured)
	cpu, elapsed := (relay.CPUTime() - cpuBefore).Seconds(), time.Since(start).Seconds()

	pong := sender.Ping(receiver)
	rig.Equal(b, "direct path", pong.Endpoint, "")
	rig.Equal(b, "via peer-relay", pong.PeerRelay != "", udpPort != 0)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(bytes*8/1e6/elapsed, "Mbit/s")
	b.ReportMetric(100*cpu/elapsed, "relay-CPU-%")
	b.ReportMetric(cpu/(bytes/1e9), "relay-CPU-s/GB")
}

// openStream returns the receiving end of a connection that the sender keeps full.
func openStream(b *testing.B, sender, receiver *rig.Node) net.Conn {
	port := rig.FreePort()
	listener, err := receiver.Listen("tcp", fmt.Sprint(":", port))
	rig.Check(b, err)
	defer listener.Close()
	sending, err := sender.Dial(rig.Context(b), "tcp", netip.AddrPortFrom(receiver.IP, port).String())
	rig.Check(b, err)
	b.Cleanup(func() { sending.Close() })
	go func() {
		for chunk := rig.RandomBytes(128 << 10); ; {
			if _, err := sending.Write(chunk); err != nil {
				return
			}
		}
	}()
	receiving, err := listener.Accept()
	rig.Check(b, err)
	return receiving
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
