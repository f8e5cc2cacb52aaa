//! `relayd kick`.

use std::time::Duration;

use clap::Args;
use relayd_common::text::printable;
use relayd_wire::status::{self, Kicked};

use super::admin::Admin;
use super::format;
use crate::options::Options;
use crate::process::{Failure, output};
use crate::values::amount;

#[derive(Debug, Args)]
#[command(next_help_heading = "Kick options")]
pub struct Kick {
    /// A machine's name, user:LOGIN, tag:TAG, a key or an IP address; TENANT/ in front narrows it
    who: String,
    /// How long it stays out; 0 lets it back in
    #[arg(long = "for", value_name = "TIME", default_value = "10m", value_parser = amount::parse)]
    time: Duration,
}

impl Kick {
    pub async fn run(&self, options: &Options) -> Result<(), Failure> {
        let admin = Admin::of(options).map_err(Failure::Usage)?;
        let seconds = self.time.as_secs_f64().ceil() as u64;
        let body = serde_json::json!(status::Kick { who: self.who.clone(), seconds }).to_string();
        let Kicked { machines, fleet_unknown } =
            admin.post("/v1/kick", body).await.map_err(Failure::Other)?;
        let who = &self.who;
        let time = format::duration(seconds);
        let text = match (seconds, machines.is_empty()) {
            (0, _) => {
                format!("no kick of {who} is in force now; `relayd status` lists any under another name")
            }
            (_, true) if fleet_unknown => format!(
                "{who} is kept out here for {time}, and on the other relays once the shared database answers. \
                 Until then it is not known whom that names"
            ),
            (_, true) => {
                return Err(Failure::Other(printable(&format!(
                    "nobody matches {who}, now or in this month's usage; check the spelling. Any that comes is kept out for {time}, \
                     unless you lift that with --for 0"
                ))));
            }
            (_, false) => format!("kicked for {time}: {}", machines.join(", ")),
        };
        output(&(printable(&text) + "\n"))
    }
}
