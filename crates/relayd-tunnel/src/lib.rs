//! `relayd tunnel`. Not a public API.
//!
//! [`join`] turns an invitation into files. Those and the flags become [`settings`]. The [`daemon`] runs the client library
//! behind a local UDP port for each peer ([`ports`]), follows the relay's [`members`], and serves TCP ports ([`forward`]).
//! A key has one login, so every other command asks the daemon, over [`control`].

mod control;
mod daemon;
mod forward;
mod join;
mod members;
mod peers;
mod ports;
mod reach;
mod settings;
mod signals;
mod status;

use clap::{Args, Subcommand};
use relayd_command::key_file::Keygen;
use relayd_command::{Failure, output};

use crate::control::Command;
use crate::daemon::Role;
use crate::settings::{Flags, OfferFlags};

#[derive(Debug, Args)]
#[command(subcommand_precedence_over_arg = true)]
pub struct Tunnel {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Take an invitation, and write this host's keys, the tunnel's config and the wg-quick file
    Join(join::Join),
    /// Make a private key, and print its public key
    Keygen(Keygen),
    /// Run the tunnel, and let named peers reach a local TCP port
    Offer(OfferFlags),
    /// Reach a port that a peer offers: on standard input and output, or at --listen
    Reach(reach::Reach),
    /// Make the running tunnel read its config again
    Reload,
    /// Show the running tunnel's relays, and each peer's path and drops
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Tunnel {
    /// `program` is how the user runs it.
    pub async fn run(&self, program: &str) -> Result<(), Failure> {
        let control = || self.flags.control_file().map_err(Failure::Usage);
        match &self.action {
            None => daemon::run(|| self.flags.settings_with(None)?.with_work(), Role::Foreground).await,
            Some(Action::Join(join)) => join.run(&self.flags, program).await,
            Some(Action::Keygen(keygen)) => keygen.run(),
            Some(Action::Offer(offer)) => {
                daemon::run(|| self.flags.settings_with(Some(offer)), Role::Foreground).await
            }
            Some(Action::Reach(reach)) => reach.run(&self.flags).await,
            Some(Action::Reload) => {
                let ((), _) = control::ask(&control()?, Command::Reload).await.map_err(Failure::Other)?;
                output("reloaded\n")
            }
            Some(Action::Status { json }) => {
                let (status, _): (status::Status, _) =
                    control::ask(&control()?, Command::Status).await.map_err(Failure::Other)?;
                output(&if *json { format!("{:#}\n", serde_json::json!(status)) } else { status.to_string() })
            }
        }
    }
}
