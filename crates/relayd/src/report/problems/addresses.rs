//! Addresses that cannot be right: the relay's own, and its clients'.

use std::net::{IpAddr, SocketAddr};

use relayd_common::is_private;

use super::finding::{Kind, list};
use crate::api::Host;
use relayd_wire::finding::Finding;

/// A relay that is named by a private address, and has no client from outside, is meant for its own network.
pub(super) fn advertised(
    advertised: &[SocketAddr],
    host: Option<&Host>,
    clients: &[IpAddr],
) -> Option<Finding> {
    let is_local = match host {
        Some(Host::Ip(ip)) => is_private(*ip),
        Some(Host::Name(_)) => false,
        None => advertised.iter().all(|address| address.ip().is_loopback()),
    };
    let is_meant = is_local && clients.iter().all(|&ip| is_private(ip));
    let seen = match advertised {
        [] => "the peer relay knows no address to advertise".to_owned(),
        _ if is_meant || !advertised.iter().all(|address| is_private(address.ip())) => return None,
        _ => format!("the peer relay advertises only private addresses: {}", list(advertised)),
    };
    Some(Kind::PrivateAddresses.warning(
        "",
        seen,
        "It does not know its public address, so clients on other networks stay on DERP.",
        "Set advertise to the public address and port.",
    ))
}

pub(super) fn gateway(gateways: &[IpAddr], clients: &[IpAddr]) -> Option<Finding> {
    let hidden: Vec<_> = clients.iter().filter(|ip| gateways.contains(ip)).collect();
    Some(Kind::Gateway.warning(
        "",
        format!("{} of {} clients appear as the gateway {}", hidden.len(), clients.len(), hidden.first()?),
        "A container's port mapping or a NAT hides where they are, so STUN tells them a wrong address, and they share \
         one address's limits.",
        "Use the host's network, or externalTrafficPolicy: Local.",
    ))
}

/// The next hops of the default routes, from the text of `/proc/net/route` and `/proc/net/ipv6_route`.
pub(super) fn default_gateways(routes: &str) -> Vec<IpAddr> {
    let gateway = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "00000000", hop, ..] => Some(IpAddr::from(u32::from_str_radix(hop, 16).ok()?.to_ne_bytes())),
        [_, "00", _, _, hop, ..] => Some(IpAddr::from(u128::from_str_radix(hop, 16).ok()?.to_be_bytes())),
        _ => None,
    };
    routes.lines().filter_map(gateway).filter(|ip| !ip.is_unspecified()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_gateways_of_both_families() {
        let (zero, hop) = ("0".repeat(32), format!("fd00{:028}", 1));
        let routes = format!(
            "Iface\tDestination\tGateway\neth0\t000011AC\t00000000\t0001\neth0\t00000000\t010011AC\t0003\n\
             {zero} 00 {zero} 00 {hop} 00000400 00000001 00000000 00000003 eth0\n\
             {zero} 00 {zero} 00 {zero} ffffffff 00000001 00000000 00200200 lo\n"
        );
        assert_eq!(list(default_gateways(&routes)), "172.17.0.1, fd00::1");
    }

    #[test]
    fn private_addresses_are_a_problem_unless_the_relay_is_meant_for_its_own_network() {
        let is_raised = |address: &str, host, client: &str| {
            advertised(
                &[address.parse().unwrap()],
                Host::parse(host).ok().as_ref(),
                &[client.parse().unwrap()],
            )
            .is_some()
        };
        assert!(
            is_raised("10.0.0.1:1", "relay.test", "10.0.0.2")
                && is_raised("[fd00::1]:1", "10.0.0.1", "192.0.2.1")
        );
        assert!(
            !is_raised("10.0.0.1:1", "10.0.0.1", "10.0.0.2")
                && !is_raised("192.0.2.1:1", "relay.test", "10.0.0.2")
        );
    }
}
