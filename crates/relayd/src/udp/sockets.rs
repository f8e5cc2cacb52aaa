use std::net::SocketAddr;

use relayd_common::Budget;
use relayd_common::limits::udp::{SOCKET_BYTES_RANGE, STUN_SOCKET_BYTES};
use relayd_runtime::udp::{SocketOptions, bind_group};
use relayd_wire::status::Condition;
use socket2::Socket;

use super::advertise::Local;
use crate::builder::Settings;
use crate::start::bind_error;
use crate::{Error, ErrorKind};

/// The bound sockets of every shard, not yet served.
pub(crate) struct Sockets {
    pub buffers: Option<Condition>,
    stun: Option<SocketAddr>,
    peer_relay: Option<SocketAddr>,
    shards: Vec<ShardSockets>,
}

pub(crate) struct ShardSockets {
    pub(super) stun: Option<Socket>,
    pub(super) peer_relay: Option<Socket>,
}

pub(crate) fn check(settings: &Settings) -> Result<(), Error> {
    if let Some(bytes) = settings.udp_buffer.filter(|bytes| !SOCKET_BYTES_RANGE.contains(bytes)) {
        let (least, most) = (SOCKET_BYTES_RANGE.start() >> 10, SOCKET_BYTES_RANGE.end() >> 20);
        let problem = format!("udp-buffer is {bytes} bytes: choose from {least}KiB to {most}MiB");
        return Err(Error::new(ErrorKind::Invalid, problem));
    }
    settings.peer_relay.map_or(Ok(()), |_| Local::configured_names(settings).map(drop))
}

/// What each socket that forwards asks of the kernel. Where memory is short, the services share the budget's part.
pub(crate) fn socket_bytes(settings: &Settings, budget: Budget) -> usize {
    let wireguard = crate::wireguard::ports(settings).filter(|(_, address)| address.is_some()).count();
    settings
        .udp_buffer
        .unwrap_or(budget.udp_socket_bytes(usize::from(settings.peer_relay.is_some()) + wireguard))
}

pub(crate) fn bind(settings: &Settings, shards: usize, budget: Budget) -> Result<Sockets, Error> {
    let bytes = socket_bytes(settings, budget);
    let stun_bytes = STUN_SOCKET_BYTES.min(budget.udp_socket_bytes(1) / 4);
    let bind_service = |service, address: Option<SocketAddr>, options| match address {
        None => Ok((None, Vec::new())),
        Some(address) => bind_group(address, shards, options)
            .map(|(bound, sockets)| (Some(bound), sockets))
            .map_err(|error| bind_error(service, address, error)),
    };
    let (stun, mut stun_sockets) =
        bind_service("STUN", settings.stun, SocketOptions { buffer_bytes: stun_bytes, trains: false })?;
    let (peer_relay, mut relay_sockets) = bind_service(
        "the peer relay",
        settings.peer_relay,
        SocketOptions { buffer_bytes: bytes, trains: true },
    )?;
    let sockets = [(relay_sockets.first(), bytes), (stun_sockets.first(), stun_bytes)];
    // One sysctl serves both, so one warning is enough.
    let problem = sockets.into_iter().find_map(|(socket, asked)| shortfall(socket?, asked));
    problem.iter().for_each(|advice| tracing::warn!("{advice}"));
    let granted = sockets.into_iter().find_map(|(socket, _)| socket?.recv_buffer_size().ok());
    let buffers = granted.map(|twice| Condition::new("UDP buffers", format!("{} KiB", twice >> 11), problem));
    let shard = |_| ShardSockets { stun: stun_sockets.pop(), peer_relay: relay_sockets.pop() };
    Ok(Sockets { buffers, stun, peer_relay, shards: (0..shards).map(shard).collect() })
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
