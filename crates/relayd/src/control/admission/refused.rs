//! The keys that no tailnet listed when they last tried to log in.

use std::collections::VecDeque;
use std::net::SocketAddr;

use relayd_common::Moment;
use relayd_common::limits::problems::{RECENT, REFUSALS, REFUSED_KEYS};

use crate::{Applicant, NodeKey};

/// The latest first.
#[derive(Default)]
pub(super) struct Refused(VecDeque<Entry>);

struct Entry {
    key: NodeKey,
    address: SocketAddr,
    count: u32,
    latest: Moment,
}

impl Refused {
    pub fn note(&mut self, &Applicant { key, address, .. }: &Applicant, now: Moment) {
        let before = self.0.iter().find(|entry| entry.key == key).map_or(0, |entry| entry.count);
        self.forget(&key);
        self.0.truncate(REFUSED_KEYS - 1);
        self.0.push_front(Entry { key, address, count: before.saturating_add(1), latest: now });
    }

    pub fn has(&self, key: &NodeKey) -> bool {
        self.0.iter().any(|entry| entry.key == *key)
    }

    pub fn forget(&mut self, key: &NodeKey) {
        self.0.retain(|entry| entry.key != *key);
    }

    /// Those that keep trying, as a node does and a scanner or the doctor does not.
    pub fn persistent(&self, now: Moment) -> Vec<(NodeKey, SocketAddr)> {
        let keeps_trying = |entry: &&Entry| entry.count >= REFUSALS && now.since(entry.latest) < RECENT;
        self.0.iter().filter(keeps_trying).map(|entry| (entry.key, entry.address)).collect()
    }
}
