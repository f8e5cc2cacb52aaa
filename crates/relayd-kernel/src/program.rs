//! Loads the programs, and hands out their maps.

use std::io;

use aya::maps::{Map, MapData, MapError, RingBuf};
use aya::programs::{SchedClassifier, TcAttachType};
use aya::{Ebpf, EbpfLoader};

use crate::error::{Error, innermost};
use crate::maps::{Maps, PORT_WORDS};
use crate::slots::Slots;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/forward.o");

pub(crate) struct Programs(Ebpf);

pub(crate) struct Loaded {
    pub programs: Programs,
    pub maps: Maps,
    pub slots: Slots,
    /// The numbers of the slots that have something to forward, and are not watched.
    pub busy: RingBuf<MapData>,
}

pub(crate) fn load(flows: usize) -> Result<Loaded, Error> {
    let directions = 2 * flows as u32;
    let loaded = EbpfLoader::new()
        .btf(None)
        .map_max_entries("relayd_ports", PORT_WORDS)
        .map_max_entries("relayd_entries", directions)
        .map_max_entries("relayd_exits", directions)
        .map_max_entries("relayd_slots", directions)
        .load(OBJECT);
    let mut programs = Programs(loaded.map_err(Error::of_maps)?);
    for hook in [TcAttachType::Ingress, TcAttachType::Egress] {
        programs.at(hook)?.load().map_err(Error::of_program)?;
    }
    let Map::Array(slots) = programs.take("relayd_slots")? else {
        return Err(Error::Load(io::ErrorKind::InvalidData.into()));
    };
    Ok(Loaded {
        maps: Maps::new(
            programs.take_as("relayd_ports")?,
            programs.take_as("relayd_entries")?,
            programs.take_as("relayd_exits")?,
        ),
        slots: Slots::map(&slots, 2 * flows)?,
        busy: programs.take_as("relayd_busy")?,
        programs,
    })
}

impl Programs {
    pub fn at(&mut self, hook: TcAttachType) -> io::Result<&mut SchedClassifier> {
        let name = if hook == TcAttachType::Ingress { "relayd_ingress" } else { "relayd_egress" };
        self.0.program_mut(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(innermost)
    }

    fn take(&mut self, name: &str) -> io::Result<Map> {
        Ok(self.0.take_map(name).ok_or(io::ErrorKind::NotFound)?)
    }

    /// Fails if the sizes of the types differ from the program's.
    fn take_as<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> io::Result<M> {
        self.take(name)?.try_into().map_err(innermost)
    }
}
