//! This client's own keys, its allocator, and the packets that it has yet to send.

use std::net::SocketAddr;

use relayd_wire::key::{DiscoKey, NodeKey, SecretKey, SharedKey};

/// A control packet that is to be sent.
#[derive(Debug)]
pub(crate) enum Output {
    Derp(NodeKey, Vec<u8>),
    Udp(SocketAddr, Vec<u8>),
}

/// What every peer's logic needs of this client.
pub(super) struct Local {
    pub node: SecretKey,
    pub disco: SecretKey,
    /// Set while logged in to a server that gives endpoints.
    pub allocator: Option<Allocator>,
    pub output: Vec<Output>,
}

pub(super) struct Allocator {
    pub server: NodeKey,
    pub key: DiscoKey,
    pub shared: SharedKey,
}
