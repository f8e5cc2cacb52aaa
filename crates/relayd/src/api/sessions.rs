use std::net::SocketAddr;
use std::time::Duration;

use relayd_wire::status::Link;
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::{DiscoKey, Machine, NodeKey, Traffic};

/// Who is using the relay now.
#[derive(Clone, Debug, Default, Serialize)]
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
    /// Each machine's link. Those with advice come first, and then the lossiest.
    pub links: Vec<Link>,
}

/// One session of the hub, or one client of a forwarded port. Each array has its two sides, a client before its target.
#[derive(Clone, Debug, Serialize)]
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
    #[serde(rename = "idle_seconds", serialize_with = "seconds")]
    pub idle: Duration,
    #[serde(skip)]
    pub(crate) id: u64,
}

/// The relay's membership of one tailnet.
#[derive(Clone, Debug, Serialize)]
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
    #[serde(skip)]
    pub(crate) missing_grant: Option<&'static str>,
    /// The parts of `problem` that the netmap shows, except for that.
    #[serde(skip)]
    pub(crate) warnings: Vec<String>,
}

/// One DERP connection.
#[derive(Clone, Debug, Serialize)]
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
    #[serde(rename = "age_seconds", serialize_with = "seconds")]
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
    #[serde(skip)]
    pub(crate) generation: u32,
    #[serde(skip)]
    pub(crate) is_mesh: bool,
    /// The generation of the connection that it last sent to.
    #[serde(skip)]
    pub(crate) last_peer: Option<u32>,
    /// Whether its key is a side of an endpoint that is relaying now.
    #[serde(skip)]
    pub(crate) on_peer_relay: bool,
}

/// One link to another server of the region.
#[derive(Clone, Debug, Serialize)]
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
#[derive(Clone, Debug, Serialize)]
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
    #[serde(skip)]
    pub(crate) is_silent: bool,
    /// The same for callers that it has never answered, who may be strangers.
    #[serde(skip)]
    pub(crate) ignores_newcomers: bool,
}

/// One member of the WireGuard hub.
#[derive(Clone, Debug, Serialize)]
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

fn seconds<S: serde::Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    time.as_secs().serialize(serializer)
}

/// What two clients need in order to meet at the peer relay. It serializes as Go's `endpoint.ServerEndpoint`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[serde(rename_all = "PascalCase")]
pub struct Endpoint {
    /// The key to which clients seal their binds. It is new at every start.
    pub server_disco: DiscoKey,
    /// The two clients, in ascending order.
    pub client_disco: [DiscoKey; 2],
    /// Orders the endpoints of one `server_disco`: a later one has a greater number.
    #[serde(rename = "LamportID")]
    pub lamport_id: u64,
    /// Where clients reach the peer relay.
    #[serde(rename = "AddrPorts")]
    pub addresses: Vec<SocketAddr>,
    /// The virtual network identifier that every datagram carries.
    #[serde(rename = "VNI")]
    pub vni: u32,
    /// How long both clients have to bind.
    #[serde(serialize_with = "go_duration")]
    pub bind_lifetime: Duration,
    /// How long either client may be silent after that.
    #[serde(serialize_with = "go_duration")]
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
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EndpointSide {
    /// The client's key.
    pub disco_key: DiscoKey,
    /// Its name, if a netmap or a source of admission knows whose that key is.
    pub machine: Option<Machine>,
    /// The address that it has bound, if it has.
    pub address: Option<SocketAddr>,
    /// How long it has been silent, if it has bound.
    #[serde(rename = "idle_seconds", serialize_with = "any_seconds")]
    pub idle: Option<Duration>,
    /// What it sent for the other side, Geneve headers included.
    pub received: Traffic,
    #[serde(skip)]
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

impl Serialize for EndpointSession {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { vni, tenant, requester, age, sides } = self;
        json!({ "vni": vni, "stage": self.stage(), "requester": requester, "tenant": tenant, "age_seconds": age.as_secs(), "sides": sides })
            .serialize(serializer)
    }
}

impl Serialize for EndpointRecord {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let endpoint = self.endpoint.as_ref();
        json!({
            "age_seconds": self.age.as_secs(), "outcome": if endpoint.is_some() { "ended" } else { "denied" },
            "reason": self.reason, "tenant": self.tenant, "requester": self.requester, "machine": self.machine,
            "vni": endpoint.map(|it| it.vni), "stage": endpoint.map(EndpointSession::stage), "sides": endpoint.map(|it| &it.sides),
        })
        .serialize(serializer)
    }
}

fn any_seconds<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_secs()).serialize(serializer)
}

/// Whole seconds, as Go's `time.Duration` prints them.
fn go_duration<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    let seconds = time.as_secs();
    serializer.serialize_str(&match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, s) => format!("{s}s"),
        (0, m, s) => format!("{m}m{s}s"),
        (h, m, s) => format!("{h}h{m}m{s}s"),
    })
}
