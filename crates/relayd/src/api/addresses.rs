use std::net::SocketAddr;

/// The addresses that a relay has bound. A service that is off has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addresses {
    /// DERP, on TCP.
    pub derp: Option<SocketAddr>,
    /// The plain-HTTP listener, on TCP.
    pub http: Option<SocketAddr>,
    /// STUN, on UDP.
    pub stun: Option<SocketAddr>,
    /// The peer relay, on UDP.
    pub peer_relay: Option<SocketAddr>,
    /// The admin listener, on TCP.
    pub admin: Option<SocketAddr>,
    /// The WireGuard hub, on UDP. Forwarded ports are in [`Sessions`](crate::Sessions).
    pub wireguard_hub: Option<SocketAddr>,
}
