//! STUN: tells clients their public address.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use relayd_common::Counter;
use relayd_peer::{StunDrop, StunServer};
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::Train;

use super::udp::{Batch, Handler, PortSpec, ShardSocket, UdpEnv, UdpPort, UdpService};
use crate::{Error, Stats};

pub(super) const NAME: &str = "STUN";

pub(crate) struct Stun {
    pub port: UdpPort<StunDrop>,
    server: StunServer,
    /// For each shard, the requests that got a reply over IPv4 and over IPv6.
    families: Box<[CachePadded<[Counter; 2]>]>,
}

impl Stun {
    pub(super) fn bind(listen: Option<SocketAddr>, env: &UdpEnv) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            port: UdpPort::bind(PortSpec { name: NAME, label: "stun", forwards: false }, listen, env)?,
            server: StunServer::default(),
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
                let handler = Responder { server: &self.server, families: &self.families[shard] };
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
    server: &'s StunServer,
    families: &'s [Counter; 2],
}

impl Handler for Responder<'_> {
    type Drop = StunDrop;

    fn judge<'a>(&mut self, train: &mut Train<'a>, batch: &mut Batch<'a, StunDrop>) {
        let request = std::mem::take(&mut train.bytes);
        let client = train.from.remote;
        let now = batch.now;
        match batch.reply(train.from, |out| self.server.answer(client, request, now, out)) {
            Ok(()) => self.families[usize::from(client.is_ipv6())].add(1),
            Err(why) => batch.discard(why, request, train.segment),
        }
    }
}
