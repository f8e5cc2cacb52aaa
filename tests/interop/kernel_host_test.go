package interop

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"relayd/interop/rig"
)

// change is something that an operator does to a relay's host. In its commands IN and OUT are the interfaces of the
// sender and the receiver, and SPARE is a second link to the receiver.
type change struct {
	name, apply, undo string
	// The kernel path should go on under it.
	staysInKernel bool
}

func chain(family, hook, rule string) string {
	return fmt.Sprintf("nft 'add table %s t; add chain %[1]s t c { %s; }; add rule %[1]s t c %[3]s'\n", family, hook, rule)
}

func onOutput(rule string) string {
	return chain("inet", "type route hook output priority mangle", "meta l4proto udp "+rule)
}

const noRules = "nft flush ruleset"

var changes = []change{
	{"input filter", chain("inet", "type filter hook input priority 0", "iifname IN meta l4proto udp drop"), noRules, false},
	{"device filter", chain("netdev", "type filter hook ingress device IN priority 0", "meta l4proto udp drop"), noRules, false},
	{"filter by the socket's owner", onOutput("meta skuid 0 drop"), noRules, false},
	{"tc takes it away", `tc qdisc replace dev IN clsact
		tc filter add dev IN ingress prio 9 u32 match u32 0 0 action mirred egress redirect dev lo`,
		"tc filter del dev IN ingress prio 9", false},
	{"IPsec required inwards", "ip xfrm policy add src SENDER dst RELAY proto 17 dir in tmpl proto esp", "ip xfrm policy flush", false},
	{"IPsec required outwards", "ip xfrm policy add src ANY dst RECEIVER proto 17 dir out tmpl proto esp", "ip xfrm policy flush", false},
	{"the address goes", "ip address del RELAY dev lo", "ip address add RELAY dev lo", false},
	{"black hole", "ip route add blackhole RECEIVER", "ip route del blackhole RECEIVER", false},
	{"rule by protocol", "ip -FAMILY rule add to RECEIVER ipproto 17 prohibit priority 9", "ip -FAMILY rule del priority 9", false},
	{"source port rewritten", onOutput("udp sport set 4444"), noRules, false},
	{"traffic class", onOutput("IP dscp set cs5"), noRules, true},
	{"hop limit", "ip route add RECEIVER dev OUT hoplimit 9", "ip route del RECEIVER", true},
	{"narrow route", "ip route add RECEIVER dev OUT mtu 1280", "ip route del RECEIVER", true},
	{"another neighbour", "ip neighbour replace RECEIVER dev OUT lladdr 02:00:00:00:00:09", "ip neighbour del RECEIVER dev OUT", true},
	{"route by mark", `ip neighbour replace RECEIVER dev SPARE lladdr 02:00:00:00:00:07
		ip route replace RECEIVER dev SPARE table 7; ip -FAMILY rule add fwmark 7 table 7 priority 7
		` + onOutput("meta mark set 7"), noRules + "; ip -FAMILY rule del priority 7", true},
	{"egress rule by mark and priority", onOutput("meta mark set 5 meta priority set 1:2") +
		chain("netdev", "type filter hook egress device OUT priority 0", "meta mark 5 meta priority 1:2 IP dscp set cs1"), noRules, true},
}

func TestKernelAgreesWithTheHost(t *testing.T) {
	t.Parallel()
	for name, flows := range services {
		for _, v6 := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/v6=", v6), func(t *testing.T) {
				t.Parallel()
				var byShard, byKernel []map[string]int
				var both sync.WaitGroup
				both.Go(func() { t.Run("off", func(t *testing.T) { byShard = playChanges(t, flows, v6, "off") }) })
				both.Go(func() { t.Run("on", func(t *testing.T) { byKernel = playChanges(t, flows, v6, "on") }) })
				if both.Wait(); t.Failed() {
					return
				}
				for place, change := range append([]change{{name: "no change"}}, changes...) {
					rig.Equal(t, change.name+" has an effect", !maps.Equal(byShard[place], byShard[0]), place > 0)
					for _, frame := range slices.Concat(slices.Collect(maps.Keys(byShard[place])), slices.Collect(maps.Keys(byKernel[place]))) {
						rig.Equal(t, change.name+", by the kernel: "+frame, byKernel[place][frame], byShard[place][frame])
					}
				}
			})
		}
	}
}

// playChanges returns what the receiver's links carry of the same seeded traffic: first as the host is, and then from
// two seconds after each change. Half of the changes meet flows that a restart has restored.
func playChanges(t *testing.T, flows service, v6 bool, kernel string) (outcomes []map[string]int) {
	s := newScene(t, v6)
	spare := s.internet.AttachAgain(s.hosts[1])
	sender, words := s.hosts[0].Address, []string{"FAMILY", "4", "ANY", "0.0.0.0/0", "IP ", "ip "}
	if v6 {
		sender, words = s.senderV6, []string{"FAMILY", "6", "ANY", "::/0", "IP ", "ip6 "}
	}
	fill := strings.NewReplacer(append(words, "IN", s.hosts[0].Downlink(), "OUT", s.hosts[1].Downlink(), "SPARE", spare,
		"SENDER", sender.String(), "RECEIVER", s.receiver.String(), "RELAY", s.relay.String())...)
	relay, socket, _, headers := flows(s, rig.Flags{"kernel-forwarding": {kernel}})
	capture := s.hosts[1].Capture()
	small, mixed := []int{100}, []int{100, 1400}
	keepSending := func(sizes []int, goOn func() bool) {
		for goOn() {
			for _, size := range sizes {
				socket.Write(append(slices.Clone(headers[0]), rig.RandomBytes(size)...))
				time.Sleep(20 * time.Millisecond)
			}
		}
	}
	var usual rig.Frame
	for place, change := range append([]change{{staysInKernel: true}}, changes...) {
		if place == len(changes)/2 {
			relay.Restart()
		}
		before, deadline := relay.Metric(kernelPackets), time.Now().Add(rig.Patience)
		keepSending(mixed, func() bool {
			return kernel == "on" && relay.Metric(kernelPackets) < before+2 && time.Now().Before(deadline)
		})
		if time.Now().After(deadline) {
			t.Fatal("not in the kernel before", change.name)
		}

		s.internet.Shell("%s", fill.Replace(change.apply))
		deadline = time.Now().Add(2 * time.Second)
		keepSending(mixed, func() bool { return time.Now().Before(deadline) })
		if frames := capture.Take(); place == 0 {
			usual = frames[len(frames)-1]
		}
		before = relay.Metric(kernelPackets)
		for random, step := rand.New(rand.NewPCG(18, 0)), 0; step < 40; step++ {
			// A port that was unreachable is reported to one later write, which then sends nothing.
			socket.ClearError()
			sendSeeded(socket, headers[:1], random)
			time.Sleep(5 * time.Millisecond)
		}
		outcome := map[string]int{}
		for _, frame := range capture.Take() {
			outcome[frame.Against(usual)]++
		}
		outcomes = append(outcomes, outcome)
		// A lease may have been due just then. Only small ones now: each that is fragmented takes the next to the shard.
		deadline = time.Now().Add(rig.Patience)
		keepSending(small, func() bool {
			return kernel == "on" && change.staysInKernel && relay.Metric(kernelPackets) == before && time.Now().Before(deadline)
		})
		rig.Equal(t, change.name+" stays in the kernel", relay.Metric(kernelPackets) > before, kernel == "on" && change.staysInKernel)
		s.internet.Shell("%s", fill.Replace(change.undo))
		socket.ClearError()
	}
	return outcomes
}

// echoed is a relay that forwards ports to a host that answers each datagram with its own port in front.
type echoed struct {
	relay                    *rig.Relay
	internet, client, target *rig.Host
}

func newEchoed(t *testing.T) *echoed {
	internet := rig.NewInternet(t)
	return &echoed{internet: internet, client: internet.Attach(), target: internet.Attach()}
}

// start takes each forward's own address and its target's.
func (e *echoed) start(t *testing.T, forwards map[string]netip.AddrPort) {
	flags := rig.Flags{}
	for listen, target := range forwards {
		flags["udp-forward"] = append(flags["udp-forward"], fmt.Sprint(listen, "=", target))
		server := e.target.ListenUDP(target)
		go func() {
			for request := make([]byte, 2000); ; {
				size, from, err := server.ReadFromUDPAddrPort(request)
				if err != nil {
					return
				}
				server.WriteToUDPAddrPort(append(fmt.Append(nil, target.Port()), request[:size]...), from)
			}
		}()
	}
	e.relay = rig.StartRelay(t, "auto", rig.Options{Host: e.internet, Flags: flags})
}

// ask expects the answer of the server on a port, from the address that was asked.
func ask(t *testing.T, client *rig.Socket, relay netip.AddrPort, server uint16) {
	t.Helper()
	// Always the same, so that no flow can be told from another by its payload.
	_, err := client.WriteToUDPAddrPort([]byte("ping"), relay)
	rig.Check(t, err)
	answer := make([]byte, 100)
	client.SetReadDeadline(time.Now().Add(rig.Patience))
	size, from, err := client.ReadFromUDPAddrPort(answer)
	rig.Check(t, err)
	rig.Equal(t, "the answer", fmt.Sprint(from, " ", string(answer[:size])), fmt.Sprint(relay, " ", server, "ping"))
}

// untilKernel repeats a step until the kernel has forwarded so many of its datagrams in one go.
func untilKernel(t *testing.T, relay *rig.Relay, datagrams float64, step func()) {
	t.Helper()
	rig.Eventually(t, "the kernel to forward", func() bool {
		before := relay.Metric(kernelPackets)
		step()
		return relay.Metric(kernelPackets) == before+datagrams
	})
}

func TestKernelTellsOnePortOnTwoAddressesApart(t *testing.T) {
	t.Parallel()
	e := newEchoed(t)
	e.internet.Shell("ip address add %v dev lo", rig.SecondHostV4)
	one, two := netip.AddrPortFrom(rig.HostV4, 5000), netip.AddrPortFrom(rig.SecondHostV4, 5000)
	e.start(t, map[string]netip.AddrPort{
		one.String(): netip.AddrPortFrom(e.target.Address, 6001), two.String(): netip.AddrPortFrom(e.target.Address, 6002),
	})
	client := e.client.ListenUDP(netip.AddrPortFrom(e.client.Address, 0))
	untilKernel(t, e.relay, 4, func() { ask(t, client, one, 6001); ask(t, client, two, 6002) })
}

func TestKernelFollowsAFailoverToAnotherSource(t *testing.T) {
	t.Parallel()
	e, far := newEchoed(t), netip.MustParseAddr("198.51.100.1")
	spare := e.internet.AttachAgain(e.target)
	e.target.Shell("ip address add %v dev lo; ip address add 10.9.9.2/24 dev spare", far)
	e.internet.Shell("ip address add 10.9.9.1/24 dev %s; ip route add %v via %v", spare, far, e.target.Address)
	e.start(t, map[string]netip.AddrPort{":5000": netip.AddrPortFrom(far, 6000)})
	client := e.client.ListenUDP(netip.AddrPortFrom(e.client.Address, 0))
	step := func() { ask(t, client, relayPort(5000), 6000) }
	untilKernel(t, e.relay, 2, step)

	e.internet.Shell("ip route replace %v via 10.9.9.2", far)
	e.target.Shell("ip link set uplink down")
	time.Sleep(2 * time.Second)
	untilKernel(t, e.relay, 2, step)
}

// On a bridge that netfilter sees, the program gets a datagram after it was translated.
func TestKernelKeepsToNATOnABridge(t *testing.T) {
	t.Parallel()
	e := newEchoed(t)
	e.internet.Shell(`ip link add br0 up type bridge nf_call_iptables 1; ip link set %[1]s master br0
		ip address flush dev %[1]s; ip address add %[2]v/24 dev br0
		%[3]s`, e.client.Downlink(), e.client.Address.Prev(), chain("ip", "type nat hook prerouting priority dstnat", "udp dport 443 redirect to :5000"))
	e.start(t, map[string]netip.AddrPort{":5000": netip.AddrPortFrom(e.target.Address, 6000)})
	client := e.client.ListenUDP(netip.AddrPortFrom(e.client.Address, 0))
	for end := time.Now().Add(2500 * time.Millisecond); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
		ask(t, client, netip.AddrPortFrom(e.client.Address.Prev(), 443), 6000)
	}
}

// A datagram that the firewall lets in by one interface must not open the way for its twin on another.
func TestKernelLearnsNothingFromATwinThatCameAnotherWay(t *testing.T) {
	t.Parallel()
	w := startWired(t, rig.Options{})
	w.awaitKernel(t)
	forger := w.internet.Attach()
	forger.Shell("ip address add %v dev lo", w.hosts[0].Address)
	w.internet.Shell("%s", chain("inet", "type filter hook input priority 0", "iifname "+forger.Downlink()+" drop"))
	forged, twin := forger.ListenUDP(w.a.Address()), w.a.Frame(0, []byte("the same from both"))
	for end := time.Now().Add(3 * time.Second); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		w.a.Send(twin)
		for _, datagram := range [][]byte{twin, w.a.Frame(0, []byte("forged"))} {
			_, err := forged.WriteToUDPAddrPort(datagram, relayPort(w.relay.PeerRelayPort))
			rig.Check(t, err)
		}
		rig.Equal(t, "only the genuine one arrives", bytes.Equal(w.b.Receive(), twin), true)
	}
}
