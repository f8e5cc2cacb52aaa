//! A relay client as quinn's UDP socket.

use std::io::{self, IoSliceMut};
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};
use relayd_client::{Client, ErrorKind, NodeKey};

/// quinn names peers by socket address, so each key gets a made-up one, which never reaches the network.
#[derive(Debug)]
pub struct RelaySocket {
    client: Arc<Client>,
    peers: Vec<(NodeKey, SocketAddr)>,
}

fn made_up_address(number: u128) -> SocketAddr {
    (Ipv6Addr::from_bits(0xfd00 << 112 | number), 443).into()
}

impl RelaySocket {
    /// Datagrams from any key but those of `peers` are ignored.
    pub fn new(client: Arc<Client>, peers: &[NodeKey]) -> Self {
        Self { client, peers: peers.iter().copied().zip((1..).map(made_up_address)).collect() }
    }

    pub fn address_of(&self, key: NodeKey) -> Option<SocketAddr> {
        self.peers.iter().find(|peer| peer.0 == key).map(|peer| peer.1)
    }
}

// The default `may_fragment` keeps quinn to packets of 1,200 bytes, which every UDP path carries.
impl AsyncUdpSocket for RelaySocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let peer = self.peers.iter().find(|peer| peer.1 == transmit.destination);
        let &(key, _) = peer.ok_or(io::ErrorKind::HostUnreachable)?;
        match self.client.try_send(key, transmit.contents) {
            // A full queue drops the packet, as a router's does, and QUIC slows down and sends it again.
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            sent => sent.map_err(io::Error::other),
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        loop {
            let (from, packet) = ready!(self.client.poll_recv(cx)).map_err(io::Error::other)?;
            let len = packet.len();
            if let Some(addr) = self.address_of(from)
                && let Some(buffer) = buffers[0].get_mut(..len)
            {
                buffer.copy_from_slice(&packet);
                meta[0] = RecvMeta { addr, len, stride: len, ecn: None, dst_ip: None };
                return Poll::Ready(Ok(1));
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(made_up_address(0))
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
