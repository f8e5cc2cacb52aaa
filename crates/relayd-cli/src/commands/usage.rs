//! `relayd usage`.

use std::collections::BTreeMap;

use clap::{Args, ValueEnum};
use relayd_wire::month::Month;
use relayd_wire::status::{UsageReport, UsageRow};
use relayd_wire::usage_csv::{PROTOCOLS, to_csv};

use super::admin::Admin;
use super::format::{or_dash, short_key, size, table};
use crate::options::Options;
use crate::process::{Failure, output};

#[derive(Debug, Args)]
#[command(next_help_heading = "Usage options")]
pub struct Usage {
    /// A calendar month of UTC [default: this one]
    #[arg(long, value_name = "YYYY-MM")]
    month: Option<Month>,
    /// How to print it
    #[arg(long, ignore_case = true, default_value = "table")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Only this relay's part, where several share a database
    #[arg(long)]
    local: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
}

impl Usage {
    pub async fn run(&self, options: &Options) -> Result<(), Failure> {
        let admin = Admin::of(options).map_err(Failure::Usage)?;
        let month = self.month.as_ref().map(|month| format!("month={month}"));
        let query = Vec::from_iter(month.into_iter().chain(self.local.then(|| "local".into()))).join("&");
        let report: UsageReport = admin.get(&format!("/v1/usage?{query}")).await.map_err(Failure::Other)?;
        output(&match if self.json { Format::Json } else { self.format } {
            Format::Table => to_text(&report),
            Format::Json => format!("{:#}\n", serde_json::json!(report)),
            Format::Csv => to_csv(&report).map_err(|cause| Failure::Other(cause.to_string()))?,
        })
    }
}

/// Those of DERP, the peer relay and WireGuard, and all.
fn columns(row: &UsageRow) -> [u64; 4] {
    let sum = |protocols: &[&str]| protocols.iter().filter_map(|name| row.bytes.get(*name)).sum();
    [sum(&PROTOCOLS[..2]), sum(&PROTOCOLS[2..3]), sum(&PROTOCOLS[3..5]), row.total()]
}

pub(super) fn machine_table(title: &str, rows: &[UsageRow]) -> String {
    let cells = |row: &UsageRow| {
        let machine = &row.machine;
        let owners: Vec<_> =
            machine.user().into_iter().chain(machine.tags().iter().map(String::as_str)).collect();
        let owners = or_dash((!owners.is_empty()).then(|| owners.join(", ")));
        let [derp, peer_relay, wireguard, all] = columns(row).map(size);
        [short_key(machine.name()), owners, or_dash(row.tenant.as_ref()), derp, peer_relay, wireguard, all]
    };
    let heads = ["MACHINE", "USER OR TAGS", "TENANT", "DERP", "PEER RELAY", "WIREGUARD", "TOTAL"];
    table(title, Some(heads), rows.iter().map(cells))
}

fn to_text(UsageReport { month, machines, is_fleets, .. }: &UsageReport) -> String {
    if machines.is_empty() {
        return format!("Nothing was sent in {month}.\n");
    }
    let mut tenants = BTreeMap::<_, [u64; 4]>::new();
    for row in machines {
        let sums = tenants.entry(&row.tenant).or_default();
        for (sum, bytes) in sums.iter_mut().zip(columns(row)) {
            *sum = sum.saturating_add(bytes);
        }
    }
    let tenants = tenants.into_iter().map(|(tenant, sums)| {
        let [derp, peer_relay, wireguard, all] = sums.map(size);
        [or_dash(tenant.as_ref()), derp, peer_relay, wireguard, all]
    });
    machine_table(
        &format!("Sent by each machine in {month}{}", if *is_fleets { ", through all relays" } else { "" }),
        machines,
    ) + &table("By tenant", Some(["TENANT", "DERP", "PEER RELAY", "WIREGUARD", "TOTAL"]), tenants)
}
