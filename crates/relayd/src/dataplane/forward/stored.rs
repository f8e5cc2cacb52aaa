//! A forwarded port's sessions in the state directory. Each keeps its upstream port, so the target can speak first.

use std::sync::Arc;

use relayd_common::limits::wireguard::CLIENT_IDLE;
use relayd_sessions::Flow;
use serde::{Deserialize, Serialize};

use super::session::{CLIENT, TARGET, Upstream};
use super::shared::{Restored, Shared};
use crate::base::flow_file::{Loaded, Now, StoredPath, WallTime};

#[derive(Deserialize, Serialize)]
struct StoredPort {
    target: String,
    any_udp: bool,
    sessions: Vec<StoredSession>,
}

#[derive(Deserialize, Serialize)]
struct StoredSession {
    client: StoredPath,
    target: StoredPath,
    upstream_port: u16,
    last_seen: WallTime,
}

pub(super) fn save(shared: &Shared, is_last: bool) -> bool {
    let core = &shared.port.env.core;
    let now = Now::at(core.clock.now());
    let is_own = |flow: &&Arc<Flow>| {
        flow.listen == Some(shared.listen)
            && shared.target.destination().address == Some(flow.legs[TARGET].path.remote)
    };
    let stored = |flow: &Arc<Flow>| StoredSession {
        client: flow.legs[CLIENT].path.into(),
        target: flow.legs[TARGET].path.into(),
        upstream_port: flow.legs[TARGET].socket.port(),
        last_seen: now.to_wall(flow.activity.last_seen(CLIENT).max(flow.activity.last_seen(TARGET))),
    };
    let gather = || {
        let sessions: Vec<_> = core.table.flows.all().iter().filter(is_own).map(stored).collect();
        let has_any = !sessions.is_empty();
        (StoredPort { target: shared.target.name(), any_udp: shared.is_any_udp(), sessions }, has_any)
    };
    shared.port.file.as_ref().is_some_and(|file| file.save(now, is_last, gather))
}

/// Binds each session's port. Call it before the shards serve.
pub(super) fn restore(shared: &Shared) {
    let env = &shared.port.env;
    let now = Now::at(env.core.clock.now());
    let loaded = shared.port.file.as_ref().and_then(|file| file.load::<StoredPort>(now));
    let Some(Loaded { flows: stored, is_stale: false }) = loaded else { return };
    if stored.target != shared.target.name() || stored.any_udp != shared.is_any_udp() {
        return;
    }
    let mut restored = shared.restored.lock();
    for session in &stored.sessions {
        let last_seen = now.to_past(session.last_seen);
        let is_alive = now.moment.since(last_seen) < CLIENT_IDLE && session.upstream_port != 0;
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
        shared.target.settle_on(first.target.remote, now.moment);
    }
    let upstreams = restored.iter().map(|session| (session.client.remote, Arc::downgrade(&session.upstream)));
    *shared.unclaimed.lock() = upstreams.collect();
    tracing::info!(port = %shared.listen, restored = restored.len(), stored = stored.sessions.len(), "forwarded sessions carry on");
}
