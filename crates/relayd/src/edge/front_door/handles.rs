use std::sync::Arc;

use super::proxy::Proxies;
use crate::base::budget::Shares;
use crate::base::identity::Identity;
use crate::base::ktls::Offload;
use crate::base::metering::Metering;
use crate::control::admission::Admission;
use crate::control::allocator::Allocator;
use crate::control::mesh::Mesh;
use crate::dataplane::derp::Derp;
use crate::edge::site::{Pages, Upgrades};

/// The front door's options, and the parts of the relay that a login passes through.
pub(crate) struct Handles {
    pub proxies: Arc<Proxies>,
    /// None if no connection will use kernel TLS.
    pub ktls: Option<Offload>,
    pub shares: Arc<Shares>,
    pub identity: Arc<Identity>,
    pub metering: Arc<Metering>,
    pub derp: Arc<Derp>,
    pub admission: Arc<Admission>,
    pub allocator: Arc<Allocator>,
    pub mesh: Arc<Mesh>,
    pub pages: Arc<Pages>,
    pub upgrades: Arc<Upgrades>,
}
