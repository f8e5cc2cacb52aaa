use std::net::SocketAddr;
use std::time::Duration;

use crate::{EndpointRecord, EndpointSession, Machine, NodeKey, Traffic};

/// Who is using the relay now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sessions {
    /// DERP connections. A key that is connected twice appears twice.
    pub clients: Vec<ClientSession>,
    /// Peer-relay endpoints.
    pub endpoints: Vec<EndpointSession>,
    /// The latest endpoints that ended and requests that were denied, the newest first.
    pub endpoint_history: Vec<EndpointRecord>,
    /// The tailnets that the relay is a node of.
    pub tailnets: Vec<TailnetSession>,
    /// The links to the other servers of the region.
    pub mesh: Vec<MeshLink>,
    /// The forwarded UDP ports, in the order in which they were configured.
    pub forwarded_ports: Vec<ForwardedPort>,
    /// The members of the WireGuard hub.
    pub hub_members: Vec<HubMember>,
    /// The hub's sessions, and the clients of forwarded ports whose target has answered.
    pub flows: Vec<FlowSession>,
}

/// One session of the hub, or one client of a forwarded port. Each array has its two sides, a client before its target.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowSession {
    /// `wireguard_hub` or `wireguard_forward`.
    pub service: &'static str,
    /// The group of a hub session.
    pub tenant: Option<String>,
    /// A member's name or else its public key, a client's address, or a forwarded port's name.
    pub names: [String; 2],
    /// Where each side sends from.
    pub addresses: [SocketAddr; 2],
    /// What each side has sent.
    pub received: [Traffic; 2],
    /// How long both have been silent.
    pub idle: Duration,
    pub(crate) id: u64,
}

/// The relay's membership of one tailnet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TailnetSession {
    /// The name that it was configured under.
    pub name: String,
    /// `connecting`, `needs_login`, `needs_approval`, `rejected`, `connected` or `unreachable`.
    pub state: &'static str,
    /// The relay's key in this tailnet.
    pub node_key: NodeKey,
    /// The DERP region in which clients can reach the relay now.
    pub home_region: Option<u32>,
    /// The nodes that the policy lets the relay see.
    pub peers: usize,
    /// The link at which to log the relay in, while it waits for that.
    pub login_url: Option<String>,
    /// What is wrong, and the fix.
    pub problem: Option<String>,
    /// The fix, if no grant lets any node use the peer relay.
    pub(crate) missing_grant: Option<&'static str>,
    /// The parts of `problem` that the netmap shows, except for that.
    pub(crate) warnings: Vec<String>,
}

/// One DERP connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientSession {
    /// The client's key.
    pub key: NodeKey,
    /// Its name, if a source of admission knows one.
    pub machine: Option<Machine>,
    /// Where it connects from.
    pub address: SocketAddr,
    /// The tenant that admission gave it.
    pub tenant: Option<String>,
    /// How its key got in: `open`, `fail_open`, `netmap` or `vouched`. Mesh peers and the relay's own nodes
    /// are exempt.
    pub admission: Option<&'static str>,
    /// The shard that serves it.
    pub shard: usize,
    /// What encrypts it: `off`, `rustls` or `kernel`.
    pub tls: &'static str,
    /// How long it has been connected.
    pub age: Duration,
    /// Whether it calls this relay its home.
    pub home: bool,
    /// Whether packets for its key go to this connection, rather than to a duplicate.
    pub active: bool,
    /// What it sent to the relay.
    pub received: Traffic,
    /// What the relay wrote to it.
    pub sent: Traffic,
    /// Tells it from every other connection since the start.
    pub(crate) generation: u32,
    pub(crate) is_mesh: bool,
    /// The generation of the connection that it last sent to.
    pub(crate) last_peer: Option<u32>,
    /// Whether its key is a side of an endpoint that is relaying now.
    pub(crate) on_peer_relay: bool,
}

impl Sessions {
    pub(crate) fn empty() -> Self {
        Self {
            clients: Vec::new(),
            endpoints: Vec::new(),
            endpoint_history: Vec::new(),
            tailnets: Vec::new(),
            mesh: Vec::new(),
            forwarded_ports: Vec::new(),
            hub_members: Vec::new(),
            flows: Vec::new(),
        }
    }
}

/// One link to another server of the region.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MeshLink {
    /// The peer's URL.
    pub peer: String,
    /// The address that this link dials. `None` while the peer's name does not resolve.
    pub address: Option<SocketAddr>,
    /// `connecting`, `up`, `down`, `self` if the address is this relay's own, or `standby` if another link
    /// reaches the same server.
    pub state: &'static str,
    /// The key of the server there.
    pub key: Option<NodeKey>,
    /// Why it is down, and the fix.
    pub problem: Option<String>,
    /// What was forwarded since it came up.
    pub sent: Traffic,
}

/// One forwarded port.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ForwardedPort {
    /// The address that it has bound.
    pub listen: SocketAddr,
    /// The target as it was configured.
    pub target: String,
    /// Where datagrams go now. `None` until the target's name resolves.
    pub address: Option<SocketAddr>,
    /// The clients that have a session.
    pub clients: usize,
    pub(crate) is_silent: bool,
    /// The same for callers that it has never answered, who may be strangers.
    pub(crate) ignores_newcomers: bool,
}

/// One member of the WireGuard hub.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HubMember {
    /// Its public key, in base64.
    pub public_key: String,
    /// Its name, if it was given one.
    pub machine: Option<Machine>,
    /// Its group.
    pub group: String,
    /// Where its last handshake was confirmed.
    pub address: Option<SocketAddr>,
    /// The data that it sent through the relay.
    pub received: Traffic,
}
