//! Endpoints that clients asked for and did not bind.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::problems::ANSWER_TIME;
use relayd_wire::finding::Finding;

use super::finding::{Kind, list};

/// How long a bind, or a STUN request from an address, shows that UDP gets through.
pub(super) const UDP_PROOF: Duration = Duration::from_secs(10 * 60);

/// An endpoint that is there, or that ended lately without both binds.
pub(super) struct Attempt {
    pub since: Moment,
    pub sides: [Side; 2],
}

#[derive(Clone, Default)]
pub(super) struct Side {
    /// `None` if it is not known who it is, or it is not connected here and so may be offline.
    pub name: Option<String>,
    pub is_bound: bool,
    /// Whether STUN was asked from its address lately.
    pub reaches_stun: bool,
}

pub(super) fn check(
    attempts: &[Attempt],
    last_bind: Moment,
    port: u16,
    advertised: &[SocketAddr],
    now: Moment,
) -> Vec<Finding> {
    let overdue = || attempts.iter().filter(|attempt| now.since(attempt.since) >= ANSWER_TIME);
    let unbound: Vec<_> = overdue()
        .filter(|attempt| attempt.since > last_bind && !attempt.sides.iter().any(|side| side.is_bound))
        .collect();
    let has_working_udp = unbound.iter().any(|attempt| attempt.sides.iter().any(|side| side.reaches_stun));
    if !unbound.is_empty() && (has_working_udp || now.since(last_bind) > UDP_PROOF) {
        let cause = match has_working_udp {
            true => "Their UDP does reach STUN, so a firewall blocks this port, or the addresses are wrong.",
            false => {
                "A firewall blocks this port, the addresses are wrong, or all of those clients' networks block UDP."
            }
        };
        return vec![Kind::NobodyBinds.failure(
            "",
            format!("clients asked for {} endpoints, and nobody binds at {}", unbound.len(), list(advertised)),
            cause,
            &format!("Let UDP port {port} in, at the host and at its provider. Behind NAT, forward it and set advertise."),
        )];
    }

    // A later bind shows that the machine's network lets UDP out again.
    let has_bound_since = |name: &str, since| {
        let later =
            attempts.iter().filter(|attempt| attempt.since >= since).flat_map(|attempt| &attempt.sides);
        later.into_iter().any(|side| side.is_bound && side.name.as_deref() == Some(name))
    };
    let mut names = BTreeSet::new();
    for attempt in overdue() {
        let is_port_proven = attempt.sides.iter().any(|side| side.is_bound);
        let failed =
            attempt.sides.iter().filter(|side| !side.is_bound && (is_port_proven || !side.reaches_stun));
        names.extend(
            failed
                .filter_map(|side| side.name.as_deref())
                .filter(|name| !has_bound_since(name, attempt.since)),
        );
    }
    let finding = |name: &str| {
        Kind::ClientUdp.warning(
            name,
            format!("{name} does not bind at UDP port {port}, and other clients do"),
            "Its own network blocks UDP, so it stays on DERP. The relay is not at fault.",
            "Run `relayd doctor URL` on that network.",
        )
    };
    names.into_iter().map(finding).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_closed_port_is_told_from_a_client_without_udp() {
        let at = |seconds| Moment::BOOT + Duration::from_secs(seconds);
        let attempt = |since, bound: [bool; 2], reaches_stun| Attempt {
            since: at(since),
            sides: [0, 1].map(|side| Side {
                name: Some(["a", "b"][side].into()),
                is_bound: bound[side],
                reaches_stun,
            }),
        };
        let found = |attempts: &[Attempt], last_bind| {
            let findings = check(attempts, last_bind, 7777, &[], at(100));
            Vec::from_iter(
                findings
                    .into_iter()
                    .map(|finding| format!("{:?} {}", Kind::of(&finding).unwrap(), finding.subject)),
            )
        };
        assert!(found(&[attempt(95, [false; 2], true), attempt(50, [true; 2], true)], at(50)).is_empty());
        assert_eq!(found(&[attempt(80, [false; 2], true)], at(50)), ["NobodyBinds "]);
        assert_eq!(found(&[attempt(80, [false; 2], false)], Moment::START), ["NobodyBinds "]);
        assert_eq!(found(&[attempt(80, [false; 2], false)], at(50)), ["ClientUdp a", "ClientUdp b"]);
        assert_eq!(found(&[attempt(80, [true, false], false)], at(80)), ["ClientUdp b"]);
        assert!(found(&[attempt(60, [true, false], false), attempt(85, [true; 2], true)], at(85)).is_empty());
        assert!(found(&[attempt(80, [false; 2], true)], at(99)).is_empty());
    }
}
