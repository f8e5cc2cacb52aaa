use std::io;
use std::rc::Rc;
use std::time::Duration;

use relayd_common::offload::SEND_BYTES;
use relayd_dial::Dialer;
use relayd_runtime::host::raise_file_limit;
use relayd_wire::derp::MAX_PACKET_LEN;
use relayd_wire::geneve;
use relayd_wire::key::{DiscoKey, NodeKey};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, timeout, timeout_at};

use crate::derp::{self, Client};
use crate::flow::{DRAIN, Pairing, ReceiveHalf, Schedule, SendHalf, Totals};
use crate::payload::STAMP_LEN;
use crate::{Allocation, Datagrams, Delays, Error, Pace, PeerPair, Report, Workload, udp};

/// How long all the clients of one run may take to connect.
const CONNECT: Duration = Duration::from_secs(60);
/// Between the packets of the latency probe.
const PROBE_INTERVAL: Duration = Duration::from_millis(2);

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

/// The order in which receivers log in, compared with their senders'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receivers {
    SameOrder,
    Reversed,
}

impl Load {
    /// Logs every client in to a DERP server, each with a new key.
    pub fn derp(dialer: &Dialer, workload: Workload) -> Result<Self, Error> {
        Self::derp_between(dialer, dialer, workload)
    }

    /// The same with the senders on one server of a region and the receivers on another.
    pub fn derp_between(senders: &Dialer, receivers: &Dialer, workload: Workload) -> Result<Self, Error> {
        workload.check(MAX_PACKET_LEN)?;
        let pair = async || tokio::try_join!(Client::dial(senders), Client::dial(receivers)).map(derp::pair);
        Self::connect(workload, async |count| one_by_one(count, pair).await.map(Pairs::Derp))
    }

    /// Logs in one client at a time, all senders first. The order decides which shard a relay gives each.
    pub fn derp_in_order(dialer: &Dialer, workload: Workload, order: Receivers) -> Result<Self, Error> {
        workload.check(MAX_PACKET_LEN)?;
        Self::connect(workload, async |count| {
            let mut senders = one_by_one(2 * count, async || Client::dial(dialer).await).await?;
            let mut receivers = senders.split_off(count);
            if order == Receivers::Reversed {
                receivers.reverse();
            }
            Ok(Pairs::Derp(senders.into_iter().zip(receivers).map(derp::pair).collect()))
        })
    }

    /// Binds every pair to a peer-relay endpoint, which `allocate` makes for its two keys.
    pub fn peer_relay(
        mut allocate: impl FnMut([DiscoKey; 2]) -> io::Result<Allocation>,
        datagrams: Datagrams,
        workload: Workload,
    ) -> Result<Self, Error> {
        Self::datagrams(|| Ok(PeerPair::new(&mut allocate)?.into()), datagrams, workload)
    }

    /// Sends through any UDP relay, between the sockets that `open` makes for each pair.
    pub fn datagrams(
        mut open: impl FnMut() -> Result<crate::DatagramPair, Error>,
        datagrams: Datagrams,
        workload: Workload,
    ) -> Result<Self, Error> {
        workload.check(SEND_BYTES - geneve::HEADER_LEN)?;
        let pair = async || Ok(udp::pair(open()?, datagrams)?);
        Self::connect(workload, async |count| one_by_one(count, pair).await.map(Pairs::Udp))
    }

    /// `pairs` is told how many to make.
    fn connect(
        workload: Workload,
        pairs: impl AsyncFnOnce(usize) -> Result<Pairs, Error>,
    ) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let count = workload.pairs + usize::from(workload.probe);
        raise_file_limit()?;
        let pairs = runtime.block_on(async { timeout(CONNECT, pairs(count)).await });
        Ok(Self { workload, pairs: pairs.map_err(|_| Error::SlowToConnect(CONNECT))??, runtime })
    }

    /// The sender's and the receiver's key of each DERP pair.
    pub fn node_keys(&self) -> Vec<[NodeKey; 2]> {
        match &self.pairs {
            Pairs::Derp(pairs) => {
                pairs.iter().map(|(sending, receiving)| [receiving.from, sending.to]).collect()
            }
            Pairs::Udp(_) => Vec::new(),
        }
    }

    /// Sends for the workload's duration, and waits up to [`DRAIN`] for what is still on its way.
    pub fn run(self) -> Result<Report, Error> {
        self.run_until(std::future::pending())
    }

    /// Runs `work` on another thread, and stops sending early when it is done.
    pub fn run_beside<T: Send>(self, work: impl FnOnce() -> T + Send) -> Result<(Report, T), Error> {
        let (working, done) = oneshot::channel::<()>();
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || {
                let _working = working;
                work()
            });
            let report = self.run_until(async { done.await.unwrap_or_default() });
            let outcome = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Ok((report?, outcome))
        })
    }

    fn run_until(self, stop: impl Future<Output = ()>) -> Result<Report, Error> {
        let tasks = LocalSet::new();
        Ok(match self.pairs {
            Pairs::Derp(pairs) => tasks.block_on(&self.runtime, drive(self.workload, pairs, stop)),
            Pairs::Udp(pairs) => tasks.block_on(&self.runtime, drive(self.workload, pairs, stop)),
        }?)
    }
}

async fn one_by_one<T>(
    count: usize,
    mut make: impl AsyncFnMut() -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let mut made = Vec::new();
    for _ in 0..count {
        made.push(make().await?);
    }
    Ok(made)
}

async fn drive(
    workload: Workload,
    pairs: Vec<(impl SendHalf + 'static, impl ReceiveHalf + 'static)>,
    stop: impl Future<Output = ()>,
) -> io::Result<Report> {
    let bulk = Totals::shared()?;
    let probe = Totals::shared()?;
    let start = Instant::now();
    let mut senders = JoinSet::new();
    let mut endless = JoinSet::new();
    // Sockets stay open to the end, so that no close disturbs the other pairs.
    let mut finished = Vec::new();
    let mut flows = Vec::new();
    for (index, (mut sending, mut receiving)) in pairs.into_iter().enumerate() {
        let (size, burst, schedule, totals) = if index < workload.pairs {
            (workload.size, workload.burst as u64, schedule(&workload, index), &bulk)
        } else {
            (STAMP_LEN, 1, Schedule::Every { interval: PROBE_INTERVAL, first: Duration::ZERO }, &probe)
        };
        let flow = Rc::new(Pairing::new(size, start, totals.clone()));
        flows.push(flow.clone());
        let receiver = flow.clone();
        let watcher = flow.clone();
        endless.spawn_local(async move { receiver.receive(&mut receiving).await });
        endless.spawn_local(async move { watcher.watch_for_stalls().await });
        senders.spawn_local(async move {
            flow.send(&mut sending, schedule, burst, workload.duration).await.map(|()| sending)
        });
    }
    let mut stop = std::pin::pin!(stop);
    let mut duration = workload.duration;
    loop {
        tokio::select! {
            () = &mut stop, if !flows.is_empty() => {
                duration = duration.min(start.elapsed());
                for flow in flows.drain(..) { flow.stop(); }
            }
            Some(failure) = endless.join_next() => failure??,
            sender = timeout_at(start + duration + DRAIN, senders.join_next()) => match sender {
                Ok(Some(sending)) => finished.push(sending??),
                Ok(None) | Err(_) => break,
            },
        }
    }
    let bulk = bulk.borrow();
    let probe = probe.borrow();
    Ok(Report {
        elapsed: bulk.report.elapsed.max(duration),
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
