use std::net::SocketAddr;

use relayd_common::limits::udp::MAX_ADVERTISED;

/// The first of each address, as many as are advertised.
pub(super) fn distinct(found: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for address in found.into_iter().map(|found| SocketAddr::new(found.ip().to_canonical(), found.port())) {
        if addresses.len() < MAX_ADVERTISED && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

/// An IPv6 socket on every interface serves IPv4 too.
pub(super) fn serves(bound: SocketAddr, address: &SocketAddr) -> bool {
    address.is_ipv4() || bound.is_ipv6()
}
