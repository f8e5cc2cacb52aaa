//! Every peer-relay endpoint, by VNI, by pair of keys, by owner and by deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use relayd_common::Moment;
use relayd_common::limits::udp::{MAX_ENDPOINTS, MAX_ENDPOINTS_PER_OWNER};
use relayd_common::sync::RwLock;
use relayd_wire::geneve::MAX_VNI;
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};

use crate::{Account, Endpoint, EndpointEnd};

/// Why no endpoint was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllocateError {
    #[error("an endpoint needs the disco keys of two different clients, neither zero nor the relay's own")]
    UnusableKeys,
    #[error("the peer relay has its limit of {0} endpoints; try again when some have expired")]
    Full(usize),
    #[error(
        "this key has its limit of {MAX_ENDPOINTS_PER_OWNER} endpoints; try again when some have expired"
    )]
    OwnerFull,
}

pub struct Allocation {
    pub endpoint: Arc<Endpoint>,
    /// False if the pair had it already.
    pub is_new: bool,
}

pub struct Endpoints(RwLock<Index>);

impl Default for Endpoints {
    fn default() -> Self {
        Self::new(MAX_ENDPOINTS)
    }
}

/// Ordered maps, because strangers choose the keys and forwarding does not come here.
#[derive(Default)]
struct Index {
    by_vni: BTreeMap<u32, Entry>,
    by_pair: BTreeMap<[DiscoKey; 2], Arc<Endpoint>>,
    by_owner: BTreeSet<(NodeKey, u32)>,
    /// Traffic only moves a deadline later, so an endpoint is looked at again when its old one comes.
    by_check: BTreeSet<(Moment, u32)>,
    limit: usize,
    last_vni: u32,
    last_lamport_id: u64,
}

struct Entry {
    endpoint: Arc<Endpoint>,
    check_at: Moment,
}

impl Endpoints {
    pub(crate) fn new(limit: usize) -> Self {
        Self(RwLock::new(Index { limit: limit.min(MAX_ENDPOINTS), ..Index::default() }))
    }

    /// Makes an endpoint for a pair of keys, or gives the one that it has a new bind lifetime.
    pub fn allocate(
        &self,
        server: &SecretKey,
        mut keys: [DiscoKey; 2],
        owner: Option<Arc<Account>>,
        now: Moment,
    ) -> Result<Allocation, AllocateError> {
        keys.sort();
        if keys[0] == keys[1] || keys.contains(&server.disco_key()) || keys[0].as_bytes() == &[0; 32] {
            return Err(AllocateError::UnusableKeys);
        }
        if let Some(existing) = self.0.read().existing_or_room(&keys, owner.as_deref(), now)? {
            return Ok(existing);
        }
        // The curve arithmetic happens outside the lock, which shards take for handshakes.
        let shared = keys.map(|key| server.shared_with(key.as_bytes()));
        let mut index = self.0.write();
        if let Some(existing) = index.existing_or_room(&keys, owner.as_deref(), now)? {
            return Ok(existing);
        }
        let vni = index.next_vni();
        index.last_lamport_id += 1;
        let endpoint = Arc::new(Endpoint::new(vni, index.last_lamport_id, keys, shared, owner, now));
        index.by_pair.insert(keys, endpoint.clone());
        index.by_owner.extend(endpoint.owner.as_ref().map(|owner| (owner.key, vni)));
        index.schedule(endpoint.clone(), endpoint.deadline().0);
        Ok(Allocation { endpoint, is_new: true })
    }

    pub fn get(&self, vni: u32) -> Option<Arc<Endpoint>> {
        self.0.read().by_vni.get(&vni).map(|entry| entry.endpoint.clone())
    }

    /// In order of VNI.
    pub fn all(&self) -> Vec<Arc<Endpoint>> {
        self.0.read().by_vni.values().map(|entry| entry.endpoint.clone()).collect()
    }

    pub fn count(&self) -> usize {
        self.0.read().by_vni.len()
    }

    /// When [`Self::expire_one`] next has work.
    pub fn next_check(&self) -> Option<Moment> {
        self.0.read().by_check.first().map(|&(at, _)| at)
    }

    /// Ends one endpoint whose time is up. The lock is held for one endpoint at a time.
    pub fn expire_one(&self, now: Moment) -> Option<(Arc<Endpoint>, EndpointEnd)> {
        loop {
            let mut index = self.0.write();
            index.by_check.first().filter(|&&(at, _)| at <= now)?;
            let (_, vni) = index.by_check.pop_first()?;
            let endpoint = index.by_vni.get(&vni)?.endpoint.clone();
            match endpoint.deadline() {
                (deadline, why) if deadline <= now => return index.remove(vni).map(|ended| (ended, why)),
                (deadline, _) => index.schedule(endpoint, deadline),
            }
        }
    }

    pub fn end(&self, vni: u32) -> Option<Arc<Endpoint>> {
        self.0.write().remove(vni)
    }

    /// Ends the endpoints that a key owns.
    pub fn end_owned_by(&self, key: &NodeKey) -> Vec<Arc<Endpoint>> {
        let mut index = self.0.write();
        let owned: Vec<u32> = index.owned_by(*key).collect();
        owned.into_iter().filter_map(|vni| index.remove(vni)).collect()
    }
}

impl Index {
    fn existing_or_room(
        &self,
        keys: &[DiscoKey; 2],
        owner: Option<&Account>,
        now: Moment,
    ) -> Result<Option<Allocation>, AllocateError> {
        if let Some(endpoint) = self.by_pair.get(keys) {
            endpoint.offer_again(now);
            Ok(Some(Allocation { endpoint: endpoint.clone(), is_new: false }))
        } else if self.by_vni.len() >= self.limit {
            Err(AllocateError::Full(self.limit))
        } else if owner.is_some_and(|owner| self.owned_by(owner.key).count() >= MAX_ENDPOINTS_PER_OWNER) {
            Err(AllocateError::OwnerFull)
        } else {
            Ok(None)
        }
    }

    fn owned_by(&self, key: NodeKey) -> impl Iterator<Item = u32> {
        self.by_owner.range((key, 0)..=(key, MAX_VNI)).map(|&(_, vni)| vni)
    }

    /// Goes round from 1, so that a VNI rests as long as it can. There are far more than endpoints.
    fn next_vni(&mut self) -> u32 {
        loop {
            self.last_vni = self.last_vni % MAX_VNI + 1;
            if !self.by_vni.contains_key(&self.last_vni) {
                return self.last_vni;
            }
        }
    }

    fn schedule(&mut self, endpoint: Arc<Endpoint>, check_at: Moment) {
        self.by_check.insert((check_at, endpoint.vni));
        self.by_vni.insert(endpoint.vni, Entry { endpoint, check_at });
    }

    fn remove(&mut self, vni: u32) -> Option<Arc<Endpoint>> {
        let Entry { endpoint, check_at } = self.by_vni.remove(&vni)?;
        self.by_check.remove(&(check_at, vni));
        self.by_pair.remove(&endpoint.keys);
        if let Some(owner) = &endpoint.owner {
            self.by_owner.remove(&(owner.key, vni));
        }
        endpoint.end();
        Some(endpoint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vnis_wrap_past_zero_and_past_those_in_use() {
        let (endpoints, server) = (Endpoints::default(), SecretKey::generate());
        let allocate = |n: u8| {
            let keys = [[n; 32], [0xff; 32]].map(DiscoKey::from_bytes);
            endpoints.allocate(&server, keys, None, Moment::START).unwrap().endpoint.vni
        };
        assert_eq!(allocate(1), 1);
        endpoints.0.write().last_vni = MAX_VNI - 1;
        assert_eq!([allocate(2), allocate(3)], [MAX_VNI, 2]);
    }
}
