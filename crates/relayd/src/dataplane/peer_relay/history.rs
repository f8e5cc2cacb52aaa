//! Why recent endpoints ended, and why recent requests got none.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::node::ENDPOINT_HISTORY;
use relayd_common::limits::operator::REFUSAL_LINES;
use relayd_common::{Bucket, Moment};
use relayd_sessions::Who;

use crate::{EndpointRecord, EndpointSession, Machine};

#[derive(Default)]
pub(crate) struct History {
    records: Mutex<VecDeque<(Moment, EndpointRecord)>>,
    denials_logged: Mutex<Bucket>,
}

impl History {
    pub fn note_end(
        &self,
        endpoint: EndpointSession,
        machine: Option<Machine>,
        reason: &'static str,
        now: Moment,
    ) {
        let (tenant, requester) = (endpoint.tenant.clone(), endpoint.requester);
        let [a, b] = &endpoint.sides;
        tracing::info!(
            vni = endpoint.vni,
            reason,
            stage = endpoint.stage(),
            machines = ?[a, b].map(|side| side.machine.as_ref().map_or("", Machine::name)),
            bound = ?[a.address, b.address],
            bytes_from = ?[a.received.bytes, b.received.bytes],
            "endpoint ended"
        );
        self.push(
            EndpointRecord {
                age: Duration::ZERO,
                tenant,
                requester,
                machine,
                reason,
                endpoint: Some(endpoint),
            },
            now,
        );
    }

    /// Clients ask again and again, so a repeat takes the place of the last and is not logged.
    pub fn note_denial(&self, who: Who, reason: &'static str, fix: &str, now: Moment) {
        let Who { key: requester, tenant, machine, .. } = who;
        let tenant = tenant.as_deref().map(str::to_owned);
        let is_same =
            |(_, old): &(Moment, EndpointRecord)| old.requester == requester && old.reason == reason;
        let mut records = self.records.lock();
        let earlier = records.iter().position(is_same).and_then(|place| records.remove(place));
        drop(records);
        if earlier.is_none() && self.denials_logged.lock().take(REFUSAL_LINES, now) {
            let requester = requester.map(tracing::field::display);
            let machine = machine.as_ref().map(tracing::field::display);
            tracing::warn!(tenant, requester, machine, reason, "endpoint denied. {fix}");
        }
        self.push(
            EndpointRecord { age: Duration::ZERO, tenant, requester, machine, reason, endpoint: None },
            now,
        );
    }

    fn push(&self, record: EndpointRecord, now: Moment) {
        let mut records = self.records.lock();
        records.truncate(ENDPOINT_HISTORY - 1);
        records.push_front((now, record));
    }

    /// The newest first.
    pub fn records(&self, now: Moment) -> Vec<EndpointRecord> {
        self.records
            .lock()
            .iter()
            .map(|(at, record)| EndpointRecord { age: now.since(*at), ..record.clone() })
            .collect()
    }
}
