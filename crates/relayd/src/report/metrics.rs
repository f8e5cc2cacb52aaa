//! `/metrics`. Each scrape builds a registry from one snapshot.

use std::fmt;

use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use relayd_common::Reason;
use relayd_runtime::Driver;
use relayd_wire::finding::Severity;

use super::problems::Kind;
use super::snapshot::{MemoryPart, Snapshot};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// The content type, and the page. `accept` is the request's header.
pub(super) fn render(snapshot: &Snapshot, accept: &str) -> Result<(&'static str, String), fmt::Error> {
    let Snapshot { stats, process, .. } = snapshot;
    let mut registry = Registry::with_prefix("relayd");

    let io = match snapshot.facts.driver {
        Driver::Uring => "uring",
        Driver::Epoll => "epoll",
    };
    let build = Family::<Labels<2>, Gauge>::default();
    build.get_or_create(&[("version", env!("CARGO_PKG_VERSION")), ("io", io)]).set(1);
    registry.register("build_info", "The version and the I/O driver", build);

    for (name, help, value) in [
        ("ready", "Whether it should be sent clients", snapshot.unready.is_none().into()),
        ("shards", "Threads that move packets", snapshot.facts.shards as u64),
        ("derp_clients", "DERP connections that are logged in", stats.derp_clients),
        ("derp_home_clients", "DERP connections whose client calls this relay home", stats.derp_home_clients),
        ("wireguard_forward_clients", "Clients of forwarded ports", stats.wireguard_forward_clients),
        ("wireguard_hub_sessions", "Sessions that the hub has linked", stats.wireguard_hub_sessions),
        ("bridged_directions", "Directions of endpoints that are bridged", stats.bridged_directions),
        ("kernel_flows", "Flows that the kernel forwards", stats.kernel_flows),
        ("peer_relay_endpoints", "Peer-relay endpoints that exist", stats.peer_relay_endpoints),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    if let Some(days) = stats.certificate_days_left {
        registry.register(
            "certificate_days_left",
            "Days until the certificate expires",
            ConstGauge::new(days),
        );
    }
    registry.register("derp_logins", "DERP logins that succeeded", ConstCounter::new(stats.derp_logins));
    for (name, help, count) in [
        (
            "mesh_received_packets",
            "Packets that other servers of the region forwarded",
            stats.mesh_packets_received,
        ),
        ("bridge_switches", "Times that a direction went onto the bridge or off it", stats.bridge_switches),
        ("derp_moves", "Times that a DERP connection moved to another shard", stats.derp_moves),
        (
            "derp_batch_pauses",
            "Times that a busy connection waited to let packets gather",
            stats.derp_batch_pauses,
        ),
        ("mesh_sent_packets", "Packets routed to other servers of the region", stats.mesh_packets_sent),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
    let links: Vec<_> = snapshot.sessions.mesh.iter().map(|link| link.state).collect();
    let links = by_state(&["connecting", "up", "down", "self", "standby"], &links);
    registry.register("mesh_links", "Links to other servers of the region", links);
    let problems = Family::<Labels<2>, Gauge>::default();
    for kind in Kind::ALL.iter().map(|kind| kind.label()) {
        for (label, severity) in [("fail", Severity::Fail), ("warn", Severity::Warn)] {
            let count =
                snapshot.problems.iter().filter(|it| it.kind == kind && it.severity == severity).count();
            problems.get_or_create(&[("kind", kind), ("severity", label)]).set(count as i64);
        }
    }
    registry.register("problems", "What is wrong now", problems);
    let tailnets: Vec<_> = snapshot.sessions.tailnets.iter().map(|tailnet| tailnet.state).collect();
    let states = ["connecting", "needs_login", "needs_approval", "rejected", "connected", "unreachable"];
    registry.register("tailnets", "Tailnets that the relay is a node of", by_state(&states, &tailnets));
    for (name, help, value) in [
        ("open_files", "Descriptors that the process has open", process.open_files),
        ("open_files_limit", "Descriptors that it may have open", process.file_limit),
        ("resident_memory_bytes", "Its resident memory", process.resident_bytes),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
    }
    for (name, help, read) in [
        (
            "memory_budget_bytes",
            "The shares of the memory budget",
            (|part| part.budget) as fn(&MemoryPart) -> usize,
        ),
        ("memory_charged_bytes", "What is charged to them", |part| part.charged),
    ] {
        let family = Family::<Labels<1>, Gauge>::default();
        for part in &snapshot.memory {
            family.get_or_create(&[("part", part.name)]).set(read(part) as i64);
        }
        registry.register(name, help, family);
    }
    if let Some(seconds) = process.cpu_seconds {
        registry.register("cpu_seconds", "Its user and system time", ConstCounter::new(seconds));
    }
    registry.register("stun_replies", "STUN requests answered", ConstCounter::new(stats.stun_replies));
    for (name, what, traffic) in [
        ("derp_received", "that DERP clients sent", stats.derp_received),
        ("derp_sent", "written to DERP clients", stats.derp_sent),
        ("wireguard_forwarded", "that forwarded ports passed on", stats.wireguard_forwarded),
        ("wireguard_hub_forwarded", "that the hub passed on", stats.wireguard_hub_forwarded),
        ("bridged", "that the peer relay passed on over DERP", stats.bridged),
        ("kernel_forwarded", "that the kernel passed on, for any service", stats.kernel_forwarded),
        ("peer_relay_forwarded", "that the peer relay passed on", stats.peer_relay_forwarded),
    ] {
        registry.register(
            format!("{name}_packets"),
            format!("Packets {what}"),
            ConstCounter::new(traffic.packets),
        );
        registry.register(
            format!("{name}_bytes"),
            format!("Payload bytes {what}"),
            ConstCounter::new(traffic.bytes),
        );
    }

    let drops =
        stats.drops.iter().map(|row| ([("service", row.service), ("reason", row.reason)], row.packets));
    registry.register("dropped_packets", "Packets dropped", family(drops));
    let closes = stats.closes.iter().map(|(&reason, &count)| ([("reason", reason)], count));
    registry.register(
        "derp_closed_connections",
        "Connections of the DERP listener that ended",
        family(closes),
    );
    let checks = snapshot.admission_checks.iter().copied();
    let checks = checks.map(|(source, outcome, count)| ([("source", source), ("outcome", outcome)], count));
    registry.register("admission_checks", "Times that a source was asked about a key", family(checks));
    let refusals = snapshot.admin_refusals.iter().map(|&(reason, count)| ([("reason", reason)], count));
    registry.register("admin_refusals", "Admin requests refused and connections closed", family(refusals));

    add_metering(snapshot, &mut registry);

    let mut page = String::new();
    match accept.contains("openmetrics") {
        true => text::encode(&mut page, &registry).map(|()| (OPEN_METRICS, page)),
        false => prometheus_text::encode(&mut page, &registry).map(|()| (PROMETHEUS, page)),
    }
}

fn add_metering(snapshot: &Snapshot, registry: &mut Registry) {
    let stats = &snapshot.stats;
    let relay = vec![(Vec::new(), stats.usage.bytes, stats.usage.quota)];
    // A user's name is no label, so a rule goes by its place.
    let limits = snapshot
        .limit_quotas
        .iter()
        .map(|&(place, used, quota)| (vec![("limit", place.to_string())], used, Some(quota)));
    let tenants = stats
        .tenant_usage
        .iter()
        .map(|(name, usage)| (vec![("tenant", name.clone())], usage.bytes, usage.quota));
    for (prefix, whose, rows) in [
        ("", "the relay", relay),
        ("tenant_", "a tenant", tenants.collect()),
        ("limit_", "a user, tag or machine", limits.collect()),
    ] {
        let [used, quotas] = [(); 2].map(|()| Family::<Vec<(&str, String)>, Gauge>::default());
        let gauge = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
        for (labels, bytes, quota) in rows {
            used.get_or_create(&labels).set(gauge(bytes));
            if let Some(quota) = quota {
                quotas.get_or_create(&labels).set(gauge(quota));
            }
        }
        registry.register(
            format!("{prefix}monthly_usage_bytes"),
            format!("What {whose} has carried this month"),
            used,
        );
        registry.register(
            format!("{prefix}monthly_quota_bytes"),
            format!("What {whose} may carry in a month"),
            quotas,
        );
    }
    for (name, help, count) in [
        ("derp_rate_pauses", "Times that a DERP sender was paused for its rate", snapshot.rate_pauses),
        (
            "usage_save_failures",
            "Times that the month's usage could not be stored",
            snapshot.usage_save_failures,
        ),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
}

fn family<const N: usize>(rows: impl Iterator<Item = (Labels<N>, u64)>) -> Family<Labels<N>, Counter> {
    let family = Family::<_, Counter>::default();
    for (labels, count) in rows {
        family.get_or_create(&labels).inc_by(count);
    }
    family
}

/// How often each of `states` is in `found`.
fn by_state(states: &[&'static str], found: &[&str]) -> Family<Labels<1>, Gauge> {
    let family = Family::<_, Gauge>::default();
    for state in states {
        let count = found.iter().filter(|found| *found == state).count();
        family.get_or_create(&[("state", *state)]).set(count as i64);
    }
    family
}
