package interop

import (
	"testing"

	"relayd/interop/rig"
	"tailscale.com/tstest/integration/testcontrol"
)

func TestStockNodesMoveAFileOverDERP(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		tailnet := rig.StartTailnet(t, &testcontrol.Server{DERPMap: relay.DERPMap()})
		a, b := tailnet.JoinPair()
		relay.AwaitMetric(2, derpHomeClients)
		rig.Equal(t, "region of the pong", a.Ping(b).DERPRegionID, relay.Region().RegionID)

		const size = 8 << 20
		a.Download(b, size)
		b.Download(a, size)
		rig.Eventually(t, "the relay to have carried both files", func() bool {
			return relay.Metric(derpSentBytes) >= 2*size
		})
		// Stock clients would hide a broken stream by reconnecting.
		rig.Equal(t, "logins", relay.Metric(derpLogins), 2)
	})
}
