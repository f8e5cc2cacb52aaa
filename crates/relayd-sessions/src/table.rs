use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use relayd_common::{Counter, Share};
use relayd_wire::key::NodeKey;

use crate::account::Stripe;
use crate::logins::Logins;
use crate::{Account, Connection, Endpoints, Flows, Journal};

const STRIPES: usize = 64;

/// The sessions of every protocol.
pub struct Table {
    stripes: [Arc<Stripe>; STRIPES],
    pub endpoints: Endpoints,
    /// The open flows of every UDP service.
    pub flows: Flows,
    /// Pays for what keys remember of their peers.
    pub peer_memory: Share,
    pub journal: Journal,
    /// Says whether a key that is connected to another server is kept out of this one.
    pub screen: OnceLock<Box<Screen>>,
    /// Whether anybody is.
    pub has_blocks: AtomicBool,
    /// Clients that were told of a peer that has left.
    pub gone_notices: Counter,
}

pub type Screen = dyn Fn(&NodeKey) -> bool + Send + Sync;

impl Default for Table {
    fn default() -> Self {
        Self::new(Share::default(), usize::MAX)
    }
}

impl Table {
    pub fn new(peer_memory: Share, most_endpoints: usize) -> Self {
        let stripes = std::array::from_fn(|_| Arc::default());
        let flows = Flows::default();
        let journal = Journal::default();
        let endpoints = Endpoints::new(most_endpoints, flows.clone(), journal.clone());
        Self {
            stripes,
            endpoints,
            flows,
            peer_memory,
            journal,
            screen: OnceLock::new(),
            has_blocks: false.into(),
            gone_notices: Counter::default(),
        }
    }

    fn stripe(&self, key: &NodeKey) -> &Arc<Stripe> {
        &self.stripes[usize::from(key.as_bytes()[0]) % STRIPES]
    }

    pub fn find(&self, key: &NodeKey) -> Option<Arc<Account>> {
        self.stripe(key).read().get(key)?.upgrade()
    }

    fn holds(&self, key: &NodeKey) -> bool {
        self.stripe(key).read().contains_key(key)
    }

    /// Records that `recipient` has received from `sender`, and so must be told when `sender` leaves.
    pub fn note_recipient(&self, sender: &Account, recipient: NodeKey) {
        sender.with_recipients(|list| list.insert(recipient, &self.peer_memory, |key| self.holds(key)));
    }

    /// Drops the recipients of `sender` that have no account any more.
    pub fn forget_departed(&self, sender: &Account) {
        sender.with_recipients(|list| list.forget_departed(|key| self.holds(key)));
    }

    /// The account of `key`, made if need be. A tenant given here stands until admission next decides.
    pub fn account(&self, key: NodeKey, tenant: Option<Arc<str>>) -> Arc<Account> {
        let stripe = self.stripe(&key);
        let account = {
            let mut accounts = stripe.write();
            let entry = accounts.entry(key).or_default();
            entry.upgrade().unwrap_or_else(|| {
                let account = Arc::new(Account::new(
                    key,
                    Arc::downgrade(stripe),
                    Some(self.peer_memory.force(0)),
                    &self.journal,
                ));
                *entry = Arc::downgrade(&account);
                account
            })
        };
        if let Some(tenant) = tenant {
            account.set_tenant(tenant);
        }
        account
    }

    pub fn accounts(&self) -> Vec<Arc<Account>> {
        let mut accounts = Vec::new();
        for stripe in &self.stripes {
            accounts.extend(stripe.read().values().filter_map(Weak::upgrade));
        }
        accounts
    }

    /// The same with the payers that it does not hold. An account may come twice.
    pub fn payers(&self) -> Vec<Arc<Account>> {
        let mut payers = self.accounts();
        for flow in self.flows.all() {
            payers.extend(flow.legs.iter().map(|leg| leg.payer.clone()));
        }
        payers
    }

    /// Marks every admission answer in flight as stale. Call it after the sources have changed, and then review
    /// every key that has a pass.
    pub fn void_answers(&self) {
        for account in self.accounts().iter() {
            account.with_logins(Logins::void_answers);
        }
    }

    /// Every DERP connection, and whether it is the one that receives for its key.
    pub fn connections(&self) -> Vec<(Arc<Connection>, bool)> {
        let with_activity = |connection: Arc<Connection>| {
            let active = connection.account.route() == Some(connection.route);
            (connection, active)
        };
        self.accounts().iter().flat_map(|account| account.connections()).map(with_activity).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use relayd_common::Moment;
    use relayd_common::limits::derp::CONNECTIONS_PER_KEY;

    use super::*;
    use crate::{Destinations, Route};

    fn key(number: u8) -> NodeKey {
        NodeKey::from_bytes([number; 32])
    }

    fn connect(table: &Table, number: u8, route: Route) -> Option<Arc<Connection>> {
        let account = table.account(key(number), None);
        account.join(Connection::new(account.clone(), route, ([127, 0, 0, 1], 1).into(), Moment::START))
    }

    #[test]
    fn a_route_keeps_its_parts() {
        let route = Route::new(255, Route::SLOTS - 1, u32::MAX - 1);
        assert_eq!((route.shard(), route.slot(), route.generation()), (255, Route::SLOTS - 1, u32::MAX - 1));
    }

    #[test]
    fn one_connection_too_many_crowds_out_the_oldest() {
        let table = Table::default();
        assert!((0..CONNECTIONS_PER_KEY).all(|slot| connect(&table, 1, Route::new(0, slot, 0)).is_none()));
        assert_eq!(connect(&table, 1, Route::new(1, 0, 0)).unwrap().route, Route::new(0, 0, 0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn cached_lookups_agree_with_a_model(steps in prop::collection::vec((0..4, 0..48u8, any::<usize>()), 0..400)) {
            let table = Table::default();
            let sender = table.account(key(200), None);
            let mut cache = Destinations::default();
            let mut model: Vec<Vec<Route>> = vec![Vec::new(); 48];
            for (generation, (action, number, pick)) in steps.into_iter().enumerate() {
                let routes = &mut model[usize::from(number)];
                if action < 2 {
                    routes.push(Route::new(0, 0, generation as u32));
                    connect(&table, number, Route::new(0, 0, generation as u32));
                } else if !routes.is_empty() {
                    let route = routes.remove(pick % routes.len());
                    let account = table.find(&key(number)).unwrap();
                    if action == 2 {
                        account.leave(route);
                        account.leave(route);
                    } else {
                        account.note_speaker(route);
                        routes.push(route);
                    }
                }
                for probe in [usize::from(number), pick % 48] {
                    prop_assert_eq!(cache.route(&key(probe as u8), &table, &sender), model[probe].last().copied());
                }
            }
            for (connection, _) in table.connections() {
                connection.account.leave(connection.route);
            }
            drop((cache, sender));
            prop_assert!(table.stripes.iter().all(|stripe| stripe.read().is_empty()));
        }
    }
}
