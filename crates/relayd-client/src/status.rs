//! What a client says of its peers and relays.

use std::net::SocketAddr;
use std::time::Duration;

/// The way that datagrams for a peer take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// The peer relay, on which the peer has answered a probe within the last 3 seconds.
    Udp,
    /// The DERP connection. That says nothing of whether the peer is there.
    Derp,
    /// None, while the client is trying to log in, and once it is closed.
    Disconnected,
}

/// How a peer is reached just now.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The way of a small datagram.
    pub path: Path,
    /// Whether large ones take DERP although UDP works, because that is faster.
    pub is_steered: bool,
    /// Which of [`Client::relays`](crate::Client::relays) the peer was last heard through.
    pub relay: Option<usize>,
    /// To the peer and back, by UDP.
    pub round_trip: Option<Duration>,
    /// Datagrams for it or from it that the client has dropped.
    pub dropped: u64,
}

/// The state of the connection to one relay.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RelayStatus {
    /// Its URL.
    pub url: String,
    /// Whether the client is logged in.
    pub is_connected: bool,
    /// How often it has logged in.
    pub logins: u64,
    /// Where it last connected to: the relay, or the HTTP proxy.
    pub address: Option<SocketAddr>,
    /// Why it is not connected, once it has tried.
    pub problem: Option<String>,
}
