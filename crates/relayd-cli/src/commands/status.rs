//! `relayd status`: the status page as text.

use relayd_common::limits::operator::TOP_TALKERS;
use relayd_wire::status::{Sample, Status, Usage};

use super::admin::Admin;
use super::doctor;
use super::format::{duration, or_dash, rate, short_key, size, sparkline, table};
use crate::options::Options;
use crate::process::{Failure, output};

/// The newest samples, which fit one line.
const SPARKLINE_SAMPLES: usize = 48;

pub async fn run(options: &Options, json: bool) -> Result<(), Failure> {
    let admin = Admin::of(options).map_err(Failure::Usage)?;
    let status: Status = admin.get("/v1/status").await.map_err(Failure::Other)?;
    output(&if json { format!("{:#}\n", serde_json::json!(status)) } else { describe(&status) })
}

fn describe(status: &Status) -> String {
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
    let usage = status.usage.quota.map(|_| ["this month".into(), used(&status.usage)]);
    let problems = doctor::problems(status).into_iter().map(|problem| [problem]);
    [
        table(&title, None, facts.into_iter().chain(usage)),
        table("Problems", None, problems),
        traffic(&status.history),
        sessions(status),
        tenants_and_peers(status),
    ]
    .concat()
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
            short_key(&it.name),
            or_dash(it.address),
            it.path.clone(),
            or_dash(it.tenant.as_ref()),
            rate(it.bytes_per_second),
        ]
    });
    let clients = status.clients.iter().take(TOP_TALKERS).map(|it| {
        let key = short_key(&it.key.to_string());
        let tenant = or_dash(it.tenant.as_ref());
        [key, it.address.to_string(), it.path.clone(), tenant, duration(it.age_seconds), size(it.bytes)]
    });
    let endpoints = status.endpoints.iter().take(TOP_TALKERS).map(|it| {
        let path = it.addresses.map(or_dash).join(" <-> ");
        let tenant = or_dash(it.tenant.as_ref());
        [it.vni.to_string(), path, it.stage.clone(), tenant, duration(it.age_seconds), size(it.bytes)]
    });
    let drops = status.drops.iter().map(|it| [it.service.clone(), it.reason.clone(), it.packets.to_string()]);
    [
        table("Top talkers", Some(["SENDER", "ADDRESS", "PATH", "TENANT", "RATE"]), talkers),
        table("Busiest clients", Some(["KEY", "ADDRESS", "PATH", "TENANT", "AGE", "SENT"]), clients),
        table("Busiest endpoints", Some(["VNI", "PATH", "STAGE", "TENANT", "AGE", "SENT"]), endpoints),
        table("Drops since the start", Some(["SERVICE", "REASON", "PACKETS"]), drops),
    ]
    .concat()
}

fn tenants_and_peers(status: &Status) -> String {
    let tenants = status.tenants.iter().map(|it| [it.name.clone(), it.clients.to_string(), used(&it.usage)]);
    let mesh = status.mesh.iter().map(|it| [it.peer.clone(), or_dash(it.address), it.state.clone()]);
    let tailnets = status.tailnets.iter().map(|it| [it.name.clone(), it.state.clone(), it.peers.to_string()]);
    [
        table("Tenants", Some(["NAME", "CLIENTS", "THIS MONTH"]), tenants),
        table("Mesh", Some(["PEER", "ADDRESS", "STATE"]), mesh),
        table("Tailnets", Some(["NAME", "STATE", "NODES"]), tailnets),
    ]
    .concat()
}

fn used(usage: &Usage) -> String {
    size(usage.bytes) + &usage.quota.map(|quota| format!(" of {}", size(quota))).unwrap_or_default()
}
