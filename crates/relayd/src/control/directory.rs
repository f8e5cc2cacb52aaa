//! What admission, the allocator and the reports need to know of the relay's tailnets.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::{NodeKey, Stats, TailnetSession};

/// The defaults describe a relay that is in no tailnet.
pub(crate) trait Directory: Send + Sync {
    fn is_empty(&self) -> bool {
        true
    }

    /// The name of the first tailnet whose netmap lists `key`.
    fn tenant_of(&self, _key: &NodeKey) -> Option<Arc<str>> {
        None
    }

    /// The same, after giving a node that has just joined the time to appear.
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

#[cfg(not(feature = "tailnet"))]
pub(crate) struct NoTailnets;

#[cfg(not(feature = "tailnet"))]
impl Directory for NoTailnets {}

/// A tailnet's name, the nodes whose place in it an endpoint depends on, and whether each asked for it.
pub(crate) type Lease = (String, BTreeMap<NodeKey, bool>);
