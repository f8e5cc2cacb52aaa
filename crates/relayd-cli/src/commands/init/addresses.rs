//! Which of the host's addresses others can dial, and will still be able to tomorrow.

use std::net::{IpAddr, Ipv6Addr};

use if_addrs::{IfAddr, IfOperStatus, Interface};
use relayd_common::is_private;

/// Linux's `IFA_F_TEMPORARY`, `IFA_F_DADFAILED` and `IFA_F_DEPRECATED`.
const PASSING: u8 = 0x01 | 0x08 | 0x20;
/// Bridges for guests. Their prefixes are the guests'.
const GUEST_BRIDGES: [&str; 5] = ["docker", "br-", "virbr", "podman", "cni"];

/// An IPv4 and an IPv6 one. `ipv6_table` is the text of `/proc/net/if_inet6`.
pub fn dialable(interfaces: &[Interface], ipv6_table: &str) -> [Option<IpAddr>; 2] {
    let public = interfaces.iter().filter(|it| {
        let is_guests = GUEST_BRIDGES.iter().any(|prefix| it.name.starts_with(prefix));
        it.oper_status != IfOperStatus::Down
            && !is_guests
            && !is_private(it.ip())
            && !is_passing(it.ip(), ipv6_table)
    });
    // A VPN gives one address, and takes nothing in. PPPoE looks the same, but over IPv4, and on a host that has no other.
    let is_lone =
        |it: &&Interface| it.is_p2p() && !matches!(&it.addr, IfAddr::V6(address) if address.prefixlen < 128);
    let (lone, others): (Vec<_>, Vec<_>) = public.partition(is_lone);
    let first =
        |list: &[&Interface], is_ipv4| list.iter().map(|it| it.ip()).find(|ip| ip.is_ipv4() == is_ipv4);
    [first(&others, true).or(first(&lone, true)), first(&others, false)]
}

fn is_passing(ip: IpAddr, ipv6_table: &str) -> bool {
    let flags = |line: &str| {
        let [address, _, _, _, flags, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        u8::from_str_radix(flags, 16)
            .ok()
            .filter(|_| u128::from_str_radix(address, 16).is_ok_and(|it| ip == Ipv6Addr::from(it)))
    };
    ipv6_table.lines().filter_map(flags).any(|flags| flags & PASSING != 0)
}
