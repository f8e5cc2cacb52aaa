use relayd_runtime::{Clock, Driver};
use relayd_sessions::Table;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::Event;

/// What every service of one relay has in common.
pub(crate) struct Core {
    pub clock: Clock,
    pub table: Table,
    pub driver: Driver,
    pub shards: usize,
    pub events: broadcast::Sender<Event>,
    /// Cancelled when the relay begins to shut down.
    pub stopping: CancellationToken,
}

impl Core {
    pub fn announce(&self, event: Event) {
        // An error means that nobody is subscribed.
        let _ = self.events.send(event);
    }
}
