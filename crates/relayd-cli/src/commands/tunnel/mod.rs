//! `relayd tunnel`: the client library behind a local UDP port for each peer.

mod peers;
mod ports;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use relayd_client::{Client, SecretKey};
use relayd_dial::ServerUrl;
use relayd_dial::http_client::https_proxy_for;
use tokio::signal::unix::{SignalKind, signal};

use self::ports::Ports;
use crate::process::{Failure, print};
use crate::values::key_file;

#[derive(Debug, Args)]
#[command(next_help_heading = "Tunnel options")]
pub struct Tunnel {
    #[arg(help = "The relay, or any DERP server, as https://HOST[:PORT]")]
    url: String,

    /// This host's private key, from `relayd keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,

    /// A peer's public key, and the local UDP address that stands for it; may be repeated
    // It is checked later, because a parser's error here would repeat a private key pasted by mistake.
    #[arg(long, value_name = "KEY=ADDR", required = true)]
    peer: Vec<String>,

    /// Where a peer's datagrams go until something local has sent to it, such as WireGuard's ListenPort
    #[arg(long, value_name = "IP:PORT")]
    to: Option<SocketAddr>,

    /// Trust only this certificate: the sha256-raw:... of the relay's DERP map entry
    #[arg(long, conflicts_with = "ca_file")]
    pin: Option<String>,

    /// Also trust the PEM certificates in this file
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// Reach the relay through this HTTP proxy [default: HTTPS_PROXY, unless NO_PROXY names the relay]
    #[arg(long, value_name = "URL")]
    http_proxy: Option<String>,
}

impl Tunnel {
    pub async fn run(&self) -> Result<(), Failure> {
        let url = self.url.parse::<ServerUrl>().map_err(|error| Failure::Usage(error.to_string()))?;
        let key: SecretKey = key_file::read(&self.key).map_err(Failure::Usage)?;
        let own = key.public_key();
        let peers = peers::parse(&self.peer, own, self.to).map_err(Failure::Usage)?;
        let cannot_start = |cause: io::Error| Failure::Other(format!("cannot start the tunnel: {cause}"));
        let mut terminate = signal(SignalKind::terminate()).map_err(cannot_start)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot_start)?;
        let ports = Ports::bind(&peers, self.to).map_err(Failure::Other)?;
        let client = self.start_client(&url, key)?;
        if let Err(cause) = print(&format!("relayd tunnel to {url}\n  key   {own}\n{ports}\n")) {
            tracing::warn!("cannot print the local ports: {cause}");
        }
        let name = tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
            error = ports.forward(&client) => return Err(Failure::Other(error.to_string())),
        };
        tracing::info!("stopping on {name}; dropped {}", ports.drops());
        Ok(())
    }

    fn start_client(&self, url: &ServerUrl, key: SecretKey) -> Result<Client, Failure> {
        let mut builder = Client::builder(&self.url, key).drop_stale(true);
        if let Some(pin) = &self.pin {
            builder = builder.pin(pin);
        }
        if let Some(path) = &self.ca_file {
            builder = builder.ca_file(path);
        }
        if let Some(proxy) = self.http_proxy.clone().or_else(|| https_proxy_for(&url.host, url.port)) {
            builder = builder.http_proxy(&proxy);
        }
        builder.start().map_err(|error| Failure::Usage(error.to_string()))
    }
}
