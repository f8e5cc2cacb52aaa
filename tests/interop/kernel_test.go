package interop

import (
	"bytes"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/net/packet"
	"tailscale.com/tstest/integration/testcontrol"
)

const (
	kernelPackets = "relayd_kernel_forwarded_packets_total"
	kernelBytes   = "relayd_kernel_forwarded_bytes_total"
	hubPackets    = "relayd_wireguard_hub_forwarded_packets_total"
)

// wired is a bound endpoint between two hosts, on a relay with default settings.
type wired struct {
	relay    *rig.Relay
	internet *rig.Host
	hosts    [2]*rig.Host
	a, b     *rig.Leg
}

func startWired(t *testing.T, options rig.Options) *wired {
	options.Host = rig.NewInternet(t)
	w := &wired{internet: options.Host, hosts: [2]*rig.Host{options.Host.Attach(), options.Host.Attach()}}
	w.relay = rig.StartRelay(t, "auto", options)
	w.bind()
	return w
}

func (w *wired) bind() {
	address := relayPort(w.relay.PeerRelayPort)
	w.a, w.b = w.relay.BindPair(w.hosts[0].DialUDP(address), w.hosts[1].DialUDP(address))
}

// awaitKernel passes datagrams both ways until the kernel forwards both.
func (w *wired) awaitKernel(t *testing.T) {
	t.Helper()
	untilKernel(t, w.relay, 2, func() {
		w.a.Deliver(w.b, rig.RandomBytes(100))
		w.b.Deliver(w.a, rig.RandomBytes(100))
	})
}

// arrives says whether a datagram from a reaches b within a second.
func (w *wired) arrives() bool {
	w.a.Write(w.a.Frame(packet.GeneveProtocolWireGuard, rig.RandomBytes(100)))
	w.b.SetReadDeadline(time.Now().Add(time.Second))
	_, err := w.b.Read(make([]byte, 200))
	return err == nil
}

func TestKernelCarriesRealClientsBehindNAT(t *testing.T) {
	t.Parallel()
	internet := rig.NewInternet(t)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{PeerRelayGrants: true})
	relay := tailnet.StartRelay("auto", rig.Options{})
	tailnet.AwaitRelay()
	a, b := tailnet.JoinDaemon(internet.AttachNAT().Attach(), "a"), tailnet.JoinDaemon(internet.AttachNAT().Attach(), "b")
	a.AwaitPath(b, true)
	b.AwaitPath(a, true)
	chunk, got := rig.RandomBytes(1<<20), make([]byte, 1<<20)
	stream := a.Stream(t, b, chunk)
	stream.SetDeadline(time.Now().Add(rig.Patience))
	for relay.Metric(kernelBytes) < 4<<20 {
		_, err := io.ReadFull(stream, got)
		rig.Check(t, err)
		rig.Equal(t, "the stream is intact", bytes.Equal(got, chunk), true)
	}
	rig.Contains(t, "the log", relay.Log.String(), "kernel forwarding is")
}

func TestKernelStopsWhenRelaydDoes(t *testing.T) {
	t.Parallel()
	w := startWired(t, rig.Options{})
	w.awaitKernel(t)
	w.relay.Signal(syscall.SIGSTOP)
	rig.Eventually(t, "the lease to end", func() bool { return !w.arrives() })
	w.relay.Signal(syscall.SIGCONT)
	w.b.Receive()
	w.awaitKernel(t)

	w.relay.Kill()
	rig.Eventually(t, "forwarding to end", func() bool { return !w.arrives() })
	w.relay.Start()
	w.bind()
	w.awaitKernel(t)
}

func TestKernelServesTwoRelaysAndFollowsANewBind(t *testing.T) {
	t.Parallel()
	w := startWired(t, rig.Options{})
	second := *w
	second.relay = rig.StartRelay(t, "auto", rig.Options{Host: w.internet})
	second.bind()
	second.awaitKernel(t)
	w.awaitKernel(t)
	second.relay.Stop()

	// On an interface that came after the start.
	old := *w.b
	w.b.Socket = w.internet.Attach().DialUDP(relayPort(w.relay.PeerRelayPort))
	w.b.Bind()
	old.Send(old.Frame(packet.GeneveProtocolWireGuard, []byte("from the old address")))
	w.relay.AwaitMetric(1, droppedPackets, `reason="unbound_source"`)
	w.b.Deliver(w.a, []byte("from the new one"))
	w.awaitKernel(t)
}

// The program keeps neighbouring ports in one word.
func TestKernelKeepsAPortWhileItsNeighboursComeAndGo(t *testing.T) {
	t.Parallel()
	internet, config := rig.NewInternet(t), rig.WriteFile(t, "")
	w := &wired{internet: internet, hosts: [2]*rig.Host{internet.Attach(), internet.Attach()}}
	flags := rig.Flags{"config": {config}, "peer-relay": {":4001"}}
	w.relay = rig.StartRelay(t, "auto", rig.Options{Host: internet, Flags: flags})
	w.relay.PeerRelayPort = 4001
	w.bind()
	forwards := fmt.Sprintf("wireguard-forward = [':4000=%[1]s:51820', ':4002=%[1]s:51820']", w.hosts[0].Address)
	for _, text := range []string{forwards, ""} {
		w.awaitKernel(t)
		rig.Check(t, os.WriteFile(config, []byte(text), 0o600))
		w.relay.Reload()
	}
	w.awaitKernel(t)
}

func TestKernelLeavesWhatTheHostTranslatesToTheShard(t *testing.T) {
	t.Parallel()
	w := startWired(t, rig.Options{})
	w.internet.Shell(`nft 'add table ip nat; add chain ip nat in { type nat hook prerouting priority dstnat; }'
		nft add rule ip nat in udp dport 443 dnat to %v`, relayPort(w.relay.PeerRelayPort))
	w.a, w.b = w.relay.BindPair(w.hosts[0].DialUDP(relayPort(443)), w.hosts[1].DialUDP(relayPort(w.relay.PeerRelayPort)))
	for end := time.Now().Add(2500 * time.Millisecond); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		w.a.Deliver(w.b, rig.RandomBytes(100))
		w.b.Deliver(w.a, rig.RandomBytes(100))
	}
	rig.Equal(t, "forwarded by the kernel", w.relay.Metric(kernelPackets), 0)
}

// flood sends 2 MB/s from a to b for as long as goOn says, and returns the bytes that arrived.
func (w *wired) flood(goOn func() bool) (arrived int) {
	datagram, buffer := w.a.Frame(packet.GeneveProtocolWireGuard, make([]byte, 992)), make([]byte, 1000)
	for goOn() {
		for range 20 {
			w.a.Send(datagram)
		}
		w.b.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		for size, err := w.b.Read(buffer); err == nil; size, err = w.b.Read(buffer) {
			arrived += size
		}
	}
	return arrived
}

func TestKernelKeepsToARateAndAQuota(t *testing.T) {
	t.Parallel()
	w := startWired(t, rig.Options{Flags: rig.Flags{"key-rate": {"100kB"}, "key-burst": {"50kB"}}})
	w.awaitKernel(t)
	start := time.Now()
	arrived := w.flood(func() bool { return time.Since(start) < 4*time.Second })
	// The kernel and the shard can each spend the burst once, which is then paid back.
	if most := 100e3*time.Since(start).Seconds() + 2*50e3; float64(arrived) > most || arrived < 100e3 {
		t.Errorf("%d bytes passed, where the rate allows %.0f", arrived, most)
	}

	w = startWired(t, rig.Options{Flags: rig.Flags{"monthly-quota": {"2MB"}}})
	w.awaitKernel(t)
	w.flood(func() bool { return w.relay.Metric(droppedPackets, `reason="over_quota"`) == 0 })
	rig.Eventually(t, "all that passed to be charged", func() bool {
		return w.relay.Metric("relayd_monthly_usage_bytes") == w.relay.Metric(forwardedBytes)
	})
	rig.Equal(t, "the kernel carried most", w.relay.Metric(kernelBytes) > 1e6, true)
	rig.Equal(t, "a datagram passes beyond the quota", w.arrives(), false)
}

func TestKernelNeedsTwoCapabilitiesAndOnlyToLoad(t *testing.T) {
	t.Parallel()
	w := startWired(t, rig.AsUnit(t, rig.Options{}))
	w.awaitKernel(t)
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", w.relay.ID()))
	rig.Check(t, err)
	rig.Equal(t, "has threads", len(threads) > 3, true)
	for _, thread := range threads {
		if status, err := os.ReadFile(thread); err == nil {
			_, permitted, _ := strings.Cut(string(status), "CapPrm:\t")
			// CAP_NET_BIND_SERVICE is 0x400. Before Linux 6.6 one thread keeps CAP_NET_ADMIN, which is 0x1000.
			rig.Equal(t, "capabilities", strings.Replace(permitted[:16], "1400", "0400", 1), "0000000000000400")
		}
	}
	w.hosts[1] = w.internet.Attach()
	w.bind()
	w.awaitKernel(t)

	w = startWired(t, rig.AsUser(t, "-all", rig.Options{}))
	w.a.Deliver(w.b, []byte("through the shard"))
	w.relay.Log.Await(t, "kernel forwarding is not in use, because relayd lacks CAP_BPF")

	w = startWired(t, rig.Options{Prelude: `exec unshare --map-root-user "$0" "$@"`})
	w.relay.Log.Await(t, "because bpf() is denied although relayd has the capabilities")
	rig.Contains(t, "the doctor", fmt.Sprint(w.relay.Doctor()), "bpf() is denied")
}

func TestKernelCarriesWireGuard(t *testing.T) {
	t.Parallel()
	h := startHub(t, "auto")
	awaitAtLeast(t, h.relay, kernelBytes, stepBytes)

	internet := rig.NewInternet(t)
	home := internet.Attach()
	server, client := rig.StartWireGuard(t, home), rig.StartWireGuard(t, internet.AttachNAT().Attach())
	flags := rig.Flags{"wireguard-forward": {fmt.Sprint(":443=", netip.AddrPortFrom(home.Address, server.Port))}}
	relay := rig.StartRelay(t, "auto", rig.Options{Host: internet, Flags: flags})
	server.Accept(client)
	client.Call(server, relayPort(443))
	client.Transfer(server)
	awaitAtLeast(t, relay, kernelBytes, stepBytes)
}
