package interop

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"relayd/interop/rig"
	"tailscale.com/net/packet"
	"tailscale.com/types/key"
)

func peerRelayAt(relay *rig.Relay, host netip.Addr) netip.AddrPort {
	return netip.AddrPortFrom(host, relay.PeerRelayPort)
}

// bindPair allocates an endpoint and binds its sides through two of the relay's addresses.
func bindPair(t *testing.T, relay *rig.Relay, hostA, hostB netip.Addr) (a, b *rig.Leg) {
	t.Helper()
	keyA, keyB := key.NewDisco(), key.NewDisco()
	allocated := relay.Allocate(keyA.Public(), keyB.Public())
	a = rig.NewLeg(t, allocated, keyA, peerRelayAt(relay, hostA))
	b = rig.NewLeg(t, allocated, keyB, peerRelayAt(relay, hostB))
	a.Bind()
	b.Bind()
	return a, b
}

func TestAllocation(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		a, b := key.NewDisco().Public(), key.NewDisco().Public()
		first := relay.Allocate(a, b)
		rig.Equal(t, "ClientDisco", first.ClientDisco, key.NewSortedPairOfDiscoPublic(a, b).Get())
		rig.Equal(t, "BindLifetime", first.BindLifetime.Duration, 30*time.Second)
		rig.Equal(t, "SteadyStateLifetime", first.SteadyStateLifetime.Duration, 5*time.Minute)
		if !slices.Contains(first.AddrPorts, peerRelayAt(relay, rig.HostV4)) {
			t.Errorf("the hostname is not among %v", first.AddrPorts)
		}

		// Both peers ask, each with its own key first.
		again := relay.Allocate(b, a)
		rig.Equal(t, "VNI", again.VNI, first.VNI)
		rig.Equal(t, "LamportID", again.LamportID, first.LamportID)

		other := relay.Allocate(a, key.NewDisco().Public())
		if other.VNI == first.VNI || other.LamportID <= first.LamportID {
			t.Errorf("%+v does not follow %+v", other, first)
		}

		// A client that sees a key again skips the handshake, so only an endpoint that carries on keeps its own.
		relay.Restart()
		rig.Equal(t, "ServerDisco of the endpoint that carries on", relay.Allocate(a, b).ServerDisco, first.ServerDisco)
		if relay.Allocate(b, key.NewDisco().Public()).ServerDisco == first.ServerDisco {
			t.Error("a new endpoint has the ServerDisco of an earlier process")
		}
	})
}

func TestAdvertisedAddresses(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		want := []netip.AddrPort{netip.AddrPortFrom(rig.SecondHostV4, 443), netip.AddrPortFrom(rig.HostV6, 7777)}
		relay := rig.StartRelay(t, driver, rig.Options{Flags: rig.Flags{"advertise": {want[0].String(), want[1].String()}}})
		if got := relay.Allocate(key.NewDisco().Public(), key.NewDisco().Public()).AddrPorts; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestPeerRelayBetweenEveryPairOfAddresses(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		hosts, packets := []netip.Addr{rig.HostV4, rig.SecondHostV4, rig.HostV6}, 0
		for _, hostA := range hosts {
			for _, hostB := range hosts {
				a, b := bindPair(t, relay, hostA, hostB)
				for _, size := range []int{1, 32, 1400, 8900} {
					a.Deliver(b, rig.RandomBytes(size))
					b.Deliver(a, rig.RandomBytes(size))
					packets += 2
				}
				// Peers test the path with disco messages that the relay cannot open.
				ping := a.Frame(packet.GeneveProtocolDisco, rig.RandomBytes(124))
				a.Send(ping)
				b.Expect(ping)
				packets++
			}
		}
		relay.AwaitMetric(float64(packets), forwardedPackets)
	})
}

func TestOnlyAHandshakeMovesABinding(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		a, b := bindPair(t, relay, rig.HostV4, rig.HostV4)
		drops := 0.0
		sendInVain := func(from *rig.Leg) {
			t.Helper()
			from.Send(from.Frame(packet.GeneveProtocolWireGuard, []byte("from an unbound address")))
			drops++
			relay.AwaitMetric(drops, droppedPackets, `service="peer_relay"`)
		}
		for _, host := range []netip.Addr{rig.HostV4, rig.HostV6, rig.SecondHostV4} {
			moved := a.Moved(peerRelayAt(relay, host))
			moved.AskToBind()
			sendInVain(moved)
			b.Deliver(a, []byte("to the old address"))

			moved.Bind()
			sendInVain(a)
			moved.Deliver(b, []byte("from the new address"))
			b.Deliver(moved, []byte("to the new address"))
			a = moved
		}
	})
}

// Linux clients send with UDP_SEGMENT, so the relay gets many datagrams as one.
func TestSegmentedSendsArriveWholeAndInOrder(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		a, b := bindPair(t, rig.StartRelay(t, driver, rig.Options{}), rig.HostV4, rig.HostV6)
		const payloadSize = 1280
		raw, err := a.SyscallConn()
		rig.Check(t, err)
		rig.Check(t, raw.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_UDP, unix.UDP_SEGMENT, packet.GeneveFixedHeaderLength+payloadSize)
		}))
		rig.Check(t, err)
		for count := range 40 {
			var train [][]byte
			for _, size := range append(slices.Repeat([]int{payloadSize}, count), 100) {
				train = append(train, a.Frame(packet.GeneveProtocolWireGuard, rig.RandomBytes(size)))
			}
			a.Send(slices.Concat(train...))
			for _, datagram := range train {
				b.Expect(datagram)
			}
		}
	})
}
