//! Each reason for a drop, in words.

use std::cmp::Reverse;

use relayd_wire::status::Drops;

use crate::Stats;

/// Those that have happened, the commonest first.
pub(super) fn describe(stats: &Stats) -> Vec<Drops> {
    let mut rows = Vec::new();
    for row in stats.drops.iter().filter(|row| row.packets > 0) {
        let (meaning, advice) = words(row.reason).unwrap_or_default();
        let [service, reason, meaning, advice] = [row.service, row.reason, meaning, advice].map(String::from);
        rows.push(Drops { service, reason, packets: row.packets, meaning, advice });
    }
    rows.sort_by_key(|row| Reverse(row.packets));
    rows
}

const NOISE: &str = "Nothing: scanners and strangers send these.";
const CHURN: &str = "Nothing, unless it keeps rising: a few follow each arrival or departure.";

/// What it means, and what to do.
fn words(reason: &str) -> Option<(&'static str, &'static str)> {
    Some(match reason {
        "unknown_destination" => (
            "The receiver is not connected here.",
            "Nothing if it is offline. Servers of one region must be meshed.",
        ),
        "receiver_gone" => ("The receiver left before the packet was written.", CHURN),
        "queue_full" | "stale" | "control_lane_full" => (
            "The receiver reads more slowly than it is sent to.",
            "Nothing on the relay: the receiver's link is the limit.",
        ),
        "memory_budget" => ("All queues together had spent their memory.", "Give the relay more memory."),
        "over_rate" => ("The sender was over a rate.", "Raise the rate, if that is not meant."),
        "over_quota" => ("A monthly quota is used up.", "Raise the quota, or wait for the next month."),
        "blocked" => (
            "A machine that is blocked or kicked asked for an endpoint, or sent by way of the mesh.",
            "Nothing, unless the block is a mistake.",
        ),
        "malformed" | "not_binding_request" | "bad_fingerprint" | "unreadable" | "stray_stun" => {
            ("It is not this port's protocol.", NOISE)
        }
        "draining" => {
            ("It is a ping, and the relay is draining.", "Nothing: the client then leaves this path.")
        }
        "train_tail" => {
            ("It is the padding byte with which Tailscale ends a train.", "Nothing: it holds no data.")
        }
        "unauthenticated" | "bad_handshake" | "bad_answer" => ("A bind was forged, replayed or late.", CHURN),
        "unknown_vni" => ("Its endpoint has ended.", "Nothing: the client asks for a new one."),
        "unbound_source" | "unknown_index" => (
            "The sender's address has not been proven, as after its NAT changed it.",
            "Nothing: its next handshake mends it.",
        ),
        "peer_unbound" => {
            ("The other side has not bound.", "If it keeps rising, that side's network blocks UDP.")
        }
        "rate_limited" | "handshake_rate" => (
            "One address sent too many requests.",
            "Check that no gateway hides many clients behind one address.",
        ),
        "receive_buffer_full" | "send_buffer_full" => {
            ("A socket's buffer was full.", "Raise udp-buffer, or add CPU.")
        }
        "send_failed" => {
            ("The kernel refused to send it.", "Check this host's routes and its outgoing firewall.")
        }
        "target_unresolved" => {
            ("The target's name has not resolved.", "Check the name, and this host's DNS.")
        }
        "too_many_unanswered" => {
            ("Too many new clients are waiting for the target.", "Check that the target answers.")
        }
        "too_many_clients" | "hub_full" => {
            ("There was no room for another session.", "Give the relay more memory or open files.")
        }
        "wrong_source" => ("It came to a client's upstream port, but not from the target.", NOISE),
        "bad_mac" => (
            "A handshake was for no member of that group.",
            "If it is your peer's, list the key that it calls.",
        ),
        "member_absent" => ("The member has not been heard from.", "Give it PersistentKeepalive = 25."),
        "no_grant" => (
            "A node without the relay grant asked for an endpoint.",
            "Add the grant to the policy, if it should have one.",
        ),
        "unknown_node" | "wrong_disco_key" => {
            ("The netmap does not list the node or its key.", "Let the relay see the node in the policy.")
        }
        "node_expired" => ("The node's key has expired.", "Log the node in again."),
        "unsigned_peer" => {
            ("The node may use only the peer API.", "Sign it under tailnet lock, if it is yours.")
        }
        "relay_disabled" => {
            ("The policy turns this peer relay off.", "Take disable-relay-server off the relay's node.")
        }
        "not_in_pair" | "not_a_request" => (
            "It was sent to the relay's own key, and asks for no endpoint of the sender's.",
            "Nothing: the relay answers no pings.",
        ),
        "no_endpoint_available" => {
            ("The peer relay is off, is full, or has no address.", "Check peer-relay and advertise.")
        }
        "not_vouched" | "fail_open" => (
            "A key that nobody vouches for asked for an endpoint.",
            "List the key, or set allocate-for-anyone.",
        ),
        "peer_not_connected" => ("An endpoint was asked for with a peer that is not connected.", CHURN),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use relayd_wire::wireguard::key_text;

    use crate::Relay;

    #[test]
    fn every_reason_has_words() {
        let any = ([127, 0, 0, 1], 0).into();
        let builder = Relay::builder().derp(any).stun(any).peer_relay(any).udp_forward(any, "127.0.0.1:9");
        let relay =
            builder.wireguard_hub(any).wireguard_peer("a", key_text(&[9; 32])).shards(1).start().unwrap();
        for row in relay.stats().drops {
            assert!(super::words(row.reason).is_some(), "{row:?}");
        }
    }
}
