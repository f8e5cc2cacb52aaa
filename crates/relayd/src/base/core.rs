use std::sync::Arc;
use std::time::Duration;

use relayd_common::offload::LiveOffloads;
use relayd_runtime::{Clock, Driver};
use relayd_sessions::Table;
use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

use super::ledger::{Ledger, Now};
use crate::Event;

/// What every service of one relay has in common.
pub(crate) struct Core {
    pub clock: Clock,
    pub table: Table,
    pub ledger: Ledger,
    pub driver: Driver,
    pub shards: usize,
    pub offloads: Arc<LiveOffloads>,
    pub events: broadcast::Sender<Event>,
    /// Cancelled when the relay begins to shut down.
    pub stopping: CancellationToken,
    /// While it drains: over how long its clients are to leave.
    pub drain: watch::Sender<Option<Duration>>,
}

impl Core {
    pub fn now(&self) -> Now {
        Now::at(self.clock.now())
    }

    pub fn is_draining(&self) -> bool {
        self.drain.borrow().is_some()
    }

    pub fn announce(&self, event: Event) {
        // An error means that nobody is subscribed.
        let _ = self.events.send(event);
    }
}
