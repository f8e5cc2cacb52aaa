package interop

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

// site is a relay in a tailnet, whose nodes are real ones behind hard NATs.
type site struct {
	internet *rig.Host
	tailnet  *rig.Tailnet
	relay    *rig.Relay
	nats     [2]*rig.Host
}

func startSite(t *testing.T, options rig.Options) *site {
	t.Parallel()
	s := &site{internet: rig.NewInternet(t)}
	s.nats = [2]*rig.Host{s.internet.AttachNAT(), s.internet.AttachNAT()}
	s.tailnet = rig.NewTailnetOn(s.internet, &testcontrol.Server{PeerRelayGrants: true, AllOnline: true})
	s.relay = s.tailnet.StartRelay("auto", options)
	s.tailnet.AwaitRelay()
	return s
}

func (s *site) join() (laptop, phone *rig.Daemon) {
	return s.tailnet.JoinDaemon(s.nats[0].Attach(), "laptop"), s.tailnet.JoinDaemon(s.nats[1].Attach(), "phone")
}

func (s *site) doctorFails(t *testing.T, problem rig.Problem) {
	t.Helper()
	diagnosis := s.relay.Doctor()
	rig.Equal(t, "the doctor fails with "+problem.Kind, !diagnosis.OK && diagnosis.Has(problem.Check, "fail", problem.Fix), true)
}

func (s *site) awaitPair(t *testing.T, path string) {
	t.Helper()
	rig.Eventually(t, "the pair on "+path, func() bool {
		pairs := s.relay.Status().Pairs
		return len(pairs) > 0 && pairs[0].Names == [2]string{"laptop", "phone"} && pairs[0].Path == path
	})
}

func TestMachinesGoByNameAndAHealthyRelayRaisesNothing(t *testing.T) {
	s := startSite(t, rig.Options{})
	laptop, phone := s.join()
	laptop.AwaitPath(phone, true)
	laptop.KeepPinging(phone)
	s.awaitPair(t, "peer_relay")
	rig.Eventually(t, "the laptop's usage", func() bool {
		heaviest := s.relay.Status().Machines[0]
		return heaviest.Name == "laptop" && heaviest.User != "" && heaviest.Bytes["peer_relay"] > 20_000
	})
	time.Sleep(50 * time.Second)
	rig.Equal(t, "problems in the log", strings.Contains(s.relay.Log.String(), "problem:"), false)

	outside := rig.Doctor(t, s.nats[0].Attach(), fmt.Sprint("https://", relayPort(s.relay.DERPPort)),
		"--stun-port", fmt.Sprint(s.relay.STUNPort), "--peer-relay-port", fmt.Sprint(s.relay.PeerRelayPort))
	rig.Equal(t, "a stranger sees a hard NAT", outside.Has("NAT", "ok", "is hard"), true)
	rig.Equal(t, "and expects the peer relay", outside.Has("path", "ok", "expect the peer relay"), true)

	var heaviest string
	rig.Eventually(t, "the peer relay's talker", func() bool {
		for _, talker := range s.relay.Status().TopTalkers {
			if talker.Path == "peer_relay" {
				heaviest = talker.Key
			}
		}
		return heaviest != ""
	})
	rig.Contains(t, "the kick", s.relay.Run("kick", "laptop"), "kicked for 10 min: laptop")
	rig.Contains(t, "a kick by the key that the page uses", s.relay.Run("kick", heaviest, "--for", "1s"), "kicked for")
	rig.Equal(t, "endpoints", len(s.relay.Sessions().Endpoints), 0)
	s.relay.Log.Await(t, "blocked this machine")
	s.relay.Run("kick", "laptop", "--for", "0")
	laptop.AwaitPath(phone, true)
}

func TestProblemsOfTheDERPMap(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]struct {
		kind, phrase string
		edit         func(*tailcfg.DERPMap, *tailcfg.DERPNode)
	}{
		"pin":     {"derp_map_disagrees", "sha256-raw:0000", func(_ *tailcfg.DERPMap, n *tailcfg.DERPNode) { n.CertName = "sha256-raw:" + strings.Repeat("0", 64) }},
		"port":    {"derp_map_disagrees", "DERP port 1,", func(_ *tailcfg.DERPMap, n *tailcfg.DERPNode) { n.DERPPort = 1 }},
		"address": {"derp_map_disagrees", "192.0.2.9", func(_ *tailcfg.DERPMap, n *tailcfg.DERPNode) { n.IPv4 = "192.0.2.9" }},
		"taken": {"region_taken", "192.0.2.9", func(_ *tailcfg.DERPMap, n *tailcfg.DERPNode) {
			n.HostName, n.IPv4, n.CertName = "192.0.2.9", "192.0.2.9", ""
		}},
		"missing": {"not_in_derp_map", "no entry", func(m *tailcfg.DERPMap, _ *tailcfg.DERPNode) {
			m.Regions = map[int]*tailcfg.DERPRegion{1: {RegionID: 1, Nodes: []*tailcfg.DERPNode{{Name: "1a", RegionID: 1, HostName: "192.0.2.9"}}}}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := startSite(t, rig.Options{})
			s.tailnet.JoinDaemon(s.nats[0].Attach(), "laptop")
			s.relay.AwaitMetric(2, derpClients)
			wrong := s.relay.DERPMap()
			fault.edit(wrong, wrong.Regions[900].Nodes[0])
			s.tailnet.Publish(wrong)
			s.doctorFails(t, s.relay.AwaitProblem(fault.kind, fault.phrase))
			s.tailnet.Publish(s.relay.DERPMap())
			s.relay.AwaitCleared(fault.kind)
		})
	}
}

func TestProblemsOfClosedPorts(t *testing.T) {
	t.Parallel()
	t.Run("peer relay", func(t *testing.T) {
		s := startSite(t, rig.Options{})
		open := s.internet.ClosePort("udp", s.relay.PeerRelayPort)
		laptop, phone := s.join()
		laptop.AwaitPath(phone, false)
		laptop.KeepPinging(phone)
		s.doctorFails(t, s.relay.AwaitProblem("peer_relay_unreachable", relayPort(s.relay.PeerRelayPort).String(), "does reach STUN"))
		s.awaitPair(t, "derp")
		open()
		s.relay.AwaitCleared("peer_relay_unreachable")
		laptop.AwaitPath(phone, true)
	})
	t.Run("one client", func(t *testing.T) {
		s := startSite(t, rig.Options{})
		unblock := s.nats[1].BlockUDP()
		laptop, phone := s.join()
		laptop.AwaitPath(phone, false)
		laptop.KeepPinging(phone)
		s.relay.AwaitProblem("client_udp_blocked", "phone does not bind")
		rig.Equal(t, "the doctor passes", s.relay.Doctor().OK, true)
		unblock()
		s.relay.AwaitCleared("client_udp_blocked")
	})
	t.Run("DERP", func(t *testing.T) {
		s := startSite(t, rig.Options{})
		open := s.internet.ClosePort("tcp", s.relay.DERPPort)
		s.tailnet.JoinDaemon(s.nats[0].Attach(), "laptop")
		s.doctorFails(t, s.relay.AwaitProblem("no_tcp_arrivals", fmt.Sprint(s.relay.DERPPort)))
		open()
		s.relay.AwaitCleared("no_tcp_arrivals")
	})
	t.Run("STUN", func(t *testing.T) {
		s := startSite(t, rig.Options{})
		open := s.internet.ClosePort("udp", s.relay.STUNPort)
		laptop, phone := s.join()
		laptop.KeepPinging(phone)
		s.relay.AwaitProblem("no_stun_requests", fmt.Sprint(s.relay.STUNPort))
		open()
		s.relay.AwaitCleared("no_stun_requests")
	})
}

func TestProblemsOfThePolicy(t *testing.T) {
	s := startSite(t, rig.Options{})
	s.tailnet.JoinDaemon(s.nats[0].Attach(), "laptop")
	s.relay.AwaitMetric(2, derpClients)
	s.tailnet.Control.PeerRelayGrants = false
	s.tailnet.Publish(s.relay.DERPMap())
	s.doctorFails(t, s.relay.AwaitProblem("no_grant", string(tailcfg.PeerCapabilityRelay)))
	s.tailnet.Control.PeerRelayGrants = true
	s.tailnet.Publish(s.relay.DERPMap())
	s.relay.AwaitCleared("no_grant")

	nodes := s.tailnet.Control.AllNodes()
	laptop := nodes[slices.IndexFunc(nodes, func(node *tailcfg.Node) bool { return node.Name == "laptop" })]
	s.tailnet.TellRelay(&tailcfg.MapResponse{PeersRemoved: []tailcfg.NodeID{laptop.ID}})
	s.relay.AwaitProblem("nodes_hidden", laptop.Key.String())
	s.tailnet.TellRelay(&tailcfg.MapResponse{PeersChanged: []*tailcfg.Node{laptop}})
	s.relay.AwaitCleared("nodes_hidden")
}

func TestProblemsOfTheOptions(t *testing.T) {
	t.Parallel()
	authority, config := rig.NewAuthority(t), rig.WriteFile(t, "")
	certificate := func(name string) string {
		chain, key := authority.Issue(name)
		return fmt.Sprintf("cert = %q\nkey = %q\n", chain, key)
	}
	sound := certificate("relay.test") + "advertise = '192.0.2.1:7777'"
	write := func(text string) { rig.Check(t, os.WriteFile(config, []byte(text), 0o600)) }
	// A reload would refuse this certificate.
	write(certificate("other.test") + "advertise = '192.0.2.1:7777'")
	relay := rig.StartRelay(t, "auto", rig.Options{Hostname: "relay.test", Flags: rig.Flags{"config": {config}, "tls": nil}})
	relay.AwaitProblem("certificate")
	write(sound)
	relay.Reload()
	relay.AwaitCleared("certificate")
	for kind, text := range map[string]string{
		"private_addresses": certificate("relay.test") + "advertise = '10.0.0.1:7777'",
		"reload_refused":    sound + "\nshard = 1",
	} {
		write(text)
		relay.HangUp("SIGHUP")
		relay.AwaitProblem(kind)
		write(sound)
		relay.Reload()
		relay.AwaitCleared(kind)
	}
}

func TestProblemsOfWireGuard(t *testing.T) {
	t.Parallel()
	internet := rig.NewInternet(t)
	home := internet.Attach()
	server, client := rig.StartWireGuard(t, home), rig.StartWireGuard(t, internet.AttachNAT().Attach())
	a, b := rig.StartWireGuard(t, internet.AttachNAT().Attach()), rig.StartWireGuard(t, internet.Attach())
	relay := rig.StartRelay(t, "auto", rig.Options{Host: internet, Flags: rig.Flags{
		"wireguard-forward": {fmt.Sprint(":443=", netip.AddrPortFrom(home.Address, server.Port))},
		"wireguard-hub":     {":51820"}, "wireguard-peer": {a.PublicKey(), "nas=" + b.PublicKey()},
	}})
	client.Call(server, relayPort(443))
	a.Call(b, relayPort(51820))
	transfers := []*rig.Transfer{client.Transfer(server), a.Transfer(b)}
	relay.AwaitProblem("hub_member_silent", "nas")
	// A caller that the target has never answered may be any stranger.
	rig.Eventually(t, "advice", func() bool { return strings.Contains(relay.Run("status"), "If that is your client") })
	relay.AwaitMetric(0, "relayd_problems", `kind="forward_target_silent"`)
	server.Accept(client)
	b.Call(a, relayPort(51820))
	advanceAll(transfers, "once both answer")
	relay.AwaitCleared("hub_member_silent")
	rig.Contains(t, "the usage", relay.Run("usage"), "forward-443")
	home.Shell("nft 'add table inet t; add chain inet t c { type filter hook output priority 0; policy drop; }'")
	relay.AwaitProblem("forward_target_silent", home.Address.String())
}

func TestProblemOfTooFewDescriptors(t *testing.T) {
	t.Parallel()
	relay := rig.StartRelay(t, "epoll", rig.Options{Prelude: "ulimit -n 128"})
	region := relay.Region()
	for relay.Metric("relayd_derp_closed_connections_total", `reason="open_file_limit"`) == 0 {
		client := rig.NewDERPClient(t, region, key.NewNode(), nil)
		if message, _ := client.Recv(); message != (derp.ServerInfoMessage{}) {
			client.Close()
		}
	}
	relay.AwaitProblem("turning_clients_away", "LimitNOFILE")
	relay.AwaitCleared("turning_clients_away")
}
