//! `relayd invite`.

use std::net::Ipv4Addr;
use std::time::Duration;

use clap::Args;
use relayd_wire::members::{self, Invited, Listed, Revoke};
use serde_json::json;

use super::admin::Admin;
use super::format::{duration, or_dash, table};
use crate::options::Options;
use crate::process::{Failure, output};
use crate::values::amount;

const ROUTE: &str = "/v1/invitations";

#[derive(Debug, Args)]
#[command(next_help_heading = "Invite options")]
pub struct Invite {
    /// The host's name. Without one, the members and the open invitations are listed
    name: Option<String>,
    /// How long the invitation lasts
    #[arg(long = "for", value_name = "TIME", default_value = "24h", value_parser = amount::parse)]
    time: Duration,
    /// The host's address inside WireGuard. The first host's chooses the /24 [default: the next in 10.77.0.0/24]
    #[arg(long, value_name = "IP", requires = "name")]
    address: Option<Ipv4Addr>,
    /// Where the host dials, if not as in the DERP map entry
    #[arg(long, value_name = "URL[#PIN]", requires = "name")]
    url: Option<String>,
    /// Remove this member, or withdraw its invitation
    #[arg(long, requires = "name", conflicts_with_all = ["address", "url"])]
    revoke: bool,
}

impl Invite {
    pub async fn run(&self, options: &Options) -> Result<(), Failure> {
        let admin = Admin::of(options).map_err(Failure::Usage)?;
        let text = match self.name.as_deref().map(str::to_lowercase) {
            None => admin.get(ROUTE).await.map(list),
            Some(name) if self.revoke => {
                let revoked =
                    admin.post(&format!("{ROUTE}/revoke"), json!(Revoke { name }).to_string()).await;
                revoked.map(|Revoke { name }| format!("{name} is removed\n"))
            }
            Some(name) => {
                let (seconds, address, url) = (self.time.as_secs(), self.address, self.url.clone());
                let body = json!(members::Invite { name: name.clone(), seconds, address, url }).to_string();
                admin.post(ROUTE, body).await.map(|Invited { invitation, address }| {
                    format!(
                        "Run this as root on {name}, which will be {address}. It works once, within {}, for whoever has it.\n\n\
                         relayd tunnel join {invitation}\n",
                        duration(seconds)
                    )
                })
            }
        };
        output(&text.map_err(Failure::Other)?)
    }
}

fn list(hosts: Vec<Listed>) -> String {
    if hosts.is_empty() {
        return "nobody is invited; `relayd invite NAME` invites a host\n".into();
    }
    let rows = hosts.into_iter().map(|Listed { name, address, key, expires_in_seconds }| {
        let state =
            expires_in_seconds.map_or("joined".into(), |left| format!("invited, {} left", duration(left)));
        [name, address.to_string(), state, or_dash(key)]
    });
    table("Hosts", Some(["NAME", "ADDRESS", "STATE", "KEY"]), rows)
}
