//! Registering the node key, with an auth key or through a login link.

use http::StatusCode;
use relayd_common::limits::tailnet::{BACKOFF_MIN, LOGIN, REQUEST};
use relayd_wire::key::SecretKey;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::control::{Control, read_body, refusal, success};
use crate::fault::{Fault, within};
use crate::session::Session;
use crate::{CAPABILITY_VERSION, Tailnet};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Reply {
    node_key_expired: Option<bool>,
    #[serde(rename = "AuthURL")]
    auth_url: Option<String>,
    error: Option<String>,
}

impl Tailnet {
    pub(crate) fn hostinfo(&self) -> Value {
        let mut info = json!({
            "App": "relayd",
            "IPNVersion": env!("CARGO_PKG_VERSION"),
            "Hostname": self.config.hostname,
            "OS": std::env::consts::OS,
            "PeerRelay": true,
        });
        if let home @ 1.. = *self.home.borrow() {
            info["NetInfo"] = json!({ "PreferredDERP": home });
        }
        info
    }

    fn rejection(&self, why: &str) -> Fault {
        let fix = match self.config.auth_key {
            Some(_) => {
                "The auth key may be wrong, used up or expired: make a new one and restart relayd with it."
            }
            None => "Give relayd an auth key for this tailnet.",
        };
        Fault::rejected(format_args!("the control server rejected this node: {why}"), fix)
    }

    async fn ask_to_register(
        &self,
        control: &Control,
        node: &SecretKey,
        link: Option<&str>,
    ) -> Result<Reply, Fault> {
        let (new, old) = (node.node_key(), self.node_secret().node_key());
        let mut request =
            json!({ "Version": CAPABILITY_VERSION, "NodeKey": new, "Hostinfo": self.hostinfo() });
        if new != old {
            request["OldNodeKey"] = json!(old);
        }
        if let Some(key) = &self.config.auth_key {
            request["Auth"] = json!({ "AuthKey": key });
        }
        if let Some(link) = link {
            request["Followup"] = json!(link);
        }
        let reply = control.post("/machine/register", new, &request).await?;
        if link.is_none() && matches!(reply.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Err(self.rejection(&refusal(reply).await));
        }
        serde_json::from_slice(&read_body(success(reply).await?).await?).map_err(Fault::unreachable)
    }
}

impl Session<'_> {
    /// An expired node key is replaced only once the control server has accepted its successor.
    pub async fn register(&mut self, control: &Control) -> Result<(), Fault> {
        let (tailnet, mut link) = (self.tailnet, None::<String>);
        loop {
            let node = self.successor.clone().unwrap_or_else(|| tailnet.node_secret());
            let patience = if link.is_some() { LOGIN } else { REQUEST };
            let reply = within(patience, tailnet.ask_to_register(control, &node, link.as_deref())).await?;
            if let Some(error) = reply.error.filter(|error| !error.is_empty()) {
                return Err(tailnet.rejection(&error));
            }
            if reply.node_key_expired == Some(true) {
                if self.successor.replace(SecretKey::generate()).is_some() {
                    return Err(tailnet.rejection("it calls a new node key expired"));
                }
                link = None;
            } else if let Some(url) = reply.auth_url.filter(|url| !url.is_empty()) {
                self.report_login(&url);
                link = Some(url);
                tokio::time::sleep(BACKOFF_MIN).await;
            } else {
                self.successor = None;
                tailnet.adopt(node).await;
                return Ok(());
            }
        }
    }
}
