//! STUN and the peer relay: joins their logic to the shards' sockets.

mod advertise;
mod endpoint;
mod lifecycle;
mod serve;
mod sockets;

use std::net::SocketAddr;

use crossbeam_utils::CachePadded;
use parking_lot::RwLock;
use relayd_common::{Moment, Reason, Tally, Volume};
use relayd_peer::{Binder, PeerDrop, StunDrop, StunServer};
use relayd_runtime::udp::{IoDrop, Overflows};
use relayd_sessions::Table;
use tokio::sync::Notify;

pub(crate) use self::advertise::discover;
use self::advertise::{Local, ProbeDrop, Probes};
pub use self::endpoint::{Endpoint, EndpointSession, EndpointSide};
pub(crate) use self::lifecycle::{allocate, end_endpoint, end_endpoints_of, maintain};
pub(crate) use self::serve::serve_shard;
pub(crate) use self::sockets::{ShardSockets, bind, check, socket_bytes};
use crate::builder::Settings;
use crate::{Addresses, Error, Stats};

/// What the UDP services of all shards share.
pub(crate) struct Udp {
    binder: Binder,
    stun: StunServer,
    advertised: RwLock<Vec<SocketAddr>>,
    /// What was known of the addresses at start. `None` if the peer relay is off.
    local: Option<Local>,
    probes: Probes,
    /// Wakes [`maintain`], which may be sleeping past a new endpoint's deadline.
    allocated: Notify,
    counters: Box<[CachePadded<Counters>]>,
}

/// One shard's counters.
#[derive(Default)]
struct Counters {
    forwarded: Volume,
    peer_relay: ServiceCounters<PeerDrop>,
    stun: ServiceCounters<StunDrop>,
    /// STUN requests that got a reply, over IPv4 and IPv6.
    stun_families: [relayd_common::Counter; 2],
    probe_drops: Tally<ProbeDrop>,
}

struct ServiceCounters<R> {
    replies: Volume,
    drops: Tally<R>,
    io_drops: Tally<IoDrop>,
    overflows: Overflows,
}

impl<R: Reason> Default for ServiceCounters<R> {
    fn default() -> Self {
        let (replies, drops, io_drops, overflows) = Default::default();
        Self { replies, drops, io_drops, overflows }
    }
}

impl<R: Reason> ServiceCounters<R> {
    fn add_drops(&self, service: &'static str, stats: &mut Stats) {
        stats.add_drops(service, &self.drops);
        stats.add_drops(service, &self.io_drops);
        stats.add_drop(service, "receive_buffer_full", self.overflows.total());
    }
}

impl Udp {
    /// May wait for DNS.
    pub fn new(settings: &Settings, addresses: &Addresses, shards: usize) -> Result<Self, Error> {
        let local = addresses.peer_relay.map(|bound| Local::new(settings, bound)).transpose()?;
        let advertised =
            local.as_ref().map(|local| local.addresses(&[])).inspect(|found| advertise::report(found));
        Ok(Self {
            binder: Binder::generate(),
            stun: StunServer::default(),
            advertised: RwLock::new(advertised.unwrap_or_default()),
            local,
            probes: Probes::default(),
            allocated: Notify::new(),
            counters: (0..shards).map(|_| CachePadded::default()).collect(),
        })
    }

    /// Replaces the STUN servers, by host and port, that `source` offers to [`discover`].
    #[cfg(any(feature = "tailnet", test))]
    pub fn set_stun_servers(&self, source: &str, servers: Vec<(String, u16)>) {
        self.probes.set_servers(source, servers);
    }

    pub fn add_stats(&self, table: &Table, stats: &mut Stats) {
        stats.peer_relay_endpoints += table.endpoints.count() as u64;
        for shard in &self.counters {
            stats.peer_relay_forwarded.add(&shard.forwarded);
            stats.stun_replies += shard.stun.replies.packets.get();
            shard.peer_relay.add_drops("peer_relay", stats);
            stats.add_drops("peer_relay", &shard.probe_drops);
            shard.stun.add_drops("stun", stats);
        }
    }

    pub fn stun_families(&self) -> [u64; 2] {
        [0, 1].map(|family| self.counters.iter().map(|shard| shard.stun_families[family].get()).sum())
    }

    pub fn sessions(&self, table: &Table, now: Moment) -> Vec<EndpointSession> {
        table.endpoints.all().iter().map(|endpoint| EndpointSession::of(endpoint, now)).collect()
    }
}
