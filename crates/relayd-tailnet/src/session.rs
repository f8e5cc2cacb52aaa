//! Following the control server: connect, register if need be, poll the netmap, and start again.

use std::time::{Instant, SystemTime};

use http::Response;
use hyper::body::Incoming;
use relayd_common::limits::tailnet::{BACKOFF_MAX, BACKOFF_MIN, EXPIRY_WARNING, REQUEST, WATCHDOG};
use relayd_dial::Backoff;
use relayd_wire::key::SecretKey;
use serde_json::json;
use tracing::{debug, info, warn};

use crate::control::{Control, success};
use crate::fault::{Fault, within};
use crate::frames::Frames;
use crate::netmap::Contents;
use crate::{CAPABILITY_VERSION, GRANT_ADVICE, Status, Tailnet};

const APPROVAL: &str = "this node awaits approval. Approve it on the Machines page of the admin console.";
const EXPIRY: &str = "this node's key expires within two weeks, and clients then stop using the relay. Disable \
                      key expiry for it in the admin console, or tag it.";

pub struct Session<'a> {
    pub tailnet: &'a Tailnet,
    /// The key that is to replace an expired one.
    pub successor: Option<SecretKey>,
    key_expired: bool,
    /// What has been logged and still holds.
    warnings: Vec<String>,
    /// The kinds of fault that have been logged since the last netmap.
    faults: Vec<&'static str>,
}

impl<'a> Session<'a> {
    pub fn new(tailnet: &'a Tailnet) -> Self {
        Self { tailnet, successor: None, key_expired: false, warnings: Vec::new(), faults: Vec::new() }
    }

    pub async fn run(mut self) {
        let mut backoff = Backoff::new([BACKOFF_MIN, BACKOFF_MAX]);
        loop {
            let started = Instant::now();
            if let Err(fault) = self.attempt().await {
                if self.faults.is_empty() {
                    backoff.note_connection(started.elapsed());
                }
                self.report_fault(&fault);
            }
            tokio::time::sleep(backoff.pause()).await;
        }
    }

    /// Ends well only when the node key has expired.
    async fn attempt(&mut self) -> Result<(), Fault> {
        let tailnet = self.tailnet;
        let keys = tailnet.keys.lock().clone();
        let control = within(REQUEST, tailnet.server.connect(&keys.machine)).await?;
        let mut home = tailnet.home.subscribe();
        // A node that the server knows does not register again: its auth key may be used up or gone.
        let known = keys.registered
            && !std::mem::take(&mut self.key_expired)
            && within(REQUEST, tailnet.ask_for_map(&control, false)).await?.status().is_success();
        if !known {
            self.register(&control).await?;
            tailnet.announce(&control).await?;
        }
        let stream =
            within(WATCHDOG, async { success(tailnet.ask_for_map(&control, true).await?).await }).await?;
        let announcements = async {
            while home.changed().await.is_ok() {
                tailnet.announce(&control).await?;
            }
            Ok(())
        };
        tokio::select! { end = self.follow(stream) => end, end = announcements => end }
    }

    async fn follow(&mut self, stream: Incoming) -> Result<(), Fault> {
        // Every stream starts from nothing. The last netmap stays in force until this one names the node.
        let (mut frames, mut contents) = (Frames::new(stream), Contents::default());
        loop {
            contents.apply(within(WATCHDOG, frames.next()).await?).map_err(Fault::unreachable)?;
            let Some(own) = &contents.own else { continue };
            self.tailnet.publish(&contents);
            let now = SystemTime::now();
            if own.expired(now) {
                self.key_expired = true;
                let fix = "relayd asks for a new one, which takes an auth key or a login.";
                self.report_fault(&Fault::rejected("this node's key has expired", fix));
                return Ok(());
            }
            let mut warnings = Vec::new();
            if !own.authorized {
                warnings.push(APPROVAL.to_owned());
            } else if !contents.grants_anyone() {
                warnings.push(format!("no grant lets a node use this peer relay. {GRANT_ADVICE}"));
            }
            if own.seconds_left(now).is_some_and(|left| left < EXPIRY_WARNING.as_secs()) {
                warnings.push(EXPIRY.to_owned());
            }
            self.report_netmap(if own.authorized { "connected" } else { "needs_approval" }, warnings);
        }
    }

    fn set_status(&self, state: &'static str, login_url: Option<String>, problem: Option<String>) -> Status {
        std::mem::replace(&mut self.tailnet.status.lock(), Status { state, login_url, problem })
    }

    fn report_netmap(&mut self, state: &'static str, warnings: Vec<String>) {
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

    fn report_fault(&mut self, fault: &Fault) {
        let problem = fault.describe(self.tailnet.config.auth_key.as_deref());
        if self.faults.contains(&fault.kind()) {
            debug!("{problem}");
        } else {
            self.faults.push(fault.kind());
            warn!("{problem}");
        }
        self.set_status(fault.state, None, Some(problem));
    }

    pub fn report_login(&self, url: &str) {
        let url = url.escape_debug().to_string();
        let problem = format!("this node needs a login. Give relayd an auth key, or open {url}");
        if self.set_status("needs_login", Some(url.clone()), Some(problem.clone())).login_url != Some(url) {
            warn!("{problem}");
        }
    }
}

impl Tailnet {
    async fn ask_for_map(&self, control: &Control, stream: bool) -> Result<Response<Incoming>, Fault> {
        let node = self.node_secret().node_key();
        let request = json!({
            "Version": CAPABILITY_VERSION,
            "NodeKey": node,
            "DiscoKey": self.disco_secret().disco_key(),
            "Hostinfo": self.hostinfo(),
            "Stream": stream,
            "KeepAlive": stream,
            "OmitPeers": !stream,
        });
        control.post("/machine/map", node, &request).await
    }

    /// A server takes the disco key and the home region only from a request that does not stream.
    async fn announce(&self, control: &Control) -> Result<(), Fault> {
        within(REQUEST, async { success(self.ask_for_map(control, false).await?).await.map(drop) }).await
    }
}
