//! Asks a tailscaled, through its LocalAPI, whether it knows a node.

use std::fmt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use hyper::{Response, StatusCode};
use relayd_dial::http_client::{HttpClient, Method, Route};
use serde_json::Value;

use super::http::{client, json_object};
use super::ledger::Fault;
use crate::NodeKey;

pub(super) struct Tailscaled(PathBuf);

impl Tailscaled {
    /// The socket need not exist yet.
    pub fn new(path: &Path) -> Result<Self, String> {
        if path.as_os_str().is_empty() || SocketAddr::from_pathname(path).is_err() {
            return Err(format!(
                "tailscaled-socket {path:?} is no socket's path: give one of 1 to 107 bytes"
            ));
        }
        Ok(Self(path.into()))
    }

    /// Dials anew each time, because a tailscaled that restarts makes a new socket.
    pub async fn knows(&self, key: NodeKey) -> Result<bool, Fault> {
        let client = client(Route::Unix(self.0.clone()), None)?;
        if whois(&client, key).await? {
            return Ok(true);
        }
        // Until it has a netmap it knows nobody, which must not read as everyone revoked.
        let status = json_object(&get(&client, "status?peers=false").await?)?;
        match status.get("BackendState").and_then(Value::as_str).unwrap_or_default() {
            // The netmap may have come just now.
            "Running" => whois(&client, key).await,
            state => Err(Fault::Reply(format!("its state is {state:.32}, not Running"))),
        }
    }
}

impl fmt::Display for Tailscaled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the tailscaled at {}", self.0.display())
    }
}

/// Follows `local.Client.WhoIsNodeKey`.
async fn whois(client: &HttpClient, key: NodeKey) -> Result<bool, Fault> {
    match get(client, &format!("whois?addr={key}")).await? {
        reply if reply.status() == StatusCode::NOT_FOUND => Ok(false),
        reply if json_object(&reply)?.contains_key("Node") => Ok(true),
        _ => Err(Fault::Reply("its reply names no node; check the path".into())),
    }
}

async fn get(client: &HttpClient, call: &str) -> Result<Response<Bytes>, Fault> {
    let url = format!("http://local-tailscaled.sock/localapi/v0/{call}");
    Ok(client.fetch(client.request(Method::GET, url)).await?)
}
