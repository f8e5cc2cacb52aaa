//! Why recent endpoints ended, and why recent requests got none.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_common::limits::node::ENDPOINT_HISTORY;

use crate::{EndpointRecord, EndpointSession, NodeKey};

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<(Moment, EndpointRecord)>>);

impl History {
    pub fn note_end(&self, endpoint: EndpointSession, reason: &'static str, now: Moment) {
        let (tenant, requester) = (endpoint.tenant.clone(), endpoint.requester);
        let [a, b] = &endpoint.sides;
        tracing::info!(
            vni = endpoint.vni,
            reason,
            stage = endpoint.stage(),
            bound = ?[a.address, b.address],
            bytes_from = ?[a.received.bytes, b.received.bytes],
            "endpoint ended"
        );
        self.push(
            EndpointRecord { age: Duration::ZERO, tenant, requester, reason, endpoint: Some(endpoint) },
            now,
        );
    }

    /// Clients ask again and again, so a repeat takes the place of the last and is not logged.
    pub fn note_denial(
        &self,
        tenant: Option<&str>,
        requester: NodeKey,
        reason: &'static str,
        fix: &str,
        now: Moment,
    ) {
        let is_same =
            |(_, old): &(Moment, EndpointRecord)| old.requester == Some(requester) && old.reason == reason;
        let mut records = self.0.lock();
        let earlier = records.iter().position(is_same).and_then(|place| records.remove(place));
        drop(records);
        if earlier.is_none() {
            tracing::warn!(tenant, %requester, reason, "endpoint denied. {fix}");
        }
        let (tenant, requester) = (tenant.map(str::to_owned), Some(requester));
        self.push(EndpointRecord { age: Duration::ZERO, tenant, requester, reason, endpoint: None }, now);
    }

    fn push(&self, record: EndpointRecord, now: Moment) {
        let mut records = self.0.lock();
        records.truncate(ENDPOINT_HISTORY - 1);
        records.push_front((now, record));
    }

    /// The newest first.
    pub fn records(&self, now: Moment) -> Vec<EndpointRecord> {
        self.0
            .lock()
            .iter()
            .map(|(at, record)| EndpointRecord { age: now.since(*at), ..record.clone() })
            .collect()
    }
}
