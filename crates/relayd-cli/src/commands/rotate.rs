//! `relayd rotate`.

use std::io::ErrorKind;
use std::time::Duration;

use clap::Args;
use relayd_common::text::printable;
use relayd_wire::status::Status;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::admin::Admin;
use super::derp_map::Format;
use crate::options::Options;
use crate::process::{Failure, output};

const LOOK: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10 * 60);
/// A running relay takes a rotation up within this time.
const TAKEN_UP: Duration = Duration::from_secs(3);

#[derive(Debug, Args)]
#[command(next_help_heading = "Rotate options")]
pub struct Rotate {
    /// Another DNS name of this host, for the new entry [default: one that is made up, beside the address]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Who reads the new entry
    #[arg(long, ignore_case = true, default_value = "headscale")]
    format: Format,
    /// Wait until every connected client has the new entry, and then stop serving the old certificate
    #[arg(long, conflicts_with = "server_name")]
    finish: bool,
    /// Do not wait
    #[arg(long, requires = "finish")]
    force: bool,
}

impl Rotate {
    pub async fn run(&self, options: &Options) -> Result<(), Failure> {
        let builder = options.builder().map_err(Failure::Usage)?;
        if self.finish {
            if !self.force {
                await_clients(options).await?;
            }
            builder.finish_rotation()?;
            tracing::info!(
                "the new certificate is now the only one. Publish this entry, which clients behind a proxy need for their next dial"
            );
            return output(&builder.derp_map()?.render(self.format.into()));
        }
        let map = builder.begin_rotation(self.server_name.as_deref())?;
        tracing::info!(
            "both certificates serve now. Publish this entry, and later run `relayd rotate --finish`"
        );
        output(&map.render(self.format.into()))
    }
}

async fn await_clients(options: &Options) -> Result<(), Failure> {
    let unseen = |problem| {
        Failure::Other(format!(
            "{problem} So nothing says who still has the old entry; --force finishes anyway."
        ))
    };
    let (admin, start, mut said) = (Admin::of(options).map_err(unseen)?, Instant::now(), String::new());
    if TcpStream::connect(admin.address)
        .await
        .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        tracing::info!("no relay runs at {}, so there is no client to wait for", admin.address);
        return Ok(());
    }
    loop {
        let status: Status = admin.get("/v1/status").await.map_err(unseen)?;
        match status.on_old_entry.map(|names| printable(&names.join(", "))) {
            None if start.elapsed() < TAKEN_UP => {}
            Some(names) if !names.is_empty() && start.elapsed() > PATIENCE => {
                let fix = "Publish the new entry, or give tunnels the new pin after --force";
                return Err(Failure::Other(format!(
                    "nothing was changed, since these still have the old entry: {names}. {fix}"
                )));
            }
            Some(names) if !names.is_empty() => {
                if std::mem::replace(&mut said, names) != said {
                    tracing::info!(
                        "waiting for the clients that still have the old entry, unless you give --force: {said}"
                    );
                }
            }
            _ => return Ok(()),
        }
        sleep(LOOK).await;
    }
}
