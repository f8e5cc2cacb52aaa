//! What admission, the allocator and the reports need to know of the relay's tailnets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::{Machine, NodeKey, Stats, TailnetSession};

/// The defaults describe a relay that is in no tailnet.
pub(crate) trait Directory: Send + Sync {
    #[cfg(feature = "tailnet")]
    fn is_empty(&self) -> bool {
        true
    }

    /// The name of the first tailnet whose netmap lists `key`.
    fn tenant_of(&self, _key: &NodeKey) -> Option<Arc<str>> {
        None
    }

    /// Its name in that tailnet.
    fn machine_of(&self, _key: &NodeKey) -> Option<Machine> {
        None
    }

    fn views(&self) -> Vec<TailnetView> {
        Vec::new()
    }

    /// The name of the first tailnet that lists `key`, after giving a node that has just joined the time to appear.
    fn await_tenant_of(&self, _key: NodeKey) -> BoxFuture<'_, Option<Arc<str>>> {
        Box::pin(async { None })
    }

    /// The fix, if the tailnet that admits `key` does not let it allocate.
    fn missing_grant(&self, _key: &NodeKey) -> Option<&'static str> {
        Some("This relay is in no tailnet.")
    }

    /// Makes an endpoint end with the grant of the key that asked for it.
    fn lease(&self, _key: NodeKey, _vni: u32) {}

    /// The tailnets that an endpoint depends on.
    fn leases(&self, _vni: u32) -> Vec<Lease> {
        Vec::new()
    }

    /// Takes over an earlier process's leases, if they all still hold.
    fn restore_leases(&self, _vni: u32, leases: &[Lease]) -> bool {
        leases.is_empty()
    }

    fn sessions(&self) -> Vec<TailnetSession> {
        Vec::new()
    }

    fn add_stats(&self, _stats: &mut Stats) {}
}

/// What a tailnet's netmap says of how nodes find relays.
#[derive(Clone, Default)]
pub(crate) struct TailnetView {
    pub name: Arc<str>,
    /// False while control is down, and the netmap is the last that it gave.
    pub is_current: bool,
    pub has_home: bool,
    pub servers: Vec<MapServer>,
    /// The region in which the relay has found itself by dialling.
    pub own_region: Option<u32>,
    pub online: usize,
    /// The nodes that have come online since the start.
    pub arrivals: u64,
}

/// A node of a DERP map.
#[derive(Clone, Default)]
pub(crate) struct MapServer {
    pub region: u32,
    /// The nodes that are online and have that region as their home.
    pub at_home: usize,
    pub host: String,
    pub ips: Vec<IpAddr>,
    pub cert_name: Option<String>,
    pub derp_port: Option<u16>,
    pub stun_port: Option<u16>,
    pub is_unchecked: bool,
}

#[cfg(not(feature = "tailnet"))]
pub(crate) struct NoTailnets;

#[cfg(not(feature = "tailnet"))]
impl Directory for NoTailnets {}

/// A tailnet's name, the nodes whose place in it an endpoint depends on, and whether each asked for it.
pub(crate) type Lease = (String, BTreeMap<NodeKey, bool>);
