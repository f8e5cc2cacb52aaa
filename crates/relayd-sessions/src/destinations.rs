use std::sync::Arc;

use relayd_common::Charge;
use relayd_wire::key::NodeKey;

use crate::recipients::FREE_PEER_BYTES;
use crate::{Account, Route, Table};

/// Destinations that a connection remembers.
const CACHED_DESTINATIONS: usize = 512;

/// One set of a two-way set-associative cache, the newer entry first.
type Set = [Option<Arc<Account>>; 2];

/// One sender's recent destinations. A hit takes no lock and writes nothing shared. It cannot be stale,
/// because it holds the account and reads the route from there.
///
/// A key's own bits choose its set. A sender that picks colliding keys only costs itself table lookups.
#[derive(Debug, Default)]
pub struct Destinations {
    /// None, or a power of two. It grows when a set overflows.
    sets: Vec<Set>,
    charge: Option<Charge>,
}

impl Destinations {
    /// Where packets for `key` go, and the ID of its tenant. Also records in `sender` that `key` has heard from it.
    #[inline]
    pub fn route_and_tenant(
        &mut self,
        key: &NodeKey,
        table: &Table,
        sender: &Account,
    ) -> Option<(Route, u32)> {
        self.find(key, table, Some(sender))
    }

    /// The route alone.
    #[inline]
    pub fn route(&mut self, key: &NodeKey, table: &Table, sender: &Account) -> Option<Route> {
        self.find(key, table, Some(sender)).map(|(route, _)| route)
    }

    /// The same for a packet from a mesh peer, which records no sender.
    #[inline]
    pub fn route_forwarded(&mut self, key: &NodeKey, table: &Table) -> Option<Route> {
        self.find(key, table, None).map(|(route, _)| route)
    }

    /// Also lets go of the accounts that only this kept alive.
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    #[inline]
    fn find(&mut self, key: &NodeKey, table: &Table, sender: Option<&Account>) -> Option<(Route, u32)> {
        match self.sets.get(self.place(key)) {
            Some([Some(account), _] | [_, Some(account)]) if account.key == *key => {
                Some((account.route()?, account.tenant_id()))
            }
            _ => self.look_up(key, table, sender),
        }
    }

    #[inline]
    fn place(&self, key: &NodeKey) -> usize {
        usize::from(key.as_bytes()[1]) & self.sets.len().wrapping_sub(1)
    }

    #[cold]
    fn look_up(&mut self, key: &NodeKey, table: &Table, sender: Option<&Account>) -> Option<(Route, u32)> {
        let account = table.find(key)?;
        let route = (account.route()?, account.tenant_id());
        self.forget_departed(key);
        if let Some(sender) = sender {
            table.note_recipient(sender, *key);
        }
        // An entry can keep a departed peer's account alive, so none is added while that memory is over budget.
        if table.peer_memory.used() > table.peer_memory.limit() {
            return Some(route);
        }
        while self.sets.get(self.place(key)).is_none_or(|set| set[1].is_some()) && self.grow(table) {}
        self.insert(account);
        Some(route)
    }

    fn can_grow(&self) -> bool {
        self.sets.len() * 2 < CACHED_DESTINATIONS
    }

    fn grow(&mut self, table: &Table) -> bool {
        let sets = (self.sets.len() * 2).max(1);
        let cost = (sets * size_of::<Set>()).saturating_sub(FREE_PEER_BYTES);
        if !self.can_grow() || !self.charge.get_or_insert_with(|| table.peer_memory.force(0)).try_resize(cost)
        {
            return false;
        }
        let old = std::mem::replace(&mut self.sets, vec![Set::default(); sets]);
        for account in old.into_iter().flatten().flatten() {
            self.insert(account);
        }
        true
    }

    /// An entry keeps its account alive. A cache that can grow misses only for a new peer, so it can afford
    /// to look everywhere. A full one may miss for every packet, and looks only where `newcomer` goes.
    fn forget_departed(&mut self, newcomer: &NodeKey) {
        let place = self.place(newcomer);
        let sets = if self.can_grow() { 0..self.sets.len() } else { place..place + 1 };
        for set in &mut self.sets[sets] {
            for entry in set.iter_mut() {
                drop(entry.take_if(|account| account.route().is_none()));
            }
            set.sort_by_key(Option::is_none);
        }
    }

    fn insert(&mut self, account: Arc<Account>) {
        let place = self.place(&account.key);
        self.sets[place][1] = self.sets[place][0].replace(account);
    }
}

#[cfg(test)]
mod tests {
    use crate::recipients::PEERS_TOLD_OF_LEAVING;

    use super::*;

    #[test]
    fn peers_that_have_left_take_no_room_from_those_that_come() {
        let table = Table::default();
        let mut cache = Destinations::default();
        let route = Route::new(0, 0, 0);
        let sender = table.account(NodeKey::from_bytes([0xff; 32]), None);
        let mut last = None::<Arc<Account>>;
        for number in 0..2 * PEERS_TOLD_OF_LEAVING as u16 {
            let peer = table
                .account(NodeKey::from_bytes(std::array::from_fn(|at| number.to_be_bytes()[at % 2])), None);
            peer.set_internal(route);
            assert_eq!(cache.route(&peer.key, &table, &sender), Some(route));
            last.replace(peer).map(|gone| gone.leave(route));
        }
        let told = sender.leave(route);
        assert!(told.contains(&last.unwrap().key) && told.len() < 8 && cache.sets.len() == 1);
    }

    #[test]
    fn a_spent_share_costs_lookups_and_no_packet_and_all_of_it_comes_back() {
        const SHARE: usize = 4096;
        let table = Table::new(relayd_common::Share::new(SHARE), usize::MAX);
        let mut cache = Destinations::default();
        let route = Route::new(0, 0, 0);
        let sender = table.account(NodeKey::from_bytes([0xff; 32]), None);
        let peers: Vec<_> =
            (0..200).map(|number| table.account(NodeKey::from_bytes([number; 32]), None)).collect();
        for peer in &peers {
            peer.set_internal(route);
            assert_eq!(cache.route(&peer.key, &table, &sender), Some(route));
        }
        assert!((SHARE / 2..=SHARE).contains(&table.peer_memory.used()));
        peers.into_iter().for_each(|peer| drop(peer.leave(route)));
        assert!(table.peer_memory.used() > SHARE, "the departed are charged while the cache keeps them");
        cache.clear();
        table.forget_departed(&sender);
        assert_eq!(table.peer_memory.used(), 0);
    }

    #[test]
    fn a_new_peer_frees_the_accounts_of_all_that_have_left() {
        let table = Table::default();
        let mut cache = Destinations::default();
        let route = Route::new(0, 0, 0);
        let mut meet = |number| {
            let peer = table.account(NodeKey::from_bytes([number; 32]), None);
            peer.set_internal(route);
            assert_eq!(cache.route_forwarded(&peer.key, &table), Some(route));
            peer
        };
        let peers: Vec<_> = (0..8).map(&mut meet).collect();
        peers.into_iter().for_each(|peer| drop(peer.leave(route)));
        let newcomer = meet(8);
        assert_eq!(table.accounts().iter().map(|account| account.key).collect::<Vec<_>>(), [newcomer.key]);
    }
}
