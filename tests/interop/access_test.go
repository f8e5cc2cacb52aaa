package interop

import (
	"fmt"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

// ungrantedTailnet makes its nodes ask the relay for endpoints, but grants them none.
func ungrantedTailnet(t *testing.T) *rig.Tailnet {
	control := &testcontrol.Server{RequireAuthKey: authKey + "-ungranted"}
	control.SetGlobalAppCaps(tailcfg.PeerCapMap{tailcfg.PeerCapabilityRelayTarget: nil})
	return rig.NewTailnet(t, control)
}

func awaitAdmission(t *testing.T, relay *rig.Relay, node *rig.Node) {
	t.Helper()
	nodeKey := node.Key()
	rig.Eventually(t, node.Hostname+" to be admitted", func() bool { return len(relay.Connections(nodeKey)) > 0 })
}

// refusal logs in to DERP with a new key, and returns what the relay says in place of its server info.
func refusal(t *testing.T, relay *rig.Relay) string {
	t.Helper()
	stranger := rig.NewDERPClient(t, relay.Region(), key.NewNode(), nil)
	rig.Check(t, stranger.Connect(rig.Context(t)))
	defer time.AfterFunc(rig.Patience, func() { stranger.Close() }).Stop()
	message, err := stranger.Recv()
	rig.Check(t, err)
	health, refused := message.(derp.HealthMessage)
	if !refused {
		t.Fatalf("want a refusal, got %T", message)
	}
	rig.Equal(t, "connections of the stranger", len(relay.Connections(stranger.SelfPublicKey())), 0)
	return health.Problem
}

func TestDERPAdmitsNodesAndRefusesAStranger(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		tailnet := grantingTailnet(t)
		relay := tailnet.StartRelay(driver, rig.Options{})
		tailnet.AwaitRelay()
		awaitAdmission(t, relay, tailnet.Join("member"))
		rig.Contains(t, "the refusal", refusal(t, relay), "policy")
	})
}

func TestAdmitAnyoneAdmitsAStranger(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		tailnet := grantingTailnet(t)
		relay := tailnet.StartRelay(driver, rig.Options{Env: []string{"RELAYD_ADMIT_ANYONE=true"}})
		tailnet.AwaitRelay()
		rig.Dial(t, relay.Region()).Deliver(rig.Dial(t, relay.Region()), []byte("hello"))
	})
}

func TestNoGrantNoEndpoint(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		tailnet := ungrantedTailnet(t)
		relay := tailnet.StartRelay(driver, rig.Options{})
		pair := joinPair(t, tailnet, relay)
		pair.a.Download(pair.b, 1<<20)

		denial := relay.AwaitOutcome("denied")
		rig.Contains(t, "the reason", denial.Reason, "grant")
		if denial.Requester != pair.a.Key() && denial.Requester != pair.b.Key() {
			t.Errorf("the requester %v is neither node", denial.Requester)
		}
		relay.Log.Await(t, string(tailcfg.PeerCapabilityRelay))
		rig.Equal(t, "endpoints", relay.Metric(endpoints), 0)
		rig.Equal(t, "peer relay of the pong", pair.a.Ping(pair.b).PeerRelay, "")
	})
}

// Only the relay hears of each change, so the nodes keep sending and it must be the one to stop them.
func TestEndpointsEndWithTheRightToThem(t *testing.T) {
	t.Parallel()
	changes := map[string]func(node *tailcfg.Node) *tailcfg.MapResponse{
		"grant revoked": func(*tailcfg.Node) *tailcfg.MapResponse {
			return &tailcfg.MapResponse{PacketFilter: tailcfg.FilterAllowAll}
		},
		"node removed": func(node *tailcfg.Node) *tailcfg.MapResponse {
			return &tailcfg.MapResponse{PeersRemoved: []tailcfg.NodeID{node.ID}}
		},
		"node expired": func(node *tailcfg.Node) *tailcfg.MapResponse {
			node.Expired, node.KeyExpiry = true, time.Unix(1, 0)
			return &tailcfg.MapResponse{PeersChanged: []*tailcfg.Node{node}}
		},
	}
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
				pair := startPairOnUDP(t, driver)
				vni := pair.a.AwaitPeerRelay(pair.b, pair.relay.PeerRelayPort)
				pair.tailnet.TellRelay(change(pair.tailnet.Control.Node(pair.b.Key())))

				rig.Equal(t, "VNI that ended", pair.relay.AwaitOutcome("ended").VNI, vni)
				pair.relay.AwaitMetric(0, endpoints)
			})
		})
	}
}

// Both control servers hand out the same addresses, so a grant that leaked would match.
func TestATenantCannotUseAnothersGrant(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		tailnets := map[string]*rig.Tailnet{"granted": grantingTailnet(t), "ungranted": ungrantedTailnet(t)}
		var config string
		for name, tailnet := range tailnets {
			config += fmt.Sprintf("[[tailnet]]\nname = %q\ncontrol-url = %q\nauth-key-file = %q\nnode-name = %q\n",
				name, tailnet.Control.BaseURL(), rig.WriteFile(t, tailnet.Control.RequireAuthKey), rig.RelayName)
		}
		relay := rig.NewRelay(t, driver, rig.Options{Flags: rig.Flags{"config": {rig.WriteFile(t, config)}}})
		for _, tailnet := range tailnets {
			tailnet.Control.DERPMap = relay.DERPMap()
			tailnet.Start()
		}
		relay.Start()
		granted, ungranted := joinPair(t, tailnets["granted"], relay), joinPair(t, tailnets["ungranted"], relay)

		granted.moveFileOverUDP(1 << 20)
		ungranted.a.Download(ungranted.b, 1<<20)
		rig.Equal(t, "tenant that was denied", relay.AwaitOutcome("denied").Tenant, "ungranted")
		rig.Equal(t, "endpoints", relay.Metric(endpoints), 1)
		rig.Equal(t, "tenant of the endpoint", relay.Sessions().Endpoints[0].Tenant, "granted")
		rig.Equal(t, "tenant of a client", relay.Connections(ungranted.a.Key())[0].Tenant, "ungranted")
	})
}
