package interop

import (
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/disco"
)

func TestOverQuotaAStockClientIsToldAndKeepsDisco(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{Flags: rig.Flags{"monthly-quota": {"10kB"}}})
		a, b := rig.Dial(t, relay.Region()), rig.Dial(t, relay.Region())
		a.Deliver(b, rig.RandomBytes(1000))
		// The packet that uses the quota up can arrive after the health message, so it goes to a third client.
		rig.Check(t, a.Send(rig.Dial(t, relay.Region()).Key, rig.RandomBytes(9000)))
		for _, client := range []*rig.DERPClient{a, b} {
			rig.Contains(t, "the health problem", rig.Expect[derp.HealthMessage](client).Problem, "quota")
		}
		rig.Check(t, a.Send(b.Key, rig.RandomBytes(100)))
		a.Deliver(b, append([]byte(disco.Magic), rig.RandomBytes(100)...))
		a.Sync()
	})
}
