use std::sync::Arc;

use relayd_common::limits::derp::CACHED_DESTINATIONS;
use relayd_wire::key::NodeKey;

use crate::{Account, Route, Table};

/// One sender's recent destinations. A hit takes no lock and writes nothing shared. It cannot be stale,
/// because it holds the account and reads the route from there.
#[derive(Debug, Default)]
pub struct Destinations {
    /// The tag is a key's first bytes, so that a search stays within this list.
    entries: Vec<(u64, Arc<Account>)>,
    next_victim: usize,
}

impl Destinations {
    /// Where packets for `key` go. Also records in `sender` that `key` has heard from it.
    #[inline]
    pub fn route(&mut self, key: &NodeKey, table: &Table, sender: &Account) -> Option<Route> {
        let tag = tag(key);
        match self.entries.iter().find(|(known, account)| *known == tag && account.key == *key) {
            Some((_, account)) => account.route(),
            None => self.look_up(key, table, sender),
        }
    }

    #[cold]
    fn look_up(&mut self, key: &NodeKey, table: &Table, sender: &Account) -> Option<Route> {
        let account = table.find(key)?;
        let route = account.route()?;
        sender.note_recipient(*key);
        if self.entries.len() < CACHED_DESTINATIONS {
            self.entries.push((tag(key), account));
        } else {
            self.entries[self.next_victim] = (tag(key), account);
            self.next_victim = (self.next_victim + 1) % CACHED_DESTINATIONS;
        }
        Some(route)
    }
}

#[inline]
fn tag(key: &NodeKey) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = *key.as_bytes();
    u64::from_le_bytes([a, b, c, d, e, f, g, h])
}
