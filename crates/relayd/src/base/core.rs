use std::sync::Arc;

use relayd_common::offload::LiveOffloads;
use relayd_runtime::{Clock, Driver};
use relayd_sessions::{FlowEvent, FlowListener, Table};
use tokio::sync::{Notify, broadcast};
use tokio_util::sync::CancellationToken;

use super::blocks::Blocks;
use crate::Event;

/// What every service of one relay has in common.
pub(crate) struct Core {
    pub clock: Clock,
    pub table: Table,
    pub blocks: Blocks,
    pub driver: Driver,
    pub shards: usize,
    pub offloads: Arc<LiveOffloads>,
    pub events: broadcast::Sender<Event>,
    pub flows_changed: Arc<FlowsChanged>,
    /// Cancelled when the relay begins to shut down.
    pub stopping: CancellationToken,
}

impl Core {
    pub fn announce(&self, event: Event) {
        // An error means that nobody is subscribed.
        let _ = self.events.send(event);
    }
}

/// Wakes the task that stores the flows.
#[derive(Default)]
pub(crate) struct FlowsChanged(pub Notify);

impl FlowListener for FlowsChanged {
    fn on_flow(&self, _: FlowEvent<'_>) {
        self.0.notify_one();
    }
}
