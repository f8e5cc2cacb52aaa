use std::net::SocketAddr;
use std::time::Duration;

use crate::{DiscoKey, Machine, NodeKey, Traffic};

/// What two clients need in order to meet at the peer relay.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The key to which clients seal their binds. It is new at every start.
    pub server_disco: DiscoKey,
    /// The two clients, in ascending order.
    pub client_disco: [DiscoKey; 2],
    /// Orders the endpoints of one `server_disco`: a later one has a greater number.
    pub lamport_id: u64,
    /// Where clients reach the peer relay.
    pub addresses: Vec<SocketAddr>,
    /// The virtual network identifier that every datagram carries.
    pub vni: u32,
    /// How long both clients have to bind.
    pub bind_lifetime: Duration,
    /// How long either client may be silent after that.
    pub steady_state_lifetime: Duration,
}

/// One peer-relay endpoint, as it is now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointSession {
    /// Its virtual network identifier.
    pub vni: u32,
    /// The tenant of the key that asked for it.
    pub tenant: Option<String>,
    /// The key that asked for it, unless the admin API or the handle did.
    pub requester: Option<NodeKey>,
    /// How long it has existed.
    pub age: Duration,
    /// Its two clients, in ascending order of their keys.
    pub sides: [EndpointSide; 2],
}

/// One client of a peer-relay endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointSide {
    /// The client's key.
    pub disco_key: DiscoKey,
    /// Its name, if a netmap or a source of admission knows whose that key is.
    pub machine: Option<Machine>,
    /// The address that it has bound, if it has.
    pub address: Option<SocketAddr>,
    /// How long it has been silent, if it has bound.
    pub idle: Option<Duration>,
    /// What it sent for the other side, Geneve headers included.
    pub received: Traffic,
    pub(crate) node_key: Option<NodeKey>,
}

impl EndpointSession {
    /// How far it has got: `allocated`, `one_side_bound`, `bound`, or `relaying` once both sides have sent.
    pub fn stage(&self) -> &'static str {
        match self.sides.iter().filter(|side| side.address.is_some()).count() {
            0 => "allocated",
            1 => "one_side_bound",
            _ if self.sides.iter().all(|side| side.received.packets > 0) => "relaying",
            _ => "bound",
        }
    }
}

/// An endpoint that has ended, or a request for one that was denied.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointRecord {
    /// How long ago.
    pub age: Duration,
    /// The tenant of the key that asked.
    pub tenant: Option<String>,
    /// The key that asked, unless the admin API or the handle did.
    pub requester: Option<NodeKey>,
    /// The name of that key.
    pub machine: Option<Machine>,
    /// The same label as in the log.
    pub reason: &'static str,
    /// The endpoint as it was at its end. `None` for a denial.
    pub endpoint: Option<EndpointSession>,
}
