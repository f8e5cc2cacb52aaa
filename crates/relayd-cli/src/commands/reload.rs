//! `relayd reload`.
//!
//! It asks at a [`door`] that is named by the process ID. So it needs neither the config file, which may be broken,
//! nor the admin token, which may be what has changed.

use std::io;
use std::time::Duration;

use clap::Args;
use relayd_common::text::printable;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::door;
use crate::process::{Failure, output};

/// The pause before a reload is tried again, after this host was short of descriptors or memory for it.
pub(super) const RELOAD_RETRY: Duration = Duration::from_secs(1);
/// How long `relayd reload` waits for the outcome.
const RELOAD_WAIT: Duration = Duration::from_secs(60);
/// The outcome of a reload.
const RELOAD_REPLY_BYTES: usize = 64 << 10;

const PREFIX: &str = "relayd/reload/";

/// The options that differ, or why nothing has changed.
pub type Outcome = Result<Changes, String>;

#[derive(Deserialize, Serialize)]
pub struct Changes {
    pub changed: Vec<String>,
    pub needs_restart: Vec<String>,
}

#[derive(Debug, Args)]
pub struct Reload {
    /// The relay's process ID, if several run on this host
    #[arg(long, value_name = "PID")]
    pid: Option<i32>,
}

impl Reload {
    pub async fn run(self) -> Result<(), Failure> {
        let pid = self.pid.map_or_else(only_relay, Ok).map_err(Failure::Other)?;
        let outcome =
            timeout(RELOAD_WAIT, ask(pid)).await.map_err(io::Error::from).flatten().map_err(|cause| {
                Failure::Other(format!(
                    "relayd {pid} does not answer: {cause}. Run this as root, or as the relay's own user."
                ))
            })?;
        let refused =
            |cause: String| Failure::Other(format!("refused, and nothing changed: {}", printable(&cause)));
        let Changes { changed, needs_restart } = outcome.map_err(refused)?;
        let mut text = "reloaded, and read the files again\n".to_owned();
        for (label, names) in [("changed", changed), ("needs a restart", needs_restart)] {
            if !names.is_empty() {
                text += &format!("{label}: {}\n", printable(&names.join(", ")));
            }
        }
        output(&text)
    }
}

pub fn socket_name(pid: impl std::fmt::Display) -> String {
    format!("{PREFIX}{pid}")
}

fn only_relay() -> Result<i32, String> {
    let sockets = std::fs::read("/proc/net/unix")
        .map_err(|cause| format!("cannot list sockets: {cause}; give --pid"))?;
    let name = format!(" @{PREFIX}");
    let pid = |line: &str| line.split_once(&name)?.1.parse().ok();
    let pids: std::collections::BTreeSet<i32> =
        String::from_utf8_lossy(&sockets).lines().filter_map(pid).collect();
    match Vec::from_iter(pids).as_slice() {
        [pid] => Ok(*pid),
        [] => Err("no relayd runs on this host, or it is in a container: run this in there".into()),
        several => Err(format!("several relays run on this host: choose one of {several:?} with --pid")),
    }
}

async fn ask(pid: i32) -> io::Result<Outcome> {
    let stream = door::knock(&socket_name(pid))?;
    stream.set_nonblocking(true)?;
    let stream = UnixStream::from_std(stream)?;
    // Anyone can take an abstract name.
    if stream.peer_cred()?.pid() != Some(pid) {
        return Err(io::Error::other("another process has its socket"));
    }
    let mut reply = Vec::new();
    stream.take(RELOAD_REPLY_BYTES as u64).read_to_end(&mut reply).await?;
    serde_json::from_slice(&reply).map_err(|_| io::ErrorKind::PermissionDenied.into())
}

pub async fn reply(mut stream: UnixStream, outcome: &Outcome) {
    let _ = timeout(RELOAD_WAIT, stream.write_all(&serde_json::to_vec(outcome).unwrap_or_default())).await;
}
