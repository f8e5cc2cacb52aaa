//! The relay's membership of one tailnet.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::SystemTime;

use parking_lot::Mutex;
use relayd_common::limits::admin::STORED_NETMAP_BYTES;
use relayd_tailnet::{Config, DEFAULT_CONTROL_URL, Netmap, Store};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::api::invalid;
use crate::base::state_dir::StateDir;
use crate::{Error, NodeKey, Tailnet};

pub(super) struct Node {
    pub name: Arc<str>,
    pub options: Tailnet,
    /// Cancelled when a reload removes or replaces it.
    pub removed: CancellationToken,
    pub ca_file: Option<PathBuf>,
    pub control: relayd_tailnet::Tailnet,
    pub netmap: watch::Receiver<Arc<Netmap>>,
    /// Zero while it is connected to none.
    pub home_region: AtomicU32,
    /// Whether this relay serves that region.
    pub is_own_home: AtomicBool,
    /// By VNI, the nodes whose place in the netmap an endpoint depends on, and whether each asked for it.
    pub leases: Mutex<BTreeMap<u32, BTreeMap<NodeKey, bool>>>,
}

impl Node {
    /// An auth key is only for joining, so a new one does not disturb a node that is in.
    pub fn is_as(&self, wanted: &Tailnet) -> bool {
        let but_for_key = Tailnet { auth_key: self.options.auth_key.clone(), ..wanted.clone() };
        self.options == *wanted || (self.options == but_for_key && self.control.status().state == "connected")
    }

    /// Whether the netmap still allows an endpoint with these nodes, each of which asked for it or not.
    pub fn allows(&self, sides: &BTreeMap<NodeKey, bool>, now: SystemTime) -> bool {
        let netmap = self.netmap.borrow();
        sides.iter().all(
            |(key, &asked)| {
                if asked { netmap.may_allocate(key, now).is_ok() } else { netmap.admits(key, now) }
            },
        )
    }

    pub fn load(tailnet: &Tailnet, state: Option<StateDir>) -> Result<Self, Error> {
        let Tailnet { name, control_url, auth_key, ca_file, node_name, tags } = tailnet.clone();
        let store = state.map(|state| of_tailnet(state, &name));
        let config = Config {
            name: name.clone(),
            control_url: control_url.unwrap_or_else(|| DEFAULT_CONTROL_URL.into()),
            auth_key,
            ca_file: ca_file.clone(),
            hostname: node_name.unwrap_or_else(|| "relayd".into()),
            tags,
        };
        let control = relayd_tailnet::Tailnet::new(config, store)
            .map_err(|problem| invalid(format!("tailnet {name}: {problem}")))?;
        let netmap = control.netmap();
        Ok(Self {
            name: name.into(),
            options: tailnet.clone(),
            removed: CancellationToken::new(),
            ca_file,
            netmap,
            control,
            home_region: AtomicU32::new(0),
            is_own_home: AtomicBool::new(false),
            leases: Mutex::default(),
        })
    }
}

/// One tailnet's files in the state directory.
struct Files {
    state: StateDir,
    prefix: String,
}

pub(super) fn of_tailnet(state: StateDir, name: &str) -> Arc<dyn Store> {
    Arc::new(Files { state, prefix: format!("tailnet.{name}.") })
}

impl Store for Files {
    fn read(&self, name: &str) -> Result<Option<String>, String> {
        let name = format!("{}{name}", self.prefix);
        self.state.read_up_to(&name, STORED_NETMAP_BYTES).map_err(|error| error.to_string())
    }

    fn write(&self, name: &str, text: &str) -> Result<(), String> {
        self.state.replace(&format!("{}{name}", self.prefix), text).map_err(|error| error.to_string())
    }
}
