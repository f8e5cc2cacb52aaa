//! `relayd status`: the status page as text.

use relayd_common::limits::operator::TOP_TALKERS;
use relayd_wire::machine::Machine;
use relayd_wire::status::{Fleet, FleetConnection, Sample, Status, Usage};

use super::admin::Admin;
use super::doctor;
use super::format::{duration, or_dash, rate, short_key, size, sparkline, table};
use super::usage::machine_table;
use crate::options::Options;
use crate::process::{Failure, output};

/// The newest samples, which fit one line.
const SPARKLINE_SAMPLES: usize = 48;

pub async fn run(options: &Options, json: bool, machine: Option<&str>) -> Result<(), Failure> {
    let admin = Admin::of(options).map_err(Failure::Usage)?;
    if let Some(machine) = machine {
        let query: String = form_urlencoded::byte_serialize(machine.as_bytes()).collect();
        let fleet: Fleet = admin.get(&format!("/v1/fleet?machine={query}")).await.map_err(Failure::Other)?;
        if fleet.connections.is_empty() {
            return Err(Failure::Other(format!(
                "no connected machine's name or key starts with {machine:?}"
            )));
        }
        return output(&if json {
            format!("{:#}\n", serde_json::json!(fleet.connections))
        } else {
            whereabouts(&fleet.connections)
        });
    }
    let status: Status = admin.get("/v1/status").await.map_err(Failure::Other)?;
    output(&if json { format!("{:#}\n", serde_json::json!(status)) } else { describe(&status, admin.page()) })
}

fn describe(status: &Status, page: String) -> String {
    let title = format!("relayd {}, up {}", status.version, duration(status.uptime_seconds));
    let certificate =
        status.certificate_days_left.map_or("none".into(), |days| format!("{days:.0} days left"));
    let facts = [
        ["DERP".into(), or_dash(status.derp_url.as_ref())],
        ["admission".into(), status.admission.clone()],
        ["certificate".into(), certificate],
        ["clients".into(), status.client_count.to_string()],
        ["endpoints".into(), status.endpoint_count.to_string()],
    ];
    let usage = ["this month".into(), used(&status.usage)];
    let problems =
        status.problems.iter().map(|it| [it.severity.word().into(), it.check.clone(), it.to_string()]);
    let advice = doctor::advice(status).map(|it| [it.check.clone(), it.to_string()]);
    let heaviest = &status.machines[..status.machines.len().min(TOP_TALKERS)];
    [
        table(&title, None, facts.into_iter().chain([usage, ["page".into(), page]])),
        table("Problems", None, problems),
        table("Advice on this host", None, advice),
        status.fleet.as_ref().map(fleet).unwrap_or_default(),
        traffic(&status.history),
        pairs_and_flows(status),
        links(status),
        sessions(status),
        machine_table("Heaviest this month", heaviest),
        tenants_and_peers(status),
    ]
    .concat()
}

fn fleet(Fleet { servers, connections }: &Fleet) -> String {
    let rows = servers.iter().map(|it| {
        let down = if it.mesh_links_down.is_empty() {
            String::new()
        } else {
            format!(", down: {}", it.mesh_links_down.join(" "))
        };
        [
            short_key(&it.name),
            it.health.clone(),
            it.version.clone(),
            it.clients.to_string(),
            it.endpoints.to_string(),
            rate(it.bytes_per_second),
            format!("{} up{down}", it.mesh_links_up),
            it.problems.join(" "),
        ]
    });
    let heads = ["SERVER", "HEALTH", "VERSION", "CLIENTS", "ENDPOINTS", "RATE", "MESH LINKS", "PROBLEMS"];
    table("Fleet", Some(heads), rows) + &whereabouts(&connections[..connections.len().min(TOP_TALKERS)])
}

fn whereabouts(connections: &[FleetConnection]) -> String {
    let rows = connections
        .iter()
        .map(|it| [short_key(&it.name), or_dash(it.tenant.as_ref()), short_key(&it.server)]);
    table("Connected in the fleet, the newest first", Some(["MACHINE", "TENANT", "SERVER"]), rows)
}

fn named(machine: &Option<Machine>, otherwise: &str) -> String {
    machine.as_ref().map_or_else(|| short_key(otherwise), ToString::to_string)
}

fn pairs_and_flows(status: &Status) -> String {
    let between = |names: &[String; 2]| names.each_ref().map(|name| short_key(name)).join(" <-> ");
    let pairs = status
        .pairs
        .iter()
        .take(TOP_TALKERS)
        .map(|it| [between(&it.names), it.path.clone(), rate(it.bytes_per_second)]);
    let flows = status.flows.iter().take(TOP_TALKERS).map(|it| {
        let addresses = it.addresses.map(|address| address.to_string());
        [between(&it.names), between(&addresses), it.path.clone(), duration(it.idle_seconds), size(it.bytes)]
    });
    table("Talking now", Some(["PAIR", "PATH", "RATE"]), pairs)
        + &table("Busiest WireGuard sessions", Some(["PAIR", "ADDRESSES", "PATH", "IDLE", "SENT"]), flows)
}

fn links(status: &Status) -> String {
    let rows = status.links.iter().take(TOP_TALKERS).map(|it| {
        let advice = it.advice.as_ref().map(|advice| format!(". {advice}")).unwrap_or_default();
        [
            named(&it.machine, &it.key.to_string()),
            or_dash(it.round_trip_ms.map(|time| format!("{time} ms"))),
            or_dash(it.loss_percent.map(|loss| format!("{loss}%"))),
            format!("{}: {}{advice}", it.way.replace('_', " "), it.why),
        ]
    });
    table("Links, the worst first", Some(["MACHINE", "ROUND TRIP", "LOSS", "RECEIVES BY"]), rows)
}

fn traffic(history: &[Sample]) -> String {
    let recent = &history[history.len().saturating_sub(SPARKLINE_SAMPLES)..];
    let Some((oldest, newest)) = recent.first().zip(recent.last()) else { return String::new() };
    let row = |name: &str, read: fn(&Sample) -> f64, show: fn(f64) -> String| {
        [name.to_owned(), show(read(newest)), sparkline(&recent.iter().map(read).collect::<Vec<_>>())]
    };
    let rows = [
        row("DERP", |sample| sample.derp_bytes_per_second, rate),
        row("peer relay", |sample| sample.peer_relay_bytes_per_second, rate),
        row("WireGuard", |sample| sample.wireguard_bytes_per_second, rate),
        row("drops", |sample| sample.drops_per_second, |drops| format!("{drops}/s")),
    ];
    table(&format!("Traffic, now and over {}", duration(oldest.age_seconds)), None, rows)
}

fn sessions(status: &Status) -> String {
    let talkers = status.top_talkers.iter().map(|it| {
        [
            named(&it.machine, &it.name),
            or_dash(it.address),
            it.path.clone(),
            or_dash(it.tenant.as_ref()),
            rate(it.bytes_per_second),
        ]
    });
    let clients = status.clients.iter().take(TOP_TALKERS).map(|it| {
        let key = named(&it.machine, &it.key.to_string());
        let tenant = or_dash(it.tenant.as_ref());
        [key, it.address.to_string(), it.path.clone(), tenant, duration(it.age_seconds), size(it.bytes)]
    });
    let endpoints = status.endpoints.iter().take(TOP_TALKERS).map(|it| {
        let path = [0, 1].map(|side| named(&it.machines[side], &or_dash(it.addresses[side]))).join(" <-> ");
        let tenant = or_dash(it.tenant.as_ref());
        [it.vni.to_string(), path, it.stage.clone(), tenant, duration(it.age_seconds), size(it.bytes)]
    });
    let drops = status.drops.iter().map(|it| {
        [
            it.service.clone(),
            it.reason.clone(),
            it.packets.to_string(),
            format!("{} {}", it.meaning, it.advice),
        ]
    });
    [
        table("Top talkers", Some(["SENDER", "ADDRESS", "PATH", "TENANT", "RATE"]), talkers),
        table("Busiest clients", Some(["MACHINE", "ADDRESS", "PATH", "TENANT", "AGE", "SENT"]), clients),
        table("Busiest endpoints", Some(["VNI", "BETWEEN", "STAGE", "TENANT", "AGE", "SENT"]), endpoints),
        table("Drops since the start", Some(["SERVICE", "REASON", "PACKETS", "MEANING"]), drops),
    ]
    .concat()
}

fn tenants_and_peers(status: &Status) -> String {
    let tenants = status.tenants.iter().map(|it| [it.name.clone(), it.clients.to_string(), used(&it.usage)]);
    let mesh = status.mesh.iter().map(|it| [it.peer.clone(), or_dash(it.address), it.state.clone()]);
    let tailnets = status.tailnets.iter().map(|it| [it.name.clone(), it.state.clone(), it.peers.to_string()]);
    let blocks = status
        .blocks
        .iter()
        .map(|it| [it.who.clone(), it.seconds_left.map_or("in the options".into(), duration)]);
    [
        table("Kept out", Some(["WHO", "FOR"]), blocks),
        table("Tenants", Some(["NAME", "CLIENTS", "THIS MONTH"]), tenants),
        table("Mesh", Some(["PEER", "ADDRESS", "STATE"]), mesh),
        table("Tailnets", Some(["NAME", "STATE", "NODES"]), tailnets),
    ]
    .concat()
}

fn used(usage: &Usage) -> String {
    size(usage.bytes) + &usage.quota.map(|quota| format!(" of {}", size(quota))).unwrap_or_default()
}
