//! Keeps every UDP service's flows in the state directory up to date.

use std::sync::Arc;

use relayd_common::limits::restart::{SAVE_DELAY, SAVE_REFRESH};
use tokio::time::sleep;

use crate::base::core::Core;
use crate::control::stored_endpoints::StoredEndpoints;
use crate::dataplane::UdpServices;

pub(crate) struct FlowStore {
    core: Arc<Core>,
    udp: Arc<UdpServices>,
    endpoints: StoredEndpoints,
}

impl FlowStore {
    pub fn new(core: Arc<Core>, udp: Arc<UdpServices>, endpoints: StoredEndpoints) -> Arc<Self> {
        Arc::new(Self { core, udp, endpoints })
    }

    pub async fn restore(self: Arc<Self>) {
        self.endpoints.restore().await;
        self.core.flows_changed.0.notify_one();
    }

    /// With no flow it sets no timer.
    pub async fn keep_saving(self: Arc<Self>) {
        let mut has_flows = false;
        loop {
            tokio::select! {
                () = self.core.flows_changed.0.notified() => sleep(SAVE_DELAY).await,
                () = sleep(SAVE_REFRESH), if has_flows => {}
            }
            let store = self.clone();
            has_flows = tokio::task::spawn_blocking(move || store.save(false)).await.unwrap_or(true);
        }
    }

    /// Waits for the disk. The last call must come before the shards stop, since their sessions end with them.
    pub fn save(&self, is_last: bool) -> bool {
        self.udp.kernel.count();
        let has_endpoints = self.endpoints.save(is_last);
        self.udp.all().fold(has_endpoints, |has_any, service| service.save(is_last) | has_any)
    }
}
