//! Tells a mesh peer which keys are connected here.

use std::collections::BTreeSet;
use std::net::IpAddr;

use relayd_common::limits::mesh::{PRESENCE_BATCH, WATCHER_BACKLOG};
use relayd_common::sync::Mutex;
use relayd_sessions::Table;
use relayd_wire::derp::{Gone, kind, put_frame};
use relayd_wire::key::NodeKey;

/// The keys whose presence one peer has yet to hear of. It holds no events: each key is reported as it stands
/// when its turn comes, so the peer converges however changes on different shards interleave.
#[derive(Debug, Default)]
pub struct Watcher {
    changed: Mutex<BTreeSet<NodeKey>>,
}

/// What marking a key asks of the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marked {
    /// The first change: the watcher's connection must be woken.
    First,
    Further,
    /// The watcher is too far behind and must be closed.
    Overflow,
}

impl Watcher {
    pub fn mark(&self, key: NodeKey) -> Marked {
        let mut changed = self.changed.lock();
        if changed.len() >= WATCHER_BACKLOG {
            return Marked::Overflow;
        }
        changed.insert(key);
        if changed.len() == 1 { Marked::First } else { Marked::Further }
    }

    /// The frames for the next few changes. Empty if there are none. The counterpart of derpserver's
    /// `sendMeshUpdates`.
    pub fn next_frames(&self, table: &Table) -> Vec<u8> {
        let mut frames = Vec::new();
        for key in std::iter::from_fn(|| self.changed.lock().pop_first()).take(PRESENCE_BATCH) {
            let Some(connection) = table.find(&key).and_then(|account| account.connections().pop()) else {
                put_frame(&mut frames, kind::PEER_GONE, [key.as_bytes(), &[Gone::Disconnected as u8]]);
                continue;
            };
            let ip = match connection.address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            let port = connection.address.port().to_be_bytes();
            let flags = [connection.flags.presence_flags()];
            put_frame(&mut frames, kind::PEER_PRESENT, [key.as_bytes(), &ip.octets(), &port, &flags]);
        }
        frames
    }
}
