//! Following the control server: connect, register if need be, poll the netmap, and start again.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use http::StatusCode;
use hyper::body::Incoming;
use parking_lot::Mutex;
use relayd_common::limits::tailnet::{BACKOFF_MAX, BACKOFF_MIN, EXPIRY_WARNING, REQUEST, WATCHDOG};
use relayd_dial::Backoff;
use relayd_wire::key::{NodeKey, SecretKey};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use crate::auth_key::fingerprint;
use crate::control::{Control, refusal, success};
use crate::fault::{Fault, within};
use crate::frames::Frames;
use crate::health::Health;
use crate::netmap::{Contents, Member};
use crate::ping::Pings;
use crate::report::Reporter;
use crate::{CAPABILITY_VERSION, DISABLED_ADVICE, GRANT_ADVICE, Tailnet};

const APPROVAL: &str = "this node awaits approval. Approve it on the Machines page of the admin console.";
const EXPIRY: &str = "this node's key expires within two weeks, and clients then stop using the relay. Disable \
                      key expiry for it in the admin console, or tag it.";

pub struct Session<'a> {
    pub tailnet: &'a Tailnet,
    pub report: Mutex<Reporter<'a>>,
    pings: Mutex<Pings>,
    /// Until when the server has asked to be left alone.
    quiet_until: Mutex<Instant>,
}

impl<'a> Session<'a> {
    pub fn new(tailnet: &'a Tailnet) -> Self {
        Self {
            tailnet,
            report: Mutex::new(Reporter::new(tailnet)),
            pings: Mutex::default(),
            quiet_until: Mutex::new(Instant::now()),
        }
    }

    /// Ends only when the node has been deleted.
    pub async fn run(self) {
        let mut backoff = Backoff::new([BACKOFF_MIN, BACKOFF_MAX]);
        let mut was_member = false;
        loop {
            let started = Instant::now();
            let outcome = self.attempt(&mut was_member).await;
            if !self.report.lock().is_failing() {
                backoff.note_connection(started.elapsed());
            }
            match outcome {
                Ok(()) => {}
                Err(fault) if fault.is_deletion() => {
                    if !self.leave(was_member).await {
                        return self.note(&fault);
                    }
                }
                Err(fault) => self.note(&fault),
            }
            self.pause(&mut backoff).await;
        }
    }

    fn note(&self, fault: &Fault) {
        if let Some(wait) = fault.wait {
            let mut until = self.quiet_until.lock();
            *until = (Instant::now() + wait).max(*until);
        }
        self.report.lock().fault(fault);
    }

    async fn pause(&self, backoff: &mut Backoff) {
        sleep(backoff.pause()).await;
        let until = *self.quiet_until.lock();
        sleep_until(until).await;
    }

    /// Drops the netmap of a deleted node, and says whether to join again. That takes a deed of the operator's: a
    /// restart with another auth key, or one with none, which leads to a login. The keys stay until then, so a
    /// restart also mends a deletion that the control server has taken back.
    async fn leave(&self, was_member: bool) -> bool {
        let tailnet = self.tailnet;
        tailnet.forget_netmap().await;
        let given = fingerprint(tailnet.auth_key.as_ref());
        let known = tailnet.keys.lock().auth_key_fingerprint.clone();
        let has_new_key = known.as_ref().is_some_and(|known| *known != given);
        if was_member || !(has_new_key || tailnet.auth_key.is_none()) {
            tailnet.change_keys(|keys| keys.auth_key_fingerprint = Some(given)).await;
            return false;
        }
        warn!("this node was deleted from the tailnet, so relayd asks to join as a new one");
        let mut keys = tailnet.keys.lock();
        (keys.node, keys.successor, keys.registered) = (SecretKey::generate(), None, false);
        true
    }

    /// Ends well only when the node key has been renewed.
    async fn attempt(&self, was_member: &mut bool) -> Result<(), Fault> {
        let tailnet = self.tailnet;
        let keys = tailnet.keys.lock().clone();
        let control = within(REQUEST, tailnet.server.connect(&keys.machine)).await?;
        // A node that the server knows does not register again: its auth key may be used up or gone.
        if !keys.registered {
            self.register(&control).await?;
            *was_member = true;
        }
        let stream = match tailnet.ask_for_map(&control, tailnet.node_secret().node_key(), true).await {
            Ok(stream) => stream,
            Err(fault) => return self.recover(&control, fault).await,
        };
        *was_member = true;
        let given = Some(fingerprint(tailnet.auth_key.as_ref()));
        if tailnet.keys.lock().auth_key_fingerprint != given {
            tailnet.change_keys(|keys| keys.auth_key_fingerprint = given).await;
        }
        let expired = watch::Sender::new(false);
        let end = tokio::select! {
            end = self.follow(stream, &control, &expired) => end,
            Err(fault) = self.announce_homes(&control) => Err(fault),
            () = self.renew_once_expired(&control, expired.subscribe()) => Ok(()),
        };
        tailnet.is_following.store(false, Relaxed);
        end
    }

    /// Mends those refusals of a netmap that come of key expiry.
    async fn recover(&self, control: &Control, fault: Fault) -> Result<(), Fault> {
        let tailnet = self.tailnet;
        if fault.state != "rejected" {
            return Err(fault);
        }
        // The server may have taken the new key, and its answer been lost.
        let successor = tailnet.keys.lock().successor.clone();
        if let Some(successor) = successor {
            match tailnet.ask_for_map(control, successor.node_key(), false).await {
                Ok(_) => {
                    tailnet.adopt(successor).await;
                    return Ok(());
                }
                Err(other) if other.state != "rejected" => return Err(other),
                Err(_) => {}
            }
        }
        let own = tailnet.netmap.borrow().contents.own.clone();
        if !fault.is_deletion() && own.is_some_and(|own| own.expired(SystemTime::now())) {
            return self.register(control).await;
        }
        Err(fault)
    }

    /// A server takes the disco key and the home region only from a request that does not stream.
    async fn announce_homes(&self, control: &Control) -> Result<Infallible, Fault> {
        let tailnet = self.tailnet;
        let (mut home, mut announced) = (tailnet.home.subscribe(), 0);
        loop {
            let region = home.wait_for(|&region| region != announced).await.map(|region| *region);
            match tailnet.ask_for_map(control, tailnet.node_secret().node_key(), false).await {
                Ok(_) => announced = region.map_err(Fault::unreachable)?,
                // The stream is still good, and a busy server is not helped by a new one.
                Err(fault @ Fault { wait: Some(wait), .. }) => {
                    warn!("the home region is not announced yet: {}", fault.cause(tailnet.secret()));
                    sleep(wait).await;
                }
                // Only the answer to the next stream's request decides that the node is gone.
                Err(fault) if fault.is_deletion() => return Err(Fault::unreachable("it lost this node")),
                Err(fault) => return Err(fault),
            }
        }
    }

    /// The stream stays open meanwhile, because an administrator may extend the old key instead.
    async fn renew_once_expired(&self, control: &Control, mut expired: watch::Receiver<bool>) {
        loop {
            let _ = expired.wait_for(|&expired| expired).await;
            let renewal = async {
                let fix = "relayd asks for a new one. Or extend the old one in the admin console.";
                self.note(&Fault::rejected("this node's key has expired", fix));
                let mut backoff = Backoff::new([BACKOFF_MIN, BACKOFF_MAX]);
                while let Err(fault) = self.register(control).await {
                    self.note(&fault);
                    self.pause(&mut backoff).await;
                }
            };
            tokio::select! {
                () = renewal => return,
                _ = async { expired.wait_for(|&expired| !expired).await.is_ok() } => {}
            }
        }
    }

    async fn follow(
        &self,
        stream: Incoming,
        control: &Control,
        expired: &watch::Sender<bool>,
    ) -> Result<(), Fault> {
        let tailnet = self.tailnet;
        let node = tailnet.node_secret().node_key();
        // Every stream starts from nothing. The last netmap stays in force until this one names the node.
        let (mut frames, mut contents) = (Frames::new(stream), Contents::default());
        let mut health = Health::default();
        let mut is_locked = false;
        let mut is_signed = false;
        loop {
            let mut response = within(WATCHDOG, frames.next()).await?;
            if let Some(ping) = response.ping_request.take() {
                self.pings.lock().answer(ping, control, &tailnet.config);
            }
            health.apply(&mut response, tailnet.secret());
            is_locked = response.lock.as_ref().map_or(is_locked, |lock| lock.disabled != Some(true));
            is_signed = response.node.as_ref().map_or(is_signed, |own| own.key_signature.is_some());
            contents.apply(response).map_err(Fault::unreachable)?;
            let Some(own) = &contents.own else { continue };
            tailnet.publish(&contents);
            tailnet.is_following.store(true, Relaxed);

            // The news of a renewal can outrun the answer to the request for it.
            let successor = tailnet.keys.lock().successor.clone();
            if let Some(successor) = successor.filter(|key| own.key == Some(key.node_key())) {
                tailnet.adopt(successor).await;
            }
            if tailnet.node_secret().node_key() != node {
                return Ok(());
            }
            let has_expired = own.expired(SystemTime::now());
            expired.send_if_modified(|expired| std::mem::replace(expired, has_expired) != has_expired);
            if has_expired {
                continue;
            }
            let mut warnings = standing(&contents, own);
            if is_locked && !is_signed {
                warnings.push(format!(
                    "tailnet lock is on and this node is not signed, so other nodes ignore it. On a signing \
                     node, run: tailscale lock sign {node} tlpub:{}",
                    tailnet.lock_key.public_hex()
                ));
            }
            warnings.extend(health.warnings());
            self.report.lock().netmap(if own.authorized { "connected" } else { "needs_approval" }, warnings);
        }
    }
}

/// What the netmap shows to be wrong with this node.
fn standing(contents: &Contents, own: &Member) -> Vec<String> {
    let mut warnings = Vec::new();
    if !own.authorized {
        warnings.push(APPROVAL.to_owned());
    } else if contents.relay_disabled {
        warnings.push(format!("the policy turns this peer relay off. {DISABLED_ADVICE}"));
    } else if !contents.grants_anyone() {
        warnings.push(format!("no grant lets a node use this peer relay. {GRANT_ADVICE}"));
    }
    if own.seconds_left(SystemTime::now()).is_some_and(|left| left < EXPIRY_WARNING.as_secs()) {
        warnings.push(EXPIRY.to_owned());
    }
    warnings
}

impl Tailnet {
    async fn ask_for_map(&self, control: &Control, node: NodeKey, stream: bool) -> Result<Incoming, Fault> {
        let mut request = json!({
            "Version": CAPABILITY_VERSION,
            "NodeKey": node,
            "Hostinfo": self.hostinfo(),
            "Stream": stream,
            "KeepAlive": stream,
            "OmitPeers": !stream,
        });
        // A client asks a relay as soon as it learns its disco key, and without a home region it asks in vain.
        let disco = self.disco_secret().disco_key();
        let is_known =
            self.netmap.borrow().contents.own.as_ref().is_some_and(|own| own.disco() == Some(disco));
        if is_known || request["Hostinfo"].get("NetInfo").is_some() {
            request["DiscoKey"] = json!(disco);
        }
        let answer = async {
            let reply = control.post("/machine/map", node, &request).await?;
            match reply.status() {
                StatusCode::NOT_FOUND => Err(Fault::deleted()),
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                    let why = refusal(reply).await;
                    let fix = "Check the node in the admin console. relayd keeps trying.";
                    Err(Fault::rejected(format_args!("the control server withholds the netmap: {why}"), fix))
                }
                _ => success(reply).await,
            }
        };
        within(if stream { WATCHDOG } else { REQUEST }, answer).await
    }
}
