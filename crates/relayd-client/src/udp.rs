//! Reads a UDP socket.

use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::limits::client::READ_ERROR_PAUSE;
use relayd_common::limits::udp::TRAIN_BYTES;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;

use crate::NodeKey;
use crate::shared::{Loss, Shared};

/// It never waits for the caller, because probes come on the same socket.
pub(crate) async fn receive(
    shared: Arc<Shared>,
    socket: Arc<UdpSocket>,
    inbox: mpsc::Sender<(NodeKey, Vec<u8>)>,
) {
    let mut buffer = vec![0; TRAIN_BYTES];
    loop {
        // Some systems report an ICMP error for an earlier datagram here.
        let Ok((length, source)) = socket.recv_from(&mut buffer).await else {
            tokio::time::sleep(READ_ERROR_PAUSE).await;
            continue;
        };
        let source = SocketAddr::new(source.ip().to_canonical(), source.port());
        if let Some((from, payload)) =
            shared.with_paths(|paths, now| paths.on_udp(source, &buffer[..length], now))
            && inbox.try_send((from, payload.to_vec())).is_err()
        {
            shared.count(Loss::ReceiveQueueFull);
        }
    }
}
