//! The JSON of the admin API, apart from the library's types so that each can grow alone.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    ClientSession, DiscoKey, Endpoint, EndpointRecord, EndpointSession, EndpointSide, FlowSession, Machine,
    NodeKey, Sessions, TailnetSession, Traffic,
};

pub(super) fn requested_pair(body: &[u8]) -> Result<[DiscoKey; 2], String> {
    #[derive(Deserialize)]
    struct Request {
        #[serde(rename = "ClientDisco")]
        pair: [DiscoKey; 2],
    }
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(body)
        .map(|Request { pair }| pair)
        .map_err(|cause| format!(r#"{cause}; send {{"ClientDisco":["discokey:<hex>","discokey:<hex>"]}}"#))
}

/// Go's `endpoint.ServerEndpoint`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ServerEndpoint<'a> {
    server_disco: DiscoKey,
    client_disco: [DiscoKey; 2],
    #[serde(rename = "LamportID")]
    lamport_id: u64,
    addr_ports: &'a [SocketAddr],
    #[serde(rename = "VNI")]
    vni: u32,
    bind_lifetime: String,
    steady_state_lifetime: String,
}

impl<'a> From<&'a Endpoint> for ServerEndpoint<'a> {
    fn from(endpoint: &'a Endpoint) -> Self {
        Self {
            server_disco: endpoint.server_disco,
            client_disco: endpoint.client_disco,
            lamport_id: endpoint.lamport_id,
            addr_ports: &endpoint.addresses,
            vni: endpoint.vni,
            bind_lifetime: go_duration(endpoint.bind_lifetime),
            steady_state_lifetime: go_duration(endpoint.steady_state_lifetime),
        }
    }
}

/// Whole seconds, as Go's `time.Duration` prints them.
fn go_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, s) => format!("{s}s"),
        (0, m, s) => format!("{m}m{s}s"),
        (h, m, s) => format!("{h}h{m}m{s}s"),
    }
}

#[derive(Serialize)]
pub(super) struct SessionList<'a> {
    clients: Vec<Client<'a>>,
    endpoints: Vec<Pair<'a>>,
    endpoint_history: Vec<Record<'a>>,
    tailnets: Vec<Tailnet<'a>>,
    mesh: Vec<MeshLink<'a>>,
    forwarded_ports: Vec<Port<'a>>,
    hub_members: Vec<Member<'a>>,
    flows: Vec<Flow<'a>>,
}

#[derive(Serialize)]
struct Flow<'a> {
    service: &'static str,
    tenant: Option<&'a str>,
    names: &'a [String; 2],
    addresses: [SocketAddr; 2],
    received: [Volume; 2],
    idle_seconds: u64,
}

#[derive(Serialize)]
struct Port<'a> {
    listen: SocketAddr,
    target: &'a str,
    address: Option<SocketAddr>,
    clients: usize,
}

#[derive(Serialize)]
struct Member<'a> {
    public_key: &'a str,
    machine: Option<Machine>,
    group: &'a str,
    address: Option<SocketAddr>,
    received: Volume,
}

#[derive(Serialize)]
struct MeshLink<'a> {
    peer: &'a str,
    address: Option<SocketAddr>,
    state: &'static str,
    key: Option<NodeKey>,
    problem: Option<&'a str>,
    sent: Volume,
}

#[derive(Serialize)]
struct Record<'a> {
    age_seconds: u64,
    outcome: &'static str,
    reason: &'static str,
    tenant: Option<&'a str>,
    requester: Option<NodeKey>,
    machine: Option<Machine>,
    vni: Option<u32>,
    stage: Option<&'static str>,
    sides: Option<[Side; 2]>,
}

#[derive(Serialize)]
struct Tailnet<'a> {
    name: &'a str,
    state: &'static str,
    node_key: NodeKey,
    home_region: Option<u32>,
    peers: usize,
    login_url: Option<&'a str>,
    problem: Option<&'a str>,
}

#[derive(Serialize)]
struct Client<'a> {
    key: NodeKey,
    machine: Option<Machine>,
    address: SocketAddr,
    tenant: Option<&'a str>,
    admission: Option<&'static str>,
    shard: usize,
    tls: &'static str,
    age_seconds: u64,
    home: bool,
    active: bool,
    received: Volume,
    sent: Volume,
}

#[derive(Serialize)]
struct Pair<'a> {
    vni: u32,
    stage: &'static str,
    requester: Option<NodeKey>,
    tenant: Option<&'a str>,
    age_seconds: u64,
    sides: [Side; 2],
}

#[derive(Serialize)]
struct Side {
    disco_key: DiscoKey,
    machine: Option<Machine>,
    address: Option<SocketAddr>,
    idle_seconds: Option<u64>,
    received: Volume,
}

#[derive(Serialize)]
struct Volume {
    packets: u64,
    bytes: u64,
}

impl<'a> From<&'a Sessions> for SessionList<'a> {
    fn from(sessions: &'a Sessions) -> Self {
        Self {
            clients: sessions.clients.iter().map(client).collect(),
            endpoints: sessions.endpoints.iter().map(pair).collect(),
            endpoint_history: sessions.endpoint_history.iter().map(record).collect(),
            tailnets: sessions.tailnets.iter().map(tailnet).collect(),
            mesh: sessions.mesh.iter().map(link).collect(),
            forwarded_ports: sessions.forwarded_ports.iter().map(port).collect(),
            hub_members: sessions.hub_members.iter().map(member).collect(),
            flows: sessions.flows.iter().map(flow).collect(),
        }
    }
}

fn client(session: &ClientSession) -> Client<'_> {
    Client {
        key: session.key,
        machine: session.machine.clone(),
        address: session.address,
        tenant: session.tenant.as_deref(),
        admission: session.admission,
        shard: session.shard,
        tls: session.tls,
        age_seconds: session.age.as_secs(),
        home: session.home,
        active: session.active,
        received: volume(session.received),
        sent: volume(session.sent),
    }
}

fn pair(session: &EndpointSession) -> Pair<'_> {
    Pair {
        vni: session.vni,
        stage: session.stage(),
        requester: session.requester,
        tenant: session.tenant.as_deref(),
        age_seconds: session.age.as_secs(),
        sides: session.sides.each_ref().map(side),
    }
}

fn record(record: &EndpointRecord) -> Record<'_> {
    let endpoint = record.endpoint.as_ref();
    Record {
        age_seconds: record.age.as_secs(),
        outcome: if endpoint.is_some() { "ended" } else { "denied" },
        reason: record.reason,
        tenant: record.tenant.as_deref(),
        requester: record.requester,
        machine: record.machine.clone(),
        vni: endpoint.map(|endpoint| endpoint.vni),
        stage: endpoint.map(EndpointSession::stage),
        sides: endpoint.map(|endpoint| endpoint.sides.each_ref().map(side)),
    }
}

fn tailnet(session: &TailnetSession) -> Tailnet<'_> {
    Tailnet {
        name: &session.name,
        state: session.state,
        node_key: session.node_key,
        home_region: session.home_region,
        peers: session.peers,
        login_url: session.login_url.as_deref(),
        problem: session.problem.as_deref(),
    }
}

fn link(link: &crate::MeshLink) -> MeshLink<'_> {
    let (problem, sent) = (link.problem.as_deref(), volume(link.sent));
    MeshLink { peer: &link.peer, address: link.address, state: link.state, key: link.key, problem, sent }
}

fn port(port: &crate::ForwardedPort) -> Port<'_> {
    Port { listen: port.listen, target: &port.target, address: port.address, clients: port.clients }
}

fn member(member: &crate::HubMember) -> Member<'_> {
    let (address, received) = (member.address, volume(member.received));
    Member {
        public_key: &member.public_key,
        machine: member.machine.clone(),
        group: &member.group,
        address,
        received,
    }
}

fn flow(flow: &FlowSession) -> Flow<'_> {
    Flow {
        service: flow.service,
        tenant: flow.tenant.as_deref(),
        names: &flow.names,
        addresses: flow.addresses,
        received: flow.received.map(volume),
        idle_seconds: flow.idle.as_secs(),
    }
}

fn side(side: &EndpointSide) -> Side {
    Side {
        disco_key: side.disco_key,
        machine: side.machine.clone(),
        address: side.address,
        idle_seconds: side.idle.map(|idle| idle.as_secs()),
        received: volume(side.received),
    }
}

fn volume(traffic: Traffic) -> Volume {
    Volume { packets: traffic.packets, bytes: traffic.bytes }
}
