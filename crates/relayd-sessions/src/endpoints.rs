//! Every peer-relay endpoint, by VNI, by pair of keys, by owner, by party and by deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::limits::udp::{MAX_ENDPOINTS, MAX_ENDPOINTS_PER_OWNER, MAX_PARTIES};
use relayd_common::sync::RwLock;
use relayd_common::{Moment, leaves_room};
use relayd_wire::geneve::MAX_VNI;
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};

use crate::endpoint::{Service, deadline};
use crate::{Account, Endpoint, EndpointEnd, EndpointImage, Flows, Journal};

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
        Self::new(MAX_ENDPOINTS, Flows::default(), Journal::default())
    }
}

/// Ordered maps, because strangers choose the keys and forwarding does not come here.
#[derive(Default)]
struct Index {
    by_vni: BTreeMap<u32, Entry>,
    by_pair: BTreeMap<[DiscoKey; 2], Arc<Endpoint>>,
    by_owner: BTreeSet<(NodeKey, u32)>,
    by_party: BTreeSet<(NodeKey, u32)>,
    /// Traffic only moves a deadline later, so it is not updated here until the old one comes.
    by_check: BTreeSet<(Moment, u32)>,
    by_tenant: BTreeMap<Arc<str>, usize>,
    service: Service,
    limit: usize,
    last_vni: u32,
    last_lamport_id: u64,
}

struct Entry {
    endpoint: Arc<Endpoint>,
    check_at: Moment,
    /// Its owner's when it was made.
    tenant: Option<Arc<str>>,
    /// Whether [`Endpoints::name_parties_once`] has been called.
    is_named: bool,
}

impl Endpoints {
    pub(crate) fn new(limit: usize, flows: Flows, journal: Journal) -> Self {
        let service = Service { flows, journal, ..Service::default() };
        Self(RwLock::new(Index { service, limit: limit.min(MAX_ENDPOINTS), ..Index::default() }))
    }

    /// Sets the socket address that flows report. Call it before the first allocation.
    pub fn serve_on(&self, socket: SocketAddr) {
        self.0.write().service.socket = socket;
    }

    /// Makes an endpoint for a pair of keys, or gives the one that it has a new bind lifetime. Follows udprelay's
    /// `AllocateEndpoint`.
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
        let shared = keys.map(|key| Some(server.shared_with(key.as_bytes())));
        let mut index = self.0.write();
        if let Some(existing) = index.existing_or_room(&keys, owner.as_deref(), now)? {
            return Ok(existing);
        }
        let vni = index.next_vni();
        index.last_lamport_id += 1;
        let image = EndpointImage {
            vni,
            lamport_id: index.last_lamport_id,
            keys,
            server: Arc::new(server.clone()),
            parties: owner.iter().map(|owner| owner.key).collect(),
            owner,
            since: now,
            offered: now,
            sides: Default::default(),
        };
        let endpoint = Endpoint::new(image, shared, index.service.clone());
        Ok(Allocation { endpoint: index.insert(endpoint, false), is_new: true })
    }

    /// The last VNI and the last Lamport ID that were given out.
    pub fn last_ids(&self) -> (u32, u64) {
        let index = self.0.read();
        (index.last_vni, index.last_lamport_id)
    }

    /// Call it before the first allocation.
    pub fn continue_after(&self, vni: u32, lamport_id: u64) {
        let mut index = self.0.write();
        index.last_vni = vni;
        index.last_lamport_id = lamport_id;
    }

    /// Carries on an earlier process's endpoint, unless it has expired, its pair has another, or there is no room.
    pub fn restore(&self, image: EndpointImage, now: Moment) -> bool {
        let mut index = self.0.write();
        let is_free = !index.by_vni.contains_key(&image.vni) && !index.by_pair.contains_key(&image.keys);
        let is_sound = (1..=MAX_VNI).contains(&image.vni) && image.keys[0] < image.keys[1];
        let seen = image.sides.map(|side| side.path.map(|_| side.last_seen));
        if !(is_free && is_sound && index.by_vni.len() < index.limit && now < deadline(seen, image.offered).0)
        {
            return false;
        }
        let is_named = image.parties.len() > 1;
        let endpoint = Endpoint::new(image, [None, None], index.service.clone());
        index.insert(endpoint, is_named);
        true
    }

    pub fn get(&self, vni: u32) -> Option<Arc<Endpoint>> {
        self.0.read().by_vni.get(&vni).map(|entry| entry.endpoint.clone())
    }

    pub fn of_pair(&self, mut keys: [DiscoKey; 2]) -> Option<Arc<Endpoint>> {
        keys.sort();
        self.0.read().by_pair.get(&keys).cloned()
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
            let entry = index.by_vni.get_mut(&vni)?;
            match entry.endpoint.deadline() {
                (deadline, why) if deadline <= now => return index.remove(vni).map(|ended| (ended, why)),
                (deadline, _) => {
                    entry.check_at = deadline;
                    index.by_check.insert((deadline, vni));
                }
            }
        }
    }

    pub fn end(&self, vni: u32) -> Option<Arc<Endpoint>> {
        self.0.write().remove(vni)
    }

    /// Ends the endpoints that a key owns or is a party to.
    pub fn end_involving(&self, key: &NodeKey) -> Vec<Arc<Endpoint>> {
        let mut index = self.0.write();
        let involved: Vec<u32> = vnis_of(&index.by_party, *key).collect();
        involved.into_iter().filter_map(|vni| index.remove(vni)).collect()
    }

    /// The node keys that are known to use an endpoint, its owner first. None is ever removed.
    pub fn parties(&self, vni: u32) -> Vec<NodeKey> {
        self.get(vni).map(|endpoint| endpoint.parties()).unwrap_or_default()
    }

    /// False if the endpoint is gone, or if a key was left out because it has [`MAX_PARTIES`].
    pub fn add_parties(&self, vni: u32, keys: &[NodeKey]) -> bool {
        self.0.write().add_parties(vni, keys, MAX_PARTIES)
    }

    /// Adds the pair that a client names. Only the first call for an endpoint counts, so that neither side can
    /// take its own name off or put a stranger's on. The pair always has room.
    pub fn name_parties_once(&self, vni: u32, keys: [NodeKey; 2]) {
        let mut index = self.0.write();
        if index.by_vni.get_mut(&vni).is_some_and(|entry| !std::mem::replace(&mut entry.is_named, true)) {
            index.add_parties(vni, &keys, MAX_PARTIES + keys.len());
        }
    }
}

fn vnis_of(index: &BTreeSet<(NodeKey, u32)>, key: NodeKey) -> impl Iterator<Item = u32> {
    index.range((key, 0)..=(key, MAX_VNI)).map(|&(_, vni)| vni)
}

impl Index {
    fn existing_or_room(
        &self,
        keys: &[DiscoKey; 2],
        owner: Option<&Account>,
        now: Moment,
    ) -> Result<Option<Allocation>, AllocateError> {
        let held = owner
            .and_then(Account::tenant)
            .and_then(|tenant| self.by_tenant.get(&tenant))
            .map_or(0, |&held| held);
        if let Some(endpoint) = self.by_pair.get(keys) {
            endpoint.offer_again(now);
            Ok(Some(Allocation { endpoint: endpoint.clone(), is_new: false }))
        } else if !leaves_room(self.limit - self.by_vni.len(), held) {
            Err(AllocateError::Full(self.limit))
        } else if owner
            .is_some_and(|owner| vnis_of(&self.by_owner, owner.key).count() >= MAX_ENDPOINTS_PER_OWNER)
        {
            Err(AllocateError::OwnerFull)
        } else {
            Ok(None)
        }
    }

    fn insert(&mut self, endpoint: Endpoint, is_named: bool) -> Arc<Endpoint> {
        let endpoint = Arc::new(endpoint);
        let vni = endpoint.vni;
        self.by_pair.insert(endpoint.keys, endpoint.clone());
        self.by_owner.extend(endpoint.owner.iter().map(|owner| (owner.key, vni)));
        self.by_party.extend(endpoint.parties().into_iter().map(|key| (key, vni)));
        let (check_at, _) = endpoint.deadline();
        self.by_check.insert((check_at, vni));
        let tenant = endpoint.owner.as_ref().and_then(|owner| owner.tenant());
        if let Some(tenant) = tenant.clone() {
            *self.by_tenant.entry(tenant).or_default() += 1;
        }
        self.by_vni.insert(vni, Entry { endpoint: endpoint.clone(), check_at, tenant, is_named });
        endpoint
    }

    fn add_parties(&mut self, vni: u32, keys: &[NodeKey], most: usize) -> bool {
        let Some(Entry { endpoint, .. }) = self.by_vni.get(&vni) else { return false };
        let has_all = endpoint.add_parties(keys, most);
        self.by_party.extend(endpoint.parties().into_iter().map(|key| (key, vni)));
        has_all
    }

    /// Counts up and wraps, as udprelay's `getNextVNILocked` does, so a VNI is reused as late as possible. There
    /// are far more VNIs than endpoints, so the loop ends.
    fn next_vni(&mut self) -> u32 {
        loop {
            self.last_vni = self.last_vni % MAX_VNI + 1;
            if !self.by_vni.contains_key(&self.last_vni) {
                return self.last_vni;
            }
        }
    }

    fn remove(&mut self, vni: u32) -> Option<Arc<Endpoint>> {
        let Entry { endpoint, check_at, tenant, .. } = self.by_vni.remove(&vni)?;
        if let Some((tenant, held)) = tenant.and_then(|tenant| self.by_tenant.remove_entry(&tenant)) {
            self.by_tenant.extend((held > 1).then_some((tenant, held - 1)));
        }
        self.by_check.remove(&(check_at, vni));
        self.by_pair.remove(&endpoint.keys);
        if let Some(owner) = &endpoint.owner {
            self.by_owner.remove(&(owner.key, vni));
        }
        for party in endpoint.parties() {
            self.by_party.remove(&(party, vni));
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
        let endpoints = Endpoints::default();
        let server = SecretKey::generate();
        let allocate = |n: u8| {
            let keys = [[n; 32], [0xff; 32]].map(DiscoKey::from_bytes);
            endpoints.allocate(&server, keys, None, Moment::START).unwrap().endpoint.vni
        };
        assert_eq!(allocate(1), 1);
        endpoints.0.write().last_vni = MAX_VNI - 1;
        assert_eq!([allocate(2), allocate(3)], [MAX_VNI, 2]);
    }
}
