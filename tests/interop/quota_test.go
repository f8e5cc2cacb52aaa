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
		payload := rig.RandomBytes(10_000)
		rig.Check(t, a.Send(b.Key, payload))
		// The health message can overtake the packet that uses the quota up.
		var packet derp.ReceivedPacket
		var health derp.HealthMessage
		for range 2 {
			switch message := rig.Expect[derp.ReceivedMessage](b).(type) {
			case derp.ReceivedPacket:
				packet = message
			case derp.HealthMessage:
				health = message
			}
		}
		rig.Equal(t, "the packet's source", packet.Source, a.Key)
		rig.Equal(t, "the packet", string(packet.Data), string(payload))
		for _, told := range []derp.HealthMessage{rig.Expect[derp.HealthMessage](a), health} {
			rig.Contains(t, "the health problem", told.Problem, "quota")
		}
		rig.Check(t, a.Send(b.Key, rig.RandomBytes(100)))
		a.Deliver(b, append([]byte(disco.Magic), rig.RandomBytes(100)...))
		a.Sync()
	})
}
