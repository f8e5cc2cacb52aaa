use std::net::{IpAddr, SocketAddr};

/// How a UDP peer is reached. IPv4 addresses are never in their IPv6-mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpPath {
    pub remote: SocketAddr,
    /// The address of ours that the peer used: its NAT lets in replies from no other. `None` on a socket
    /// that has only one.
    pub local: Option<IpAddr>,
}

impl From<SocketAddr> for UdpPath {
    fn from(remote: SocketAddr) -> Self {
        Self { remote, local: None }
    }
}

/// The key for limits per source: an IPv4 address, or an IPv6 /64, since one subscriber has a whole /64.
pub fn network(address: &SocketAddr) -> u64 {
    match address.ip() {
        IpAddr::V4(ip) => u64::from(ip.to_bits()) | 1 << 32,
        IpAddr::V6(ip) => (ip.to_bits() >> 64) as u64,
    }
}

/// Whether the internet cannot send to it.
pub fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            ip.is_private()
                || ip.is_loopback()
                || ip.is_link_local()
                || matches!(ip.octets(), [100, 64..128, ..])
        }
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback() || ip.is_unicast_link_local(),
    }
}
