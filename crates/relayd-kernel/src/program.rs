//! Loads the program, and hands out its maps.

use std::io;

use aya::maps::{HashMap, Map, MapData, MapError};
use aya::programs::SchedClassifier;
use aya::{Ebpf, EbpfLoader};
use relayd_common::limits::kernel::SEEN_ADDRESSES;

use crate::abi::{Key, Route, Tuple};
use crate::error::innermost;
use crate::ports::{self, Ports};
use crate::slots::Slots;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/forward.o");

pub(crate) struct Program(Ebpf);

pub(crate) struct Maps {
    pub ports: Ports,
    pub routes: HashMap<MapData, Key, Route>,
    pub seen: HashMap<MapData, Tuple, u32>,
    pub slots: Slots,
}

impl Program {
    pub fn load(flows: usize) -> io::Result<(Self, Maps)> {
        let directions = 2 * flows as u32;
        let mut program = EbpfLoader::new()
            .btf(None)
            .map_max_entries("relayd_ports", ports::WORDS)
            .map_max_entries("relayd_routes", directions)
            .map_max_entries("relayd_slots", directions)
            .map_max_entries("relayd_seen", SEEN_ADDRESSES)
            .load(OBJECT)
            .map(Self)
            .map_err(innermost)?;
        program.classifier()?.load().map_err(innermost)?;
        let Map::Array(slots) = program.take("relayd_slots")? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let maps = Maps {
            ports: Ports(program.take_as("relayd_ports")?),
            routes: program.take_as("relayd_routes")?,
            seen: program.take_as("relayd_seen")?,
            slots: Slots::map(&slots, 2 * flows)?,
        };
        Ok((program, maps))
    }

    pub fn classifier(&mut self) -> io::Result<&mut SchedClassifier> {
        self.0.program_mut("relayd").ok_or(io::ErrorKind::NotFound)?.try_into().map_err(innermost)
    }

    fn take(&mut self, name: &str) -> io::Result<Map> {
        Ok(self.0.take_map(name).ok_or(io::ErrorKind::NotFound)?)
    }

    /// Fails if the sizes of the types differ from the program's.
    fn take_as<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> io::Result<M> {
        self.take(name)?.try_into().map_err(innermost)
    }
}
