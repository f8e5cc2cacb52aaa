package interop

import (
	"maps"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

func TestTheFirstDiscoKeyComesWithTheFirstHome(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		rig.Equal(t, "control has a disco key", m.node.DiscoKey.IsZero(), false)
		first := m.control.State().MapRequests
		for _, request := range first {
			rig.Equal(t, "a disco key without a home", !request.DiscoKey.IsZero(), request.Hostinfo.NetInfo != nil)
		}

		// Headscale takes the disco key from a stream's request too, so a restart must not blank it.
		m.relay.Restart()
		m.relay.AwaitTailnet("the relay to connect", isWell)
		for _, request := range m.control.State().MapRequests[len(first):] {
			rig.Equal(t, "disco key after a restart", request.DiscoKey, m.node.DiscoKey)
		}
	})
}

func TestTheOldRegionStillServesAfterAMove(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		control, derper := rig.StartMockControl(t), rig.StartDerper(t)
		peer, relay := control.AddPeer(), control.NewRelay(driver, authKey, nil)
		own := control.State().DERPMap
		oldHome, newHome := derper.DERPMap.RegionIDs()[0], own.RegionIDs()[0]
		control.Change(func(s *rig.MockState) { s.DERPMap = derper.DERPMap })
		relay.Start()
		node := control.AwaitRelay()
		rig.Equal(t, "the first home", node.HomeDERP, oldHome)

		both := own.Clone()
		maps.Copy(both.Regions, derper.DERPMap.Regions)
		control.Send(&tailcfg.MapResponse{DERPMap: both})
		rig.Eventually(t, "the move", func() bool { return control.AwaitRelay().HomeDERP == newHome })
		for _, region := range both.Regions {
			peer.Connect(region)
			peer.Allocate(node)
		}
		rig.Equal(t, "home", relay.Sessions().Tailnets[0].HomeRegion, newHome)
	})
}

func TestANewDiscoKeyIsServedOnlyWhileControlIsDown(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		m.peer.Connect(m.relay.Region())
		m.peer.Disco = key.NewDisco()
		m.peer.Ask(m.node)
		rig.Contains(t, "the reason", m.relay.AwaitOutcome("denied").Reason, "wrong_disco_key")

		m.control.Stop()
		awaitProblem(m.relay, "cannot follow")
		m.peer.Allocate(m.node)

		m.relay.Restart()
		m.peer.Disco = key.NewDisco()
		m.peer.Connect(m.relay.Region())
		m.peer.Allocate(m.node)
	})
}
