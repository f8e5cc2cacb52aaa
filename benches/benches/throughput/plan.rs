//! The sections of the report.

use std::time::Duration;

use relayd_load::{Datagrams, Pace, Receivers, Workload};

use crate::metric::Metric::{self, *};
use crate::server::Contender;

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Tls,
    Plain,
    Udp(Datagrams),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trial {
    Traffic,
    /// Across a veth pair, counting the kernel's share.
    Wire,
    Shards(usize),
    /// Two shards on one CPU.
    Placed(Receivers),
    /// Senders on one server and receivers on another, both on one CPU.
    Mesh,
    Hub,
    Forwarder,
    /// This many sessions in the hub.
    HubMemory(u32),
    Storm(usize),
    Allocations,
    Idle(usize),
}

pub struct Case {
    pub name: String,
    pub trial: Trial,
    pub path: Path,
    pub workload: Workload,
}

impl Case {
    pub fn suits(&self, contender: &Contender) -> bool {
        let any_server = matches!(
            self.trial,
            Trial::Traffic | Trial::Wire | Trial::Mesh | Trial::Storm(_) | Trial::Idle(_)
        );
        match contender {
            Contender::Socat(_) => self.trial == Trial::Forwarder,
            Contender::Derper(_) => any_server && !matches!(self.path, Path::Udp(_)),
            Contender::Relayd { ktls: true, .. } => any_server && self.path == Path::Tls,
            Contender::Relayd { .. } => true,
        }
    }
}

pub struct Section {
    pub name: &'static str,
    pub about: &'static str,
    /// What the cases' names count, if they form a series.
    pub axis: Option<&'static str>,
    /// The ratios compare the first.
    pub metrics: &'static [Metric],
    /// The case that the others are compared with.
    pub base: Option<&'static str>,
    pub cases: Vec<Case>,
}

const SCALING: &[Metric] =
    &[GbitPerCpuSecond, GbitPerSecond, KpacketsPerSecond, BusyPercent, LossPercent, P99Ms];

fn case(name: impl ToString, trial: Trial, path: Path, workload: Workload) -> Case {
    Case { name: name.to_string(), trial, path, workload }
}

pub fn sections(duration: Duration, logins: usize) -> Vec<Section> {
    let bulk = Workload { pairs: 10, size: 1400, burst: 16, pace: Pace::Window(32), duration, probe: false };
    let sparse = Workload { pairs: 100, burst: 1, pace: Pace::Window(1), ..bulk };
    let trains = Workload { burst: 32, pace: Pace::Window(64), ..bulk };
    let paced = |megabits: u64| Workload { pace: Pace::Rate(megabits * 1_000_000), ..bulk };
    let offered = |megabits| Workload { probe: true, ..paced(megabits) };
    // 10,000 packets a second, each in a write of its own, as stock clients send them.
    let one_by_one = Workload { pairs: 2, burst: 1, ..paced(112) };
    let udp_single = Path::Udp(Datagrams::Single);
    let udp_trains = Path::Udp(Datagrams::Trains);
    let tls = |name: &dyn ToString, workload| case(name.to_string(), Trial::Traffic, Path::Tls, workload);
    let section =
        |name, about, metrics, cases| Section { name, about, axis: None, metrics, base: None, cases };
    let series = |name, about, axis, base, cases| Section {
        axis: Some(axis),
        base,
        ..section(name, about, SCALING, cases)
    };
    let wireguard = |name, path, workload| {
        let modes = [("peer relay", Trial::Traffic), ("hub", Trial::Hub), ("forwarder", Trial::Forwarder)];
        let cases = modes.map(|(mode, trial)| case(mode, trial, path, workload)).into();
        let about = "The same datagrams through the peer relay, the WireGuard hub and a forwarded port.";
        Section { base: Some("peer relay"), ..section(name, about, SCALING, cases) }
    };
    vec![
        section(
            "workloads",
            "Kinds of traffic, over DERP and the UDP peer relay.",
            SCALING,
            vec![
                tls(&"bulk", bulk),
                tls(&"small", Workload { size: 128, ..bulk }),
                tls(&"sparse", sparse),
                tls(&"paced", one_by_one),
                tls(&"flood", Workload { pace: Pace::Flood, ..bulk }),
                case("plain", Trial::Traffic, Path::Plain, bulk),
                case("udp-trains", Trial::Traffic, udp_trains, trains),
                case("udp-single", Trial::Traffic, udp_single, bulk),
                case("udp-sparse", Trial::Traffic, udp_single, sparse),
            ],
        ),
        section(
            "wire",
            "Across a veth pair. The CPU time includes the kernel's receiving and forwarding for the relay.",
            SCALING,
            vec![
                case("bulk", Trial::Wire, Path::Tls, bulk),
                case("paced", Trial::Wire, Path::Tls, one_by_one),
                case(
                    "udp-trains",
                    Trial::Wire,
                    udp_trains,
                    Workload { pairs: 6, pace: Pace::Window(32), ..trains },
                ),
                case("udp-sparse", Trial::Wire, udp_single, sparse),
            ],
        ),
        Section {
            metrics: &[GbitPerSecond, SentGbitPerSecond, LossPercent, P50Ms, P99Ms, ProbeP99Ms],
            ..series(
                "rate",
                "Throughput, loss and latency against the offered rate. Less is sent than offered where \
                 TCP pushes back or the load's CPU is full.",
                "offered Gbit/s",
                None,
                [250, 1000, 2000, 4000, 16_000].map(|rate| tls(&(rate as f64 / 1e3), offered(rate))).into(),
            )
        },
        series(
            "peers",
            "Bulk traffic among more and more pairs of clients.",
            "pairs",
            Some("10"),
            [1, 10, 50, 100].map(|pairs| tls(&pairs, Workload { pairs, ..bulk })).into(),
        ),
        series(
            "size",
            "Bulk traffic in packets of each size.",
            "bytes",
            None,
            [64, 512, 1400, 8192].map(|size| tls(&size, Workload { size, ..bulk })).into(),
        ),
        series(
            "shards",
            "Bulk traffic with a CPU for each shard, as far as the relay's CPUs go. Further shards share them.",
            "shards",
            Some("1"),
            [1, 2, 4].map(|shards| case(shards, Trial::Shards(shards), Path::Tls, bulk)).into(),
        ),
        Section {
            base: Some("staying"),
            ..section(
                "crossing",
                "Two shards on one CPU: every packet stays on its shard, or every packet crosses.",
                &[GbitPerCpuSecond, GbitPerSecond, BusyPercent],
                vec![
                    case("staying", Trial::Placed(Receivers::SameOrder), Path::Tls, bulk),
                    case("crossing", Trial::Placed(Receivers::Reversed), Path::Tls, bulk),
                ],
            )
        },
        section(
            "mesh",
            "Every packet is forwarded between two servers of a region. The CPU time is that of both.",
            SCALING,
            vec![case("bulk", Trial::Mesh, Path::Tls, bulk)],
        ),
        wireguard("wireguard-trains", udp_trains, trains),
        wireguard("wireguard-single", udp_single, bulk),
        section(
            "wireguard-memory",
            "How much the relay's resident size grows for idle sessions in the hub.",
            &[GrowthMib],
            vec![case("10,000 sessions", Trial::HubMemory(10_000), udp_single, bulk)],
        ),
        section(
            "storm",
            "Clients log in all at once, beside ten checked flows of 2 Mbit/s.",
            &[LoginCpuUs, FailedLogins, StormSeconds, LostPackets, P99Ms],
            vec![case(
                format!("{logins} logins"),
                Trial::Storm(logins),
                Path::Tls,
                Workload { burst: 1, ..paced(20) },
            )],
        ),
        section(
            "allocations",
            "Heap allocations in the relay's whole process, libraries included, after a warm-up.",
            &[AllocationsPerPacket],
            vec![
                case("plain", Trial::Allocations, Path::Plain, bulk),
                case("udp-trains", Trial::Allocations, udp_trains, trains),
                case("udp-single", Trial::Allocations, udp_single, bulk),
            ],
        ),
        section(
            "idle",
            "A relay whose clients are silent. One that spins would show 1,000,000.",
            &[IdleCpuUsPerSecond],
            vec![case("100 clients", Trial::Idle(100), Path::Tls, bulk)],
        ),
    ]
}
