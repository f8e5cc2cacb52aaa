//! The places of connections that have not logged in, and who gives way when all are taken.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use relayd_common::Moment;

/// How long a connection that has not logged in keeps its place when all are taken. After that the oldest gives way.
const PENDING_GRACE: Duration = Duration::from_secs(2);
/// A network that has these places divided by this gives way to any other at once.
const PENDING_HEAVY: usize = 8;
/// Once none of such a network's connections has logged in for this long, its further ones are refused.
const PENDING_STALL: Duration = Duration::from_millis(500);

/// An IPv4 address or an IPv6 /64. `None` for a trusted proxy, behind which may be anyone.
pub(super) type Network = Option<u64>;

/// Each holder has an `H`, whose drop tells it to leave.
pub(super) struct Places<H> {
    /// By a number that counts up, so the oldest first.
    holders: BTreeMap<u64, Holder<H>>,
    by_network: HashMap<u64, Held>,
    /// The network that had the most when one of its connections last came.
    heaviest: u64,
    /// Holders that were told to leave and still have their socket.
    leaving: usize,
    last_number: u64,
}

struct Held {
    numbers: BTreeSet<u64>,
    /// When the first of them came, or one last logged in.
    progressed: Moment,
}

struct Holder<H> {
    network: Network,
    since: Moment,
    _handle: H,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Answer {
    /// With the number to pass to [`Places::release`].
    Granted(u64),
    /// Ask again when a place is released, or after a while.
    Wait,
    Refused,
}

impl<H> Places<H> {
    pub fn new() -> Self {
        Self { holders: BTreeMap::new(), by_network: HashMap::new(), heaviest: 0, leaving: 0, last_number: 0 }
    }

    pub fn ask(
        &mut self,
        network: Network,
        places: usize,
        now: Moment,
        handle: impl FnOnce() -> H,
    ) -> Answer {
        if self.holders.len() + self.leaving < places {
            return Answer::Granted(self.insert(Holder { network, since: now, _handle: handle() }));
        }
        if self.holders.len() < places {
            return Answer::Wait;
        }
        let age = |number: &u64| self.holders.get(number).map(|holder| now.since(holder.since));
        let is_heavy = |network: u64| self.count(network) >= (places / PENDING_HEAVY).max(2);
        let oldest_of = |network: u64| self.by_network.get(&network)?.numbers.first();

        let own = network.filter(|&network| is_heavy(network));
        let rival = (own.is_none() && is_heavy(self.heaviest)).then(|| oldest_of(self.heaviest)).flatten();
        let overdue = self.holders.keys().next().filter(|oldest| age(oldest) >= Some(PENDING_GRACE));
        if let Some(&number) = rival.or(overdue) {
            self.remove(number);
            self.leaving += 1;
        } else if own.is_some_and(|own| now.since(self.by_network[&own].progressed) >= PENDING_STALL) {
            // Were it to wait, everyone behind it in the kernel's queue would too.
            return Answer::Refused;
        }
        Answer::Wait
    }

    pub fn note_login(&mut self, number: u64, now: Moment) {
        let network = self.holders.get(&number).and_then(|holder| holder.network);
        if let Some(held) = network.and_then(|network| self.by_network.get_mut(&network)) {
            held.progressed = now;
        }
    }

    pub fn release(&mut self, number: u64) {
        if !self.remove(number) {
            self.leaving -= 1;
        }
    }

    fn count(&self, network: u64) -> usize {
        self.by_network.get(&network).map_or(0, |held| held.numbers.len())
    }

    fn insert(&mut self, holder: Holder<H>) -> u64 {
        self.last_number += 1;
        if let Some(network) = holder.network {
            let first = || Held { numbers: BTreeSet::new(), progressed: holder.since };
            self.by_network.entry(network).or_insert_with(first).numbers.insert(self.last_number);
            if self.count(network) > self.count(self.heaviest) {
                self.heaviest = network;
            }
        }
        self.holders.insert(self.last_number, holder);
        self.last_number
    }

    fn remove(&mut self, number: u64) -> bool {
        let Some(holder) = self.holders.remove(&number) else { return false };
        if let Some(network) = holder.network
            && self
                .by_network
                .get_mut(&network)
                .is_some_and(|own| own.numbers.remove(&number) && own.numbers.is_empty())
        {
            self.by_network.remove(&network);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACES: usize = 32;

    fn full(network: impl Fn(u64) -> Network) -> Places<()> {
        let mut places = Places::new();
        for number in 1..=PLACES as u64 {
            assert_eq!(places.ask(network(number), PLACES, Moment::START, || ()), Answer::Granted(number));
        }
        places
    }

    #[test]
    fn a_flood_from_one_network_gives_way_to_any_other_at_once_and_is_refused_once_it_stalls() {
        let mut places = full(|number| Some(if number == 1 { 5 } else { 6 }));
        assert_eq!(places.ask(Some(6), PLACES, Moment::START, || ()), Answer::Wait);
        assert_eq!(places.ask(Some(6), PLACES, Moment::START + PENDING_STALL, || ()), Answer::Refused);
        places.note_login(9, Moment::START + PENDING_STALL);
        assert_eq!(places.ask(Some(6), PLACES, Moment::START + PENDING_STALL, || ()), Answer::Wait);
        for _ in 0..3 {
            assert_eq!(places.ask(Some(7), PLACES, Moment::START, || ()), Answer::Wait);
        }
        assert!(places.holders.contains_key(&1) && !places.holders.contains_key(&2) && places.leaving == 1);
        places.release(2);
        assert_eq!(places.ask(Some(7), PLACES, Moment::START, || ()), Answer::Granted(33));
    }

    #[test]
    fn among_equals_and_behind_a_proxy_the_oldest_gives_way_after_its_grace() {
        for (mut places, newcomer) in [(full(Some), Some(99)), (full(|_| None), None)] {
            places.ask(newcomer, PLACES, Moment::START + PENDING_STALL, || ());
            assert_eq!(places.leaving, 0);
            places.ask(newcomer, PLACES, Moment::START + PENDING_GRACE, || ());
            assert!(!places.holders.contains_key(&1));
            (1..=PLACES as u64).for_each(|number| places.release(number));
            assert!(places.holders.is_empty() && places.by_network.is_empty() && places.leaving == 0);
        }
    }
}
