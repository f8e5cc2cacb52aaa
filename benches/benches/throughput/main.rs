//! The throughput report: a table, JSON and a page of plots. `docs/performance.md` explains it.

mod child;
mod metric;
mod page;
mod plan;
mod results;
mod server;
mod trial;
mod wire;
mod wireguard;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs};

use clap::{Parser, value_parser};
use relayd_benches::Result;
use relayd_runtime::host;

use crate::child::Setup;
use crate::plan::Section;
use crate::results::{Results, Samples, Table};
use crate::server::Contender;

/// Measures relayd over loopback, with the relay and the load on different CPUs.
#[derive(Parser)]
struct Options {
    /// Run only these sections
    sections: Vec<String>,
    /// Also measure this derper binary; the whole run then moves into a new network namespace
    #[arg(long, value_name = "FILE")]
    derper: Option<PathBuf>,
    /// Also measure this socat binary beside the forwarder, likewise in a namespace
    #[arg(long, value_name = "FILE")]
    socat: Option<PathBuf>,
    /// Also run the section across a veth pair, likewise in a namespace; needs root
    #[arg(long)]
    wire: bool,
    /// How often each case is repeated
    #[arg(long, default_value = "3", value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each run sends
    #[arg(long, default_value = "400", value_parser = value_parser!(u64).range(50..=60_000))]
    millis: u64,
    /// Only check that it works: one round of short runs, and a small storm
    #[arg(long)]
    quick: bool,
    /// Where report.json and report.html go
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/throughput"))]
    out: PathBuf,
    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    bench: bool,
    #[arg(long, hide = true)]
    isolated: bool,
    #[arg(long, hide = true)]
    child: Option<String>,
}

fn main() -> ExitCode {
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run(options: Options) -> Result {
    if let Some(setup) = &options.child {
        return child::serve(serde_json::from_str(setup)?);
    }
    let rival = options.derper.as_ref().or(options.socat.as_ref());
    if let Some(rival) = rival {
        fs::metadata(rival).map_err(|cause| format!("{rival:?}: {cause}. Give its full path."))?;
    }
    if (rival.is_some() || options.wire) && !options.isolated {
        return Err(isolate(options.wire)?.into());
    }
    let (rounds, millis, logins) =
        if options.bench && !options.quick { (options.rounds, options.millis, 5000) } else { (1, 100, 100) };
    let mut sections = plan::sections(Duration::from_millis(millis), logins);
    sections.retain(|section| options.wire || section.name != "wire");
    let names: Vec<_> = sections.iter().map(|section| section.name).collect();
    for unknown in options.sections.iter().filter(|name| !names.contains(&name.as_str())) {
        // Not an error, because `cargo bench FILTER` gives the filter to every benchmark.
        eprintln!("The throughput report has no section {unknown:?}; it has {}.", names.join(", "));
    }
    sections.retain(|section| {
        options.sections.is_empty() || options.sections.iter().any(|name| name == section.name)
    });
    if sections.is_empty() {
        return Ok(());
    }
    fs::create_dir_all(&options.out).map_err(|cause| format!("--out {:?}: {cause}", options.out))?;

    let cpus = host::allowed_cpus();
    let (&load_cpu, others) = cpus.split_first().ok_or("the system names no CPU to run on")?;
    // The highest-numbered CPUs, which are least likely to share a core with the load.
    let relay_cpus: Vec<_> = if others.is_empty() { &cpus } else { others }.iter().rev().copied().collect();
    let mut notes = vec![
        "Figures are means with 95% confidence intervals. Ratios compare the first column, round by round."
            .into(),
        "Where the relay is not near 100% busy the load is the limit: read Gbit/CPU s.".into(),
    ];
    if cfg!(debug_assertions) {
        notes.push("This is an unoptimised build: its figures say nothing of relayd's speed.".into());
    }
    let mut contenders = contenders(options.derper.clone(), &mut notes);
    contenders.extend(options.socat.map(Contender::Socat));
    let mut setting = machine();
    setting.insert("placement", format!("load on CPU {load_cpu}, relay on the first of {relay_cpus:?}"));
    setting.insert("rounds", format!("{rounds}, interleaved, {millis} ms a run"));
    setting.extend(options.derper.map(|derper| ("derper", derper.display().to_string())));
    host::pin_to_cpu(load_cpu)?;
    host::raise_file_limit()?;

    let (samples, checked, failures) = measure(&sections, &contenders, rounds, &relay_cpus);
    setting.insert("checked", format!("{checked} delivered bytes, each compared with what was sent"));
    let relays: Vec<_> = contenders.iter().map(Contender::name).collect();
    let tables = sections.iter().map(|section| Table::new(section, &relays, &samples)).collect();
    let results = Results { setting, notes, failures, relays, sections: tables };
    results.print();
    fs::write(options.out.join("report.json"), serde_json::to_string_pretty(&results)?)?;
    fs::write(options.out.join("report.html"), page::render(&results))?;
    println!("Wrote report.json and report.html in {}", options.out.display());
    if results.failures.is_empty() { Ok(()) } else { Err("some runs failed; they are listed above".into()) }
}

/// Starts again where only loopback exists, so that derper reaches nothing else. Returns only why it cannot.
fn isolate(is_root: bool) -> Result<String> {
    let cause = Command::new("unshare")
        // The kernel loads no eBPF program for the root of a user namespace.
        .args((!is_root).then_some("--map-root-user"))
        .args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"])
        .arg(env::current_exe()?)
        .arg("--isolated")
        .args(env::args_os().skip(1))
        .exec();
    Ok(format!("a namespace needs unshare, from util-linux: {cause}"))
}

fn contenders(derper: Option<PathBuf>, notes: &mut Vec<String>) -> Vec<Contender> {
    let mut contenders = Vec::new();
    for (uring, ktls) in [(true, false), (false, false), (true, true), (false, true)] {
        let contender = Contender::Relayd { uring, ktls };
        match child::start(Setup {
            uring,
            ktls,
            tls: true,
            shards: 1,
            mesh_with: None,
            forward_to: None,
            on_wire: false,
        }) {
            Ok(_) => contenders.push(contender),
            Err(error) => notes.push(format!("{} is not measured: {error}", contender.name())),
        }
    }
    contenders.extend(derper.map(Contender::Derper));
    contenders
}

fn machine() -> BTreeMap<&'static str, String> {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let value = text.lines().find_map(|line| line.strip_prefix(name));
        value.map_or("unknown", |value| value.trim_start_matches([' ', '\t', ':'])).to_owned()
    };
    BTreeMap::from([
        ("cpu", format!("{} × {}", host::allowed_cpus().len(), field("/proc/cpuinfo", "model name"))),
        ("memory", field("/proc/meminfo", "MemTotal")),
        ("kernel", format!("{} {}", field("/proc/sys/kernel/osrelease", ""), env::consts::ARCH)),
        ("load average at start", field("/proc/loadavg", "").split(' ').take(1).collect()),
        ("relayd", env!("CARGO_PKG_VERSION").to_owned()),
    ])
}

/// Each round runs everything once, so that a noisy minute falls on all relays alike. Also returns the
/// number of checked bytes, and the runs that failed.
fn measure<'a>(
    sections: &'a [Section],
    contenders: &[Contender],
    rounds: u16,
    cpus: &[usize],
) -> (Samples<'a>, u64, Vec<String>) {
    let mut runs = Vec::new();
    for round in 0..usize::from(rounds) {
        for (section, case) in sections.iter().flat_map(|s| s.cases.iter().map(move |case| (s.name, case))) {
            let turns = contenders.iter().cycle().skip(round).take(contenders.len());
            runs.extend(turns.filter(|contender| case.suits(contender)).map(|turn| (section, case, turn)));
        }
    }
    let mut samples = Samples::new();
    let mut checked = 0;
    let mut failures = Vec::new();
    let start = Instant::now();
    let end = if std::io::stderr().is_terminal() { "\x1b[K\r" } else { "\n" };
    for (index, &(section, case, contender)) in runs.iter().enumerate() {
        let name = format!("{section}/{}/{}", case.name, contender.name());
        eprint!("[{}/{}, {} s] {name}{end}", index + 1, runs.len(), start.elapsed().as_secs());
        let outcome = trial::run(case, contender, cpus);
        let (sample, bytes) =
            outcome.map_err(|error| failures.push(format!("{name} failed: {error}"))).unwrap_or_default();
        samples.entry((section, &case.name, contender.name())).or_default().push(sample);
        checked += bytes;
    }
    eprintln!();
    (samples, checked, failures)
}
