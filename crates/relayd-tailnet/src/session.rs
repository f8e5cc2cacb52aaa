//! Following the control server: connect, register if need be, poll the netmap, and start again.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use hyper::body::Incoming;
use parking_lot::Mutex;
use relayd_dial::Backoff;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, warn};

use crate::auth_key::fingerprint;
use crate::config::REQUEST;
use crate::control::{Control, WATCHDOG};
use crate::fault::{Fault, within};
use crate::frames::Frames;
use crate::grant::{DISABLED_ADVICE, GRANT_ADVICE};
use crate::health::Health;
use crate::netmap::{Contents, Member};
use crate::ping::Pings;
use crate::register::BACKOFF_MIN;
use crate::report::Reporter;
use crate::tailnet::{Tailnet, span};

/// The longest wait before a new attempt. A connection that lasted this long starts the back-off afresh.
const BACKOFF_MAX: Duration = Duration::from_secs(30);
/// How long before the node key expires the log says so.
const EXPIRY_WARNING: Duration = Duration::from_secs(14 * 24 * 60 * 60);

const APPROVAL: &str = "this node awaits approval. Approve it on the Machines page of the admin console.";
const EXPIRY: &str = "this node's key expires within two weeks, and clients then stop using the relay. Disable \
                      key expiry for it in the admin console, or tag it.";

impl Tailnet {
    /// Follows the control server until it is dropped.
    pub async fn run(&self) {
        let saver = self.keep_saved(self.netmap());
        async { tokio::join!(Session::new(self).run(), saver) }.instrument(span(&self.config)).await;
    }
}

/// The counterpart of `controlclient.Auto`.
struct Session<'a> {
    tailnet: &'a Tailnet,
    report: Mutex<Reporter<'a>>,
    pings: Mutex<Pings>,
    /// When the server's `Retry-After` ends.
    retry_at: Mutex<Instant>,
}

impl<'a> Session<'a> {
    fn new(tailnet: &'a Tailnet) -> Self {
        Self {
            tailnet,
            report: Mutex::new(Reporter::new(tailnet)),
            pings: Mutex::default(),
            retry_at: Mutex::new(Instant::now()),
        }
    }

    /// Ends only when the node has been deleted.
    async fn run(self) {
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
                    if !self.tailnet.handle_deletion(was_member).await {
                        return self.report_fault(&fault);
                    }
                }
                Err(fault) => self.report_fault(&fault),
            }
            self.pause(&mut backoff).await;
        }
    }

    fn delay_retry(&self, wait: Duration) {
        let mut until = self.retry_at.lock();
        *until = (Instant::now() + wait).max(*until);
    }

    fn report_fault(&self, fault: &Fault) {
        self.delay_retry(fault.wait.unwrap_or_default());
        self.report.lock().fault(fault);
    }

    async fn pause(&self, backoff: &mut Backoff) {
        sleep(backoff.pause()).await;
        let until = *self.retry_at.lock();
        sleep_until(until).await;
    }

    /// Returns `Ok` only when the node key has been renewed.
    async fn attempt(&self, was_member: &mut bool) -> Result<(), Fault> {
        let tailnet = self.tailnet;
        let keys = tailnet.keys.lock().clone();
        let control = within(REQUEST, tailnet.server.connect(&keys.machine)).await?;
        // A node that the server knows does not register again: its auth key may be used up or gone.
        if !keys.registered {
            tailnet.register(&control).await?;
            *was_member = true;
        }
        let stream = match tailnet.request_map(&control, tailnet.node_secret().node_key(), true).await {
            Ok(stream) => stream,
            Err(fault) => return tailnet.recover_from_expiry(&control, fault).await,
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

    /// The stream stays open meanwhile, because an administrator may extend the old key instead.
    async fn renew_once_expired(&self, control: &Control, mut expired: watch::Receiver<bool>) {
        loop {
            let _ = expired.wait_for(|&expired| expired).await;
            let renewal = async {
                let fix = "relayd asks for a new one. Or extend the old one in the admin console.";
                self.report_fault(&Fault::rejected("this node's key has expired", fix));
                let mut backoff = Backoff::new([BACKOFF_MIN, BACKOFF_MAX]);
                while let Err(fault) = self.tailnet.register(control).await {
                    self.report_fault(&fault);
                    self.pause(&mut backoff).await;
                }
            };
            tokio::select! {
                () = renewal => return,
                _ = async { expired.wait_for(|&expired| !expired).await.is_ok() } => {}
            }
        }
    }

    /// A server takes the disco key and the home region only from a request that does not stream.
    async fn announce_homes(&self, control: &Control) -> Result<Infallible, Fault> {
        let tailnet = self.tailnet;
        let mut home = tailnet.home.subscribe();
        let mut announced = 0;
        loop {
            let region = home.wait_for(|&region| region != announced).await.map(|region| *region);
            match tailnet.request_map(control, tailnet.node_secret().node_key(), false).await {
                Ok(_) => announced = region.map_err(Fault::unreachable)?,
                // Keep the stream: reconnecting would only add load to a busy server.
                Err(fault @ Fault { wait: Some(wait), .. }) => {
                    warn!("the home region is not announced yet: {}", fault.cause(tailnet.secret()));
                    self.delay_retry(wait);
                    sleep(wait).await;
                }
                // A key renewal may have raced with this request, so let the next map request confirm it.
                Err(fault) if fault.is_deletion() => return Err(Fault::unreachable("it lost this node")),
                Err(fault) => return Err(fault),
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
        let mut contents = Contents::default();
        tailnet.census.lock().begin_stream();
        let mut frames = Frames::new(stream);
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
            // Reconnect: only a 404 for the next map request confirms a deletion.
            if contents.own.as_ref().is_some_and(|own| response.peers_removed.contains(&own.id)) {
                return Err(Fault::unreachable("it lists this node as removed"));
            }
            tailnet.census.lock().apply(&response);
            contents.apply(response).map_err(Fault::unreachable)?;
            let Some(own) = &contents.own else { continue };
            tailnet.publish(&contents);
            tailnet.is_following.store(true, Relaxed);

            // The netmap can show the new key before the register response arrives.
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
            let mut warnings = node_warnings(own);
            if is_locked && !is_signed {
                warnings.push(format!(
                    "tailnet lock is on and this node is not signed, so other nodes ignore it. On a signing \
                     node, run: tailscale lock sign {node} tlpub:{}",
                    tailnet.lock_key.public_hex()
                ));
            }
            warnings.extend(health.warnings());
            let state = if own.authorized { "connected" } else { "needs_approval" };
            self.report.lock().netmap(state, grant_warning(&contents).filter(|_| own.authorized), warnings);
        }
    }
}

fn grant_warning(contents: &Contents) -> Option<String> {
    if contents.relay_disabled {
        return Some(format!("the policy turns this peer relay off. {DISABLED_ADVICE}"));
    }
    (!contents.grants_anyone()).then(|| format!("no grant lets a node use this peer relay. {GRANT_ADVICE}"))
}

/// What the netmap shows to be wrong with this node.
fn node_warnings(own: &Member) -> Vec<String> {
    let mut warnings = Vec::new();
    if !own.authorized {
        warnings.push(APPROVAL.to_owned());
    }
    if own.seconds_left(SystemTime::now()).is_some_and(|left| left < EXPIRY_WARNING.as_secs()) {
        warnings.push(EXPIRY.to_owned());
    }
    warnings
}
