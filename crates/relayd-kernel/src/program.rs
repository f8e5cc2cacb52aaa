//! Loads the programs, and hands out their maps.

use std::io;

use aya::maps::{Map, MapData, MapError, RingBuf};
use aya::programs::{SchedClassifier, TcAttachType};
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader};
use caps::{CapSet, Capability};

use crate::error::{Error, innermost};
use crate::maps::{Maps, PORT_WORDS, Slots};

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

// What the kernel asks of the process, to load the program and to keep it going.

pub(crate) fn is_linux(major: u8, minor: u8) -> bool {
    KernelVersion::current().is_ok_and(|current| current >= KernelVersion::new(major, minor, 0))
}

/// Whether there are tcx links, which end with the process and need no capability.
pub(crate) fn has_tcx() -> bool {
    is_linux(6, 6)
}

fn holds(capability: Capability) -> bool {
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false)
}

pub(crate) fn may_load() -> bool {
    let is_admin = holds(Capability::CAP_SYS_ADMIN);
    is_admin || (holds(Capability::CAP_BPF) && holds(Capability::CAP_NET_ADMIN))
}

/// Takes from the calling thread what only loading needed. Root keeps all, since it could take them back.
pub fn drop_spent_capabilities(keeps_program: bool) {
    if holds(Capability::CAP_SYS_ADMIN) || !holds(Capability::CAP_BPF) {
        return;
    }
    // Before 5.19 every use of a map needs the first. A clsact filter needs the second to be added or removed.
    let needs = [(Capability::CAP_BPF, !is_linux(5, 19)), (Capability::CAP_NET_ADMIN, !has_tcx())];
    for (capability, _) in needs.into_iter().filter(|&(_, is_needed)| !(keeps_program && is_needed)) {
        // Giving one up cannot be refused. The ambient set follows the permitted one.
        for set in [CapSet::Effective, CapSet::Permitted] {
            let _ = caps::drop(None, set, capability);
        }
    }
}
