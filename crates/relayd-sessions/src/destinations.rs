use std::sync::Arc;

use relayd_common::limits::derp::CACHED_DESTINATIONS;
use relayd_wire::key::NodeKey;

use crate::{Account, Route, Table};

/// Two places for the keys that begin alike, the newer first.
type Set = [Option<Arc<Account>>; 2];

/// One sender's recent destinations. A hit takes no lock and writes nothing shared. It cannot be stale,
/// because it holds the account and reads the route from there.
///
/// A key's own bits choose its set. A sender that picks colliding keys only costs itself table lookups.
#[derive(Debug, Default)]
pub struct Destinations {
    /// None, or a power of two. It grows when a set overflows.
    sets: Vec<Set>,
}

impl Destinations {
    /// Where packets for `key` go. Also records in `sender` that `key` has heard from it.
    #[inline]
    pub fn route(&mut self, key: &NodeKey, table: &Table, sender: &Account) -> Option<Route> {
        self.find(key, table, Some(sender))
    }

    /// The same for a server that only passes a packet on, and of whose leaving `key` need not hear.
    #[inline]
    pub fn route_forwarded(&mut self, key: &NodeKey, table: &Table) -> Option<Route> {
        self.find(key, table, None)
    }

    #[inline]
    fn find(&mut self, key: &NodeKey, table: &Table, sender: Option<&Account>) -> Option<Route> {
        match self.sets.get(self.place(key)) {
            Some([Some(account), _] | [_, Some(account)]) if account.key == *key => account.route(),
            _ => self.look_up(key, table, sender),
        }
    }

    #[inline]
    fn place(&self, key: &NodeKey) -> usize {
        usize::from(key.as_bytes()[1]) & self.sets.len().wrapping_sub(1)
    }

    #[cold]
    fn look_up(&mut self, key: &NodeKey, table: &Table, sender: Option<&Account>) -> Option<Route> {
        let account = table.find(key)?;
        let route = account.route()?;
        if let Some(sender) = sender {
            sender.note_recipient(*key, table);
        }
        // A peer that has left gives way before the cache grows.
        let place = self.place(key);
        if let Some(set) = self.sets.get_mut(place) {
            set.iter_mut().for_each(|entry| drop(entry.take_if(|account| account.route().is_none())));
            set.sort_by_key(Option::is_none);
        }
        while self.sets.get(self.place(key)).is_none_or(|set| set[1].is_some())
            && self.sets.len() * 2 < CACHED_DESTINATIONS
        {
            let larger = vec![Set::default(); (self.sets.len() * 2).max(1)];
            std::mem::replace(&mut self.sets, larger)
                .into_iter()
                .flatten()
                .flatten()
                .for_each(|old| self.insert(old));
        }
        self.insert(account);
        Some(route)
    }

    fn insert(&mut self, account: Arc<Account>) {
        let place = self.place(&account.key);
        self.sets[place][1] = self.sets[place][0].replace(account);
    }
}

#[cfg(test)]
mod tests {
    use relayd_common::limits::derp::PEERS_TOLD_OF_LEAVING;

    use super::*;

    #[test]
    fn peers_that_have_left_take_no_room_from_those_that_come() {
        let (table, mut cache, route) = (Table::default(), Destinations::default(), Route::new(0, 0, 0));
        let (sender, mut last) = (table.account(NodeKey::from_bytes([0xff; 32]), None), None::<Arc<Account>>);
        for number in 0..2 * PEERS_TOLD_OF_LEAVING as u16 {
            let peer = table
                .account(NodeKey::from_bytes(std::array::from_fn(|at| number.to_be_bytes()[at % 2])), None);
            peer.set_resident(route);
            assert_eq!(cache.route(&peer.key, &table, &sender), Some(route));
            last.replace(peer).map(|gone| gone.leave(route));
        }
        let told = sender.leave(route);
        assert!(told.contains(&last.unwrap().key) && told.len() < 8 && cache.sets.len() == 1);
    }
}
