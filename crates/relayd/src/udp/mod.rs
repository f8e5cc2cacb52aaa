//! STUN and the peer relay: joins their logic to the shards' sockets.

mod advertise;
mod endpoint;
mod lifecycle;
mod serve;
mod sockets;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use parking_lot::RwLock;
use relayd_common::{Moment, Reason, Tally, Volume};
use relayd_peer::{Binder, PeerDrop, StunDrop, StunServer};
use relayd_runtime::udp::IoDrop;
use relayd_sessions::Table;
use tokio::sync::Notify;

pub use self::endpoint::{Endpoint, EndpointSession, EndpointSide};
pub(crate) use self::lifecycle::{allocate, end_endpoints_of, maintain};
pub(crate) use self::serve::serve_shard;
pub(crate) use self::sockets::{ShardSockets, bind};
use crate::builder::Settings;
use crate::{Addresses, Error, Stats};

/// What the UDP services of all shards share.
pub(crate) struct Udp {
    binder: Binder,
    stun: StunServer,
    advertised: RwLock<Vec<SocketAddr>>,
    /// Wakes [`maintain`], which may be sleeping past a new endpoint's deadline.
    allocated: Notify,
    counters: Box<[CachePadded<Counters>]>,
    /// Set by the first shard that serves.
    table: OnceLock<Arc<Table>>,
}

/// One shard's counters.
#[derive(Default)]
struct Counters {
    forwarded: Volume,
    peer_relay: ServiceCounters<PeerDrop>,
    stun: ServiceCounters<StunDrop>,
}

struct ServiceCounters<R> {
    replies: Volume,
    drops: Tally<R>,
    io_drops: Tally<IoDrop>,
}

impl<R: Reason> Default for ServiceCounters<R> {
    fn default() -> Self {
        Self { replies: Volume::default(), drops: Tally::default(), io_drops: Tally::default() }
    }
}

impl<R: Reason> ServiceCounters<R> {
    fn add_drops(&self, service: &'static str, stats: &mut Stats) {
        stats.add_drops(service, &self.drops);
        stats.add_drops(service, &self.io_drops);
    }
}

impl Udp {
    /// May wait for DNS.
    pub fn new(settings: &Settings, addresses: &Addresses, shards: usize) -> Result<Self, Error> {
        Ok(Self {
            binder: Binder::generate(),
            stun: StunServer::default(),
            advertised: RwLock::new(advertise::addresses(settings, addresses.peer_relay)?),
            allocated: Notify::new(),
            counters: (0..shards).map(|_| CachePadded::default()).collect(),
            table: OnceLock::new(),
        })
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.peer_relay_endpoints += self.table.get().map_or(0, |table| table.endpoints.count() as u64);
        for shard in &self.counters {
            stats.peer_relay_forwarded.add(&shard.forwarded);
            stats.stun_replies += shard.stun.replies.packets.get();
            shard.peer_relay.add_drops("peer_relay", stats);
            shard.stun.add_drops("stun", stats);
        }
    }

    pub fn sessions(&self, now: Moment) -> Vec<EndpointSession> {
        let endpoints = self.table.get().map(|table| table.endpoints.all()).unwrap_or_default();
        endpoints.iter().map(|endpoint| EndpointSession::of(endpoint, now)).collect()
    }
}
