//! What this host's own network does to UDP, and so which path to expect.

use std::net::{IpAddr, SocketAddr};

use relayd_wire::stun::{binding_request, padded_request};

use super::report::Report;
use super::udp::{exchange, socket_for};
use relayd_wire::finding::Severity;

const USUAL_PEER_RELAY_PORT: u16 = 7777;

#[derive(Clone, Copy, PartialEq)]
enum Nat {
    None,
    Easy,
    Hard,
    Unknown,
}

/// `stun` is the address that has answered STUN, and `known` the peer relay's, if that is more than a guess.
pub fn check(
    report: &mut Report,
    server: IpAddr,
    stun: Option<SocketAddr>,
    known: Option<SocketAddr>,
    has_derp: bool,
) {
    let peer_relay = known.unwrap_or(SocketAddr::new(server, USUAL_PEER_RELAY_PORT));
    let Some(socket) = report.unless_failed("UDP", socket_for(peer_relay)) else { return };
    // One socket asks both ports, which shows whether the NAT maps it anew for each.
    let by_stun = stun.and_then(|stun| exchange(&socket, stun, binding_request).ok());
    let by_peer_relay = exchange(&socket, peer_relay, padded_request);
    match &by_peer_relay {
        Ok(_) => report.pass("peer relay port", format!("{peer_relay} answers from here")),
        Err(cause) if known.is_some() => report.fail(
            "peer relay port",
            format!("{peer_relay}: {cause}. Let that UDP port in at the relay, or out of this network."),
        ),
        Err(cause) => report.warn(
            "peer relay port",
            format!("{peer_relay}: {cause}. A firewall blocks it, the server has none, or it needs --peer-relay-port."),
        ),
    }

    let by_peer_relay = by_peer_relay.ok();
    let Some(mapped) = by_stun.or(by_peer_relay) else {
        report.skip("NAT", "no UDP came back: this network blocks it, or the relay's firewall does");
        return match has_derp {
            true => report.warn("path", "expect DERP over TCP, which is slower than UDP"),
            false => report.skip("path", "nothing above reached the relay"),
        };
    };
    let (nat, words) = match by_stun.zip(by_peer_relay) {
        _ if socket.local_addr().is_ok_and(|local| local == mapped) => (Nat::None, "there is no NAT".into()),
        Some((first, second)) if first != second => {
            (Nat::Hard, format!("the NAT is hard: two ports see this socket at {first} and at {second}"))
        }
        Some(_) => {
            (Nat::Easy, format!("the NAT looks easy: two ports of one host see this socket at {mapped}"))
        }
        None => {
            (Nat::Unknown, format!("a NAT shows this host as {mapped}. Its kind needs two ports that answer"))
        }
    };
    let outcome = if nat == Nat::Unknown { Severity::Skip } else { Severity::Ok };
    report.note(outcome, "NAT", format!("UDP gets out, and {words}"));
    let relayed = match by_peer_relay {
        Some(_) => "the peer relay over UDP if the policy grants it, or else DERP",
        None => "DERP over TCP",
    };
    let expected = match nat {
        Nat::None => format!("a direct path if this host's firewall lets UDP in; otherwise {relayed}"),
        Nat::Easy => format!("a direct path, except to peers behind a hard NAT; for those {relayed}"),
        Nat::Hard => format!("{relayed}; a direct path only to peers without NAT"),
        Nat::Unknown => format!("a direct path where the NATs allow one; otherwise {relayed}"),
    };
    report.pass("path", format!("expect {expected}"));
}
