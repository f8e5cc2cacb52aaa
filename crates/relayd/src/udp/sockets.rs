use std::net::SocketAddr;

use relayd_common::limits::udp::{RELAY_SOCKET_BYTES, STUN_SOCKET_BYTES};
use relayd_runtime::udp::{SocketOptions, bind_group};
use socket2::Socket;

use crate::Error;
use crate::builder::Settings;
use crate::start::bind_error;

/// The bound sockets of every shard, not yet served.
pub(crate) struct Sockets {
    stun: Option<SocketAddr>,
    peer_relay: Option<SocketAddr>,
    shards: Vec<ShardSockets>,
}

pub(crate) struct ShardSockets {
    pub(super) stun: Option<Socket>,
    pub(super) peer_relay: Option<Socket>,
}

pub(crate) fn bind(settings: &Settings, shards: usize) -> Result<Sockets, Error> {
    let bind_service = |service, address: Option<SocketAddr>, options| match address {
        None => Ok((None, Vec::new())),
        Some(address) => bind_group(address, shards, options)
            .map(|(bound, sockets)| (Some(bound), sockets))
            .map_err(|error| bind_error(service, address, error)),
    };
    let (stun, mut stun_sockets) = bind_service(
        "STUN",
        settings.stun,
        SocketOptions { buffer_bytes: STUN_SOCKET_BYTES, trains: false },
    )?;
    let (peer_relay, mut relay_sockets) = bind_service(
        "the peer relay",
        settings.peer_relay,
        SocketOptions { buffer_bytes: RELAY_SOCKET_BYTES, trains: true },
    )?;
    let shard = |_| ShardSockets { stun: stun_sockets.pop(), peer_relay: relay_sockets.pop() };
    Ok(Sockets { stun, peer_relay, shards: (0..shards).map(shard).collect() })
}

impl Sockets {
    pub fn stun_address(&self) -> Option<SocketAddr> {
        self.stun
    }

    pub fn peer_relay_address(&self) -> Option<SocketAddr> {
        self.peer_relay
    }

    pub fn into_shards(self) -> Vec<ShardSockets> {
        self.shards
    }
}
