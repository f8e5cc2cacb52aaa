package interop

import (
	"bytes"
	"io"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/tstest/integration/testcontrol"
)

// bridged is a relay as the unit runs it, a server beside it, and a viewer on a link whose shape can change.
type bridged struct {
	relay          *rig.Relay
	server, viewer *rig.Daemon
	link           *rig.Link
}

// It is slow, so that many of these tests can run at once.
var slowLink = rig.Shape{Mbit: 8, RoundTrip: 80 * time.Millisecond}

func startBridged(t *testing.T, shape rig.Shape) bridged {
	internet := rig.NewInternet(t)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{PeerRelayGrants: true})
	relay := tailnet.StartRelay("auto", rig.AsUnit(t, rig.Options{Host: internet}))
	tailnet.AwaitRelay()
	host, link := internet.AttachBy(shape)
	b := bridged{relay, tailnet.JoinDaemon(internet.Attach(), "server"), tailnet.JoinDaemon(host, "viewer"), link}
	b.server.AwaitHome(b.viewer)
	// A ping over DERP would keep the half bridge from starting.
	if !shape.NoUDP {
		b.server.AwaitPath(b.viewer, true)
	}
	return b
}

// transfer keeps a CUBIC stream going, and checks its bytes. The result waits for so many more chunks.
func transfer(t *testing.T, from, to *rig.Daemon) (await func(chunks int)) {
	chunk, arrived := rig.RandomBytes(16<<10), make(chan bool)
	stream := from.StreamUnder(t, "cubic", to, chunk)
	go func() {
		for got := make([]byte, len(chunk)); ; {
			if _, err := io.ReadFull(stream, got); err != nil {
				return
			}
			if !bytes.Equal(got, chunk) {
				t.Error("the stream was changed on its way")
			}
			select {
			case arrived <- true:
			default:
			}
		}
	}()
	return func(chunks int) {
		t.Helper()
		for range chunks {
			select {
			case <-arrived:
			case <-time.After(rig.Patience):
				t.Fatal("the stream has stopped")
			}
		}
	}
}

// It runs alone, since the bridge gains nothing while the CPU is the limit.
func TestALossyDownloadIsBridgedUntilDERPGoes(t *testing.T) {
	b := startBridged(t, slowLink)
	b.viewer.AwaitPath(b.server, true)
	b.link.Reshape(rig.Shape{Mbit: slowLink.Mbit, RoundTrip: slowLink.RoundTrip, Loss: 0.03})
	await := transfer(t, b.server, b.viewer)
	link := b.relay.AwaitLink("viewer", "bridged", "Mbit/s")
	if link.RoundTrip < 80 || link.Loss == 0 {
		t.Errorf("the link is described as %+v", link)
	}
	rig.Contains(t, "relayd status", b.relay.Run("status"), "bridged: ")
	await(20)

	// The connection stays open, and nothing gets through it.
	b.viewer.Host.Shell("nft 'add table ip silent; add chain ip silent in { type filter hook input priority 0; }; add rule ip silent in iifname uplink meta l4proto tcp drop'")
	b.relay.AwaitLink("viewer", "udp", "")
	await(5)
}

func TestALossyUploadGetsAdvice(t *testing.T) {
	t.Parallel()
	b := startBridged(t, slowLink)
	b.viewer.AwaitPath(b.server, true)
	b.link.Reshape(rig.Shape{Mbit: slowLink.Mbit, RoundTrip: slowLink.RoundTrip, Loss: 0.03})
	transfer(t, b.viewer, b.server)
	b.relay.AwaitLink("viewer", "udp", "Use BBR")
}

func TestTheHalfBridgeServesASideWithoutUDP(t *testing.T) {
	t.Parallel()
	b := startBridged(t, rig.Shape{Mbit: slowLink.Mbit, RoundTrip: slowLink.RoundTrip, NoUDP: true})
	await := transfer(t, b.server, b.viewer)
	b.relay.AwaitLink("viewer", "half_bridged", "")
	// Longer than a client trusts a path without a pong.
	for end := time.Now().Add(8 * time.Second); time.Now().Before(end); {
		await(1)
	}
	b.server.AwaitPath(b.viewer, true)
	before := b.relay.Metric("relayd_bridged_bytes_total")
	b.relay.Restart()
	await(200)
	if before < 100_000 || b.relay.Metric("relayd_bridged_bytes_total") == 0 {
		t.Errorf("%v bytes were bridged before the restart, and perhaps none after", before)
	}
}
