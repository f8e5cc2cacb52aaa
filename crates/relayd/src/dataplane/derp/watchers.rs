//! The mesh peers that follow which keys are connected here.

use std::sync::Arc;

use relayd_derp::{Close, Marked, Watcher};
use relayd_sessions::{Connection, Route};

use super::mailbox::Signal;
use super::server::Derp;
use crate::NodeKey;

impl Derp {
    /// Adds a watcher, which has yet to hear of every key.
    pub(super) fn watch(&self, connection: &Arc<Connection>) -> Arc<Watcher> {
        let watcher = Arc::<Watcher>::default();
        // First, so that a key that comes or goes during the scan is not missed.
        self.watchers.write().push((connection.clone(), watcher.clone()));
        for (present, _) in self.core.table.connections() {
            watcher.mark(present.account.key);
        }
        watcher
    }

    pub(super) fn unwatch(&self, route: Route) {
        self.watchers.write().retain(|(connection, _)| connection.route != route);
    }

    /// Call it after a connection of `key` has joined or left the table.
    pub(super) fn note_presence(&self, key: NodeKey) {
        for (connection, watcher) in self.watchers.read().iter() {
            match watcher.mark(key) {
                Marked::First => self.signal(connection.route, Signal::Wake),
                Marked::Further => {}
                Marked::Overflow => self.close(connection, Close::WriteStalled),
            }
        }
    }
}
