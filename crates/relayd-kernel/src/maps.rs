//! The maps by which the programs find a flow. Each change is a system call, so only the keeper's thread makes them.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use aya::maps::{Array, HashMap as BpfMap, MapData, MapError};
use relayd_sessions::Match;

/// An array's elements take 8 bytes at least, so each holds the framings of 8 ports.
const PORTS_PER_WORD: u32 = 8;
pub(crate) const PORT_WORDS: u32 = (1 << u16::BITS) / PORTS_PER_WORD;
/// `bpf_map_update_elem`'s flag: another flow's entry is never replaced.
const NO_EXIST: u64 = 1;

/// A direction's datagrams as they arrive, and as the shard sends them.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub entry: Key,
    pub exit: Key,
}

pub(crate) struct Maps {
    ports: Array<MapData, u64>,
    entries: BpfMap<MapData, Key, Direction>,
    exits: BpfMap<MapData, Key, Key>,
    /// By slot.
    installed: HashMap<usize, Keys>,
    /// How many directions arrive at each port.
    users: HashMap<u16, usize>,
}

impl Maps {
    pub fn new(
        ports: Array<MapData, u64>,
        entries: BpfMap<MapData, Key, Direction>,
        exits: BpfMap<MapData, Key, Key>,
    ) -> Self {
        Self { ports, entries, exits, installed: HashMap::new(), users: HashMap::new() }
    }

    /// If the kernel refuses, the direction stays with the shard.
    pub fn install(&mut self, slot: usize, keys: Keys) {
        if self.entries.insert(keys.entry, Direction::new(slot), NO_EXIST).is_err() {
            return;
        }
        if self.exits.insert(keys.exit, keys.entry, NO_EXIST).is_err() {
            let _ = self.entries.remove(&keys.entry);
            return;
        }
        self.installed.insert(slot, keys);
        let port = keys.entry.destination_port();
        let users = self.users.entry(port).or_default();
        *users += 1;
        if *users == 1 {
            let _ = self.set_framing(port, keys.entry.framing());
        }
    }

    pub fn remove(&mut self, slot: usize) {
        let Some(keys) = self.installed.remove(&slot) else { return };
        let _ = (self.entries.remove(&keys.entry), self.exits.remove(&keys.exit));
        let port = keys.entry.destination_port();
        let users = self.users.entry(port).or_insert(1);
        *users -= 1;
        if *users == 0 {
            self.users.remove(&port);
            let _ = self.set_framing(port, 0);
        }
    }

    /// With zero the programs leave the port's datagrams alone.
    fn set_framing(&mut self, port: u16, framing: u8) -> Result<(), MapError> {
        let place = u32::from(port) / PORTS_PER_WORD;
        let mut framings = self.ports.get(&place, 0)?.to_le_bytes();
        framings[usize::from(port) % framings.len()] = framing;
        self.ports.set(place, u64::from_le_bytes(framings), 0)
    }
}

// The types that `bpf/forward.c` declares.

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

// The program's counters and ceilings, mapped into this process so that reading them takes no system call.

pub(crate) struct Slots {
    start: *const Slot,
    count: usize,
}

// SAFETY: the mapping belongs to no thread, and holds only atomics.
unsafe impl Send for Slots {}

impl Slots {
    /// `array` must have at least `count` slots, or the kernel refuses.
    pub fn map(array: &MapData, count: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let fd = array.fd().as_fd().as_raw_fd();
        // SAFETY: the kernel picks the address, so no other memory is touched.
        match unsafe { libc::mmap(null_mut(), count * size_of::<Slot>(), access, libc::MAP_SHARED, fd, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), count }),
        }
    }
}

impl Deref for Slots {
    type Target = [Slot];

    fn deref(&self) -> &[Slot] {
        // SAFETY: the mapping is page-aligned, has `count` slots and lasts as long as `self`. Any bytes are a
        // valid slot, and the program writes only whole aligned words.
        unsafe { std::slice::from_raw_parts(self.start, self.count) }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it is left.
        unsafe { libc::munmap(self.start.cast_mut().cast(), self.count * size_of::<Slot>()) };
    }
}
