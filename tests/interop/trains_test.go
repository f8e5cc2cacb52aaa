package interop

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/net/packet"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
)

var trainTail = []byte{7}

func TestATrainKeepsItsTailOnBothPaths(t *testing.T) {
	t.Parallel()
	for name, flows := range services {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			relay, sender, receivers, headers := flows(newScene(t, false), rig.Flags{})
			datagram := append(slices.Clone(headers[0]), rig.RandomBytes(500)...)
			// The first train goes through the shard, and the last through the kernel.
			untilKernel(t, relay, 9, func() {
				sender.SendTrain(append(bytes.Repeat(datagram, 8), trainTail...), len(datagram))
				for arrived := 0; arrived < 8; {
					if bytes.Equal(receivers[0].Receive(), datagram) {
						arrived++
					}
				}
				rig.Equal(t, "the tail", bytes.Equal(receivers[0].Receive(), trainTail), true)
			})
			sender.Send(trainTail)
			if name != "forward" {
				relay.AwaitMetric(1, droppedPackets, `reason="train_tail"`)
			}
			rig.Equal(t, "malformed", relay.Metric(droppedPackets, `reason="malformed"`), 0)
		})
	}
}

func TestRoutersMayFragmentPlainWireGuardOnBothPaths(t *testing.T) {
	t.Parallel()
	for name, flows := range services {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newScene(t, false)
			relay, sender, receivers, headers := flows(s, rig.Flags{})
			capture := s.hosts[1].Capture()
			untilKernel(t, relay, 1, func() {
				datagram := append(slices.Clone(headers[0]), rig.RandomBytes(1400)...)
				for sender.Send(datagram); !bytes.Equal(receivers[0].Receive(), datagram); {
				}
			})
			for _, frame := range capture.Take() {
				rig.Equal(t, "Don't Fragment", frame.DontFragment, name == "peer-relay")
			}
		})
	}
}

// wholeTrains says whether a train of equal datagrams, and one with a shorter end, each leave the relay as one.
func (w *wired) wholeTrains(capture *rig.Capture) (whole [2]bool) {
	datagram := w.a.Frame(packet.GeneveProtocolWireGuard, rig.RandomBytes(200))
	for place, cut := range []int{0, 1} {
		// Often enough to get past the shard.
		for range 10 {
			w.a.SendTrain(bytes.Repeat(datagram, 4)[:4*len(datagram)-cut], len(datagram))
			for range 4 {
				w.b.Receive()
			}
			time.Sleep(20 * time.Millisecond)
		}
		whole[place] = slices.ContainsFunc(capture.Take(), func(frame rig.Frame) bool { return frame.Bytes > 2*len(datagram) })
	}
	return whole
}

func TestControlAndTheOperatorRestrictTrains(t *testing.T) {
	t.Parallel()
	w := startWired(t, rig.Options{Flags: rig.Flags{"udp-offload": {"off"}}})
	w.awaitKernel(t)
	rig.Equal(t, "trains with udp-offload off", w.wholeTrains(w.hosts[1].Capture()), [2]bool{})

	internet := rig.NewInternet(t)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{})
	w = &wired{internet: internet, hosts: [2]*rig.Host{internet.Attach(), internet.Attach()}}
	w.relay = tailnet.StartRelay("auto", rig.Options{Flags: rig.Flags{"udp-offload": {"on"}}})
	node, capture := tailnet.AwaitRelay(), w.hosts[1].Capture()
	for _, step := range []struct {
		attribute tailcfg.NodeCapability
		words     string
		whole     [2]bool
	}{
		{tailcfg.NodeAttrNeverGSOEqualTail, "GSO only for trains with a shorter last datagram", [2]bool{false, true}},
		{tailcfg.NodeAttrDisableUDPGSO, "no GSO and GRO", [2]bool{}},
		{"another", "GSO and GRO", [2]bool{true, true}},
	} {
		node.CapMap = tailcfg.NodeCapMap{step.attribute: nil}
		tailnet.TellRelay(&tailcfg.MapResponse{Node: node})
		rig.Eventually(t, step.words, func() bool { return bytes.Contains(w.relay.Get("/v1/status"), []byte(`"`+step.words)) })
		w.bind()
		w.awaitKernel(t)
		rig.Equal(t, fmt.Sprint("trains under ", step.attribute), w.wholeTrains(capture), step.whole)
	}
	node.CapMap = tailcfg.NodeCapMap{tailcfg.NodeAttrDisableUDPGRO: nil}
	tailnet.TellRelay(&tailcfg.MapResponse{Node: node})
	rig.Eventually(t, "no GRO", func() bool { return bytes.Contains(w.relay.Get("/v1/status"), []byte("GSO and no GRO")) })
}

// Each second a datagram goes through the shard to renew the lease, and so does the first of a larger size.
func TestKernelKeepsTheOrderAcrossLeases(t *testing.T) {
	t.Parallel()
	e := newEchoed(t)
	address := netip.AddrPortFrom(e.target.Address, 6000)
	target := e.target.ListenUDP(address)
	relay := rig.StartRelay(t, "auto", rig.Options{Host: e.internet, Flags: rig.Flags{"udp-forward": {fmt.Sprint(":5000=", address)}}})
	client := e.client.DialUDP(relayPort(5000))
	client.Send([]byte("hello"))
	_, upstream, err := target.ReadFromUDPAddrPort(make([]byte, 10))
	rig.Check(t, err)
	target.WriteToUDPAddrPort([]byte("hello"), upstream)
	client.Receive()

	var sent, received uint64
	for end := time.Now().Add(4 * time.Second); time.Now().Before(end) || relay.Metric(kernelPackets) == 0; time.Sleep(time.Millisecond) {
		for range 20 {
			client.Send(append(binary.BigEndian.AppendUint64(nil, sent), make([]byte, sent*37%1300)...))
			sent++
		}
		for ; received < sent; received++ {
			rig.Equal(t, "the next datagram", binary.BigEndian.Uint64(target.Receive()), received)
		}
	}
}
