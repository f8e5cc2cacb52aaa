//! One UDP port: a socket and counters for each shard.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use relayd_common::{Budget, Moment, Reason, Share, Tally, Volume};
use relayd_runtime::udp::{IoDrop, Overflows, SocketOptions, bind_group};
use relayd_sessions::metering::{Limiter, Refusal};
use relayd_sessions::{Account, Flow};
use relayd_wire::finding::Finding;
use socket2::Socket;

use crate::base::core::Core;
use crate::base::ledger::{FlowRow, port_name};
use crate::base::listen::bind_error;
use crate::base::metering::Metering;
use crate::dataplane::derp::Derp;
use crate::{Error, NodeKey, Sessions, Stats, Traffic};

/// The most that a STUN socket asks for.
const STUN_SOCKET_BYTES: usize = 1 << 20;

/// The handles that every UDP service gets.
#[derive(Clone)]
pub(crate) struct UdpEnv {
    pub core: Arc<Core>,
    pub metering: Arc<Metering>,
    pub derp: Arc<Derp>,
    pub budget: Budget,
    /// What each socket that forwards asks of the kernel.
    pub buffer_bytes: usize,
    /// The sockets that all forwarded ports' clients may hold.
    pub forward_sockets: Share,
    /// The DERP clients' descriptors, if none were set aside for those at the start.
    pub borrowed_sockets: Option<Share>,
    /// The relay's hostname, if it has a state directory and so stores its flows.
    pub stored_as: Option<String>,
}

pub(crate) struct PortSpec {
    /// In messages.
    pub name: &'static str,
    /// In the metrics.
    pub label: &'static str,
    /// Whether it passes clients' traffic on. Then it takes GRO trains, has large buffers, and is metered.
    pub forwards: bool,
    /// Whether routers may fragment what it sends. Plain WireGuard counts on that, and Tailscale probes a path's MTU.
    pub may_fragment: bool,
}

pub(crate) struct UdpPort<R> {
    pub env: UdpEnv,
    pub(super) spec: PortSpec,
    /// `None` if the service is off.
    pub address: Option<SocketAddr>,
    /// The buffer that the kernel granted, and the fix if that is too little.
    pub buffers: Option<Finding>,
    /// In the ledger. `None` without a state directory, or if the port is chosen anew at each start.
    pub name: Option<String>,
    /// Those that no shard has taken yet. Any shard may take any.
    pub(super) sockets: Mutex<Vec<Socket>>,
    pub counters: Box<[CachePadded<Counters<R>>]>,
}

impl<R: Reason> UdpPort<R> {
    pub fn bind(spec: PortSpec, wanted: Option<SocketAddr>, env: &UdpEnv) -> Result<Self, Error> {
        let small = STUN_SOCKET_BYTES.min(env.budget.udp_socket_bytes(1) / 4);
        let options = SocketOptions {
            buffer_bytes: if spec.forwards { env.buffer_bytes } else { small },
            trains: spec.forwards && env.core.offloads.get().gro,
            may_fragment: spec.may_fragment,
        };
        let bind =
            |at| bind_group(at, env.core.shards, options).map_err(|error| bind_error(spec.name, at, error));
        let (address, sockets) = wanted.map(bind).transpose()?.unzip();
        let sockets: Vec<Socket> = sockets.unwrap_or_default();
        let buffers = sockets.first().and_then(|socket| {
            let granted = format!("{} KiB", socket.recv_buffer_size().ok()? >> 11);
            Some(Finding::new("UDP buffers", granted, shortfall(socket, options.buffer_bytes)))
        });
        let counters = (0..env.core.shards).map(|_| CachePadded::new(Counters::new())).collect();
        let place = env.stored_as.as_ref().zip(wanted.filter(|wanted| spec.forwards && wanted.port() != 0));
        let name = place.map(|(host, address)| port_name(spec.label, address, host));
        Ok(Self { env: env.clone(), spec, address, buffers, name, sockets: Mutex::new(sockets), counters })
    }

    /// Another handle on one of its sockets, to send from. Call it before the shards take them.
    pub fn clone_socket(&self) -> Option<Socket> {
        self.sockets.lock().first()?.try_clone().ok()
    }

    pub fn total(&self, read: fn(&Counters<R>) -> &Volume) -> Traffic {
        let mut total = Traffic::default();
        for counters in &self.counters {
            total.add(read(counters));
        }
        total
    }

    pub fn add_drops(&self, stats: &mut Stats) {
        let label = self.spec.label;
        for counters in &self.counters {
            stats.add_drops(label, &counters.drops);
            if self.spec.forwards {
                stats.add_drops(label, &counters.metered);
            }
            stats.add_drops(label, &counters.io_drops);
            stats.add_drop(label, "receive_buffer_full", counters.overflows.total());
        }
    }
}

/// What to tell the operator if the kernel granted less than `asked`.
fn shortfall(socket: &Socket, asked: usize) -> Option<String> {
    // The kernel reports double, the other half being for its own bookkeeping.
    let (receive, send) = (socket.recv_buffer_size().ok()? / 2, socket.send_buffer_size().ok()? / 2);
    let short = [("rmem_max", receive), ("wmem_max", send)].into_iter().filter(|&(_, got)| got < asked);
    let lines: Vec<_> = short.map(|(name, _)| format!("sysctl -w net.core.{name}={asked}")).collect();
    (!lines.is_empty()).then(|| {
        format!(
            "UDP buffers are {receive} bytes to receive and {send} to send, not {asked}, so bursts may be \
             lost. Run this on the host and restart relayd: {}",
            lines.join("; ")
        )
    })
}

relayd_common::reasons! {
    pub(super) enum Metered {
        OverRate = "over_rate",
        OverQuota = "over_quota",
    }
}

/// One service's counts on one shard. `R` is its own reasons for a drop.
pub(crate) struct Counters<R> {
    pub forwarded: Volume,
    /// What the relay itself wrote.
    pub replies: Volume,
    pub drops: Tally<R>,
    pub io_drops: Tally<IoDrop>,
    pub(super) metered: Tally<Metered>,
    pub(super) overflows: Overflows,
}

impl<R: Reason> Counters<R> {
    pub(super) fn new() -> Self {
        Self {
            forwarded: Volume::default(),
            replies: Volume::default(),
            drops: Tally::default(),
            io_drops: Tally::default(),
            metered: Tally::default(),
            overflows: Overflows::default(),
        }
    }

    /// Charges a run to its payer if a limit is set, and says whether it may pass.
    #[inline]
    pub fn charge(
        &self,
        limiter: Option<&Limiter>,
        payer: &Arc<Account>,
        run: &[u8],
        segment: usize,
        now: Moment,
    ) -> bool {
        let Some(Err(refusal)) =
            limiter.map(|limiter| limiter.police(payer, run.len() as u64, now, || false))
        else {
            return true;
        };
        let reason = if refusal == Refusal::OverQuota { Metered::OverQuota } else { Metered::OverRate };
        self.metered.add(reason, datagrams(run, segment));
        false
    }
}

#[inline]
pub(crate) fn datagrams(run: &[u8], segment: usize) -> u64 {
    run.len().div_ceil(segment).max(1) as u64
}

/// All that the rest of the relay knows of a UDP service.
pub(crate) trait UdpService: Send + Sync {
    /// Starts its tasks on the calling shard. They end when its runtime is dropped.
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()>;

    /// Its timers and name lookups, which run on the front door.
    fn maintain(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }

    /// What to store of a flow, if that is its own.
    fn row(&self, _flow: &Flow) -> Option<FlowRow> {
        None
    }

    fn add_stats(&self, stats: &mut Stats);

    /// Lists what its options name. What clients make is listed from the session table.
    fn add_sessions(&self, _sessions: &mut Sessions) {}

    /// Ends a key's flows, and says whether it had any.
    fn disconnect(&self, _key: &NodeKey) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_short_direction_gets_a_sysctl() {
        let socket = Socket::from(std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        socket.set_recv_buffer_size(20_000).and(socket.set_send_buffer_size(40_000)).unwrap();
        assert_eq!(shortfall(&socket, 20_000), None);
        assert!(shortfall(&socket, 30_000).unwrap().ends_with(": sysctl -w net.core.rmem_max=30000"));
        assert!(shortfall(&socket, 50_000).unwrap().ends_with("=50000; sysctl -w net.core.wmem_max=50000"));
    }
}
