//! The request that asks for the netmap, or that tells the control server of this node.

use http::StatusCode;
use hyper::body::Incoming;
use relayd_wire::key::NodeKey;
use serde_json::{Value, json};

use crate::config::REQUEST;
use crate::control::{Control, WATCHDOG, refusal, success};
use crate::fault::{Fault, within};
use crate::noise::CAPABILITY_VERSION;
use crate::tailnet::Tailnet;

impl Tailnet {
    /// `tailcfg.Hostinfo`.
    pub(crate) fn hostinfo(&self) -> Value {
        let mut info = json!({
            "App": "relayd",
            "IPNVersion": env!("CARGO_PKG_VERSION"),
            "Hostname": self.config.hostname,
            "OS": std::env::consts::OS,
            "PeerRelay": true,
        });
        if !self.config.tags.is_empty() {
            info["RequestTags"] = json!(self.config.tags);
        }
        if let home @ 1.. = *self.home.borrow() {
            info["NetInfo"] = json!({ "PreferredDERP": home });
        }
        info
    }

    /// Follows `controlclient.Direct.sendMapRequest`.
    pub(crate) async fn request_map(
        &self,
        control: &Control,
        node: NodeKey,
        stream: bool,
    ) -> Result<Incoming, Fault> {
        let mut request = json!({
            "Version": CAPABILITY_VERSION,
            "NodeKey": node,
            "Hostinfo": self.hostinfo(),
            "Stream": stream,
            "KeepAlive": stream,
            "OmitPeers": !stream,
        });
        // Withhold the disco key until there is a home region: clients send allocation requests as soon as they
        // learn the key, and those travel over DERP.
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
