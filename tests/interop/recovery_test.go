package interop

import (
	"testing"

	"relayd/interop/rig"
	"tailscale.com/tstest/integration/testcontrol"
)

func TestBackOnUDPAfterARestartWithNoAuthKey(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		// With RequireAuthKey, testcontrol would want the key even from a node that it knows.
		tailnet := rig.NewTailnet(t, &testcontrol.Server{PeerRelayGrants: true})
		relay := tailnet.StartRelay(driver, rig.Options{Env: []string{"TS_AUTHKEY=" + authKey}})
		pair := joinPair(t, tailnet, relay)
		pair.awaitUDP()

		relay.Env = nil
		relay.Restart()
		pair.moveFileOverUDP(1 << 20)
		rig.Equal(t, "node key", relay.Sessions().Tailnets[0].NodeKey, tailnet.AwaitRelay().Key)
		rig.Equal(t, "nodes", tailnet.Control.NumNodes(), 3)
	})
}

func TestBackOnUDPAfterAClientsAddressChanges(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		pair, port := startPairOnUDP(t, driver), rig.FreePort()
		pair.a.MoveTo(port)
		pair.moveFileOverUDP(1 << 20)
		pair.relay.AwaitEndpoint("a side at the new port", func(e rig.EndpointSession) bool {
			return e.Sides[0].Address.Port() == port || e.Sides[1].Address.Port() == port
		})
	})
}

func TestControlRestarts(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		pair := startPairOnUDP(t, driver)
		pair.tailnet.Stop()
		pair.relay.AwaitTailnet("the relay to miss control", hasProblem)
		pair.moveFileOverUDP(1 << 20)

		pair.tailnet.Start()
		awaitAdmission(t, pair.relay, pair.tailnet.Join("late"))
		pair.relay.AwaitTailnet("the problem to clear", func(s rig.TailnetStatus) bool { return !hasProblem(s) })
	})
}

func TestControlIsDownAtTheFirstStart(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		tailnet := grantingTailnet(t)
		relay := tailnet.NewRelay(driver, rig.Options{})
		tailnet.Control.DERPMap = relay.DERPMap()
		relay.Start()
		relay.AwaitTailnet("the relay to miss control", hasProblem)

		tailnet.Start()
		joinPair(t, tailnet, relay).awaitUDP()
	})
}

func TestTheLastNetmapServesWhileControlIsDown(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		pair := startPairOnUDP(t, driver)
		pair.tailnet.Stop()
		pair.relay.Restart()

		awaitAdmission(t, pair.relay, pair.a)
		awaitAdmission(t, pair.relay, pair.b)
		refusal(t, pair.relay)
		pair.moveFileOverUDP(1 << 20)
	})
}

func hasProblem(status rig.TailnetStatus) bool {
	return status.Problem != ""
}
