// Package interop tests the relayd binary against Tailscale's own code. Run it with `cargo xtask interop`.
package interop

import (
	"testing"

	"relayd/interop/rig"
)

// The metrics that these tests read.
const (
	closedConnections = "relayd_derp_closed_connections_total"
	derpClients       = "relayd_derp_clients"
	derpHomeClients   = "relayd_derp_home_clients"
	derpLogins        = "relayd_derp_logins_total"
	derpSentBytes     = "relayd_derp_sent_bytes_total"
	derpSentPackets   = "relayd_derp_sent_packets_total"
	droppedPackets    = "relayd_dropped_packets_total"
	endpoints         = "relayd_peer_relay_endpoints"
	forwardedBytes    = "relayd_peer_relay_forwarded_bytes_total"
	forwardedPackets  = "relayd_peer_relay_forwarded_packets_total"
	stunReplies       = "relayd_stun_replies_total"
)

func TestMain(m *testing.M) {
	rig.Main(m)
}
