//! `/bootstrap-dns`: the addresses of a few names, for clients whose own DNS is broken. Requests are answered
//! from memory and never cause a lookup.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use hyper::Uri;
use parking_lot::{Mutex, RwLock};
use rand::seq::SliceRandom;
use relayd_common::limits::site::{BOOTSTRAP_REFRESH, BOOTSTRAP_RETRY, QUERIED_NAMES};
use relayd_common::{Reason, Tally, reasons};

use super::query::parameter;
use super::rollout;
use crate::config::BootstrapName;

reasons! {
    /// What is counted, under derper's names.
    enum Count {
        Requests = "requests",
        PublishedHits = "published_hits",
        PublishedMisses = "published_misses",
        UnpublishedHits = "unpublished_hits",
        UnpublishedMisses = "unpublished_misses",
        UnpublishedPercentMisses = "unpublished_percent_misses",
    }
}

struct Entry {
    name: String,
    published: bool,
    /// The TXT record that holds `percent`.
    record: Option<String>,
    found: RwLock<Found>,
}

#[derive(Default)]
struct Found {
    addresses: Vec<IpAddr>,
    /// The share of clients that get an unpublished name.
    percent: u8,
}

pub(crate) struct Bootstrap {
    entries: Vec<Entry>,
    counts: Tally<Count>,
    /// Hashes, so that a stranger's long names take no room.
    queried: Mutex<HashSet<u64>>,
    seed: RandomState,
}

impl Bootstrap {
    pub fn new(names: &[BootstrapName]) -> Self {
        let entry = |BootstrapName { name, published, record }| Entry {
            name,
            published,
            record,
            found: RwLock::default(),
        };
        Self {
            entries: names.iter().cloned().map(entry).collect(),
            counts: Tally::default(),
            queried: Mutex::default(),
            seed: RandomState::new(),
        }
    }

    /// Under derper's names.
    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        let counts = Count::ALL.iter().map(|&count| (count.label(), self.counts.get(count)));
        counts.chain([("queried_domains", self.queried_names() as u64)]).collect()
    }

    /// Starts a task for each name, so that a slow one holds up no other.
    pub fn keep_fresh(self: &Arc<Self>) {
        for index in 0..self.entries.len() {
            let bootstrap = self.clone();
            tokio::spawn(async move {
                let entry = &bootstrap.entries[index];
                let mut failing = false;
                loop {
                    let outcome = entry.refresh().await;
                    if let (Err(cause), false) = (&outcome, failing) {
                        tracing::warn!(
                            "bootstrap DNS cannot look up {}, and keeps trying: {cause}",
                            entry.name
                        );
                    }
                    failing = outcome.is_err();
                    tokio::time::sleep(if failing { BOOTSTRAP_RETRY } else { BOOTSTRAP_REFRESH }).await;
                }
            });
        }
    }

    /// A JSON object of names and their addresses.
    pub fn answer(&self, uri: &Uri, client: IpAddr) -> String {
        self.counts.add(Count::Requests, 1);
        let asked = parameter(uri, "q").and_then(|name| self.look_for(&name, client));
        let listed = self.entries.iter().filter(|entry| entry.published && asked.is_none()).chain(asked);
        let mut names = BTreeMap::new();
        for entry in listed.filter(|entry| entry.is_known()) {
            let mut addresses = entry.found.read().addresses.clone();
            // Clients try them in order, and should not all favour one family.
            addresses.shuffle(&mut rand::rng());
            names.insert(&entry.name, addresses);
        }
        serde_json::to_string_pretty(&names).unwrap_or_default()
    }

    /// Counts a question, and returns the unpublished entry that answers it.
    fn look_for(&self, name: &str, client: IpAddr) -> Option<&Entry> {
        let mut queried = self.queried.lock();
        if queried.insert(self.seed.hash_one(name)) && queried.len() > QUERIED_NAMES {
            queried.clear();
        }
        drop(queried);
        let find = |published| {
            self.entries
                .iter()
                .find(|entry| entry.published == published && entry.name.eq_ignore_ascii_case(name))
        };
        if let Some(entry) = find(false).filter(|entry| entry.is_known()) {
            self.counts.add(Count::UnpublishedHits, 1);
            if lot(client) < entry.found.read().percent {
                return Some(entry);
            }
            self.counts.add(Count::UnpublishedPercentMisses, 1);
        }
        let outcome = match find(true) {
            Some(entry) if entry.is_known() => Count::PublishedHits,
            Some(_) => Count::PublishedMisses,
            None => Count::UnpublishedMisses,
        };
        self.counts.add(outcome, 1);
        None
    }

    fn queried_names(&self) -> usize {
        self.queried.lock().len()
    }
}

/// From 0 to 99. The hash has no secret seed, so that a client draws the same at every relay.
fn lot(client: IpAddr) -> u8 {
    let mut hasher = DefaultHasher::new();
    client.hash(&mut hasher);
    (hasher.finish() % 100) as u8
}

impl Entry {
    fn is_known(&self) -> bool {
        !self.found.read().addresses.is_empty()
    }

    /// A failure keeps the last good answer, since clients come here when DNS is in trouble.
    async fn refresh(&self) -> io::Result<()> {
        let found = tokio::net::lookup_host((self.name.as_str(), 0)).await?;
        let mut addresses: Vec<_> = found.map(|address| address.ip()).collect();
        addresses.sort();
        addresses.dedup();
        let percent = match &self.record {
            Some(record) => rollout::percent(record).await?,
            None => 100,
        };
        *self.found.write() = Found { addresses, percent };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollout_reaches_its_share_of_clients_and_keeps_them_as_it_grows() {
        let bootstrap = Bootstrap::new(&[BootstrapName::parse("a.test/share.test", false).unwrap()]);
        let reached = |percent| {
            *bootstrap.entries[0].found.write() = Found { addresses: vec![[192, 0, 2, 1].into()], percent };
            let asks = |&n: &u32| bootstrap.look_for("a.test", IpAddr::V4(n.into())).is_some();
            (0..2000).filter(asks).collect::<HashSet<_>>()
        };
        let [none, some, more, all] = [0, 30, 60, 100].map(reached);
        assert_eq!((none.len(), all.len()), (0, 2000));
        assert!((500..700).contains(&some.len()) && some.is_subset(&more));
    }

    #[test]
    fn the_names_that_strangers_ask_for_are_bounded() {
        let bootstrap = Bootstrap::new(&[]);
        for n in 0..QUERIED_NAMES + 3 {
            assert_eq!(bootstrap.answer(&format!("/?q={n}").parse().unwrap(), [192, 0, 2, 1].into()), "{}");
        }
        assert_eq!(bootstrap.queried_names(), 2);
    }
}
