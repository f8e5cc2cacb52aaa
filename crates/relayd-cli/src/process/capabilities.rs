use caps::{CapSet, Capability};

/// Takes from the calling thread what the systemd unit grants only to load the kernel's program. The relay's own
/// threads do that for themselves. Root keeps all, since it could take them back.
pub fn drop_loading_capabilities() {
    let holds = |capability| caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false);
    if holds(Capability::CAP_BPF) && !holds(Capability::CAP_SYS_ADMIN) {
        for set in [CapSet::Effective, CapSet::Permitted] {
            // Giving one up cannot be refused.
            let _ =
                [Capability::CAP_BPF, Capability::CAP_NET_ADMIN].map(|spent| caps::drop(None, set, spent));
        }
    }
}
