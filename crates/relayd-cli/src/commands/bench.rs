//! `relayd bench`: checked load against any DERP server.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use relayd_dial::{Dialer, ServerUrl, Trust};
use relayd_load::{Error, Load, Pace, Report, Workload};
use serde_json::json;

use crate::process::{Failure, output};

/// Packets in flight for each pair of `relayd bench --rate max`.
const BENCH_WINDOW: u64 = 256;
/// Packets in one write of `relayd bench`.
pub(super) const BENCH_BURST: usize = 16;

#[derive(Debug, Args)]
#[command(next_help_heading = "Bench options")]
pub struct Bench {
    #[arg(help = "The server, as https://HOST[:PORT]. Name only one that you may load")]
    url: String,

    /// Trust only this certificate: the sha256-raw:... of the server's DERP map entry
    #[arg(long, conflicts_with = "ca_file")]
    pin: Option<String>,

    /// Also trust the PEM certificates in this file
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// How long to send, up to 600
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    duration: Duration,

    /// Pairs of clients, in each of which one sends to the other
    #[arg(long, value_name = "N", default_value = "1")]
    pairs: usize,

    /// Bytes in a packet
    #[arg(long, value_name = "BYTES", default_value = "1400")]
    size: usize,

    /// Mbit/s that all pairs together offer, or max for as much as arrives
    #[arg(long, value_name = "MBIT|max", default_value = "10", value_parser = pace)]
    rate: Pace,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected seconds, such as 5")
}

fn pace(text: &str) -> Result<Pace, &'static str> {
    match text.parse::<f64>() {
        Ok(megabits) if megabits > 0.0 && megabits.is_finite() => Ok(Pace::Rate((megabits * 1e6) as u64)),
        _ if text.eq_ignore_ascii_case("max") => Ok(Pace::Window(BENCH_WINDOW)),
        _ => Err("expected Mbit/s above zero, such as 10, or max"),
    }
}

impl Bench {
    pub fn run(&self) -> Result<(), Failure> {
        let (url, dialer) = self.dialer().map_err(|error| Failure::Usage(error.to_string()))?;
        let pairs = self.pairs;
        let size = self.size;
        let pace = self.rate;
        let duration = self.duration;
        let burst = match pace {
            // Timers tick each millisecond, so what is due in one leaves together.
            Pace::Rate(bits) => (bits as usize / 8000 / size.max(1) / pairs.max(1)).clamp(1, BENCH_BURST),
            _ => BENCH_BURST,
        };
        let workload = Workload { pairs, size, burst, pace, duration, probe: false };
        let load = Load::derp(&dialer, workload).map_err(explain)?;
        tracing::info!("{} clients are logged in to {url}; sending for {duration:?}", 2 * pairs);
        let report = load.run().map_err(explain)?;
        output(&if self.json { self.to_json(&url, &report) } else { to_text(&report) })?;
        let fault = match report {
            Report { corrupt: 1.., .. } => {
                "packets arrived changed. Check the server and any proxy before it."
            }
            Report { packets: 0, .. } => {
                "no packet arrived. Check that the URL leads to one server, and that it lets these clients \
                 reach each other."
            }
            _ => return Ok(()),
        };
        Err(Failure::Other(fault.to_owned()))
    }

    fn dialer(&self) -> Result<(ServerUrl, Dialer), relayd_dial::Error> {
        let url: ServerUrl = self.url.parse()?;
        let trust = Trust::from_options(self.pin.as_deref(), self.ca_file.as_deref())?;
        Ok((url.clone(), Dialer::new(url, &trust)?.through_environment()))
    }

    fn to_json(&self, url: &ServerUrl, report: &Report) -> String {
        let delay = report.delay.map(|delay| {
            let [p50, p90, p99, max] = [delay.p50, delay.p90, delay.p99, delay.max].map(milliseconds);
            json!({ "p50": p50, "p90": p90, "p99": p99, "max": max })
        });
        let result = json!({
            "url": url.to_string(),
            "pairs": self.pairs,
            "size": self.size,
            "seconds": report.elapsed.as_secs_f64(),
            "sent_packets": report.sent,
            "delivered_packets": report.packets,
            "delivered_bytes": report.bytes,
            "delivered_mbit_per_second": megabits_a_second(report),
            "lost_packets": report.lost(),
            "corrupt_packets": report.corrupt,
            "reordered_packets": report.reordered,
            "delay_ms": delay,
        });
        format!("{result:#}\n")
    }
}

fn explain(error: Error) -> Failure {
    match error {
        Error::Workload { .. } => Failure::Usage(error.to_string()),
        Error::Dial(relayd_dial::Error::Refused(reason)) => Failure::Other(format!(
            "the server refused the login: {reason:?}. relayd bench logs in with new keys, which a private \
             relay does not admit: measure a relay that admits any key."
        )),
        Error::Io(_) => Failure::Other(format!("{error}. The server's log may say why.")),
        _ => Failure::Other(error.to_string()),
    }
}

fn to_text(report: &Report) -> String {
    let Report { sent, packets, corrupt, reordered, elapsed, .. } = report;
    let rate = megabits_a_second(report);
    let lost = report.lost();
    let loss = 100.0 * report.loss();
    let delay = report.delay.map_or("unknown".to_owned(), |delay| {
        let [p50, p90, p99, max] = [delay.p50, delay.p90, delay.p99, delay.max].map(milliseconds);
        format!("p50 {p50:.2} ms, p90 {p90:.2} ms, p99 {p99:.2} ms, max {max:.2} ms")
    });
    format!(
        "Delivered  {rate:.2} Mbit/s: {packets} packets in {elapsed:.1?}, every byte checked\n\
         Lost       {lost} of {sent} ({loss:.2}%); {corrupt} corrupt, {reordered} out of order\n\
         Delay      {delay}\n"
    )
}

fn megabits_a_second(report: &Report) -> f64 {
    report.gigabits() * 1e3 / report.elapsed.as_secs_f64()
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
