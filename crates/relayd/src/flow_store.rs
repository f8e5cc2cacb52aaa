//! Keeps every UDP service's flows in the ledger up to date.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_sessions::FlowKind;
use tokio::time::{Instant, sleep, sleep_until};

use crate::base::core::Core;
use crate::base::ledger::RowId;
use crate::control::stored_endpoints::StoredEndpoints;
use crate::dataplane::UdpServices;

/// The pause between a change of the flows and storing them.
const SAVE_DELAY: Duration = Duration::from_millis(500);
/// How often flows that have only carried traffic are stored, so that a crash loses little of when each was last heard.
const SAVE_REFRESH: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Save {
    /// The flows that have opened, changed or closed.
    Changes,
    /// Also when each of the others was last heard.
    All,
    /// The same, and nothing after it. It must come before the shards stop, since their sessions end with them.
    Last,
}

pub(crate) struct FlowStore {
    core: Arc<Core>,
    udp: Arc<UdpServices>,
    endpoints: StoredEndpoints,
    /// Locked during a save.
    is_closed: Mutex<bool>,
}

impl FlowStore {
    pub fn new(core: Arc<Core>, udp: Arc<UdpServices>, endpoints: StoredEndpoints) -> Arc<Self> {
        core.ledger.forget_earlier_flows();
        Arc::new(Self { core, udp, endpoints, is_closed: Mutex::default() })
    }

    pub async fn restore(self: Arc<Self>) {
        self.endpoints.restore().await;
        self.core.ledger.flow_changes.note_all();
        self.core.ledger.flow_changes.noted.notify_one();
    }

    pub async fn keep_saving(self: Arc<Self>) {
        let mut refresh = Instant::now() + SAVE_REFRESH;
        loop {
            let save = tokio::select! {
                biased;
                () = sleep_until(refresh) => {
                    refresh = Instant::now() + SAVE_REFRESH;
                    Save::All
                }
                () = self.core.ledger.flow_changes.noted.notified() => {
                    sleep(SAVE_DELAY).await;
                    Save::Changes
                }
            };
            let store = self.clone();
            let _ = tokio::task::spawn_blocking(move || store.save(save)).await;
        }
    }

    /// Waits for the disk.
    pub fn save(&self, save: Save) {
        let Core { table, ledger, .. } = &*self.core;
        let mut is_closed = self.is_closed.lock();
        if *is_closed {
            return;
        }
        *is_closed = save == Save::Last;
        let changes = ledger.flow_changes.take();
        let is_anew = changes.is_none();
        let mut ids: BTreeSet<_> = changes.unwrap_or_default();
        if is_anew || save != Save::Changes {
            self.udp.kernel.count();
            let flows = table.flows.all().into_iter().filter(|flow| flow.kind != FlowKind::PeerRelay);
            ids.extend(
                flows.map(|flow| RowId::Flow(flow.id)).chain(self.endpoints.vnis().map(RowId::Endpoint)),
            );
        }
        let services = Vec::from_iter(self.udp.all());
        let describe = |id| match id {
            RowId::Endpoint(vni) => self.endpoints.row(vni),
            RowId::Flow(id) => {
                table.flows.get(id).and_then(|flow| services.iter().find_map(|service| service.row(&flow)))
            }
        };
        let last_ids =
            self.udp.peer_relay.port.name.as_deref().map(|port| (port, table.endpoints.last_ids()));
        if (is_anew || !ids.is_empty())
            && !ledger.save_flows((&ids, is_anew), describe, last_ids, self.core.now())
        {
            ledger.flow_changes.note_all();
        }
    }
}
