use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use relayd_common::Moment;

use crate::NodeKey;

/// The address and the edition of a question.
type Asked = (IpAddr, u32);

/// When and from where keys were last seen, within a bound on their age and their number.
pub(super) struct Recent {
    entries: HashMap<NodeKey, (Moment, Asked)>,
    by_age: BTreeSet<(Moment, NodeKey)>,
    lifetime: Duration,
    capacity: usize,
}

impl Recent {
    pub fn new(lifetime: Duration, capacity: usize) -> Self {
        Self { entries: HashMap::new(), by_age: BTreeSet::new(), lifetime, capacity }
    }

    /// The entry's age, and what was asked.
    pub fn get(&self, key: &NodeKey, now: Moment) -> Option<(Duration, Asked)> {
        self.entries
            .get(key)
            .map(|&(at, asked)| (now.since(at), asked))
            .filter(|&(age, _)| age < self.lifetime)
    }

    pub fn insert(&mut self, key: NodeKey, asked: Asked, now: Moment) {
        self.remove(&key);
        while let Some(&(at, oldest)) = self.by_age.first()
            && (self.entries.len() >= self.capacity || now.since(at) >= self.lifetime)
        {
            self.remove(&oldest);
        }
        self.entries.insert(key, (now, asked));
        self.by_age.insert((now, key));
    }

    pub fn remove(&mut self, key: &NodeKey) {
        if let Some((at, _)) = self.entries.remove(key) {
            self.by_age.remove(&(at, *key));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entry_that_was_renewed_longest_ago_makes_room() {
        let (mut recent, key) = (Recent::new(Duration::MAX, 2), |byte| NodeKey::from_bytes([byte; 32]));
        for (micros, byte) in [(0, 1), (1, 2), (2, 1), (3, 3)] {
            recent.insert(key(byte), ([127, 0, 0, 1].into(), 0), Moment::from_micros(micros));
        }
        assert_eq!(
            [1, 2, 3].map(|byte| recent.get(&key(byte), Moment::START).is_some()),
            [true, false, true]
        );
    }
}
