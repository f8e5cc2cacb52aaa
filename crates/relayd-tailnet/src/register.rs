//! Registering the node key, with an auth key or through a login link.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::StatusCode;
use relayd_wire::key::{NodeKey, SecretKey};
use serde::Deserialize;
use serde_json::json;
use tracing::{debug, warn};

use crate::auth_key::fingerprint;
use crate::config::REQUEST;
use crate::control::{Control, read_body, refusal, success};
use crate::fault::{Fault, within};
use crate::lock::Signature;
use crate::noise::CAPABILITY_VERSION;
use crate::report;
use crate::tailnet::Tailnet;

/// How long one login link is waited on before a new one is asked for.
const LOGIN: Duration = Duration::from_secs(30 * 60);
/// The first wait before a new attempt.
pub(crate) const BACKOFF_MIN: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RegisterResponse {
    node_key_expired: Option<bool>,
    #[serde(rename = "AuthURL")]
    auth_url: Option<String>,
    error: Option<String>,
    /// The node's present signature under tailnet lock, in Base64, which it must carry over to a new key.
    node_key_signature: Option<String>,
}

/// The optional fields of a `tailcfg.RegisterRequest`.
#[derive(Default)]
struct LoginOptions<'a> {
    auth_key: Option<&'a str>,
    followup_url: Option<String>,
    old_signature: Option<Signature>,
}

impl Tailnet {
    fn rejection(&self, why: &str) -> Fault {
        let fix = match self.auth_key {
            Some(_) => {
                "The auth key may be wrong, used up or expired: make a new one and restart relayd with it."
            }
            None => "Give relayd an auth key for this tailnet.",
        };
        Fault::rejected(format_args!("the control server rejected this node: {why}"), fix)
    }

    /// Unlike `tka.ResignNKS` in Tailscale's client, this signs with the credential where the old signature came
    /// from one. Other nodes would reject a signature by the lock key there.
    fn sign(&self, node: NodeKey, old: Option<&Signature>) -> Option<Signature> {
        let credential = self.auth_key.as_ref().and_then(|key| key.credential.as_ref());
        match old {
            Some(old) if credential.is_none() || self.lock_key.can_resign(old) => {
                Some(self.lock_key.resign(old.clone(), node))
            }
            _ => credential.map(|credential| credential.sign(node)),
        }
    }

    /// Follows `controlclient.Direct.doLogin`.
    async fn send_register_request(
        &self,
        control: &Control,
        new: NodeKey,
        options: &LoginOptions<'_>,
    ) -> Result<RegisterResponse, Fault> {
        let mut request = json!({
            "Version": CAPABILITY_VERSION,
            "NodeKey": new,
            "NLKey": format!("nlpub:{}", self.lock_key.public_hex()),
            "Hostinfo": self.hostinfo(),
        });
        let old = self.node_secret().node_key();
        if new != old {
            request["OldNodeKey"] = json!(old);
        }
        if let Some(key) = options.auth_key {
            request["Auth"] = json!({ "AuthKey": key });
        }
        if let Some(link) = &options.followup_url {
            request["Followup"] = json!(link);
        }
        if let Some(signature) = self.sign(new, options.old_signature.as_ref()) {
            request["NodeKeySignature"] = json!(BASE64_STANDARD.encode(signature.to_bytes()));
        }
        let reply = control.post("/machine/register", new, &request).await?;
        if options.followup_url.is_none()
            && matches!(reply.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        {
            return Err(self.rejection(&refusal(reply).await));
        }
        serde_json::from_slice(&read_body(success(reply).await?).await?).map_err(Fault::unreachable)
    }

    /// Makes a node key to replace the present one, and says whether there had been such a key already.
    async fn make_successor(&self) -> bool {
        let mut had_one = false;
        self.change_keys(|keys| had_one = keys.successor.replace(SecretKey::generate()).is_some()).await;
        had_one
    }

    pub(crate) async fn register(&self, control: &Control) -> Result<(), Fault> {
        let Some(key) = &self.auth_key else { return self.log_in(control, None).await };
        let with_key = async {
            let Some(oauth) = &key.oauth else { return self.log_in(control, Some(&key.secret)).await };
            let made = oauth.auth_key(&key.secret, &self.config).await?;
            self.log_in(control, Some(&made)).await.map_err(|fault| fault.without(&made))
        };
        match with_key.await {
            // The key that the node joined with is probably used up, and a registered node needs none.
            Err(fault) if fault.is_rejection() && self.keys.lock().registered => {
                debug!("trying without the auth key: {}", fault.cause(self.secret()));
                self.log_in(control, None)
                    .await
                    .map_err(|last| if last.is_rejection() { fault } else { last })
            }
            outcome => outcome,
        }
    }

    /// An expired node key is replaced only once the control server has accepted its successor.
    async fn log_in(&self, control: &Control, auth_key: Option<&str>) -> Result<(), Fault> {
        let mut options = LoginOptions { auth_key, ..LoginOptions::default() };
        loop {
            let keys = self.keys.lock().clone();
            let has_successor = keys.successor.is_some();
            let node = keys.successor.unwrap_or(keys.node);
            let limit = if options.followup_url.is_some() { LOGIN } else { REQUEST };
            let reply = within(limit, self.send_register_request(control, node.node_key(), &options)).await?;
            if let Some(error) = reply.error.filter(|error| !error.is_empty()) {
                return Err(self.rejection(&error));
            }
            if let Some(old) = reply.node_key_signature.filter(|old| !old.is_empty()) {
                let old = BASE64_STANDARD.decode(old).ok().and_then(|cbor| Signature::parse(&cbor));
                let Some(old) = old.filter(|_| options.old_signature.is_none()) else {
                    let fix = "Restart relayd with an auth key that `tailscale lock sign` has signed.";
                    let cause =
                        "the control server wants a tailnet lock signature that this node cannot make";
                    return Err(Fault::rejected(cause, fix));
                };
                if !self.lock_key.can_resign(&old) && self.sign(node.node_key(), None).is_none() {
                    warn!(
                        "this node cannot carry its tailnet lock signature over to a new key. Once it has \
                         connected, sign it again with `tailscale lock sign`."
                    );
                }
                if !has_successor {
                    self.make_successor().await;
                }
                options.old_signature = Some(old);
                options.followup_url = None;
            } else if reply.node_key_expired == Some(true) {
                if self.make_successor().await {
                    return Err(self.rejection("it calls a new node key expired"));
                }
                options.followup_url = None;
            } else if let Some(url) = reply.auth_url.filter(|url| !url.is_empty()) {
                report::needs_login(self, &url);
                options.followup_url = Some(url);
                tokio::time::sleep(BACKOFF_MIN).await;
            } else {
                self.adopt(node).await;
                return Ok(());
            }
        }
    }
}

// Recovery from an expired node key.

impl Tailnet {
    /// Renews the node key if its expiry is why the netmap was refused. Any other fault is returned.
    pub(crate) async fn recover_from_expiry(&self, control: &Control, fault: Fault) -> Result<(), Fault> {
        if !fault.is_rejection() {
            return Err(fault);
        }
        // The server may have accepted the new key in a reply that was lost.
        let successor = self.keys.lock().successor.clone();
        if let Some(successor) = successor {
            match self.request_map(control, successor.node_key(), false).await {
                Ok(_) => {
                    self.adopt(successor).await;
                    return Ok(());
                }
                Err(other) if !other.is_rejection() => return Err(other),
                Err(_) => {}
            }
        }
        let own = self.netmap.borrow().contents.own.clone();
        if !fault.is_deletion() && own.is_some_and(|own| own.expired(SystemTime::now())) {
            return self.register(control).await;
        }
        Err(fault)
    }
}

// What a node does once its administrator has deleted it.

impl Tailnet {
    /// Drops the netmap of a deleted node, and returns whether to join again. It rejoins only after a restart with
    /// another auth key, or with none, which leads to a login. The keys are kept until then, so a restart also
    /// recovers if the control server has restored the node.
    pub(crate) async fn handle_deletion(&self, was_member: bool) -> bool {
        self.forget_netmap().await;
        let given = fingerprint(self.auth_key.as_ref());
        let known = self.keys.lock().auth_key_fingerprint.clone();
        let has_new_key = known.as_ref().is_some_and(|known| *known != given);
        if was_member || !(has_new_key || self.auth_key.is_none()) {
            self.change_keys(|keys| keys.auth_key_fingerprint = Some(given)).await;
            return false;
        }
        warn!("this node was deleted from the tailnet, so relayd asks to join as a new one");
        let mut keys = self.keys.lock();
        keys.node = SecretKey::generate();
        keys.successor = None;
        keys.registered = false;
        true
    }
}
