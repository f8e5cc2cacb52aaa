//! Keeps the node's status, and logs each change of it once.

use tracing::{debug, info, warn};

use crate::fault::Fault;
use crate::tailnet::{Status, Tailnet};

pub struct Reporter<'a> {
    tailnet: &'a Tailnet,
    /// The warnings that have been logged and still apply.
    warnings: Vec<String>,
    /// The advice that has been logged since the last netmap. A repeat is logged only at debug level.
    faults: Vec<&'static str>,
}

impl<'a> Reporter<'a> {
    pub fn new(tailnet: &'a Tailnet) -> Self {
        Self { tailnet, warnings: Vec::new(), faults: Vec::new() }
    }

    pub fn is_failing(&self) -> bool {
        !self.faults.is_empty()
    }

    pub fn netmap(&mut self, state: &'static str, no_grant: Option<String>, others: Vec<String>) {
        let warnings: Vec<_> = no_grant.into_iter().chain(others.clone()).collect();
        let problem = (!warnings.is_empty()).then(|| warnings.join("; "));
        if set_status(self.tailnet, state, None, problem, others).state != state && state == "connected" {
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
        if self.faults.contains(&fault.fix()) {
            debug!("{problem}");
        } else {
            self.faults.push(fault.fix());
            warn!("{problem}");
        }
        set_status(self.tailnet, fault.state(), None, Some(problem), Vec::new());
    }
}

pub fn needs_login(tailnet: &Tailnet, url: &str) {
    let url = url.escape_debug().to_string();
    let problem = format!("this node needs a login. Give relayd an auth key, or open {url}");
    if set_status(tailnet, "needs_login", Some(url.clone()), Some(problem.clone()), Vec::new()).login_url
        != Some(url)
    {
        warn!("{problem}");
    }
}

/// Returns the previous status.
fn set_status(
    tailnet: &Tailnet,
    state: &'static str,
    login_url: Option<String>,
    problem: Option<String>,
    warnings: Vec<String>,
) -> Status {
    std::mem::replace(&mut tailnet.status.lock(), Status { state, login_url, problem, warnings })
}
