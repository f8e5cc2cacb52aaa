//! End-to-end throughput on each driver, with the relay on one CPU and the load on another.
//!
//! `cargo bench --bench throughput -- [--quick] [FILTER]` runs the rows whose names hold FILTER.

use std::io;
use std::time::Duration;

use relayd::Io;
use relayd_benches::{ChildRelay, Result};
use relayd_load::{Datagrams, Load, Pace, Report, Workload};
use relayd_runtime::{Driver, host};

const FULL: Duration = Duration::from_secs(3);
const QUICK: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Tls,
    Plain,
    Udp(Datagrams),
}

fn cases(duration: Duration) -> [(&'static str, Path, Workload); 8] {
    let bulk = Workload { pairs: 10, size: 1400, burst: 16, pace: Pace::Window(32), duration, probe: false };
    let sparse = Workload { pairs: 100, burst: 1, pace: Pace::Window(1), ..bulk };
    [
        ("derp-bulk", Path::Tls, bulk),
        ("derp-small", Path::Tls, Workload { size: 128, ..bulk }),
        ("derp-sparse", Path::Tls, sparse),
        ("derp-flood", Path::Tls, Workload { pace: Pace::Flood, ..bulk }),
        ("derp-plain", Path::Plain, bulk),
        ("udp-trains", Path::Udp(Datagrams::Trains), Workload { burst: 32, pace: Pace::Window(64), ..bulk }),
        ("udp-single", Path::Udp(Datagrams::Single), bulk),
        ("udp-sparse", Path::Udp(Datagrams::Single), sparse),
    ]
}

fn main() -> Result {
    if ChildRelay::serve_if_child()? {
        return Ok(());
    }
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let has = |flag| arguments.iter().any(|argument| argument == flag);
    let filter = arguments.iter().find(|argument| !argument.starts_with('-')).map_or("", String::as_str);
    // `cargo test --all-targets` runs this program too, without `--bench`.
    let duration = if has("--bench") && !has("--quick") { FULL } else { QUICK };

    let cpus = host::allowed_cpus();
    let (&load_cpu, &relay_cpu) = cpus.first().zip(cpus.last()).ok_or("the system names no CPU to run on")?;
    host::pin_to_cpu(load_cpu)?;
    println!("Relay on CPU {relay_cpu}, load on CPU {load_cpu}, {duration:?} a row, over loopback.");
    println!("Where the relay is not near 100% busy the load is the limit: read the figures per CPU second.");
    let mut drivers = vec![("epoll", Io::Epoll)];
    match Driver::probe_uring() {
        Ok(()) => drivers.insert(0, ("uring", Io::Uring)),
        Err(error) => println!("io_uring is not measured, because it is not available: {error}"),
    }
    println!("\n{:<18}  Gbit/s  kpkt/s  busy  Gbit/CPU s  kpkt/CPU s    loss  p50 ms  p99 ms", "");
    for (case, path, workload) in cases(duration) {
        for &(driver, io) in &drivers {
            let name = format!("{case}/{driver}");
            if name.contains(filter) {
                let (report, cpu) =
                    run(ChildRelay::start(relay_cpu, io, path != Path::Plain)?, path, workload)?;
                print_row(&name, &report, cpu);
                if report.packets == 0 || report.corrupt + report.reordered > 0 {
                    return Err(format!(
                        "{name} did not deliver its packets intact and in order: {report:?}"
                    )
                    .into());
                }
            }
        }
    }
    Ok(())
}

/// Also returns the relay's CPU time, logins and binds left out.
fn run(mut relay: ChildRelay, path: Path, workload: Workload) -> Result<(Report, Duration)> {
    let load = match path {
        Path::Tls | Path::Plain => Load::derp(&relay.dialer()?, workload)?,
        Path::Udp(datagrams) => {
            Load::peer_relay(|keys| relay.allocate(keys).map_err(io::Error::other), datagrams, workload)?
        }
    };
    let before = relay.cpu_time()?;
    let report = load.run()?;
    Ok((report, relay.cpu_time()? - before))
}

fn print_row(name: &str, report: &Report, cpu: Duration) {
    let (seconds, cpu) = (report.elapsed.as_secs_f64(), cpu.as_secs_f64());
    let (gigabits, kilopackets) = (report.gigabits(), report.packets as f64 / 1e3);
    let [p50, p99] =
        report.delay.map_or([f64::NAN; 2], |delay| [delay.p50, delay.p99].map(|d| d.as_secs_f64() * 1e3));
    println!(
        "{name:<18}{:>8.2}{:>8.0}{:>5.0}%{:>12.2}{:>12.0}{:>7.2}%{p50:>8.2}{p99:>8.2}",
        gigabits / seconds,
        kilopackets / seconds,
        100.0 * cpu / seconds,
        gigabits / cpu,
        kilopackets / cpu,
        100.0 * report.loss(),
    );
}
