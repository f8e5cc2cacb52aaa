package interop

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/net/stun"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
)

func TestDoctorOnAPrivateRelayOfATailnet(t *testing.T) {
	t.Parallel()
	for granted, tailnet := range map[bool]*rig.Tailnet{true: grantingTailnet(t), false: ungrantedTailnet(t)} {
		relay := tailnet.StartRelay("auto", rig.Options{})
		joinPair(t, tailnet, relay)
		diagnosis := relay.Doctor()
		rig.Equal(t, "ok", diagnosis.OK, granted)
		for _, check := range []string{"admission", "packet", "STUN", "peer relay", "tailnet"} {
			rig.Equal(t, check+" passes", diagnosis.Has(check, "ok", ""), true)
		}
		rig.Equal(t, "the grant to paste is given", diagnosis.Has("grant", "fail", string(tailcfg.PeerCapabilityRelay)), !granted)
	}
}

func TestDoctorOnDerper(t *testing.T) {
	t.Parallel()
	node := rig.StartDerper(t).DERPMap.Regions[7].Nodes[0]
	url := fmt.Sprintf("https://%s:%d", node.HostName, node.DERPPort)
	diagnosis := rig.Doctor(t, nil, url, "--pin", node.CertName, "--stun-port", fmt.Sprint(node.STUNPort))
	rig.Equal(t, "ok", diagnosis.OK && diagnosis.Has("packet", "ok", "") && diagnosis.Has("STUN", "ok", ""), true)
}

func TestDoctorFindsAWrongNameAndBlockedUDP(t *testing.T) {
	t.Parallel()
	internet := rig.NewInternet(t)
	relay := rig.StartRelay(t, "auto", rig.Options{
		Host: internet, Hostname: "relay.test", Env: []string{"RELAYD_ALLOCATE_FOR_ANYONE=true"},
		Flags: rig.Flags{"peer-relay": {fmt.Sprint(rig.HostV4, ":7777")}},
	})
	router := internet.AttachNAT()
	laptop := router.Attach()
	args := []string{fmt.Sprint("https://relay.test:", relay.DERPPort), "--stun-port", fmt.Sprint(relay.STUNPort)}
	rig.Equal(t, "DNS fails", rig.Doctor(t, internet, args...).Has("DNS", "fail", "A and AAAA records"), true)

	laptop.Resolve("relay.test", rig.HostV4)
	rig.Equal(t, "the peer relay works through NAT", rig.Doctor(t, laptop, args...).Has("peer relay", "ok", ""), true)
	router.BlockUDP()
	diagnosis := rig.Doctor(t, laptop, args...)
	rig.Equal(t, "DERP works", diagnosis.Has("packet", "ok", ""), true)
	rig.Equal(t, "UDP fails", diagnosis.Has("STUN", "fail", "firewall") && diagnosis.Has("peer relay", "fail", "UDP"), true)
}

func TestDoctorFindsAGatewayThatHidesClients(t *testing.T) {
	t.Parallel()
	host := rig.NewInternet(t)
	container := host.Attach()
	relay := rig.StartRelay(t, "auto", rig.Options{Host: container, Hostname: container.Address.String()})
	rig.Equal(t, "nothing seen", relay.Doctor().Has("client addresses", "skip", ""), true)

	// As a port mapping's proxy does, these clients come from the container's gateway.
	host.StartBench(fmt.Sprintf("https://%v:%d", container.Address, relay.DERPPort), relay.Region().Nodes[0].CertName)
	relay.AwaitMetric(4, derpLogins)
	rig.Equal(t, "hidden", relay.Doctor().Has("client addresses", "warn", "host's network"), true)
}

func TestDoctorFindsAGatewayThatHidesOnlySTUN(t *testing.T) {
	t.Parallel()
	host := rig.NewInternet(t)
	container := host.Attach()
	relay := rig.StartRelay(t, "auto", rig.Options{Host: container, Hostname: container.Address.String()})
	socket := host.DialUDP(netip.AddrPortFrom(container.Address, relay.STUNPort))
	socket.Send(stun.Request(stun.NewTxID()))
	socket.Receive()
	rig.Equal(t, "hidden", relay.Doctor().Has("client addresses", "warn", "host's network"), true)
}

func TestControlTheHomeRegionAndTheDoctorGoThroughTheProxy(t *testing.T) {
	t.Parallel()
	internet, authority := rig.NewInternet(t), rig.NewAuthority(t)
	proxy, targets := internet.StartProxy()
	home := rig.StartRelay(t, "auto", rig.Options{Host: internet})
	office := internet.Attach()
	office.Shell(`nft 'add table ip wall; add chain ip wall out { type filter hook output priority 0; }
		add rule ip wall out ip daddr %v tcp dport != %s reject'`, rig.HostV4, proxy[strings.LastIndex(proxy, ":")+1:])

	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{DERPMap: home.DERPMap()})
	tailnet.UseTLSAs("control.test", authority)
	tailnet.Start()
	flags := rig.Flags{"control-ca": {authority.RootFile}, "listen": {"off"}, "stun": {"off"}}
	relay := tailnet.NewRelay("auto", rig.Options{Host: office, Env: []string{proxy}, Flags: flags})
	relay.Start()
	relay.Log.Await(t, "reachable in the home region")
	targets.Await(t, "CONNECT control.test:")

	doctor := office.Command(rig.Native(), "doctor", fmt.Sprintf("https://%v:%d", rig.HostV4, home.DERPPort))
	doctor.Env = append(doctor.Env, proxy)
	printed, _ := doctor.CombinedOutput()
	rig.Contains(t, "the doctor", string(printed), "HTTPS_PROXY names")
	rig.Contains(t, "the doctor", string(printed), "1400 bytes between two clients")
}
