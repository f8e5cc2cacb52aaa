//! The peer relay's endpoints in the ledger. One comes back only if its keys and grants still hold.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use relayd_common::limits::derp::LOGIN;
use relayd_sessions::{Account, EndpointEnd, EndpointImage, SideImage};
use relayd_wire::geneve::MAX_VNI;
use relayd_wire::key::SecretKey;
use serde::{Deserialize, Serialize};

use super::admission::Admission;
use super::directory::{Directory, Lease};
use crate::base::core::Core;
use crate::base::ledger::{FlowRow, Stamp, StoredPath};
use crate::dataplane::peer_relay::PeerRelay;
use crate::{Applicant, DiscoKey, Machine, NodeKey};

/// Rechecks at once. They leave most of `RUNNING_CHECKS` to logins.
pub(super) const RUNNING_RECHECKS: usize = 8;
/// VNIs and Lamport IDs that a new process skips, since a crash may have lost the last that were given out.
const SKIPPED_IDS: u32 = 65_536;

#[derive(Clone, Deserialize, Serialize)]
struct StoredEndpoint {
    vni: u32,
    lamport_id: u64,
    /// The private half of its `ServerDisco`.
    server: String,
    owner: Option<Owner>,
    /// Each node key, and the address from which it was admitted, if it was.
    parties: Vec<(NodeKey, Option<SocketAddr>)>,
    leases: Vec<Lease>,
    since: Stamp,
    offered: Stamp,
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
    last_seen: Stamp,
    received: (u64, u64),
}

pub(crate) struct StoredEndpoints {
    core: Arc<Core>,
    peer_relay: Arc<PeerRelay>,
    admission: Arc<Admission>,
    directory: Arc<dyn Directory>,
    /// Those that wait for admission, by VNI. They stay stored meanwhile.
    pending: Mutex<BTreeMap<u32, StoredEndpoint>>,
}

impl StoredEndpoints {
    /// Call it before the first allocation.
    pub fn load(
        peer_relay: Arc<PeerRelay>,
        admission: Arc<Admission>,
        directory: Arc<dyn Directory>,
    ) -> Self {
        let core = peer_relay.port.env.core.clone();
        let mut pending = BTreeMap::new();
        if let Some(port) = &peer_relay.port.name {
            // Where none are stored, the clock keeps the IDs apart from an earlier process's.
            let millis = core.now().wall as u64;
            let (vni, lamport_id) =
                core.ledger.last_ids(port).map_or((millis / 16, 0), |(vni, id)| (vni.into(), id));
            let skipped = u64::from(SKIPPED_IDS);
            let lamport_id =
                lamport_id.saturating_add(skipped).max(millis.saturating_mul(1000)).min(u64::MAX / 2);
            core.table.endpoints.continue_after(((vni + skipped) % u64::from(MAX_VNI)) as u32, lamport_id);
            pending.extend(core.ledger.take_flows(port).into_iter().map(|it: StoredEndpoint| (it.vni, it)));
        }
        Self { core, peer_relay, admission, directory, pending: Mutex::new(pending) }
    }

    pub async fn restore(&self) {
        let endpoints = Vec::from_iter(self.pending.lock().values().cloned());
        let stored = endpoints.len();
        // Most share one, and parsing it is curve arithmetic.
        let mut servers = BTreeMap::new();
        let restores = stream::iter(endpoints).map(|endpoint| {
            let server = servers
                .entry(endpoint.server.clone())
                .or_insert_with_key(|text: &String| text.parse().ok().map(Arc::new));
            self.restore_one(endpoint, server.clone())
        });
        let restored =
            restores.buffer_unordered(RUNNING_RECHECKS).filter(|&done| async move { done }).count().await;
        self.pending.lock().clear();
        self.peer_relay.note_new_endpoints();
        if stored > 0 {
            tracing::info!(restored, stored, "endpoints carry on");
        }
    }

    async fn restore_one(&self, stored: StoredEndpoint, server: Option<Arc<SecretKey>>) -> bool {
        let Some(server) = server else { return false };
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
                Some(tenant) if is_detached => Account::detached(key, tenant, &table.journal),
                tenant => table.account(key, tenant.filter(|_| !is_admitted)),
            };
            if account.machine().is_none() {
                account.set_machine(machine);
            }
            account
        };
        let owner = stored.owner.map(account_of);
        let accounts = stored.sides.each_ref().map(|side| side.account.clone().map(account_of));
        let now = self.core.clock.now();
        let past = |stamp| self.core.ledger.epoch.moment(stamp).min(now);
        let side = |side: &StoredSide| SideImage {
            path: side.path.map(Into::into),
            binds: side.binds,
            last_seen: past(side.last_seen),
            received: side.received,
        };
        let image = EndpointImage {
            vni: stored.vni,
            lamport_id: stored.lamport_id,
            keys: stored.sides.each_ref().map(|side| side.key),
            server,
            owner,
            parties: stored.parties.iter().map(|&(key, _)| key).collect(),
            since: past(stored.since),
            offered: past(stored.offered),
            sides: stored.sides.each_ref().map(side),
        };
        if !(self.directory.restore_leases(stored.vni, &stored.leases) && table.endpoints.restore(image, now))
        {
            return false;
        }
        if let Some(endpoint) = table.endpoints.get(stored.vni) {
            for (side, account) in accounts.iter().enumerate() {
                if let Some(account) = &account {
                    endpoint.set_account(side, account.clone());
                }
            }
        }
        let is_blocked =
            |account: &Arc<Account>| self.core.ledger.blocks.refusal(&account.who(), now).is_some();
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

    pub fn vnis(&self) -> impl Iterator<Item = u32> {
        let pending = Vec::from_iter(self.pending.lock().keys().copied());
        self.core.table.endpoints.all().into_iter().map(|endpoint| endpoint.vni).chain(pending)
    }

    pub fn row(&self, vni: u32) -> Option<FlowRow> {
        let port = self.peer_relay.port.name.as_ref()?;
        let pending = self.pending.lock().get(&vni).cloned();
        let live = self.core.table.endpoints.get(vni).map(|endpoint| self.describe(endpoint.image()));
        Some(FlowRow::new(port, &live.or(pending)?))
    }

    fn describe(&self, image: EndpointImage) -> StoredEndpoint {
        let (table, epoch) = (&self.core.table, self.core.ledger.epoch);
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
                last_seen: epoch.stamp(last_seen),
                received,
            }
        };
        StoredEndpoint {
            vni: image.vni,
            lamport_id: image.lamport_id,
            server: image.server.expose_text(),
            owner: image.owner.as_ref().map(owner),
            parties: image
                .parties
                .iter()
                .map(|key| (*key, table.find(key).and_then(|party| party.admitted_at())))
                .collect(),
            leases: self.directory.leases(image.vni),
            since: epoch.stamp(image.since),
            offered: epoch.stamp(image.offered),
            sides: [side(0), side(1)],
        }
    }
}
