//! `relayd drain`.

use std::time::Duration;

use clap::Args;
use relayd_wire::status::{self, Drained};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::admin::Admin;
use crate::options::Options;
use crate::process::{Failure, output};
use crate::values::amount;

const ROUTE: &str = "/v1/drain";
const LOOK: Duration = Duration::from_millis(250);
/// How much longer than asked it may take. Endpoints need 8 s.
const SLACK: Duration = Duration::from_secs(15);

#[derive(Debug, Args)]
#[command(next_help_heading = "Drain options")]
pub struct Drain {
    /// Over how long the clients are moved off
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = amount::parse)]
    over: Duration,
    /// Serve again
    #[arg(long, conflicts_with = "over")]
    undo: bool,
}

impl Drain {
    pub async fn run(&self, options: &Options) -> Result<(), Failure> {
        let admin = Admin::of(options).map_err(Failure::Usage)?;
        let body = json!(status::Drain { seconds: (!self.undo).then_some(self.over.as_secs()) }).to_string();
        let mut left: Drained = admin.post(ROUTE, body).await.map_err(Failure::Other)?;
        if self.undo {
            return output("serving again\n");
        }
        output(&format!("draining {} clients and {} endpoints\n", left.clients, left.endpoints))?;
        let end = Instant::now() + self.over + SLACK;
        while left.clients + left.endpoints > 0 {
            if !left.draining || Instant::now() > end {
                let Drained { clients, endpoints, .. } = left;
                return Err(Failure::Other(format!(
                    "{clients} clients and {endpoints} endpoints are left; see `relayd status`"
                )));
            }
            sleep(LOOK).await;
            left = admin.get(ROUTE).await.map_err(Failure::Other)?;
        }
        output("drained; stop the relay, or run `relayd drain --undo`\n")
    }
}
