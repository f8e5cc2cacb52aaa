//! The maps by which the programs find a flow. Each change is a system call, so only the keeper's thread makes them.

use std::collections::HashMap;

use aya::maps::{Array, HashMap as BpfMap, MapData, MapError};

use crate::abi::{Direction, Key};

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
