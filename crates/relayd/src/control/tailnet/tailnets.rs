//! All of the relay's tailnets, as one directory.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use relayd_common::{Tally, reasons};
use relayd_tailnet::{DISABLED_ADVICE, Denial, GRANT_ADVICE};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::node::Node;
use crate::base::core::Core;
use crate::base::identity::Identity;
use crate::base::state_dir::StateDir;
use crate::config::StateOptions;
use crate::control::admission::Admission;
use crate::control::directory::{Directory, Lease, MapServer, TailnetView};
use crate::dataplane::derp::Derp;
use crate::dataplane::peer_relay::PeerRelay;
use crate::{Error, Machine, NodeKey, Stats, Tailnet, TailnetSession};

/// How long an unknown key waits for a netmap that lists it. A new node can outrun the news of itself.
const NEWCOMER_GRACE: Duration = Duration::from_secs(3);

reasons! {
    /// Why a packet for the node got no answer, other than the policy.
    pub(super) enum Ignored {
        /// The node carries no WireGuard traffic and answers no pings.
        NotARequest = "not_a_request",
        WrongDiscoKey = "wrong_disco_key",
        NotInPair = "not_in_pair",
        NoEndpoint = "no_endpoint_available",
        Blocked = "blocked",
    }
}

pub(crate) struct Prepared(pub(super) Vec<Arc<Node>>);

#[derive(Default)]
pub(crate) struct Tailnets {
    pub(super) nodes: RwLock<Vec<Arc<Node>>>,
    pub(super) netmap_changed: Notify,
    pub(super) denied: Tally<Denial>,
    pub(super) ignored: Tally<Ignored>,
}

impl Tailnets {
    /// Reads or makes each node's keys. Needs no network.
    pub fn load(tailnets: &[Tailnet], storage: &StateOptions) -> Result<Self, Error> {
        let loaded = Self::default();
        let nodes = loaded.prepare(tailnets, storage)?;
        *loaded.nodes.write() = nodes.0;
        Ok(loaded)
    }

    /// The same for a reload. It keeps the nodes that stay as they are, and changes nothing that runs.
    pub fn prepare(&self, tailnets: &[Tailnet], storage: &StateOptions) -> Result<Prepared, Error> {
        let load = |tailnet| match self.nodes.read().iter().find(|node| node.is_as(tailnet)) {
            Some(running) => Ok(running.clone()),
            None => Node::load(tailnet, StateDir::of(storage)?).map(Arc::new),
        };
        tailnets.iter().map(load).collect::<Result<_, _>>().map(Prepared)
    }

    /// Waits for the disk.
    pub fn finish(&self) {
        for node in self.nodes.read().iter() {
            node.control.finish();
        }
    }

    /// The first tailnet whose netmap lists `key`.
    fn admitting(&self, key: &NodeKey) -> Option<Arc<Node>> {
        let now = SystemTime::now();
        self.nodes.read().iter().find(|node| node.netmap.borrow().admits(key, now)).cloned()
    }
}

impl Directory for Tailnets {
    fn is_empty(&self) -> bool {
        self.nodes.read().is_empty()
    }

    fn tenant_of(&self, key: &NodeKey) -> Option<Arc<str>> {
        self.admitting(key).map(|node| node.name.clone())
    }

    fn machine_of(&self, key: &NodeKey) -> Option<Machine> {
        self.admitting(key)?.netmap.borrow().machine(key)
    }

    fn views(&self) -> Vec<TailnetView> {
        let view = |node: &Arc<Node>| {
            let netmap = node.netmap.borrow().clone();
            let census = node.control.census.lock();
            let mut servers = Vec::new();
            for region in netmap.regions() {
                let at_home = census.online(Some(region.id));
                servers.extend(region.nodes.iter().map(|server| MapServer {
                    region: region.id,
                    at_home,
                    host: server.host.clone(),
                    ips: server.ips.clone(),
                    cert_name: server.cert_name.clone(),
                    derp_port: server.derp_port,
                    stun_port: server.stun_port,
                    is_unchecked: server.insecure,
                }));
            }
            let home = node.home_region.load(Relaxed);
            TailnetView {
                name: node.name.clone(),
                is_current: node.control.is_following(),
                has_home: home != 0,
                servers,
                own_region: (home != 0 && node.is_own_home.load(Relaxed)).then_some(home),
                online: census.online(None),
                arrivals: census.arrivals,
            }
        };
        self.nodes.read().iter().map(view).collect()
    }

    fn await_tenant_of(&self, key: NodeKey) -> BoxFuture<'_, Option<Arc<str>>> {
        let appeared = async move {
            while !self.is_empty() {
                let changed = pin!(self.netmap_changed.notified());
                if let Some(tenant) = self.tenant_of(&key) {
                    return Some(tenant);
                }
                changed.await;
            }
            None
        };
        Box::pin(async { timeout(NEWCOMER_GRACE, appeared).await.ok().flatten() })
    }

    fn missing_grant(&self, key: &NodeKey) -> Option<&'static str> {
        let Some(node) = self.admitting(key) else { return Some(STALE_NETMAP) };
        let netmap = node.netmap.borrow();
        netmap.may_allocate(key, SystemTime::now()).err().map(advice)
    }

    fn lease(&self, key: NodeKey, vni: u32) {
        if let Some(node) = self.admitting(&key) {
            node.leases.lock().entry(vni).or_default().insert(key, true);
        }
    }

    fn leases(&self, vni: u32) -> Vec<Lease> {
        let lease = |node: &Arc<Node>| Some((node.name.to_string(), node.leases.lock().get(&vni)?.clone()));
        self.nodes.read().iter().filter_map(lease).collect()
    }

    fn restore_leases(&self, vni: u32, leases: &[Lease]) -> bool {
        let nodes = self.nodes.read();
        leases.iter().all(|(name, sides)| {
            let node =
                nodes.iter().find(|node| *node.name == **name && node.allows(sides, SystemTime::now()));
            node.map(|node| node.leases.lock().insert(vni, sides.clone())).is_some()
        })
    }

    fn sessions(&self) -> Vec<TailnetSession> {
        let describe = |node: &Arc<Node>| {
            let status = node.control.status();
            let netmap = node.netmap.borrow().clone();
            TailnetSession {
                name: node.name.to_string(),
                state: status.state,
                node_key: node.control.node_secret().node_key(),
                home_region: Some(node.home_region.load(Relaxed)).filter(|&region| region != 0),
                peers: netmap.peer_count(),
                login_url: status.login_url,
                problem: status.problem,
                warnings: status.warnings,
                missing_grant: netmap.missing_grant(),
            }
        };
        self.nodes.read().iter().map(describe).collect()
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.add_drops("tailnet", &self.denied);
        stats.add_drops("tailnet", &self.ignored);
    }
}

pub(super) const STALE_NETMAP: &str =
    "The policy must let the relay see this node, and the relay must reach its control server.";

pub(super) fn advice(denial: Denial) -> &'static str {
    match denial {
        Denial::NoGrant => GRANT_ADVICE,
        Denial::RelayDisabled => DISABLED_ADVICE,
        Denial::NodeExpired => "The node must log in again.",
        Denial::UnknownNode => STALE_NETMAP,
        Denial::UnsignedPeer => "A node that is only a front for the peer API cannot use a relay.",
    }
}

/// The parts of the relay that a running node acts on.
pub(crate) struct Handles {
    pub core: Arc<Core>,
    pub tailnets: Arc<Tailnets>,
    pub identity: Arc<Identity>,
    pub admission: Arc<Admission>,
    pub derp: Arc<Derp>,
    /// `None` if the relay serves no DERP.
    pub derp_port: Option<u16>,
    pub peer_relay: Arc<PeerRelay>,
}
