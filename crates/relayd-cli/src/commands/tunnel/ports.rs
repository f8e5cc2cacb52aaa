//! Moves datagrams between the local ports and the client.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::{fmt, io};

use futures_util::stream::{FuturesUnordered, StreamExt};
use relayd_client::{Client, Error, NodeKey};
use relayd_common::{Reason, Tally, reasons};
use tokio::net::UdpSocket;

use super::peers::Peer;

/// More than any UDP datagram holds.
const DATAGRAM_BYTES: usize = 64 << 10;
/// What each local socket asks of the kernel, since WireGuard sends in bursts.
const SOCKET_BYTES: usize = 4 << 20;

reasons! {
    enum Dropped {
        UnknownPeer = "unknown_peer",
        NoLocalAddress = "no_local_address",
        LocalError = "local_error",
        NotSent = "not_sent",
    }
}

struct Port {
    socket: UdpSocket,
    address: SocketAddr,
    /// The last local sender.
    application: Cell<Option<SocketAddr>>,
}

pub struct Ports {
    by_peer: BTreeMap<NodeKey, Port>,
    drops: Tally<Dropped>,
}

impl Port {
    fn bind(address: SocketAddr, to: Option<SocketAddr>) -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BYTES)?;
        Ok(Self {
            address: socket.local_addr()?,
            socket: UdpSocket::from_std(socket)?,
            application: to.into(),
        })
    }
}

impl Ports {
    pub fn bind(peers: &[Peer], to: Option<SocketAddr>) -> Result<Self, String> {
        let mut by_peer = BTreeMap::new();
        for &Peer { key, local } in peers {
            let port = Port::bind(local, to).map_err(|cause| {
                format!(
                    "cannot listen on {local}: {cause}; choose a free port that is not WireGuard's ListenPort"
                )
            })?;
            if !local.ip().to_canonical().is_loopback() {
                tracing::warn!(
                    "{local} is not loopback: whoever reaches it can send to {key} and get its replies"
                );
            }
            by_peer.insert(key, port);
        }
        Ok(Self { by_peer, drops: Tally::default() })
    }

    /// Runs until the client fails for good.
    pub async fn forward(&self, client: &Client) -> Error {
        let outward = self.by_peer.iter().map(|(&peer, port)| self.forward_to_peer(port, client, peer));
        // Only the ports that are ready get polled, and none of them ever ends.
        let mut outward: FuturesUnordered<_> = outward.collect();
        tokio::select! {
            error = self.forward_from_peers(client) => error,
            Some(never) = outward.next() => match never {},
        }
    }

    async fn forward_from_peers(&self, client: &Client) -> Error {
        loop {
            match client.recv().await {
                Ok((peer, datagram)) => self.deliver(peer, &datagram).await,
                Err(error) => return error,
            }
        }
    }

    async fn forward_to_peer(&self, port: &Port, client: &Client, peer: NodeKey) -> Infallible {
        let mut buffer = vec![0; DATAGRAM_BYTES];
        loop {
            match port.socket.recv_from(&mut buffer).await {
                Ok((length, sender)) => {
                    port.application.set(Some(sender));
                    if let Err(cause) = client.send(peer, &buffer[..length]).await {
                        self.count(Dropped::NotSent, format_args!("cannot send to {peer}: {cause}"));
                    }
                }
                Err(cause) => {
                    self.count(Dropped::LocalError, format_args!("cannot read {}: {cause}", port.address));
                }
            }
        }
    }

    async fn deliver(&self, peer: NodeKey, datagram: &[u8]) {
        let Some(port) = self.by_peer.get(&peer) else {
            return self.count(Dropped::UnknownPeer, format_args!("no --peer names {peer}"));
        };
        let Some(application) = port.application.get() else {
            let why = format_args!(
                "nothing has sent to {} yet; --to says where to deliver until then",
                port.address
            );
            return self.count(Dropped::NoLocalAddress, why);
        };
        if let Err(cause) = port.socket.send_to(datagram, application).await {
            self.count(Dropped::LocalError, format_args!("cannot send to {application}: {cause}"));
        }
    }

    /// Logs the first drop of a kind, the tenth, the hundredth and so on.
    fn count(&self, reason: Dropped, why: fmt::Arguments<'_>) {
        self.drops.add(reason, 1);
        let total = self.drops.get(reason);
        if total == 10u64.pow(total.ilog10()) {
            tracing::warn!(reason = reason.label(), total, "dropped a datagram: {why}");
        }
    }

    pub fn drops(&self) -> String {
        let counts =
            Dropped::ALL.iter().map(|&reason| format!("{}={}", reason.label(), self.drops.get(reason)));
        counts.collect::<Vec<_>>().join(" ")
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.by_peer.iter().try_for_each(|(peer, port)| writeln!(f, "  peer  {peer} at {}", port.address))
    }
}
