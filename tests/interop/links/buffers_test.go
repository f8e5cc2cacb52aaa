package links

import (
	"bytes"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"relayd/interop/rig"
	"tailscale.com/net/packet"
	"tailscale.com/types/key"
)

const (
	bursts         = 40
	trainsPerBurst = 64
	trainDatagrams = 32
	burstPause     = 100 * time.Millisecond
)

func BenchmarkUDPBuffers(b *testing.B) {
	// The kernel doubles a request, so these give what it calls 212992 and 425984.
	b.Run("kernel-default", func(b *testing.B) { burst(b, "104KiB") })
	b.Run("stock-rmem_max", func(b *testing.B) { burst(b, "208KiB") })
	b.Run("tuned", func(b *testing.B) { burst(b, "8MiB") })
}

// burst sends through the peer relay in GSO trains, as stock clients do, and reports what was not passed on.
func burst(b *testing.B, buffer string) {
	relay := rig.StartRelay(b, "auto", rig.Options{Flags: rig.Flags{"udp-buffer": {buffer}}})
	if strings.Contains(relay.Log.String(), "net.core.rmem_max") {
		b.Fatal("the buffers were not granted; run as root, or do as the log says")
	}
	from, to := key.NewDisco(), key.NewDisco()
	endpoint, address := relay.Allocate(from.Public(), to.Public()), netip.AddrPortFrom(rig.HostV4, relay.PeerRelayPort)
	sender := rig.NewLeg(b, endpoint, from, address)
	sender.Bind()
	rig.NewLeg(b, endpoint, to, address).Bind()

	datagram := sender.Frame(packet.GeneveProtocolWireGuard, rig.RandomBytes(packetBytes))
	raw, err := sender.SyscallConn()
	rig.Check(b, err)
	rig.Check(b, raw.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, len(datagram))
	}))
	rig.Check(b, err)
	train := bytes.Repeat(datagram, trainDatagrams)
	for range bursts {
		for range trainsPerBurst {
			sender.Send(train)
		}
		time.Sleep(burstPause)
	}

	const sent = bursts * trainsPerBurst * trainDatagrams
	lost := sent - relay.Metric("relayd_peer_relay_forwarded_packets_total")
	b.ReportMetric(100*lost/sent, "%lost")
	b.ReportMetric(lost, "datagrams-lost")
	b.ReportMetric(relay.Metric("relayd_dropped_packets_total", `reason="receive_buffer_full"`), "receive_buffer_full")
	b.ReportMetric(0, "ns/op")
}
