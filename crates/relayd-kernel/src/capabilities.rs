//! What the kernel asks of the process, to load the program and to keep it going.

use aya::util::KernelVersion;
use caps::{CapSet, Capability};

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
