//! STUN: tells clients their public address.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use hashlink::LruCache;
use parking_lot::Mutex;
use relayd_common::{Counter, Moment, UdpPath};
use relayd_peer::{StunDrop, StunServer};
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::Train;

use super::udp::{Batch, Handler, PortSpec, ShardSocket, UdpEnv, UdpPort, UdpService};
use crate::{Error, Stats};

/// Slots in which the time of each address's last STUN request is kept.
const STUN_SOURCES: usize = 4096;
const SAMPLED_SOURCES: usize = 64;

pub(super) const NAME: &str = "STUN";

pub(crate) struct Stun {
    pub port: UdpPort<StunDrop>,
    pub(super) server: StunServer,
    pub askers: Askers,
    /// For each shard, the requests that got a reply over IPv4 and over IPv6.
    families: Box<[CachePadded<[Counter; 2]>]>,
}

/// When other hosts last asked, which shows that their UDP gets here. Addresses may share a slot.
pub(crate) struct Askers {
    latest: AtomicU64,
    by_network: Box<[AtomicU64]>,
    seed: RandomState,
    /// A few of the latest, exactly.
    sample: Mutex<LruCache<IpAddr, Moment>>,
}

impl Default for Askers {
    fn default() -> Self {
        let by_network = (0..STUN_SOURCES).map(|_| AtomicU64::new(0)).collect();
        Self {
            latest: AtomicU64::new(0),
            by_network,
            seed: RandomState::new(),
            sample: Mutex::new(LruCache::new(SAMPLED_SOURCES)),
        }
    }
}

impl Askers {
    fn slot(&self, address: &SocketAddr) -> &AtomicU64 {
        &self.by_network[self.seed.hash_one(relayd_common::network(address)) as usize % STUN_SOURCES]
    }

    fn note(&self, from: &UdpPath, now: Moment) {
        if from.remote.ip().is_loopback() || from.local == Some(from.remote.ip()) {
            return;
        }
        // All shards share these.
        let renew = |slot: &AtomicU64| {
            let is_old = now.since(Moment::from_micros(slot.load(Relaxed))) > Duration::from_secs(1);
            is_old.then(|| slot.store(now.as_micros(), Relaxed)).is_some()
        };
        renew(&self.latest);
        if renew(self.slot(&from.remote))
            && let Some(mut sample) = self.sample.try_lock()
        {
            sample.insert(from.remote.ip().to_canonical(), now);
        }
    }

    /// Some of the addresses that have asked since then.
    pub fn since(&self, start: Moment) -> Vec<IpAddr> {
        self.sample.lock().iter().filter(|&(_, &at)| at >= start).map(|(&ip, _)| ip).collect()
    }

    /// Of any host, or of the one at `address`. [`Moment::START`] is never.
    pub fn last_asked(&self, address: Option<&SocketAddr>) -> Moment {
        Moment::from_micros(address.map_or(&self.latest, |address| self.slot(address)).load(Relaxed))
    }
}

impl Stun {
    pub(super) fn bind(listen: Option<SocketAddr>, env: &UdpEnv) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            port: UdpPort::bind(
                PortSpec { name: NAME, label: "stun", forwards: false, may_fragment: false },
                listen,
                env,
            )?,
            server: StunServer::default(),
            askers: Askers::default(),
            families: (0..env.core.shards).map(|_| CachePadded::default()).collect(),
        }))
    }

    pub fn replies_by_family(&self) -> [u64; 2] {
        [0, 1].map(|family| self.families.iter().map(|shard| shard[family].get()).sum())
    }
}

impl UdpService for Stun {
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()> {
        if let Some((socket, receiver)) = ShardSocket::take(&self.port, shard)? {
            spawn_vital(move || async move {
                let handler = Responder { stun: &self, families: &self.families[shard] };
                socket.serve(&self.port, receiver, handler).await;
            });
        }
        Ok(())
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.stun_replies = self.port.total(|counters| &counters.replies).packets;
        self.port.add_drops(stats);
    }
}

struct Responder<'s> {
    stun: &'s Stun,
    families: &'s [Counter; 2],
}

impl Handler for Responder<'_> {
    type Drop = StunDrop;

    fn judge<'a>(&mut self, train: &mut Train<'a>, batch: &mut Batch<'a, StunDrop>) {
        let request = std::mem::take(&mut train.bytes);
        let client = train.from.remote;
        let now = batch.now;
        match batch.reply(train.from, |out| self.stun.server.answer(client, request, now, out)) {
            Ok(()) => {
                self.families[usize::from(client.is_ipv6())].add(1);
                self.stun.askers.note(&train.from, now);
            }
            Err(why) => batch.discard(why, request, train.segment),
        }
    }
}
