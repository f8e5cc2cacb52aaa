//! A node of one tailnet: its keys, its netmap and its state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::tailnet::PEERS;
use relayd_dial::ServerUrl;
use relayd_wire::key::SecretKey;
use tokio::sync::{OwnedMutexGuard, watch};
use tracing::warn;

use crate::auth_key::{AuthKey, check_tag, fingerprint};
use crate::config::{self, Config};
use crate::control::Server;
use crate::lock::LockKey;
use crate::message::MapResponse;
use crate::netmap::{Contents, Netmap};
use crate::store::{self, Keys, Store};

/// The least time between two writes of the netmap.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// `connecting`, `needs_login`, `needs_approval`, `rejected`, `connected` or `unreachable`.
    pub state: &'static str,
    pub login_url: Option<String>,
    /// What is wrong, and the fix.
    pub problem: Option<String>,
    /// The parts of `problem` that the netmap shows, except for a missing grant.
    pub warnings: Vec<String>,
}

pub struct Tailnet {
    pub(crate) config: Config,
    pub(crate) server: Server,
    pub(crate) auth_key: Option<AuthKey>,
    pub(crate) lock_key: LockKey,
    pub(crate) keys: Mutex<Keys>,
    pub(crate) netmap: watch::Sender<Arc<Netmap>>,
    pub(crate) home: watch::Sender<u32>,
    pub(crate) status: Mutex<Status>,
    pub(crate) is_following: AtomicBool,
    pub census: Mutex<Census>,
    store: Option<Arc<dyn Store>>,
    /// Held through each write, so that an older state never overwrites a newer one.
    writing: Arc<tokio::sync::Mutex<()>>,
    has_published: AtomicBool,
}

impl Tailnet {
    /// Reads the stored keys and netmap, or stores new keys. Touches no network.
    pub fn new(mut config: Config, store: Option<Arc<dyn Store>>) -> Result<Self, String> {
        let _span = span(&config).entered();
        let url: ServerUrl = config.control_url.parse().map_err(|_| {
            "the control URL is not valid. Write https://HOST[:PORT] or http://HOST[:PORT], with no path."
        })?;
        let client = config::client(&config, url.tls)?;
        config.control_url = url.to_string();
        config.tags.iter().try_for_each(|tag| check_tag(tag))?;
        let keys = match &store {
            Some(store) => Keys::load_or_create(&**store, &config.control_url)?,
            None => Keys::generate(),
        };
        let given = config.auth_key.take();
        let given = given.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let auth_key = match given.map(|key| AuthKey::parse(key, &config.tags, &url)).transpose() {
            Err(problem) if keys.registered => {
                warn!("this node has joined, and goes on without its auth key: {problem}");
                None
            }
            parsed => parsed?,
        };
        let lock_key = LockKey::of(&keys.machine).ok_or("cannot derive the tailnet lock key")?;
        let stored = store.as_ref().filter(|_| keys.registered).and_then(|store| {
            store::load_netmap(&**store, &config.control_url).inspect_err(|error| warn!("{error}")).ok()
        });
        Ok(Self {
            config,
            server: Server { url, client },
            auth_key,
            lock_key,
            keys: Mutex::new(keys),
            netmap: watch::Sender::new(Arc::new(Netmap::new(stored.unwrap_or_default()))),
            home: watch::Sender::new(0),
            status: Mutex::new(Status {
                state: "connecting",
                login_url: None,
                problem: None,
                warnings: Vec::new(),
            }),
            is_following: AtomicBool::new(false),
            census: Mutex::default(),
            store,
            writing: Arc::default(),
            has_published: AtomicBool::new(false),
        })
    }

    /// Stores what came since the last periodic save. Call it after [`Self::run`] has ended. It blocks.
    pub fn finish(&self) {
        let latest = self.netmap.borrow().clone();
        if let Some(store) = self.store.as_ref().filter(|_| self.has_published.load(Relaxed))
            && let Err(error) = store::save_netmap(&**store, &self.config.control_url, &latest.contents)
        {
            span(&self.config).in_scope(|| warn!("cannot store the last netmap: {error}"));
        }
    }

    pub fn node_secret(&self) -> SecretKey {
        self.keys.lock().node.clone()
    }

    pub fn disco_secret(&self) -> SecretKey {
        self.keys.lock().disco.clone()
    }

    /// Starts as the stored netmap, or empty. Also notified when the node key changes.
    pub fn netmap(&self) -> watch::Receiver<Arc<Netmap>> {
        self.netmap.subscribe()
    }

    /// Tells the tailnet in which DERP region to reach this node.
    pub fn set_home(&self, region: u32) {
        self.home.send_if_modified(|home| std::mem::replace(home, region) != region);
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// Whether changes to the netmap arrive now.
    pub fn is_following(&self) -> bool {
        self.is_following.load(Relaxed)
    }

    /// The auth key, to be redacted from whatever a server sends.
    pub(crate) fn secret(&self) -> Option<&str> {
        self.auth_key.as_ref().map(|key| &*key.secret)
    }

    /// Empties the netmap, and the stored one at once.
    pub(crate) async fn forget_netmap(&self) {
        self.publish(&Contents::default());
        self.set_home(0);
        if let Err(error) = self.save_netmap().await {
            warn!("cannot empty the stored netmap, so remove it before a restart: {error}");
        }
    }

    pub(crate) fn publish(&self, contents: &Contents) {
        if self.netmap.borrow().contents != *contents {
            self.has_published.store(true, Relaxed);
            self.netmap.send_replace(Arc::new(Netmap::new(contents.clone())));
        }
    }

    /// Takes the node key that the control server has accepted.
    pub(crate) async fn adopt(&self, node: SecretKey) {
        self.change_keys(|keys| {
            keys.node = node;
            keys.successor = None;
            keys.registered = true;
            keys.auth_key_fingerprint = Some(fingerprint(self.auth_key.as_ref()));
        })
        .await;
    }

    pub(crate) async fn change_keys(&self, change: impl FnOnce(&mut Keys)) {
        let guard = self.writing.clone().lock_owned().await;
        change(&mut self.keys.lock());
        self.netmap.send_modify(|_| ());
        let keys = self.keys.lock().clone();
        if let Err(error) = self.save(guard, move |store, url| keys.save(store, url)).await {
            warn!("cannot store the node's keys, so a restart may need a new login: {error}");
        }
    }

    async fn save_netmap(&self) -> Result<(), String> {
        let guard = self.writing.clone().lock_owned().await;
        let latest = self.netmap.borrow().clone();
        self.save(guard, move |store, url| store::save_netmap(store, url, &latest.contents)).await
    }

    pub(crate) async fn keep_saved(&self, mut netmap: watch::Receiver<Arc<Netmap>>) {
        let mut failing = false;
        while failing || netmap.changed().await.is_ok() {
            netmap.mark_unchanged();
            let saved = self.save_netmap().await;
            if let (Err(error), false) = (&saved, failing) {
                warn!("cannot store the netmap, so a restart will need the control server: {error}");
            }
            failing = saved.is_err();
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    async fn save(
        &self,
        guard: OwnedMutexGuard<()>,
        write: impl FnOnce(&dyn Store, &str) -> Result<(), String> + Send + 'static,
    ) -> Result<(), String> {
        let Some(store) = self.store.clone() else { return Ok(()) };
        let url = self.config.control_url.clone();
        let write = move || {
            let _guard = guard;
            write(&*store, &url)
        };
        tokio::task::spawn_blocking(write).await.map_err(|error| error.to_string())?
    }
}

/// At the highest level, so that no filter strips the name from a warning.
pub(crate) fn span(config: &Config) -> tracing::Span {
    tracing::error_span!("tailnet", name = config.name)
}

// Which nodes are online, and where. It changes too often to be part of the netmap, which is stored.

#[derive(Clone, Copy, Default)]
struct Presence {
    is_online: bool,
    home: i64,
}

#[derive(Default)]
pub struct Census {
    peers: BTreeMap<i64, Presence>,
    is_begun: bool,
    /// Counts the nodes that have come online. Each asks every region's STUN as it starts.
    pub arrivals: u64,
}

impl Census {
    /// The first response of a stream tells who is there already.
    pub(crate) fn begin_stream(&mut self) {
        self.peers.clear();
        self.is_begun = false;
    }

    pub(crate) fn apply(&mut self, response: &MapResponse) {
        let listed: std::collections::BTreeSet<_> = response.peers.iter().map(|node| node.id).collect();
        if !listed.is_empty() {
            self.peers.retain(|id, _| listed.contains(id));
        }
        for id in response.peers_removed.iter() {
            _ = self.peers.remove(id);
        }
        for node in response.peers.iter().chain(response.peers_changed.iter()) {
            if self.peers.len() < PEERS {
                self.peers.entry(node.id).or_default();
            }
            self.update(node.id, node.online, node.home);
        }
        for patch in response.peers_changed_patch.iter() {
            self.update(patch.id, patch.online, patch.home);
        }
        for (&id, &online) in response.online_change.iter().flatten() {
            self.update(id, Some(online), None);
        }
        self.is_begun |= response.node.is_some();
    }

    fn update(&mut self, id: i64, online: Option<bool>, home: Option<i64>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        self.arrivals += u64::from(self.is_begun && !peer.is_online && online == Some(true));
        peer.is_online = online.unwrap_or(peer.is_online);
        peer.home = home.filter(|&home| home != 0).unwrap_or(peer.home);
    }

    /// The nodes that are online, or only those of them whose home is `region`.
    pub fn online(&self, region: Option<u32>) -> usize {
        let counts =
            |peer: &&Presence| peer.is_online && region.is_none_or(|region| peer.home == i64::from(region));
        self.peers.values().filter(counts).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_that_comes_online_later_is_an_arrival() {
        let mut census = Census::default();
        let mut apply = |json: &str| {
            census.apply(&serde_json::from_str(json).unwrap());
            (census.online(None), census.online(Some(900)), census.arrivals)
        };
        assert_eq!(
            apply(r#"{"Node":{},"Peers":[{"ID":1,"Online":true,"HomeDERP":900},{"ID":2}]}"#),
            (1, 1, 0)
        );
        assert_eq!(apply(r#"{"OnlineChange":{"2":true,"7":true}}"#), (2, 1, 1));
        assert_eq!(
            apply(r#"{"PeersRemoved":[1],"PeersChangedPatch":[{"NodeID":2,"DERPRegion":900}]}"#),
            (1, 1, 1)
        );
    }
}
