//! The types that `bpf/forward.c` declares.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;

use relayd_sessions::Match;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Key {
    addresses: [[u8; 16]; 2],
    ports: [[u8; 2]; 2],
    framing: u32,
    tag: u32,
}

impl Key {
    pub fn new(source: SocketAddr, destination: SocketAddr, matches: Match) -> Self {
        let mapped = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let (framing, tag) = match matches {
            Match::Geneve(vni) => (1, vni),
            Match::WireGuardIndex(index) => (2, index),
            Match::WireGuardData => (3, 0),
            Match::Any => (4, 0),
        };
        let ends = [source, destination];
        Self { addresses: ends.map(mapped), ports: ends.map(|end| end.port().to_be_bytes()), framing, tag }
    }

    pub fn destination_port(&self) -> u16 {
        u16::from_be_bytes(self.ports[1])
    }

    pub fn framing(&self) -> u8 {
        self.framing as u8
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Direction {
    slot: u32,
    /// The lease and the way out, which only the program reads and writes.
    learned: [u32; 41],
}

impl Direction {
    pub fn new(slot: usize) -> Self {
        Self { slot: slot as u32, learned: [0; 41] }
    }
}

#[repr(C, align(64))]
pub(crate) struct Slot {
    pub packets: AtomicU64,
    pub bytes: AtomicU64,
    pub ceiling: AtomicU64,
    pub is_watched: AtomicU64,
    /// A [`Gso`](relayd_common::offload::Gso).
    pub trains: AtomicU64,
}

// SAFETY: it consists of integers, with no padding between them.
unsafe impl aya::Pod for Key {}
// SAFETY: as above.
unsafe impl aya::Pod for Direction {}
