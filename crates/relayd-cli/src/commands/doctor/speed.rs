//! `--speed`: packets go from this host to the relay and back, so the slower direction sets the rate.

use std::time::Duration;

use relayd_load::{Datagrams, Load, Pace, PeerPair, Workload};
use tokio::time::Instant;

use super::derp::Client;
use super::report::Report;
use crate::commands::bench::BENCH_BURST;
use crate::commands::format::rate;

/// How long `doctor --speed` sends on each path.
const SPEED_TIME: Duration = Duration::from_secs(3);
/// The packets that it keeps in flight.
const SPEED_WINDOW: u64 = 512;

/// It fits any path that WireGuard works on.
const PACKET_BYTES: usize = 1200;

struct Measured {
    sent: u64,
    arrived: u64,
    elapsed: Duration,
    /// The median, under this load.
    delay: Option<Duration>,
}

fn note(report: &mut Report, check: &str, Measured { sent, arrived, elapsed, delay }: Measured) {
    let Some(delay) = delay else {
        return report.fail(check, "no packet came back. Check the relay's quota and its log.");
    };
    let speed = rate((arrived * PACKET_BYTES as u64) as f64 / elapsed.as_secs_f64());
    let loss = 100.0 * sent.saturating_sub(arrived) as f64 / sent as f64;
    report.pass_port(
        check,
        format!("{speed} there and back, a round trip of {delay:.1?} under that load, {loss:.2}% lost"),
    );
}

/// The key sends to itself, so one is enough.
pub async fn over_derp(report: &mut Report, client: Option<&mut Client>) {
    let Some(client) = client else {
        return report.skip("DERP speed", "it needs a key that is admitted: give --client-key");
    };
    let key = client.key;
    let start = Instant::now();
    let mut delays = Vec::new();
    let (mut sent, mut settled, mut arrived) = (0, 0, 0);
    let mut elapsed = SPEED_TIME;
    let mut packet = [0; PACKET_BYTES];
    while start.elapsed() < SPEED_TIME || (settled < sent && start.elapsed() < 2 * SPEED_TIME) {
        while start.elapsed() < SPEED_TIME && sent - settled < SPEED_WINDOW {
            sent += 1;
            packet[..8].copy_from_slice(&sent.to_be_bytes());
            packet[8..16].copy_from_slice(&(start.elapsed().as_micros() as u64).to_be_bytes());
            if let Err(cause) = client.send(key, &packet).await {
                return report
                    .fail("DERP speed", format!("sending failed: {cause}. The relay's log may say why."));
            }
        }
        let Ok(echo) = client.receive(key).await else { break };
        let [number, stamp, ..] = echo.as_chunks().0 else { continue };
        // DERP keeps the order, so whatever is missing before this one is lost.
        settled = u64::from_be_bytes(*number).clamp(settled, sent);
        arrived += 1;
        elapsed = start.elapsed();
        delays.push(elapsed.saturating_sub(Duration::from_micros(u64::from_be_bytes(*stamp))));
    }
    delays.sort();
    note(
        report,
        "DERP speed",
        Measured { sent, arrived, elapsed, delay: delays.get(delays.len() / 2).copied() },
    );
}

pub async fn over_udp(report: &mut Report, mut pair: Option<PeerPair>) {
    if pair.is_none() {
        return report.skip("UDP speed", "it needs an endpoint that works, as above");
    }
    let pace = Pace::Window(SPEED_WINDOW);
    let workload = Workload {
        pairs: 1,
        size: PACKET_BYTES,
        burst: BENCH_BURST,
        pace,
        duration: SPEED_TIME,
        probe: false,
    };
    let run = move || {
        let open = || Ok(pair.take().ok_or(std::io::Error::other("there is only one pair"))?.into());
        Load::datagrams(open, Datagrams::Single, workload)?.run()
    };
    let outcome = tokio::task::spawn_blocking(run).await.map_err(|error| error.to_string());
    if let Some(ran) =
        report.unless_failed("UDP speed", outcome.and_then(|ran| ran.map_err(|error| error.to_string())))
    {
        let delay = ran.delay.map(|delays| delays.p50);
        note(
            report,
            "UDP speed",
            Measured { sent: ran.sent, arrived: ran.packets, elapsed: ran.elapsed, delay },
        );
    }
}
