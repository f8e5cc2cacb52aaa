//! Asks a tailscaled, through its LocalAPI, whether it knows a node.

use std::fmt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use hyper::header::HOST;
use hyper::{Request, Response, StatusCode};
use serde_json::Value;
use tokio::net::UnixStream;

use super::http::{Connection, json_object, transport};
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
        let mut connection = Connection::over(UnixStream::connect(&self.0).await.map_err(transport)?).await?;
        if whois(&mut connection, key).await? {
            return Ok(true);
        }
        // Until it has a netmap it knows nobody, which must not read as everyone revoked.
        let status = json_object(&get(&mut connection, "status?peers=false").await?)?;
        match status.get("BackendState").and_then(Value::as_str).unwrap_or_default() {
            // The netmap may have come just now.
            "Running" => whois(&mut connection, key).await,
            state => Err(Fault::Reply(format!("its state is {state:.32}, not Running"))),
        }
    }
}

impl fmt::Display for Tailscaled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the tailscaled at {}", self.0.display())
    }
}

async fn whois(connection: &mut Connection, key: NodeKey) -> Result<bool, Fault> {
    match get(connection, &format!("whois?addr={key}")).await? {
        reply if reply.status() == StatusCode::NOT_FOUND => Ok(false),
        reply if json_object(&reply)?.contains_key("Node") => Ok(true),
        _ => Err(Fault::Reply("its reply names no node; check the path".into())),
    }
}

async fn get(connection: &mut Connection, call: &str) -> Result<Response<Bytes>, Fault> {
    let head = Request::get(format!("/localapi/v0/{call}")).header(HOST, "local-tailscaled.sock");
    connection.exchange(head, String::new()).await
}
