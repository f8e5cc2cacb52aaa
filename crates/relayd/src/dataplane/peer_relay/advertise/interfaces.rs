//! Which of this host's addresses are worth a client's try.

use std::io;
use std::net::IpAddr;

use relayd_common::limits::udp::ADVERTISED_PER_SUBNET;

pub(super) fn addresses() -> io::Result<Vec<IpAddr>> {
    let up = if_addrs::get_if_addrs()?.into_iter().filter(|interface| interface.is_oper_up());
    // ZeroTier and NetBird may route through the tailnet, which would then be carrying itself.
    let plain = up.filter(|up| !(up.name.starts_with("zt") || up.name == "wt0" || up.name == "lo"));
    Ok(choose(plain.map(|interface| interface.ip()).collect()))
}

/// Sorted, so that the list changes only when the addresses do.
pub(super) fn choose(mut all: Vec<IpAddr>) -> Vec<IpAddr> {
    all.retain(|&ip| is_reachable(ip));
    all.sort_unstable();
    all.dedup();
    let is_unique_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unique_local());
    if !all.iter().all(is_unique_local) {
        all.retain(|ip| !is_unique_local(ip));
    }
    let same_subnet = |a: &IpAddr, b: &IpAddr| match (a, b) {
        (IpAddr::V6(a), IpAddr::V6(b)) => a.segments()[..4] == b.segments()[..4],
        _ => false,
    };
    all.chunk_by(same_subnet).flat_map(|subnet| subnet.iter().take(ADVERTISED_PER_SUBNET)).copied().collect()
}

/// Whether another host could send there without a tailnet.
pub(super) fn is_reachable(ip: IpAddr) -> bool {
    let special = match ip.to_canonical() {
        IpAddr::V4(ip) => {
            ip.is_loopback()
                || ip.is_link_local()
                || matches!(ip.octets(), [0 | 224.., ..] | [100, 64..128, ..])
        }
        IpAddr::V6(ip) => {
            ip.is_loopback()
                || ip.is_unspecified()
                || ip.is_multicast()
                || ip.is_unicast_link_local()
                || matches!(ip.segments(), [0xfd7a, 0x115c, 0xa1e0, ..])
        }
    };
    !special
}
