//! The request that asks for the netmap, or that tells the control server of this node.

use http::StatusCode;
use hyper::body::Incoming;
use relayd_common::limits::tailnet::{REQUEST, WATCHDOG};
use relayd_wire::key::NodeKey;
use serde_json::json;

use crate::control::{Control, refusal, success};
use crate::fault::{Fault, within};
use crate::{CAPABILITY_VERSION, Tailnet};

impl Tailnet {
    pub(crate) async fn ask_for_map(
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
