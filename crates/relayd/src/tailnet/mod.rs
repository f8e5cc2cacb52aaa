//! The relay as a node of one or more tailnets.

mod grants;
mod home;
mod presence;
mod settings;
mod store;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;
use relayd_common::limits::admission::TENANT_BYTES;
use relayd_common::limits::node::{EXPIRY_CHECK, MAX_TAILNETS, NEWCOMER_GRACE};
use relayd_common::{Tally, tenant};
use relayd_tailnet::{Config, DEFAULT_CONTROL_URL, Denial, Netmap};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use self::grants::{Ignored, Leases};
pub use self::settings::Tailnet;
use crate::builder::Settings;
use crate::context::Context;
use crate::identity::StateDir;
use crate::{Error, ErrorKind, NodeKey, Stats, TailnetSession};

/// The relay's membership of one tailnet.
struct Node {
    name: Arc<str>,
    ca_file: Option<std::path::PathBuf>,
    control: relayd_tailnet::Tailnet,
    netmap: watch::Receiver<Arc<Netmap>>,
    /// Zero while it is connected to none.
    home_region: AtomicU32,
    leases: Mutex<Leases>,
}

#[derive(Default)]
pub(crate) struct Tailnets {
    nodes: Vec<Arc<Node>>,
    netmap_changed: Notify,
    denied: Tally<Denial>,
    ignored: Tally<Ignored>,
}

impl Tailnets {
    /// Reads or makes each node's keys. Needs no network.
    pub fn load(settings: &Settings) -> Result<Self, Error> {
        let invalid = |message: String| Err(Error::new(ErrorKind::Invalid, message));
        if settings.tailnets.len() > MAX_TAILNETS {
            return invalid(format!("too many tailnets: configure at most {MAX_TAILNETS}"));
        }
        let mut tailnets = Self::default();
        for tailnet in &settings.tailnets {
            let name = &tailnet.name;
            if !tenant::is_name(name) {
                return invalid(format!(
                    "the tailnet name {name:?} needs 1 to {TENANT_BYTES} letters, digits, - or _"
                ));
            }
            if tailnets.nodes.iter().any(|node| node.name.eq_ignore_ascii_case(name)) {
                return invalid(format!("two tailnets are named {name:?}: give each its own name"));
            }
            let state = StateDir::of(settings)?;
            tailnets.nodes.push(Arc::new(Node::load(tailnet, state)?));
        }
        Ok(tailnets)
    }

    /// Call it on the front door's runtime.
    pub fn spawn(&self, context: &Arc<Context>) {
        for node in &self.nodes {
            let (context, node) = (context.clone(), node.clone());
            tokio::spawn(async move {
                let _guard = relayd_runtime::Vital;
                tokio::join!(
                    node.control.run(),
                    node.follow_netmap(&context),
                    presence::keep(&context, &node)
                );
            });
        }
    }

    /// Waits for the disk.
    pub fn finish(&self) {
        self.nodes.iter().for_each(|node| node.control.finish());
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The first tailnet whose netmap lists `key`.
    fn admitting(&self, key: &NodeKey) -> Option<&Arc<Node>> {
        let now = SystemTime::now();
        self.nodes.iter().find(|node| node.netmap.borrow().admits(key, now))
    }

    /// Its name.
    pub fn tenant_of(&self, key: &NodeKey) -> Option<Arc<str>> {
        self.admitting(key).map(|node| node.name.clone())
    }

    /// The same, after giving a node that has just joined the time to appear.
    pub async fn await_tenant_of(&self, key: &NodeKey) -> Option<Arc<str>> {
        let appeared = async {
            while !self.is_empty() {
                let changed = pin!(self.netmap_changed.notified());
                if let Some(tenant) = self.tenant_of(key) {
                    return Some(tenant);
                }
                changed.await;
            }
            None
        };
        timeout(NEWCOMER_GRACE, appeared).await.ok().flatten()
    }

    /// The VNIs of the endpoints that `key` is a side of.
    pub fn endpoints_of(&self, key: &NodeKey) -> Vec<u32> {
        self.nodes.iter().flat_map(|node| node.leases.lock().involving(key)).collect()
    }

    pub fn sides_of(&self, vni: u32) -> Vec<NodeKey> {
        self.nodes.iter().flat_map(|node| node.leases.lock().sides_of(vni)).collect()
    }

    pub fn sessions(&self) -> Vec<TailnetSession> {
        let describe = |node: &Arc<Node>| {
            let (status, netmap) = (node.control.status(), node.netmap.borrow().clone());
            TailnetSession {
                name: node.name.to_string(),
                state: status.state,
                node_key: node.control.node_secret().node_key(),
                home_region: Some(node.home_region.load(Relaxed)).filter(|&region| region != 0),
                peers: netmap.peer_count(),
                login_url: status.login_url,
                problem: status.problem,
                missing_grant: netmap.missing_grant(),
            }
        };
        self.nodes.iter().map(describe).collect()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.add_drops("tailnet", &self.denied);
        stats.add_drops("tailnet", &self.ignored);
    }
}

impl Node {
    fn load(tailnet: &Tailnet, state: Option<StateDir>) -> Result<Self, Error> {
        let Tailnet { name, control_url, auth_key, ca_file, node_name, tags } = tailnet.clone();
        let store = state.map(|state| store::of_tailnet(state, &name));
        let config = Config {
            name: name.clone(),
            control_url: control_url.unwrap_or_else(|| DEFAULT_CONTROL_URL.into()),
            auth_key,
            ca_file: ca_file.clone(),
            hostname: node_name.unwrap_or_else(|| "relayd".into()),
            tags,
        };
        let control = relayd_tailnet::Tailnet::new(config, store)
            .map_err(|problem| Error::new(ErrorKind::Invalid, format!("tailnet {name}: {problem}")))?;
        let (home_region, leases) = Default::default();
        Ok(Self { name: name.into(), ca_file, netmap: control.netmap(), control, home_region, leases })
    }

    /// Acts on each new netmap, and on keys that expire within one.
    async fn follow_netmap(&self, context: &Arc<Context>) {
        let mut updates = self.netmap.clone();
        let mut before = (updates.borrow().clone(), SystemTime::now());
        let mut stun_servers = Vec::new();
        loop {
            let (netmap, now) = (updates.borrow_and_update().clone(), SystemTime::now());
            context.tailnets.netmap_changed.notify_waiters();
            grants::revoke(context, self, &netmap, now);
            for account in context.table.accounts() {
                // The tenant finds a key that came and went between two looks.
                let was_listed =
                    before.0.admits(&account.key, before.1) || account.tenant().as_ref() == Some(&self.name);
                if was_listed && !netmap.admits(&account.key, now) {
                    tokio::spawn(crate::admission::recheck(context.clone(), account));
                }
            }
            let nodes = netmap
                .regions()
                .iter()
                .filter_map(|region| region.nodes.iter().find(|node| node.stun_port.is_some()));
            let servers: Vec<_> =
                nodes.filter_map(|node| Some((home::hosts(node).next()?, node.stun_port?))).collect();
            if servers != stun_servers {
                context.udp.set_stun_servers(&self.name, servers.clone());
                stun_servers = servers;
            }
            before = (netmap, now);
            let _ = timeout(EXPIRY_CHECK, updates.changed()).await;
        }
    }
}
