//! A node of one tailnet: its keys, its netmap and its state.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use relayd_common::limits::tailnet::SAVE_INTERVAL;
use relayd_dial::{Dialer, ServerUrl, Trust};
use relayd_wire::key::SecretKey;
use tokio::sync::watch;
use tracing::{Instrument, warn};

use crate::control::Server;
use crate::netmap::{Contents, Netmap};
use crate::session::Session;
use crate::store::{self, Keys, Store};

pub const DEFAULT_CONTROL_URL: &str = "https://controlplane.tailscale.com";

#[derive(Clone)]
pub struct Config {
    /// Names the tailnet in the log.
    pub name: String,
    pub control_url: String,
    pub auth_key: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub hostname: String,
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// `connecting`, `needs_login`, `needs_approval`, `rejected`, `connected` or `unreachable`.
    pub state: &'static str,
    pub login_url: Option<String>,
    /// What is wrong, and the fix.
    pub problem: Option<String>,
}

pub struct Tailnet {
    pub(crate) config: Config,
    pub(crate) server: Server,
    pub(crate) keys: Mutex<Keys>,
    pub(crate) netmap: watch::Sender<Arc<Netmap>>,
    pub(crate) home: watch::Sender<u32>,
    pub(crate) status: Mutex<Status>,
    store: Option<Arc<dyn Store>>,
    has_published: AtomicBool,
}

impl Tailnet {
    /// Reads the stored keys and netmap, or stores new keys. Touches no network.
    pub fn new(mut config: Config, store: Option<Arc<dyn Store>>) -> Result<Self, String> {
        let _span = span(&config).entered();
        let url: ServerUrl = config.control_url.parse().map_err(|_| {
            "the control URL is not valid. Write https://HOST[:PORT] or http://HOST[:PORT], with no path."
        })?;
        let trust = Trust::Roots { ca_file: config.ca_file.clone() };
        let dialer = Dialer::new(url.clone(), &trust).map_err(|error| error.to_string())?;
        config.control_url = url.to_string();
        config.auth_key = config.auth_key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        let keys = match &store {
            Some(store) => Keys::load_or_create(&**store, &config.control_url)?,
            None => Keys::generate(),
        };
        let stored = store.as_ref().filter(|_| keys.registered).and_then(|store| {
            store::load_netmap(&**store, &config.control_url).inspect_err(|error| warn!("{error}")).ok()
        });
        Ok(Self {
            config,
            server: Server { url, dialer },
            keys: Mutex::new(keys),
            netmap: watch::Sender::new(Arc::new(Netmap::new(stored.unwrap_or_default()))),
            home: watch::Sender::new(0),
            status: Mutex::new(Status { state: "connecting", login_url: None, problem: None }),
            store,
            has_published: AtomicBool::new(false),
        })
    }

    /// Follows the control server until it is dropped.
    pub async fn run(&self) {
        let saver = self.keep_saved(self.netmap());
        async { tokio::join!(Session::new(self).run(), saver) }.instrument(span(&self.config)).await;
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

    pub(crate) fn publish(&self, contents: &Contents) {
        if self.netmap.borrow().contents != *contents {
            self.has_published.store(true, Relaxed);
            self.netmap.send_replace(Arc::new(Netmap::new(contents.clone())));
        }
    }

    /// Takes the node key that the control server has accepted.
    pub(crate) async fn adopt(&self, node: SecretKey) {
        let keys = {
            let mut keys = self.keys.lock();
            (keys.node, keys.registered) = (node, true);
            keys.clone()
        };
        self.netmap.send_modify(|_| ());
        if let Err(error) = self.save(move |store, url| keys.save(store, url)).await {
            warn!("cannot store the node's keys, so a restart may need a new login: {error}");
        }
    }

    async fn keep_saved(&self, mut netmap: watch::Receiver<Arc<Netmap>>) {
        let mut failing = false;
        while failing || netmap.changed().await.is_ok() {
            let latest = netmap.borrow_and_update().clone();
            let saved = self.save(move |store, url| store::save_netmap(store, url, &latest.contents)).await;
            if let (Err(error), false) = (&saved, failing) {
                warn!("cannot store the netmap, so a restart will need the control server: {error}");
            }
            failing = saved.is_err();
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    async fn save(
        &self,
        write: impl FnOnce(&dyn Store, &str) -> Result<(), String> + Send + 'static,
    ) -> Result<(), String> {
        let Some(store) = self.store.clone() else { return Ok(()) };
        let url = self.config.control_url.clone();
        tokio::task::spawn_blocking(move || write(&*store, &url)).await.map_err(|error| error.to_string())?
    }
}

/// At the highest level, so that no filter strips the name from a warning.
fn span(config: &Config) -> tracing::Span {
    tracing::error_span!("tailnet", name = config.name)
}
