use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use relayd_sessions::Flow;

use crate::base::ledger::FlowRow;
use crate::{NodeKey, Sessions, Stats};

/// All that the rest of the relay knows of a UDP service.
pub(crate) trait UdpService: Send + Sync {
    /// Starts its tasks on the calling shard. They end when its runtime is dropped.
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()>;

    /// Its timers and name lookups, which run on the front door.
    fn maintain(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }

    /// What to store of a flow, if that is its own.
    fn row(&self, _flow: &Flow) -> Option<FlowRow> {
        None
    }

    fn add_stats(&self, stats: &mut Stats);

    /// Lists what its options name. What clients make is listed from the session table.
    fn add_sessions(&self, _sessions: &mut Sessions) {}

    /// Ends a key's flows, and says whether it had any.
    fn disconnect(&self, _key: &NodeKey) -> bool {
        false
    }
}
