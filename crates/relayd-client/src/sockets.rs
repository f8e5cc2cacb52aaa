//! One socket for each address family. Neither is tied to a local address, so both outlive a change of network.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use relayd_common::limits::client::SOCKET_BYTES;
use socket2::SockRef;
use tokio::net::UdpSocket;

/// For IPv4, and for IPv6.
#[derive(Default)]
pub(crate) struct Sockets([Option<Arc<UdpSocket>>; 2]);

impl Sockets {
    /// Goes without a family that the host lacks.
    pub fn open() -> Self {
        let opened = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()].map(bind);
        if let [Err(error), Err(_)] = &opened {
            tracing::warn!("using DERP alone, because no UDP socket opens: {error}");
        }
        Self(opened.map(|socket| socket.ok().map(Arc::new)))
    }

    pub fn each(&self) -> impl Iterator<Item = &Arc<UdpSocket>> {
        self.0.iter().flatten()
    }

    fn towards(&self, address: SocketAddr) -> io::Result<&UdpSocket> {
        self.0[usize::from(address.is_ipv6())].as_deref().ok_or(io::ErrorKind::NetworkUnreachable.into())
    }

    pub async fn send(&self, to: SocketAddr, datagram: &[u8]) -> io::Result<usize> {
        self.towards(to)?.send_to(datagram, to).await
    }

    pub fn try_send(&self, to: SocketAddr, datagram: &[u8]) -> io::Result<usize> {
        self.towards(to)?.try_send_to(datagram, to)
    }

    /// For binds and probes, which are repeated anyway.
    pub fn send_probe(&self, to: SocketAddr, datagram: &[u8]) {
        if let Err(error) = self.try_send(to, datagram) {
            tracing::trace!(%to, %error, "a probe was not sent");
        }
    }
}

fn bind(any: IpAddr) -> io::Result<UdpSocket> {
    let socket = std::net::UdpSocket::bind((any, 0))?;
    socket.set_nonblocking(true)?;
    // If this fails the default sizes stay, which only drop more in a burst.
    let _ = SockRef::from(&socket).set_recv_buffer_size(SOCKET_BYTES);
    let _ = SockRef::from(&socket).set_send_buffer_size(SOCKET_BYTES);
    UdpSocket::from_std(socket)
}
