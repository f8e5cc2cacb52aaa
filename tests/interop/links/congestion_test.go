package links

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/derp/derphttp"
	"tailscale.com/net/netmon"
	"tailscale.com/types/key"
)

const (
	packetBytes = 1400
	measured    = 5 * time.Second
	// Slow start takes about this many round trips.
	warmUpTrips = 16
)

func BenchmarkCongestion(b *testing.B) {
	lossy, long := path{40 * time.Millisecond, 0.01}, path{300 * time.Millisecond, 0}
	var bbr, cubic float64
	b.Run("40ms-1%-loss/bbr", func(b *testing.B) { bbr = stream(b, lossy, "bbr") })
	b.Run("40ms-1%-loss/cubic", func(b *testing.B) { cubic = stream(b, lossy, "cubic") })
	b.Run("300ms/bbr", func(b *testing.B) { stream(b, long, "bbr") })
	b.Run("300ms/bbr/tcp_wmem-16MiB", func(b *testing.B) {
		// This sysctl belongs to the namespace.
		rig.Check(b, os.WriteFile("/proc/sys/net/ipv4/tcp_wmem", []byte("4096 16384 16777216"), 0))
		stream(b, long, "bbr")
	})
	if bbr > 0 && bbr < 2*cubic {
		b.Errorf("BBR gave %.1f Mbit/s, which is not twice CUBIC's %.1f", bbr, cubic)
	}
}

// stream offers DERP packets at the path's full rate, from beside the relay to a client at the far end.
// It returns the Mbit/s of payload that arrive.
func stream(b *testing.B, p path, congestion string) float64 {
	relay := rig.StartRelay(b, "auto", rig.Options{Flags: rig.Flags{"tls": {"off"}, "tcp-congestion": {congestion}}})
	url := fmt.Sprintf("http://%v:%d/derp", rig.HostV4, relay.DERPPort)
	client, err := derphttp.NewClient(key.NewNode(), url, rig.NewLog(b, "the far client").Logf, netmon.NewStatic())
	rig.Check(b, err)
	client.SetURLDialer(dialer(p.dialFar(b, relay.DERPPort)))
	defer client.Close()
	receiver, sender, payload := rig.Login(b, client), rig.DialURL(b, url), rig.RandomBytes(packetBytes)
	go func() {
		for next := time.Now(); sender.Send(receiver.Key, payload) == nil; time.Sleep(time.Until(next)) {
			next = next.Add(timeOnWire(packetBytes))
		}
	}()

	start, arrived := time.Now().Add(warmUpTrips*p.roundTrip), 0
	for time.Since(start) < measured {
		if !bytes.Equal(rig.Expect[derp.ReceivedPacket](receiver).Data, payload) {
			b.Fatal("a packet was changed on its way")
		}
		if time.Now().After(start) {
			arrived += packetBytes
		}
	}
	rate := float64(arrived) * 8 / 1e6 / time.Since(start).Seconds()
	b.ReportMetric(rate, "Mbit/s")
	b.ReportMetric(0, "ns/op")
	return rate
}
