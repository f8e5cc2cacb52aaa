//! Keeps the node's status, and logs each change of it once.

use tracing::{debug, info, warn};

use crate::fault::Fault;
use crate::{Status, Tailnet};

pub struct Reporter<'a> {
    tailnet: &'a Tailnet,
    /// What has been logged and still holds.
    warnings: Vec<String>,
    /// The kinds of fault that have been logged since the last netmap.
    faults: Vec<&'static str>,
}

impl<'a> Reporter<'a> {
    pub fn new(tailnet: &'a Tailnet) -> Self {
        Self { tailnet, warnings: Vec::new(), faults: Vec::new() }
    }

    pub fn is_failing(&self) -> bool {
        !self.faults.is_empty()
    }

    fn set_status(&self, state: &'static str, login_url: Option<String>, problem: Option<String>) -> Status {
        std::mem::replace(&mut self.tailnet.status.lock(), Status { state, login_url, problem })
    }

    pub fn netmap(&mut self, state: &'static str, warnings: Vec<String>) {
        let problem = (!warnings.is_empty()).then(|| warnings.join("; "));
        if self.set_status(state, None, problem).state != state && state == "connected" {
            info!(node = %self.tailnet.node_secret().node_key(), "connected to {}", self.tailnet.server.url);
        }
        for warning in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            warn!("{warning}");
        }
        self.warnings = warnings;
        self.faults.clear();
    }

    pub fn fault(&mut self, fault: &Fault) {
        let problem = fault.describe(self.tailnet.secret());
        if self.faults.contains(&fault.kind()) {
            debug!("{problem}");
        } else {
            self.faults.push(fault.kind());
            warn!("{problem}");
        }
        self.set_status(fault.state, None, Some(problem));
    }

    pub fn login(&self, url: &str) {
        let url = url.escape_debug().to_string();
        let problem = format!("this node needs a login. Give relayd an auth key, or open {url}");
        if self.set_status("needs_login", Some(url.clone()), Some(problem.clone())).login_url != Some(url) {
            warn!("{problem}");
        }
    }
}
