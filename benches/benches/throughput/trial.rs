//! One run of one case against a new relay.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use relayd::{DiscoKey, NodeKey};
use relayd_benches::Result;
use relayd_common::limits::load::MAX_DURATION;
use relayd_load::{Allocation, Load, Receivers, Report, Storm, Workload};

use crate::child::Query;
use crate::metric::Metric;
use crate::metric::Metric::*;
use crate::plan::{Case, Path, Trial};
use crate::server::{Contender, Server, Upstream};
use crate::wire::Wire;
use crate::wireguard::{self, Target};

pub type Sample = BTreeMap<Metric, f64>;

/// Lets the work of logging in end, and buffers reach their size.
const SETTLE: Duration = Duration::from_millis(200);

/// Also returns the number of bytes that were delivered and checked.
pub fn run(case: &Case, contender: &Contender, cpus: &[usize]) -> Result<(Sample, u64)> {
    let (shards, allowance) = match case.trial {
        Trial::Shards(shards) => (shards, shards.min(cpus.len())),
        Trial::Placed(_) => (2, 1),
        _ => (1, 1),
    };
    let target = (case.trial == Trial::Forwarder).then(|| Target::new(case.workload.pairs)).transpose()?;
    let load_cpu = relayd_runtime::host::allowed_cpus().first().copied().unwrap_or(0);
    let wire = (case.trial == Trial::Wire).then(|| Wire::new(cpus[0], load_cpu)).transpose()?;
    let forward_to = target.as_ref().map(|target| target.address);
    let upstream = Upstream { forward_to, peer: None, wire: wire.as_ref() };
    let server = &mut contender.start(&cpus[..allowance], case.path != Path::Plain, shards, upstream)?;
    let duration = case.workload.duration;
    let endless = Workload { duration: MAX_DURATION, ..case.workload };
    let (report, mut sample) = match case.trial {
        Trial::Traffic | Trial::Shards(_) => traffic(connect(server, case.path, case.workload)?, &[server])?,
        Trial::Wire => {
            let load = connect(server, case.path, case.workload)?;
            let kernel_seconds = || wire.as_ref().map_or(Ok(0.0), Wire::kernel_seconds);
            metered(load, || Ok(server.cpu_seconds()? + kernel_seconds()?))?
        }
        Trial::Placed(order) => traffic(place(server, case.workload, order)?, &[server])?,
        Trial::Mesh => {
            let near = contender.start(
                &cpus[..allowance],
                true,
                shards,
                Upstream { peer: Some(server), ..upstream },
            )?;
            let load = Load::derp_between(&near.dialer, &server.dialer, case.workload)?;
            sleep(SETTLE);
            traffic(load, &[&near, server])?
        }
        Trial::Storm(logins) => connect(server, case.path, endless)?.run_beside(|| storm(server, logins))?,
        Trial::Allocations => {
            connect(server, case.path, endless)?.run_beside(|| allocations(server, duration))?
        }
        Trial::Hub | Trial::Forwarder => traffic(connect_wireguard(server, case, target)?, &[server])?,
        Trial::HubMemory(sessions) => return Ok((hub_memory(server, sessions)?, 0)),
        Trial::Idle(clients) => return Ok((idle(server, clients, 2 * duration)?, 0)),
    };
    if report.packets == 0 || report.corrupt + report.reordered > 0 {
        return Err(format!("packets did not arrive intact and in order: {report:?}").into());
    }
    if let Ok(sample) = &mut sample {
        sample.extend(delivery(&report));
    }
    Ok((sample?, report.bytes))
}

fn connect(server: &mut Server, path: Path, workload: Workload) -> Result<Load> {
    let Path::Udp(datagrams) = path else { return Ok(Load::derp(&server.dialer, workload)?) };
    let mut allocate = |[a, b]: [DiscoKey; 2]| -> Result<Allocation> {
        let (address, key, vni): (SocketAddr, String, u32) =
            server.ask(&Query::Endpoint(a.to_string(), b.to_string()))?;
        Ok(Allocation { address, server_disco: key.parse()?, vni })
    };
    Ok(Load::peer_relay(|keys| allocate(keys).map_err(io::Error::other), datagrams, workload)?)
}

/// A new client goes to the shard with the fewest. The relay's sessions must confirm the outcome.
fn place(server: &mut Server, workload: Workload, order: Receivers) -> Result<Load> {
    let load = Load::derp_in_order(&server.dialer, workload, order)?;
    let shards: HashMap<String, usize> = server.ask(&Query::Shards)?;
    let shard = |key: NodeKey| shards.get(&key.to_string()).ok_or("a client has no session");
    for [from, to] in load.node_keys() {
        if (shard(from)? == shard(to)?) != (order == Receivers::SameOrder) {
            return Err("the login order did not put the clients on the intended shards".into());
        }
    }
    Ok(load)
}

fn traffic(load: Load, servers: &[&Server]) -> Result<(Report, Result<Sample>)> {
    metered(load, || servers.iter().map(|server| server.cpu_seconds()).sum())
}

fn metered(load: Load, cpu_seconds: impl Fn() -> Result<f64>) -> Result<(Report, Result<Sample>)> {
    let before = cpu_seconds()?;
    let report = load.run()?;
    let sample = cpu_seconds().map(|after| after - before).map(|cpu| {
        let busy = 100.0 * cpu / report.elapsed.as_secs_f64();
        [(GbitPerCpuSecond, report.gigabits() / cpu), (BusyPercent, busy)].into()
    });
    Ok((report, sample))
}

fn delivery(report: &Report) -> impl Iterator<Item = (Metric, f64)> {
    let seconds = report.elapsed.as_secs_f64();
    let rate = report.gigabits() / seconds;
    let packets = report.packets as f64;
    let delays = [
        (P50Ms, report.delay.map(|delay| delay.p50)),
        (P99Ms, report.delay.map(|delay| delay.p99)),
        (ProbeP99Ms, report.probe.map(|delay| delay.p99)),
    ];
    let counts = [
        (GbitPerSecond, rate),
        (SentGbitPerSecond, rate * report.sent as f64 / packets),
        (KpacketsPerSecond, packets / seconds / 1e3),
        (LossPercent, 100.0 * report.loss()),
        (LostPackets, report.lost() as f64),
    ];
    delays.into_iter().filter_map(|(metric, delay)| Some((metric, delay?.as_secs_f64() * 1e3))).chain(counts)
}

/// The share of a CPU that the relay uses over `time`.
fn busy(server: &Server, time: Duration) -> Result<f64> {
    sleep(SETTLE);
    let before = server.cpu_seconds()?;
    sleep(time);
    Ok((server.cpu_seconds()? - before) / time.as_secs_f64())
}

fn storm(server: &Server, logins: usize) -> Result<Sample> {
    let flows = busy(server, SETTLE)?;
    let before = server.cpu_seconds()?;
    let storm = Storm::log_in(&server.dialer, logins)?;
    let seconds = storm.elapsed.as_secs_f64();
    let cpu = server.cpu_seconds()? - before - flows * seconds;
    if let Some(first) = storm.failures.first() {
        eprintln!("\n{} logins failed; the first: {first}", storm.failures.len());
    }
    let each = 1e6 * cpu / storm.admitted() as f64;
    Ok([(LoginCpuUs, each), (FailedLogins, storm.failures.len() as f64), (StormSeconds, seconds)].into())
}

fn allocations(server: &mut Server, time: Duration) -> Result<Sample> {
    sleep(SETTLE);
    let (allocations, packets): (f64, f64) = server.ask(&Query::Allocations(time))?;
    Ok([(AllocationsPerPacket, allocations / packets)].into())
}

fn idle(server: &Server, clients: usize, time: Duration) -> Result<Sample> {
    let mut connected = Storm::log_in(&server.dialer, clients)?;
    match connected.failures.pop() {
        Some(failure) => Err(failure.into()),
        None => Ok([(IdleCpuUsPerSecond, 1e6 * busy(server, time)?)].into()),
    }
}

/// Through the forwarder if there is a target, and otherwise through the hub.
fn connect_wireguard(server: &mut Server, case: &Case, target: Option<Target>) -> Result<Load> {
    let Path::Udp(datagrams) = case.path else { return Err("WireGuard goes over UDP".into()) };
    let (hub, port): (SocketAddr, Option<SocketAddr>) = match server.forwarded {
        Some(port) => (port, Some(port)),
        None => server.ask(&Query::WireGuard)?,
    };
    let mut pairs = match target.zip(port) {
        Some((target, port)) => target.through_forwarder(port)?,
        None => (0..case.workload.pairs as u8)
            .map(|pair| wireguard::through_hub(hub, pair, 1))
            .collect::<io::Result<_>>()?,
    };
    Ok(Load::datagrams(
        || Ok(pairs.pop().ok_or(io::Error::other("too few pairs"))?),
        datagrams,
        case.workload,
    )?)
}

fn hub_memory(server: &mut Server, sessions: u32) -> Result<Sample> {
    let (hub, _): (SocketAddr, Option<SocketAddr>) = server.ask(&Query::WireGuard)?;
    let before = server.resident_mib()?;
    for pair in 0..wireguard::PAIRS {
        wireguard::through_hub(hub, pair, sessions / u32::from(wireguard::PAIRS))?;
    }
    Ok([(GrowthMib, server.resident_mib()? - before)].into())
}
