//! `/debug/varz`: the relay's counts under derper's names. A series that the relay does not count is left
//! out, never given as zero. It is written by hand because derper's counters have no `_total` at the end,
//! which an OpenMetrics encoder insists on.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::UNIX_EPOCH;

use relayd_common::Counter;

use super::snapshot::{KeyCounts, Snapshot};
use crate::Stats;
use crate::dataplane::derp::DerpCounts;

/// Needs a snapshot with every detail.
pub(crate) fn render(snapshot: &Snapshot) -> String {
    let mut page = Page::default();
    page.add_clients(snapshot);
    page.add_packets(snapshot);
    page.add_stun(snapshot);
    for (name, count) in &snapshot.bootstrap_dns {
        page.counter(&format!("bootstrap_dns_{name}"), count);
    }
    page.add_process(snapshot);
    page.0
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn counter(&mut self, name: &str, value: impl Display) {
        self.0 += &format!("# TYPE {name} counter\n{name} {value}\n");
    }

    fn gauge(&mut self, name: &str, value: impl Display) {
        self.0 += &format!("# TYPE {name} gauge\n{name} {value}\n");
    }

    fn counters(&mut self, name: &str, label: &str, rows: impl IntoIterator<Item = (&'static str, u64)>) {
        self.0 += &format!("# TYPE {name} counter\n");
        self.0.extend(
            rows.into_iter().map(|(value, count)| format!("{name}{{{label}=\"{value}\"}} {count}\n")),
        );
    }

    fn add_clients(&mut self, snapshot: &Snapshot) {
        let stats = &snapshot.stats;
        let KeyCounts { local, remote, duplicated, duplicates, not_ideal } = snapshot.keys;
        let arrivals = &snapshot.arrivals;
        self.counter("tls_listener_accepted_connections", arrivals.connections.get());
        self.counter("tls_listener_rejected_connections", stats.closed("over_connection_rate"));
        let by_version = ["1.2", "1.3"].into_iter().zip(arrivals.tls_requests.iter().map(Counter::get));
        self.counters("derper_tls_request_version", "version", by_version);
        self.counter("derp_accepts", arrivals.upgrades.get());
        self.counter("derp_websocket_accepts", arrivals.websockets.get());
        self.counter("derp_total_dup_client_conns", arrivals.duplicates.get());
        self.counter("derp_home_moves_out", snapshot.derp.home_moves[0]);
        self.counter("derp_home_moves_in", snapshot.derp.home_moves[1]);
        self.counter("derp_peer_gone_disconnected_frames", snapshot.gone_notices);
        self.gauge("derp_current_notideal_connections", not_ideal);
        self.gauge("derp_current_connections", stats.derp_clients);
        self.gauge("derp_current_home_connections", stats.derp_home_clients);
        self.gauge("derp_clients_local", local);
        self.gauge("derp_clients_remote", remote);
        self.gauge("derp_clients_total", local + remote);
        self.gauge("derp_current_dup_client_keys", duplicated);
        self.gauge("derp_current_dup_client_conns", duplicates);
        self.gauge("derp_watchers", snapshot.derp.watchers);
        self.counter("derp_sclient_write_timeouts", stats.closed("write_stalled"));
    }

    fn add_packets(&mut self, snapshot: &Snapshot) {
        let stats = &snapshot.stats;
        self.counter("derp_packets_received", snapshot.derp.received.packets);
        self.counter("derp_bytes_received", snapshot.derp.received.bytes);
        self.counter("derp_packets_sent", snapshot.derp.sent.packets);
        self.counter("derp_bytes_sent", snapshot.derp.sent.bytes);
        self.counter("derp_packets_forwarded_in", stats.mesh_packets_received);
        self.counter("derp_packets_forwarded_out", stats.mesh_packets_sent);
        let disco = snapshot.derp.received_disco;
        let by_kind = [("disco", disco), ("other", snapshot.derp.received.packets.saturating_sub(disco))];
        self.counters("derp_packets_received_kind", "kind", by_kind);
        self.counter("derp_unknown_frames", snapshot.derp.unknown_frames);
        self.counter("derp_got_ping", snapshot.derp.pings);
        self.counter("derp_sent_pong", snapshot.derp.pings);
        self.counter("derp_peer_gone_not_here_frames", snapshot.derp.not_here);
        if let Some(flow) = snapshot.key_rate {
            self.gauge("derp_rate_limit_per_client_bytes_per_second", flow.rate);
            self.gauge("derp_rate_limit_per_client_burst_bytes", flow.burst);
            self.counter("derp_rate_limit_per_client_waited", snapshot.rate_pauses);
        }
        let rename = |reason| match reason {
            "unknown_destination" => Some("unknown_dest"),
            "receiver_gone" => Some("gone_disconnected"),
            "queue_full" | "memory_budget" | "stale" => Some("queue_head"),
            "control_lane_full" => None,
            own => Some(own),
        };
        let DerpCounts { dropped_bytes, dropped_disco: [disco, disco_bytes], .. } = &snapshot.derp;
        for (name, all, disco) in
            [("derp_packets_dropped", stats, disco), ("derp_bytes_dropped", dropped_bytes, disco_bytes)]
        {
            let disco = regroup(disco, "derp", rename);
            self.0 += &format!("# TYPE {name} counter\n");
            for (reason, all) in regroup(all, "derp", rename) {
                let disco = disco.get(reason).copied().unwrap_or(0).min(all);
                for (kind, count) in [("disco", disco), ("other", all - disco)] {
                    self.0 += &format!("{name}{{reason=\"{reason}\",kind=\"{kind}\"}} {count}\n");
                }
            }
        }
    }

    fn add_stun(&mut self, snapshot: &Snapshot) {
        let stats = &snapshot.stats;
        let mut requests = regroup(stats, "stun", |reason| match reason {
            "malformed" | "not_binding_request" | "bad_fingerprint" => Some("not_stun"),
            "unreadable" => Some("read_error"),
            "send_buffer_full" | "send_failed" => Some("write_error"),
            own => Some(own),
        });
        requests.insert("success", stats.stun_replies);
        self.counters("stun_requests", "disposition", requests);
        self.counters("stun_addrfamily", "family", ["ipv4", "ipv6"].into_iter().zip(snapshot.stun_replies));
    }

    fn add_process(&mut self, snapshot: &Snapshot) {
        let process = &snapshot.process;
        let started = snapshot.facts.started;
        let start_time = started.duration_since(UNIX_EPOCH).ok().map(|time| time.as_secs() as f64);
        for (name, value) in [
            ("derp_current_file_descriptors", process.open_files),
            ("process_open_fds", process.open_files),
            ("process_max_fds", process.file_limit),
            ("process_resident_memory_bytes", process.resident_bytes),
            ("process_virtual_memory_bytes", process.virtual_bytes),
            ("process_start_time_seconds", start_time),
            ("process_start_unix_time", start_time),
        ] {
            if let Some(value) = value {
                self.gauge(name, value);
            }
        }
        if let Some(seconds) = process.cpu_seconds {
            self.counter("process_cpu_seconds_total", seconds);
        }
        self.counter("uptime_sec", started.elapsed().unwrap_or_default().as_secs());
        self.0 += concat!("version{version=\"", env!("CARGO_PKG_VERSION"), "\",binary=\"relayd\"} 1\n");
    }
}

/// One service's drops, added up under the labels that `rename` gives them.
fn regroup(
    stats: &Stats,
    service: &str,
    rename: fn(&'static str) -> Option<&'static str>,
) -> BTreeMap<&'static str, u64> {
    let mut sums = BTreeMap::new();
    for row in stats.drops.iter().filter(|row| row.service == service) {
        if let Some(label) = rename(row.reason) {
            *sums.entry(label).or_default() += row.packets;
        }
    }
    sums
}
