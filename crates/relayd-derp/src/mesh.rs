//! What a connection to or from another server of the region must remember.

use std::collections::HashMap;
use std::sync::Arc;

use relayd_common::Moment;
use relayd_common::limits::mesh::{NOTED_FOR, NOTED_PAIRS, REMOTE_KEYS};
use relayd_sessions::{Account, Route, Table};
use relayd_wire::key::NodeKey;

use crate::Outbox;

#[derive(Debug, Default)]
pub(crate) struct MeshState {
    /// On an uplink, the keys that are connected to the server at its other end.
    remote: HashMap<NodeKey, Arc<Account>>,
    /// On a peer's connection, the pairs that need not be noted again, each with when it was.
    noted: Vec<(u64, Moment)>,
}

impl MeshState {
    pub fn learn(&mut self, key: NodeKey, uplink: Route, table: &Table) {
        if self.remote.len() < REMOTE_KEYS {
            self.remote.entry(key).or_insert_with(|| table.account(key, None)).add_uplink(uplink);
        }
    }

    pub fn forget(&mut self, key: &NodeKey, uplink: Route, table: &Table, outbox: &mut Outbox) {
        if let Some(account) = self.remote.remove(key) {
            outbox.farewell(&account, uplink, table);
        }
    }

    pub fn forget_all(&mut self, uplink: Route, table: &Table, outbox: &mut Outbox) {
        self.remote.drain().for_each(|(_, account)| outbox.farewell(&account, uplink, table));
    }

    /// Records that `destination` has heard from the remote `source`, without a lookup for every packet.
    #[inline]
    pub fn note_recipient(&mut self, source: &NodeKey, destination: &NodeKey, table: &Table, now: Moment) {
        let prefix = |key: &NodeKey| key.as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes);
        let pair = prefix(source) ^ prefix(destination).rotate_left(17);
        self.noted.resize(NOTED_PAIRS, Default::default());
        let (noted, since) = &mut self.noted[pair as usize % NOTED_PAIRS];
        if (*noted != pair || now.since(*since) > NOTED_FOR)
            && let Some(account) = table.find(source)
        {
            account.note_recipient(*destination);
            (*noted, *since) = (pair, now);
        }
    }
}
