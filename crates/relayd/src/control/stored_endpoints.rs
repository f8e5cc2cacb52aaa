//! The peer relay's endpoints in the state directory. One comes back only if its keys and grants still hold.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use relayd_common::limits::admission::RUNNING_RECHECKS;
use relayd_common::limits::derp::LOGIN;
use relayd_common::limits::restart::SKIPPED_IDS;
use relayd_sessions::{Account, EndpointEnd, EndpointImage, SideImage};
use relayd_wire::geneve::MAX_VNI;
use relayd_wire::key::SecretKey;
use serde::{Deserialize, Serialize};

use super::admission::Admission;
use super::directory::{Directory, Lease};
use crate::base::core::Core;
use crate::base::flow_file::{Loaded, Now, StoredPath, WallTime};
use crate::dataplane::peer_relay::PeerRelay;
use crate::{Applicant, DiscoKey, Machine, NodeKey};

#[derive(Clone, Deserialize, Serialize)]
struct Stored {
    last_vni: u32,
    last_lamport_id: u64,
    /// The private half of each `ServerDisco` in use.
    server_keys: Vec<String>,
    endpoints: Vec<StoredEndpoint>,
}

#[derive(Clone, Deserialize, Serialize)]
struct StoredEndpoint {
    vni: u32,
    lamport_id: u64,
    /// A place in `server_keys`.
    server: usize,
    owner: Option<Owner>,
    /// Each node key, and the address from which it was admitted, if it was.
    parties: Vec<(NodeKey, Option<SocketAddr>)>,
    leases: Vec<Lease>,
    since: WallTime,
    offered: WallTime,
    sides: [StoredSide; 2],
}

#[derive(Clone, Deserialize, Serialize)]
struct Owner {
    machine: Option<Machine>,
    key: NodeKey,
    tenant: Option<String>,
    /// Charged apart from the key's own account.
    is_detached: bool,
}

#[derive(Clone, Deserialize, Serialize)]
struct StoredSide {
    key: DiscoKey,
    /// Whose key that is, if that is known.
    account: Option<Owner>,
    path: Option<StoredPath>,
    binds: u64,
    last_seen: WallTime,
    received: (u64, u64),
}

pub(crate) struct StoredEndpoints {
    core: Arc<Core>,
    peer_relay: Arc<PeerRelay>,
    admission: Arc<Admission>,
    directory: Arc<dyn Directory>,
    /// What the file held, until it is restored.
    loaded: Mutex<Option<Stored>>,
    /// The IDs when they were last stored. An endpoint that came and went in between has still used some.
    saved_ids: Mutex<(u32, u64)>,
}

impl StoredEndpoints {
    /// Call it before the first allocation.
    pub fn load(
        peer_relay: Arc<PeerRelay>,
        admission: Arc<Admission>,
        directory: Arc<dyn Directory>,
    ) -> Self {
        let core = peer_relay.port.env.core.clone();
        let now = Now::at(core.clock.now());
        let mut loaded = None;
        if let Some(file) = &peer_relay.port.file {
            let found = file.load::<Stored>(now);
            // Without a file the clock keeps the IDs apart from an earlier process's.
            let (vni, lamport_id) = match &found {
                Some(Loaded { flows, .. }) => (u64::from(flows.last_vni), flows.last_lamport_id),
                None => (now.wall.0 / 16, 0),
            };
            let skipped = u64::from(SKIPPED_IDS);
            let lamport_id = lamport_id.saturating_add(skipped).clamp(now.wall.0 * 1000, u64::MAX / 2);
            core.table.endpoints.continue_after(((vni + skipped) % u64::from(MAX_VNI)) as u32, lamport_id);
            loaded = found.filter(|found| !found.is_stale).map(|found| found.flows);
        }
        let saved_ids = Mutex::new(core.table.endpoints.last_ids());
        Self { core, peer_relay, admission, directory, loaded: Mutex::new(loaded), saved_ids }
    }

    pub async fn restore(&self) {
        let Some(Stored { server_keys, endpoints, .. }) = self.loaded.lock().clone() else { return };
        let servers: Vec<_> = server_keys.iter().map(|text| text.parse().ok().map(Arc::new)).collect();
        let stored = endpoints.len();
        let restores = stream::iter(endpoints).map(|endpoint| self.restore_one(endpoint, &servers));
        let restored =
            restores.buffer_unordered(RUNNING_RECHECKS).filter(|&done| async move { done }).count().await;
        self.loaded.lock().take();
        self.peer_relay.note_new_endpoints();
        tracing::info!(restored, stored, "endpoints carry on");
    }

    async fn restore_one(&self, stored: StoredEndpoint, servers: &[Option<Arc<SecretKey>>]) -> bool {
        let Some(Some(server)) = servers.get(stored.server).cloned() else { return false };
        let mut admitted = Vec::new();
        for (key, address) in stored.parties.iter().filter_map(|&(key, address)| Some((key, address?))) {
            let Ok(Some(account)) = tokio::time::timeout(
                LOGIN,
                self.admission.readmit(Applicant { key, address, app_name: None }),
            )
            .await
            else {
                return false;
            };
            admitted.push(account);
        }
        let table = &self.core.table;
        let account_of = |Owner { key, tenant, is_detached, machine }| {
            let is_admitted = admitted.iter().any(|account| account.key == key);
            let account = match tenant.map(Arc::from) {
                Some(tenant) if is_detached => Account::detached(key, tenant, &table.usage),
                tenant => table.account(key, tenant.filter(|_| !is_admitted)),
            };
            if account.machine().is_none() {
                account.set_machine(machine);
            }
            account
        };
        let owner = stored.owner.map(account_of);
        let accounts = stored.sides.each_ref().map(|side| side.account.clone().map(account_of));
        let now = Now::at(self.core.clock.now());
        let side = |side: &StoredSide| SideImage {
            path: side.path.map(Into::into),
            binds: side.binds,
            last_seen: now.to_past(side.last_seen),
            received: side.received,
        };
        let image = EndpointImage {
            vni: stored.vni,
            lamport_id: stored.lamport_id,
            keys: stored.sides.each_ref().map(|side| side.key),
            server,
            owner,
            parties: stored.parties.iter().map(|&(key, _)| key).collect(),
            since: now.to_past(stored.since),
            offered: now.to_past(stored.offered),
            sides: stored.sides.each_ref().map(side),
        };
        if !(self.directory.restore_leases(stored.vni, &stored.leases)
            && table.endpoints.restore(image, now.moment))
        {
            return false;
        }
        if let Some(endpoint) = table.endpoints.get(stored.vni) {
            for (side, account) in accounts.iter().enumerate() {
                account.iter().for_each(|account| endpoint.set_account(side, account.clone()));
            }
        }
        let is_blocked =
            |account: &Arc<Account>| self.core.blocks.refusal(&account.who(), now.moment).is_some();
        // A removal that ran since the checks has missed this endpoint, and shows now.
        let holds = admitted.iter().all(|account| account.pass().is_some())
            && !accounts.iter().flatten().any(is_blocked)
            && self.directory.restore_leases(stored.vni, &stored.leases);
        if !holds {
            self.peer_relay.end_endpoint(stored.vni, EndpointEnd::Revoked);
        }
        // Nothing else keeps the pass of a party that neither owns the endpoint nor is connected.
        table.endpoints.get(stored.vni).inspect(|endpoint| endpoint.keep_alive(admitted));
        holds
    }

    /// Waits for the disk. Says whether there are any.
    pub fn save(&self, is_last: bool) -> bool {
        let now = Now::at(self.core.clock.now());
        let endpoints = &self.core.table.endpoints;
        let gather = || {
            let mut servers = BTreeMap::new();
            // A slow verifier may still be deciding on some.
            let pending = self.loaded.lock().clone();
            let (mut server_keys, mut stored) =
                pending.map(|it| (it.server_keys, it.endpoints)).unwrap_or_default();
            stored.retain(|endpoint| endpoints.get(endpoint.vni).is_none());
            for image in endpoints.all().iter().map(|endpoint| endpoint.image()) {
                let server = *servers.entry(image.server.disco_key()).or_insert_with(|| {
                    server_keys.push(image.server.expose_text());
                    server_keys.len() - 1
                });
                stored.push(self.describe(image, server, now));
            }
            let ids = endpoints.last_ids();
            let is_needed = std::mem::replace(&mut *self.saved_ids.lock(), ids) != ids || !stored.is_empty();
            (Stored { last_vni: ids.0, last_lamport_id: ids.1, server_keys, endpoints: stored }, is_needed)
        };
        self.peer_relay.port.file.as_ref().is_some_and(|file| file.save(now, is_last, gather))
    }

    fn describe(&self, image: EndpointImage, server: usize, now: Now) -> StoredEndpoint {
        let table = &self.core.table;
        let owner = |account: &Arc<Account>| Owner {
            machine: account.machine(),
            key: account.key,
            tenant: account.tenant().as_deref().map(str::to_owned),
            is_detached: table.find(&account.key).is_none_or(|own| !Arc::ptr_eq(&own, account)),
        };
        let endpoint = table.endpoints.get(image.vni);
        let side = |number: usize| {
            let SideImage { path, binds, last_seen, received } = image.sides[number];
            StoredSide {
                key: image.keys[number],
                account: endpoint.as_ref().and_then(|endpoint| endpoint.account(number)).map(owner),
                path: path.map(Into::into),
                binds,
                last_seen: now.to_wall(last_seen),
                received,
            }
        };
        StoredEndpoint {
            vni: image.vni,
            lamport_id: image.lamport_id,
            server,
            owner: image.owner.as_ref().map(owner),
            parties: image
                .parties
                .iter()
                .map(|key| (*key, table.find(key).and_then(|party| party.admitted_at())))
                .collect(),
            leases: self.directory.leases(image.vni),
            since: now.to_wall(image.since),
            offered: now.to_wall(image.offered),
            sides: [side(0), side(1)],
        }
    }
}
