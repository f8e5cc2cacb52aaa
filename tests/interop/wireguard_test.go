package interop

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"relayd/interop/rig"
)

const (
	forwardClients = "relayd_wireguard_forward_clients"
	forwarderBytes = "relayd_wireguard_forwarded_bytes_total"
	hubBytes       = "relayd_wireguard_hub_forwarded_bytes_total"
	hubSessions    = "relayd_wireguard_hub_sessions"

	// What one step of a transfer carries each way.
	stepBytes = rig.StepChunks * rig.ChunkBytes
)

func relayPort(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(rig.HostV4, port)
}

func awaitAtLeast(t *testing.T, relay *rig.Relay, metric string, least float64) {
	t.Helper()
	rig.Eventually(t, fmt.Sprint(metric, " to reach ", least), func() bool { return relay.Metric(metric) >= least })
}

func advanceAll(transfers []*rig.Transfer, when string) {
	for _, transfer := range transfers {
		transfer.Advance(when)
	}
}

func TestForwarderLeadsTwoPortsToOneServer(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		internet := rig.NewInternet(t)
		home, nat := internet.Attach(), internet.AttachNAT()
		server := rig.StartWireGuard(t, home)
		target := netip.AddrPortFrom(home.Address, server.Port).String()
		flags := rig.Flags{"wireguard-forward": {":443=" + target, ":51820=" + target}}
		relay := rig.StartRelay(t, driver, rig.Options{Host: internet, Flags: flags})

		seen := map[netip.AddrPort]bool{}
		var transfers []*rig.Transfer
		for _, port := range []uint16{443, 443, 51820, 51820} {
			client := rig.StartWireGuard(t, nat.Attach())
			server.Accept(client)
			client.Call(server, relayPort(port))
			transfer := client.Transfer(server)
			transfer.Advance("for a new client")
			transfers, seen[server.Endpoint(client)] = append(transfers, transfer), true
		}
		advanceAll(transfers, "beside the others")
		rig.Equal(t, "addresses that the server sees", len(seen), 4)
		relay.AwaitMetric(4, forwardClients)
		awaitAtLeast(t, relay, forwarderBytes, 4*2*stepBytes)
	})
}

func TestForwarderFollowsItsTargetsNameUnderTraffic(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		internet := rig.NewInternet(t)
		home := internet.Attach()
		internet.Resolve("home.test", home.Address)
		flags := rig.Flags{"wireguard-forward": {":443=home.test:51820"}}
		relay := rig.StartRelay(t, driver, rig.Options{Host: internet, Flags: flags})
		server, client := rig.StartWireGuard(t, home), rig.StartWireGuard(t, internet.Attach())
		server.Accept(client)
		client.Call(server, relayPort(443))
		transfer := client.Transfer(server)
		transfer.Advance("at the first address")

		home.Move()
		internet.Resolve("home.test", home.Address)
		transfer.Advance("at the second address")
		rig.Equal(t, "target", relay.Sessions().ForwardedPorts[0].Address.Addr(), home.Address)
		relay.AwaitMetric(1, forwardClients)
	})
}

// hub has three members. The first two share a NAT, and each has a transfer to the next.
type hub struct {
	relay     *rig.Relay
	nat       *rig.Host
	hosts     []*rig.Host
	members   []*rig.WireGuard
	transfers []*rig.Transfer
}

func startHub(t *testing.T, driver rig.Driver) *hub {
	internet := rig.NewInternet(t)
	h := &hub{nat: internet.AttachNAT()}
	h.hosts = []*rig.Host{h.nat.Attach(), h.nat.Attach(), internet.Attach()}
	flags := rig.Flags{"wireguard-hub": {":51820"}}
	for _, host := range h.hosts {
		member := rig.StartWireGuard(t, host)
		h.members = append(h.members, member)
		flags["wireguard-peer"] = append(flags["wireguard-peer"], member.PublicKey())
	}
	h.relay = rig.StartRelay(t, driver, rig.Options{Host: internet, Flags: flags})
	for _, member := range h.members {
		for _, other := range h.members {
			if other != member {
				member.Call(other, relayPort(51820))
			}
		}
	}
	for i, member := range h.members {
		h.transfers = append(h.transfers, member.Transfer(h.members[(i+1)%len(h.members)]))
	}
	advanceAll(h.transfers, "through the hub")
	return h
}

// address is where the hub has confirmed a member.
func (h *hub) address(member int) netip.AddrPort {
	listed := h.relay.Sessions().HubMembers
	isMember := func(entry rig.HubMember) bool { return entry.PublicKey == h.members[member].PublicKey() }
	return listed[slices.IndexFunc(listed, isMember)].Address
}

func TestHubJoinsMembersBehindOneNATAndRekeys(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		h := startHub(t, driver)
		rig.Equal(t, "the first member's address", h.address(0).Addr(), h.nat.Address)
		rig.Equal(t, "the second member's address", h.address(1).Addr(), h.nat.Address)
		awaitAtLeast(t, h.relay, hubBytes, 3*2*stepBytes)

		before := h.relay.Metric(hubSessions)
		for i, member := range h.members {
			member.Rekey(h.members[(i+1)%len(h.members)])
		}
		advanceAll(h.transfers, "with new keys")
		awaitAtLeast(t, h.relay, hubSessions, before+3)
	})
}

func TestHubFindsAMemberThatRoams(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		h := startHub(t, driver)
		h.hosts[2].Move()
		advanceAll(h.transfers, "after the move")
		rig.Equal(t, "the member's address", h.address(2).Addr(), h.hosts[2].Address)
	})
}
