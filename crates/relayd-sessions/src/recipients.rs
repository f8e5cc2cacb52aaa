use relayd_common::{Charge, Share};
use relayd_wire::key::NodeKey;

/// Peers that are told when a key leaves.
pub(crate) const PEERS_TOLD_OF_LEAVING: usize = 4096;
/// What a client may remember of its peers without a charge, in each of its two lists.
pub(crate) const FREE_PEER_BYTES: usize = 256;

/// The keys that have received from one key, and are told when it leaves. Without room in the budget a key is
/// left out, and finds out by its own timers.
#[derive(Debug, Default)]
pub(crate) struct Recipients {
    /// Sorted.
    keys: Vec<NodeKey>,
    /// Keys since the departed were last removed.
    newcomers: usize,
    charge: Option<Charge>,
}

impl Recipients {
    /// Now and then it prunes the keys that are no longer known, or a long-lived client would fill up with them.
    pub fn insert(&mut self, key: NodeKey, memory: &Share, is_known: impl Fn(&NodeKey) -> bool) {
        if self.keys.binary_search(&key).is_ok() {
            return;
        }
        self.newcomers += 1;
        if self.newcomers * 2 > self.keys.len() {
            self.forget_departed(is_known);
        }
        if (self.keys.len() < self.keys.capacity() || self.grow(memory))
            && let Err(place) = self.keys.binary_search(&key)
        {
            self.keys.insert(place, key);
        }
    }

    pub fn forget_departed(&mut self, is_known: impl Fn(&NodeKey) -> bool) {
        self.newcomers = 0;
        self.keys.retain(is_known);
        if self.keys.len() * 2 < self.keys.capacity() {
            self.keys.shrink_to_fit();
            if let Some(charge) = &mut self.charge {
                charge.resize(cost(self.keys.capacity()));
            }
        }
    }

    fn grow(&mut self, memory: &Share) -> bool {
        let length = self.keys.len();
        let capacity = (length + (length / 4).max(4)).min(PEERS_TOLD_OF_LEAVING);
        let charge = self.charge.get_or_insert_with(|| memory.force(0));
        let has_room = capacity > length && charge.try_resize(cost(capacity));
        if has_room {
            self.keys.reserve_exact(capacity - length);
        }
        has_room
    }

    pub fn into_keys(self) -> Vec<NodeKey> {
        self.keys
    }
}

fn cost(capacity: usize) -> usize {
    (capacity * size_of::<NodeKey>()).saturating_sub(FREE_PEER_BYTES)
}
