use std::io;
use std::rc::Rc;
use std::time::Duration;

use relayd_common::limits::load::{DRAIN, PROBE_INTERVAL};
use relayd_common::limits::udp::SEND_BYTES;
use relayd_dial::Dialer;
use relayd_wire::derp::MAX_PACKET_LEN;
use relayd_wire::geneve;
use relayd_wire::key::DiscoKey;
use tokio::runtime::Runtime;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, timeout_at};

use crate::flow::{Flow, Inlet, Outlet, Schedule, Totals};
use crate::payload::STAMP_LEN;
use crate::{Datagrams, Delays, Error, Pace, PeerPair, Rendezvous, Report, Workload, derp, udp};

/// Clients that are connected and ready to send a workload.
pub struct Load {
    workload: Workload,
    pairs: Pairs,
    runtime: Runtime,
}

/// The probe's pair, if there is one, is the last.
enum Pairs {
    Derp(Vec<(derp::Sending, derp::Receiving)>),
    Udp(Vec<(udp::Sending, udp::Receiving)>),
}

impl Load {
    /// Logs every client in to a DERP server, each with a new key.
    pub fn derp(dialer: &Dialer, workload: Workload) -> Result<Self, Error> {
        workload.check(MAX_PACKET_LEN)?;
        Self::connect(workload, Pairs::Derp, async || derp::pair(dialer).await)
    }

    /// Binds every pair to a peer-relay endpoint, which `allocate` makes for its two keys.
    pub fn peer_relay(
        mut allocate: impl FnMut([DiscoKey; 2]) -> io::Result<Rendezvous>,
        datagrams: Datagrams,
        workload: Workload,
    ) -> Result<Self, Error> {
        workload.check(SEND_BYTES - geneve::HEADER_LEN)?;
        Self::connect(workload, Pairs::Udp, async || Ok(udp::pair(PeerPair::new(&mut allocate)?, datagrams)?))
    }

    fn connect<P>(
        workload: Workload,
        wrap: fn(Vec<P>) -> Pairs,
        mut pair: impl AsyncFnMut() -> Result<P, Error>,
    ) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let count = workload.pairs + usize::from(workload.probe);
        let pairs = (0..count).map(|_| runtime.block_on(pair())).collect::<Result<_, _>>()?;
        Ok(Self { workload, pairs: wrap(pairs), runtime })
    }

    /// Sends for the workload's duration, and waits up to [`DRAIN`] for what is still on its way.
    pub fn run(self) -> Result<Report, Error> {
        let tasks = LocalSet::new();
        Ok(match self.pairs {
            Pairs::Derp(pairs) => tasks.block_on(&self.runtime, drive(self.workload, pairs)),
            Pairs::Udp(pairs) => tasks.block_on(&self.runtime, drive(self.workload, pairs)),
        }?)
    }
}

async fn drive(
    workload: Workload,
    pairs: Vec<(impl Outlet + 'static, impl Inlet + 'static)>,
) -> io::Result<Report> {
    let (bulk, probe, start) = (Totals::shared()?, Totals::shared()?, Instant::now());
    let (mut senders, mut endless) = (JoinSet::new(), JoinSet::new());
    // Sockets stay open to the end, so that no close disturbs the other pairs.
    let mut finished = Vec::new();
    for (index, (mut outlet, mut inlet)) in pairs.into_iter().enumerate() {
        let (size, burst, schedule, totals) = if index < workload.pairs {
            (workload.size, workload.burst as u64, schedule(&workload, index), &bulk)
        } else {
            (STAMP_LEN, 1, Schedule::Every { interval: PROBE_INTERVAL, first: Duration::ZERO }, &probe)
        };
        let flow = Rc::new(Flow::new(size, start, totals.clone()));
        let (receiver, watcher) = (flow.clone(), flow.clone());
        endless.spawn_local(async move { receiver.receive(&mut inlet).await });
        endless.spawn_local(async move { watcher.watch_for_stalls().await });
        senders.spawn_local(async move {
            flow.send(&mut outlet, schedule, burst, workload.duration).await.map(|()| outlet)
        });
    }
    loop {
        tokio::select! {
            Some(failure) = endless.join_next() => failure??,
            sender = timeout_at(start + workload.duration + DRAIN, senders.join_next()) => match sender {
                Ok(Some(outlet)) => finished.push(outlet??),
                Ok(None) | Err(_) => break,
            },
        }
    }
    let (bulk, probe) = (bulk.borrow(), probe.borrow());
    Ok(Report {
        elapsed: bulk.report.elapsed.max(workload.duration),
        corrupt: bulk.report.corrupt + probe.report.corrupt,
        reordered: bulk.report.reordered + probe.report.reordered,
        delay: Delays::of(&bulk.delays),
        probe: Delays::of(&probe.delays),
        ..bulk.report
    })
}

fn schedule(workload: &Workload, pair: usize) -> Schedule {
    match workload.pace {
        Pace::Window(packets) => Schedule::Window(packets),
        Pace::Flood => Schedule::Flood,
        Pace::Rate(bits) => {
            // The pairs take turns, so that their bursts do not all land together.
            let turn = (workload.burst * workload.size * 8) as f64 / bits as f64;
            let turns = |count: usize| Duration::from_secs_f64(turn * count as f64);
            Schedule::Every { interval: turns(workload.pairs), first: turns(pair) }
        }
    }
}
