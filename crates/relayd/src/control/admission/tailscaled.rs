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
use crate::{Machine, NodeKey};

/// A node that it knows, which may still have no name.
type Known = Option<Option<Machine>>;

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
    pub async fn knows(&self, key: NodeKey) -> Result<Known, Fault> {
        let client = client(Route::Unix(self.0.clone()), None)?;
        if let Some(node) = whois(&client, key).await? {
            return Ok(Some(node));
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
async fn whois(client: &HttpClient, key: NodeKey) -> Result<Known, Fault> {
    let reply = get(client, &format!("whois?addr={key}")).await?;
    if reply.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    let reply = Value::Object(json_object(&reply)?);
    let node =
        reply.get("Node").ok_or_else(|| Fault::Reply("its reply names no node; check the path".into()))?;
    let tags: Vec<_> =
        node["Tags"].as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from).collect();
    let user = reply["UserProfile"]["LoginName"].as_str();
    // The computed name has the domain only for a node of another tailnet.
    Ok(Some(match node["ComputedName"].as_str().filter(|name| !name.is_empty()) {
        Some(name) => Machine::of_node(name, Some(""), user, &tags),
        None => Machine::of_node(node["Name"].as_str().unwrap_or_default(), None, user, &tags),
    }))
}

async fn get(client: &HttpClient, call: &str) -> Result<Response<Bytes>, Fault> {
    let url = format!("http://local-tailscaled.sock/localapi/v0/{call}");
    Ok(client.fetch(client.request(Method::GET, url)).await?)
}
