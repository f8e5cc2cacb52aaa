use std::collections::BTreeMap;

use crate::{Machine, NodeKey};

/// What one machine has sent through the relay in a calendar month of UTC.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MachineUsage {
    /// Its tenant.
    pub tenant: Option<String>,
    /// A machine that has no name goes by its key.
    pub machine: Machine,
    /// The latest key that it used.
    pub key: Option<NodeKey>,
    /// Bytes by protocol: `derp`, `mesh`, `peer_relay`, `wireguard_hub`, `wireguard_forward` or `unknown`.
    pub bytes: BTreeMap<String, u64>,
}
