//! What the host does to the relay. Only the relay's own process sees its limits and its network namespace.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use relayd_common::limits::operator::{FEW_FILES, FILES_NEARLY_USED};
use relayd_wire::status::{Client, Condition};

use crate::Stats;
use crate::report::snapshot::Snapshot;

pub(super) fn conditions(snapshot: &Snapshot, clients: &[Client]) -> Vec<Condition> {
    let mut conditions = snapshot.facts.conditions.clone();
    if !snapshot.needs_restart.is_empty() {
        let summary =
            format!("changes wait for a restart: {}", snapshot.needs_restart.join(", ").replace('_', "-"));
        conditions.push(Condition::new(
            "restart",
            summary,
            Some("Restart relayd, or undo them and reload.".into()),
        ));
    }
    conditions.push(snapshot.kernel.clone());
    conditions.push(udp_drops(&snapshot.stats));
    conditions.push(open_files(snapshot.process.open_files, snapshot.process.file_limit));
    conditions.push(snapshot.room.clone());
    let gateway = default_gateway(&fs::read_to_string("/proc/net/route").unwrap_or_default());
    conditions.push(client_addresses(gateway, clients));
    conditions
}

fn udp_drops(stats: &Stats) -> Condition {
    let overflows = stats.drops.iter().filter(|row| row.reason.ends_with("_buffer_full"));
    let dropped: u64 = overflows.map(|row| row.packets).sum();
    let fix = "Raise udp-buffer for bursts. If the count rises all the time, the relay needs more CPU.";
    let summary = format!("{dropped} datagrams found a socket's buffer full");
    Condition::new("UDP drops", summary, (dropped > 0).then(|| fix.into()))
}

fn open_files(open: Option<f64>, limit: Option<f64>) -> Condition {
    let fix = "Each client needs one. Raise LimitNOFILE in the unit, or the container's nofile ulimit.";
    match open.zip(limit) {
        Some((open, limit)) => {
            let is_short = limit < FEW_FILES || open > FILES_NEARLY_USED * limit;
            Condition::new("open files", format!("{open} of {limit}"), is_short.then(|| fix.into()))
        }
        None => {
            Condition::new("open files", "unknown", Some(format!("None is left, or /proc is hidden. {fix}")))
        }
    }
}

fn client_addresses(gateway: Option<IpAddr>, clients: &[Client]) -> Condition {
    let hidden = clients.iter().filter(|client| Some(client.address.ip()) == gateway).count();
    match gateway.filter(|_| hidden > 0) {
        None => Condition::new("client addresses", "no client appears as the default gateway", None),
        Some(gateway) => {
            let summary = format!("{hidden} of {} clients appear as the gateway {gateway}", clients.len());
            let problem = "A container's port mapping or a NAT hides where they are, so STUN tells them a wrong \
                address and they find no direct path. Use the host's network, or externalTrafficPolicy: Local.";
            Condition::new("client addresses", summary, Some(problem.into()))
        }
    }
}

/// `routes` is the text of `/proc/net/route`.
fn default_gateway(routes: &str) -> Option<IpAddr> {
    routes.lines().find_map(|line| {
        let [_, "00000000", gateway, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Ipv4Addr::from(u32::from_str_radix(gateway, 16).ok()?.to_ne_bytes()).into())
    })
}
