//! The relay's membership of one tailnet.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;
use relayd_tailnet::{Config, DEFAULT_CONTROL_URL, Netmap};
use tokio::sync::watch;

use super::store;
use crate::api::invalid;
use crate::base::state_dir::StateDir;
use crate::{Error, NodeKey, Tailnet};

pub(super) struct Node {
    pub name: Arc<str>,
    pub ca_file: Option<PathBuf>,
    pub control: relayd_tailnet::Tailnet,
    pub netmap: watch::Receiver<Arc<Netmap>>,
    /// Zero while it is connected to none.
    pub home_region: AtomicU32,
    /// By VNI, the nodes whose place in the netmap an endpoint depends on, and whether each asked for it.
    pub leases: Mutex<BTreeMap<u32, BTreeMap<NodeKey, bool>>>,
}

impl Node {
    pub fn load(tailnet: &Tailnet, state: Option<StateDir>) -> Result<Self, Error> {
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
            .map_err(|problem| invalid(format!("tailnet {name}: {problem}")))?;
        let netmap = control.netmap();
        Ok(Self {
            name: name.into(),
            ca_file,
            netmap,
            control,
            home_region: AtomicU32::new(0),
            leases: Mutex::default(),
        })
    }
}
