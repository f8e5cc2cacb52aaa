package interop

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/device"
	"relayd/interop/rig"
	"tailscale.com/net/packet"
)

// scene is a relay with one client that sends, and two that receive. The second has a small MTU.
type scene struct {
	t        *testing.T
	internet *rig.Host
	hosts    [3]*rig.Host
	// The relay's address and the first receiver's, in the family under test.
	relay, receiver netip.Addr
	senderV6        netip.Addr
}

func newScene(t *testing.T, v6 bool) scene {
	s := scene{t: t, internet: rig.NewInternet(t), relay: rig.HostV4}
	for i := range s.hosts {
		s.hosts[i] = s.internet.Attach()
		// Otherwise nobody would ever check a checksum.
		s.internet.Shell("ethtool -K %s tx off", s.hosts[i].Downlink())
	}
	s.receiver = s.hosts[1].Address
	s.internet.Shell("ip link set %s mtu 1280", s.hosts[2].Downlink())
	if v6 {
		s.hosts[2].EnableV6()
		s.senderV6, s.relay, s.receiver = s.hosts[0].EnableV6(), rig.HostV6, s.hosts[1].EnableV6()
	}
	return s
}

// service sets a relay's flows up. It returns the sender, the receivers, and the headers of the flows' data.
type service func(s scene, flags rig.Flags) (*rig.Relay, *rig.Socket, []*rig.Socket, [][]byte)

var services = map[string]service{"peer-relay": peerRelayFlows, "hub": hubFlows, "forward": forwardFlows}

func (s scene) start(flags rig.Flags) *rig.Relay {
	return rig.StartRelay(s.t, "auto", rig.Options{Host: s.internet, Flags: flags})
}

func (s scene) dial(port uint16) (sockets [3]*rig.Socket) {
	for i, host := range s.hosts {
		sockets[i] = host.DialUDP(netip.AddrPortFrom(s.relay, port))
	}
	return sockets
}

func peerRelayFlows(s scene, flags rig.Flags) (*rig.Relay, *rig.Socket, []*rig.Socket, [][]byte) {
	relay := s.start(flags)
	sockets := s.dial(relay.PeerRelayPort)
	var headers [][]byte
	for _, receiver := range sockets[1:] {
		leg, _ := relay.BindPair(sockets[0], receiver)
		headers = append(headers, leg.Frame(packet.GeneveProtocolWireGuard, nil))
	}
	return relay, sockets[0], sockets[1:], headers
}

// wireGuardMessage has these words at its start, and a good MAC1 for a member if it is a handshake.
func wireGuardMessage(member byte, size int, words ...uint32) []byte {
	message, _ := binary.Append(nil, binary.LittleEndian, words)
	message = append(message, make([]byte, size-len(message))...)
	if words[0] <= device.MessageResponseType {
		var macs device.CookieGenerator
		macs.Init(device.NoisePublicKey(bytes.Repeat([]byte{member}, 32)))
		macs.AddMacs(message)
	}
	return message
}

func hubFlows(s scene, flags rig.Flags) (*rig.Relay, *rig.Socket, []*rig.Socket, [][]byte) {
	flags["wireguard-hub"] = []string{":51820"}
	for member := range byte(3) {
		flags["wireguard-peer"] = append(flags["wireguard-peer"], base64.StdEncoding.EncodeToString(bytes.Repeat([]byte{member + 1}, 32)))
	}
	relay := s.start(flags)
	sockets := s.dial(51820)
	// Each receiver calls first, which tells the hub where to copy a call to.
	for member := range byte(2) {
		sockets[member+1].Send(wireGuardMessage(1, 148, 1, 5+uint32(member)))
	}
	await := func(socket *rig.Socket, datagram []byte) {
		for !bytes.Equal(socket.Receive(), datagram) {
		}
	}
	rig.Eventually(s.t, "both calls", func() bool {
		return relay.Metric(hubPackets)+relay.Metric(droppedPackets, `service="wireguard_hub"`) >= 2
	})
	var headers [][]byte
	for member := range byte(2) {
		own, theirs, receiver := 100+uint32(member), 200+uint32(member), sockets[member+1]
		pass := func(from, to *rig.Socket, datagram []byte) {
			from.Send(datagram)
			await(to, datagram)
		}
		pass(sockets[0], receiver, wireGuardMessage(member+2, 148, 1, own))
		pass(receiver, sockets[0], wireGuardMessage(1, 92, 2, theirs, own))
		pass(sockets[0], receiver, wireGuardMessage(0, 32, 4, theirs))
		headers = append(headers, wireGuardMessage(0, 8, 4, theirs))
	}
	return relay, sockets[0], sockets[1:], headers
}

func forwardFlows(s scene, flags rig.Flags) (*rig.Relay, *rig.Socket, []*rig.Socket, [][]byte) {
	address := netip.AddrPortFrom(s.receiver, 51820)
	target := s.hosts[1].ListenUDP(address)
	flags["wireguard-forward"] = []string{fmt.Sprint(":443=", address)}
	relay := s.start(flags)
	client := s.hosts[0].DialUDP(netip.AddrPortFrom(s.relay, 443))
	client.Send(wireGuardMessage(1, 148, 1, 100))
	_, upstream, err := target.ReadFromUDPAddrPort(make([]byte, 148))
	rig.Check(s.t, err)
	// The first answer opens the flow.
	_, err = target.WriteToUDPAddrPort(wireGuardMessage(0, 32, 4, 100), upstream)
	rig.Check(s.t, err)
	client.Receive()
	return relay, client, []*rig.Socket{target}, [][]byte{wireGuardMessage(0, 8, 4, 200), wireGuardMessage(0, 8, 4, 201)}
}

func TestKernelAndShardForwardAlike(t *testing.T) {
	t.Parallel()
	for name, flows := range services {
		for _, variant := range []struct{ v6, finishedChecksums bool }{{false, false}, {false, true}, {true, false}, {true, true}} {
			t.Run(fmt.Sprintf("%s/%+v", name, variant), func(t *testing.T) {
				t.Parallel()
				s := newScene(t, variant.v6)
				if variant.finishedChecksums {
					s.hosts[0].Shell("ethtool -K uplink tx off")
				}
				byShard, byKernel := s.play(flows, "off"), s.play(flows, "on")
				for _, name := range slices.Concat(slices.Collect(maps.Keys(byShard)), slices.Collect(maps.Keys(byKernel))) {
					rig.Equal(t, name+", by the kernel", byKernel[name], byShard[name])
				}
			})
		}
	}
}

// play sends the seeded datagrams, and returns how often each arrived where, and what the relay counted.
func (s scene) play(flows service, kernel string) map[string]float64 {
	relay, sender, receivers, headers := flows(s, rig.Flags{"kernel-forwarding": {kernel}})
	defer relay.Stop()
	for place, receiver := range receivers {
		rig.Eventually(s.t, "the kernel to have the flow", func() bool {
			before, datagram := relay.Metric(kernelPackets), append(slices.Clone(headers[place]), rig.RandomBytes(40)...)
			for sender.Send(datagram); !bytes.Equal(receiver.Receive(), datagram); {
			}
			return kernel == "off" || relay.Metric(kernelPackets) > before
		})
	}
	counts := func() (passed, all float64, bytes float64) {
		passed = relay.Metric(forwardedPackets) + relay.Metric(hubPackets) + relay.Metric("relayd_wireguard_forwarded_packets_total")
		bytes = relay.Metric(forwardedBytes) + relay.Metric(hubBytes) + relay.Metric(forwarderBytes)
		return passed, passed + relay.Metric(droppedPackets), bytes
	}
	var mu sync.Mutex
	outcome, arrived := map[string]float64{}, 0.0
	for place, receiver := range receivers {
		defer receiver.Close()
		receiver.SetReadDeadline(time.Time{})
		go func() {
			for buffer := make([]byte, 1<<16); ; {
				size, err := receiver.Read(buffer)
				if err != nil {
					return
				}
				// A VNI may differ between two relays, so a header counts by its place.
				header := slices.IndexFunc(headers, func(header []byte) bool { return bytes.HasPrefix(buffer[:size], header) })
				mu.Lock()
				if size != 148 {
					outcome[fmt.Sprintf("receiver %d, header %d, %d bytes, %.12x", place, header, size, buffer[min(8, size):size])]++
					arrived++
				}
				mu.Unlock()
			}
		}()
	}
	// Shards publish their counts after the packets have gone.
	time.Sleep(200 * time.Millisecond)
	passedBefore, allBefore, bytesBefore := counts()
	kernelBefore := relay.Metric(kernelPackets)

	random, sent := rand.New(rand.NewPCG(12, 0)), 0.0
	for step := range 200 {
		sent += sendSeeded(sender, headers, random)
		// Without a pause the shard would never catch up, and would keep the flow.
		time.Sleep(2 * time.Millisecond)
		if step%20 == 19 {
			rig.Eventually(s.t, "every datagram to be counted once, and to arrive if it was passed on", func() bool {
				passed, all, _ := counts()
				mu.Lock()
				defer mu.Unlock()
				return all-allBefore == sent && passed-passedBefore == arrived
			})
		}
	}
	_, _, bytes := counts()
	if inKernel := relay.Metric(kernelPackets) - kernelBefore; (inKernel > sent/10) != (kernel == "on") {
		s.t.Errorf("with kernel-forwarding %s, the kernel forwarded %v of %v", kernel, inKernel, sent)
	}
	outcome["bytes"] = bytes - bytesBefore
	return outcome
}

// sendSeeded sends one datagram or one train, and returns how many datagrams that was.
func sendSeeded(socket *rig.Socket, headers [][]byte, random *rand.Rand) float64 {
	size := []int{3, 8, 31, 32, 33, 700, 1232, 1233, 1253, 1400, 3000}[random.IntN(11)]
	count, isMixed := 1, random.IntN(3) == 0
	if size <= 1400 && size >= 32 && random.IntN(2) == 0 {
		count = 2 + random.IntN(20)
	}
	var train []byte
	header := headers[random.IntN(len(headers))]
	for range count {
		if isMixed {
			header = slices.Clone(headers[random.IntN(len(headers))])
			// Now and then an unknown VNI or index, or what is not data.
			if fault := random.IntN(12); fault < 2 {
				header[[]int{5, 1}[fault]] ^= 0x80
			}
		}
		datagram := slices.Clone(header)
		for len(datagram) < size {
			datagram = binary.LittleEndian.AppendUint64(datagram, random.Uint64())
		}
		train = append(train, datagram[:size]...)
	}
	if count == 1 {
		socket.Write(train)
		return 1
	}
	// The last datagram of a train may be shorter.
	socket.SendTrain(train[:len(train)-random.IntN(size-31)], size)
	return float64(count)
}
