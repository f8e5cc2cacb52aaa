//! A forwarded port's sessions in the ledger. Each keeps its upstream port, so the target can speak first.

use std::sync::Arc;

use relayd_common::limits::wireguard::CLIENT_IDLE;
use relayd_sessions::Flow;
use serde::{Deserialize, Serialize};

use super::session::{CLIENT, TARGET, Upstream};
use super::shared::{Restored, Shared};
use crate::base::ledger::{FlowRow, Stamp, StoredPath};

#[derive(Deserialize, Serialize)]
struct StoredSession {
    target_name: String,
    any_udp: bool,
    client: StoredPath,
    target: StoredPath,
    upstream_port: u16,
    last_seen: Stamp,
}

pub(super) fn row(shared: &Shared, flow: &Flow) -> Option<FlowRow> {
    let is_own = flow.listen == Some(shared.listen)
        && shared.target.destination().address == Some(flow.legs[TARGET].path.remote);
    let port = shared.port.name.as_ref().filter(|_| is_own)?;
    let last_seen = flow.activity.last_seen(CLIENT).max(flow.activity.last_seen(TARGET));
    let session = StoredSession {
        target_name: shared.target.name(),
        any_udp: shared.is_any_udp(),
        client: flow.legs[CLIENT].path.into(),
        target: flow.legs[TARGET].path.into(),
        upstream_port: flow.legs[TARGET].socket.port(),
        last_seen: shared.port.env.core.ledger.epoch.stamp(last_seen),
    };
    Some(FlowRow::new(port, &session))
}

/// Binds each session's port. Call it before the shards serve.
pub(super) fn restore(shared: &Shared) {
    let env = &shared.port.env;
    let (ledger, now) = (&env.core.ledger, env.core.clock.now());
    let mut sessions: Vec<StoredSession> =
        shared.port.name.iter().flat_map(|name| ledger.take_flows(name)).collect();
    sessions.retain(|session| {
        session.target_name == shared.target.name() && session.any_udp == shared.is_any_udp()
    });
    if sessions.is_empty() {
        return;
    }
    let mut restored = shared.restored.lock();
    for session in &sessions {
        let last_seen = ledger.epoch.moment(session.last_seen).min(now);
        let is_alive = now.since(last_seen) < CLIENT_IDLE && session.upstream_port != 0;
        if let Some(Ok(upstream)) =
            is_alive.then(|| Upstream::bind(session.upstream_port, shared.listen.port(), env))
        {
            upstream.activity.record(CLIENT, 0, 0, last_seen);
            restored.push(Restored {
                client: session.client.into(),
                target: session.target.into(),
                upstream,
            });
        }
    }
    if let Some(first) = restored.first().filter(|_| shared.target.destination().address.is_none()) {
        shared.target.settle_on(first.target.remote, now);
    }
    let upstreams = restored.iter().map(|session| (session.client.remote, Arc::downgrade(&session.upstream)));
    *shared.unclaimed.lock() = upstreams.collect();
    tracing::info!(port = %shared.listen, restored = restored.len(), stored = sessions.len(), "forwarded sessions carry on");
}
