//! The types that `bpf/forward.c` declares.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;

use relayd_sessions::Match;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Tuple {
    addresses: [[u8; 16]; 2],
    ports: [[u8; 2]; 2],
}

impl Tuple {
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        let mapped = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let ends = [source, destination];
        Self { addresses: ends.map(mapped), ports: ends.map(|end| end.port().to_be_bytes()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Key {
    tuple: Tuple,
    framing: u32,
    tag: u32,
}

impl Key {
    pub fn new(tuple: Tuple, matches: Match) -> Self {
        let tag = match matches {
            Match::Geneve(tag) | Match::WireGuardIndex(tag) => tag,
            Match::WireGuardData | Match::Any => 0,
        };
        Self { tuple, framing: framing(matches).into(), tag }
    }
}

pub(crate) fn framing(matches: Match) -> u8 {
    match matches {
        Match::Geneve(_) => 1,
        Match::WireGuardIndex(_) => 2,
        Match::WireGuardData => 3,
        Match::Any => 4,
    }
}

/// The kernel's `bpf_redir_neigh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct NextHop {
    family: u32,
    address: [u8; 16],
}

impl From<IpAddr> for NextHop {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => {
                Self { family: libc::AF_INET as u32, address: (u128::from(ip.to_bits()) << 96).to_be_bytes() }
            }
            IpAddr::V6(ip) => Self { family: libc::AF_INET6 as u32, address: ip.octets() },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Route {
    pub tuple: Tuple,
    pub next_hop: NextHop,
    pub interface: u32,
    pub mtu: u32,
    pub slot: u32,
}

#[repr(C, align(64))]
pub(crate) struct Slot {
    pub packets: AtomicU64,
    pub bytes: AtomicU64,
    pub ceiling: AtomicU64,
    pub until: AtomicU64,
    pub detour: AtomicU64,
}

// SAFETY: it consists of integers, with no padding between them.
unsafe impl aya::Pod for Tuple {}
// SAFETY: as above.
unsafe impl aya::Pod for Key {}
// SAFETY: as above.
unsafe impl aya::Pod for Route {}
