//! The JSON that the admin listener gives to the status page, `relayd status` and `relayd doctor`.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::finding::Finding;
use crate::key::NodeKey;
use crate::machine::Machine;

/// The two refusals that mean a fault in the relay, and not that the client is denied.
pub const CHECK_FAILED: &str = "the relay's admission check failed";
pub const VERIFIER_DOWN: &str =
    "this relay cannot check this node now, because its verifier is down or busy. Try again later.";

/// The answer to `POST /v1/guests`.
#[derive(Deserialize, Serialize)]
pub struct Guests {
    pub private_keys: [String; 2],
    pub lifetime_seconds: u64,
}

/// The answer to `GET /v1/status`.
#[derive(Debug, Deserialize, Serialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: u64,
    pub server_key: NodeKey,
    /// Where the DERP map entry sends clients.
    pub derp_url: Option<String>,
    pub pin: Option<String>,
    /// `None` without TLS.
    pub certificate_days_left: Option<f64>,
    pub listeners: Listeners,
    /// Whether DERP expects the PROXY protocol of its proxies.
    pub proxy_protocol: bool,
    /// Who may use DERP, in a sentence.
    pub admission: String,
    pub verifiers_down: Vec<String>,
    /// The oldest first.
    pub history: Vec<Sample>,
    pub client_count: usize,
    pub endpoint_count: usize,
    /// The busiest first, as are the next two.
    pub clients: Vec<Client>,
    pub endpoints: Vec<Endpoint>,
    pub top_talkers: Vec<Talker>,
    pub usage: Usage,
    pub tenants: Vec<Tenant>,
    pub mesh: Vec<MeshLink>,
    pub tailnets: Vec<Tailnet>,
    /// Since the start, the commonest first.
    pub drops: Vec<Drops>,
    #[serde(serialize_with = "with_summaries")]
    pub host: Vec<Finding>,
    /// Failures first.
    pub problems: Vec<Finding>,
    /// Where clients are told to look for the peer relay.
    pub advertised: Vec<SocketAddr>,
    pub forwarded_ports: Vec<Forward>,
    pub flow_count: usize,
    /// Hub sessions and forwarded clients. The busiest first, as are the next two.
    pub flows: Vec<FlowRate>,
    pub pairs: Vec<Pair>,
    /// Those with advice first, and then the lossiest.
    pub links: Vec<Link>,
    /// In this month.
    pub machines: Vec<UsageRow>,
    pub blocks: Vec<Block>,
    /// With a shared database that answers.
    pub fleet: Option<Fleet>,
    /// During a rotation of the certificate, the clients that still dial by the old entry.
    pub on_old_entry: Option<Vec<String>>,
}

/// The findings about the host also have their texts as `name`, `summary` and `problem`.
fn with_summaries<S: serde::Serializer>(findings: &[Finding], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Summarized<'a> {
        #[serde(flatten)]
        finding: &'a Finding,
        name: &'a str,
        summary: &'a str,
        problem: Option<String>,
    }
    serializer.collect_seq(findings.iter().map(|finding| Summarized {
        finding,
        name: &finding.check,
        summary: &finding.seen,
        problem: finding.advice(),
    }))
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Forward {
    pub listen: SocketAddr,
    pub target: String,
    pub clients: usize,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct FlowRate {
    /// `wireguard_hub` or `wireguard_forward`.
    pub path: String,
    /// Each side's name, or else its key or its address.
    pub names: [String; 2],
    pub addresses: [SocketAddr; 2],
    pub tenant: Option<String>,
    pub idle_seconds: u64,
    pub bytes: u64,
    pub bytes_per_second: f64,
}

/// One machine's link to the relay, and the way that its traffic takes over it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Link {
    /// The machine's key.
    pub key: NodeKey,
    /// Its name, if one is known.
    pub machine: Option<Machine>,
    /// Between it and the relay, in milliseconds.
    pub round_trip_ms: Option<f64>,
    /// Of the packets that were lately sent to it, if enough were to tell.
    pub loss_percent: Option<f64>,
    /// How it receives: `derp`, `udp`, `bridged` or `half_bridged`.
    pub way: String,
    /// The reason for that, in words.
    pub why: String,
    /// What would help, where the relay cannot.
    pub advice: Option<String>,
}

/// Two machines that are talking, and the path that carries most of it now.
#[derive(Debug, Deserialize, Serialize)]
pub struct Pair {
    /// Each side's name, or else its key or its address.
    pub names: [String; 2],
    pub path: String,
    pub bytes_per_second: f64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Block {
    pub who: String,
    /// `None` if the options say so.
    pub seconds_left: Option<u64>,
}

/// The body of `POST /v1/kick`.
#[derive(Deserialize, Serialize)]
pub struct Kick {
    pub who: String,
    pub seconds: u64,
}

/// Its answer.
#[derive(Deserialize, Serialize)]
pub struct Kicked {
    /// The name, or else the key, of each machine that was here.
    pub machines: Vec<String>,
    /// The shared database did not answer, so the other relays' machines are missing.
    pub fleet_unknown: bool,
}

/// The body of `POST /v1/drain`. Without a time, the relay serves again.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    #[serde(deserialize_with = "Option::deserialize")]
    pub seconds: Option<u64>,
}

/// Its answer, and that of `GET`: what is still here.
#[derive(Deserialize, Serialize)]
pub struct Drained {
    pub draining: bool,
    pub clients: usize,
    pub endpoints: usize,
}

/// What the shared database says of the relays that use it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Fleet {
    pub servers: Vec<FleetServer>,
    /// The newest, of those that were asked for.
    pub connections: Vec<FleetConnection>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct FleetServer {
    /// As in the DERP map.
    pub name: String,
    pub version: String,
    /// `ready`, why it is not, `stopped`, or `silent` if it has not been heard of lately.
    pub health: String,
    pub heard_seconds_ago: u64,
    pub clients: u64,
    pub endpoints: u64,
    pub bytes_per_second: f64,
    /// All that it has carried since its start.
    pub bytes: u64,
    pub mesh_links_up: usize,
    /// The addresses of the rest.
    pub mesh_links_down: Vec<String>,
    /// Their kinds.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct FleetConnection {
    pub key: NodeKey,
    pub name: String,
    pub tenant: Option<String>,
    pub server: String,
}

/// In the state directory: the admin token that the relay makes if none is set.
pub const ADMIN_TOKEN_FILE: &str = "admin.token";

/// The answer to `GET /v1/usage`.
#[derive(Debug, Deserialize, Serialize)]
pub struct UsageReport {
    /// As `2027-01`.
    pub month: String,
    /// Every month that is kept, the oldest first.
    pub months: Vec<String>,
    /// The heaviest first.
    pub machines: Vec<UsageRow>,
    /// Whether it is that of all relays which share a database.
    #[serde(default)]
    pub is_fleets: bool,
}

/// What one machine sent in one month.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct UsageRow {
    pub tenant: Option<String>,
    #[serde(flatten)]
    pub machine: Machine,
    /// The latest that it used.
    pub key: Option<NodeKey>,
    /// By protocol.
    pub bytes: std::collections::BTreeMap<String, u64>,
}

impl UsageRow {
    pub fn total(&self) -> u64 {
        self.bytes.values().fold(0, |sum, &bytes| sum.saturating_add(bytes))
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Listeners {
    pub derp: Option<SocketAddr>,
    pub stun: Option<SocketAddr>,
    pub peer_relay: Option<SocketAddr>,
    pub wireguard_hub: Option<SocketAddr>,
}

/// Rates over the seconds that ended `age_seconds` ago.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Sample {
    pub age_seconds: u64,
    pub derp_bytes_per_second: f64,
    pub peer_relay_bytes_per_second: f64,
    pub wireguard_bytes_per_second: f64,
    pub drops_per_second: f64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Client {
    pub key: NodeKey,
    pub machine: Option<Machine>,
    pub address: SocketAddr,
    pub tenant: Option<String>,
    /// `derp`, `peer_relay` if it also has an endpoint that is relaying now, or `mesh` for another server.
    pub path: String,
    pub age_seconds: u64,
    /// What it sent over DERP.
    pub bytes: u64,
    pub bytes_per_second: f64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Endpoint {
    pub vni: u32,
    pub stage: String,
    pub tenant: Option<String>,
    pub addresses: [Option<SocketAddr>; 2],
    pub machines: [Option<Machine>; 2],
    pub age_seconds: u64,
    pub bytes: u64,
    pub bytes_per_second: f64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Talker {
    /// A key, or an endpoint.
    pub name: String,
    /// What to kick it by. An endpoint's is its busier side's.
    pub key: Option<String>,
    pub machine: Option<Machine>,
    pub address: Option<SocketAddr>,
    pub tenant: Option<String>,
    /// `derp`, `mesh`, `peer_relay`, `wireguard_hub` or `wireguard_forward`.
    pub path: String,
    pub bytes_per_second: f64,
}

/// In this month.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    pub bytes: u64,
    pub quota: Option<u64>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Tenant {
    pub name: String,
    pub clients: usize,
    pub usage: Usage,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct MeshLink {
    pub peer: String,
    pub address: Option<SocketAddr>,
    pub state: String,
    pub problem: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Tailnet {
    pub name: String,
    pub state: String,
    pub peers: usize,
    pub home_region: Option<u32>,
    pub login_url: Option<String>,
    pub problem: Option<String>,
    /// The fix, if no grant lets any node use the peer relay.
    pub missing_grant: Option<String>,
    /// The parts of `problem` that the netmap shows, except for that.
    pub warnings: Vec<String>,
    /// The region in which its DERP map has this relay, if that entry is right.
    pub listed_in: Option<u32>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Drops {
    pub service: String,
    pub reason: String,
    pub packets: u64,
    pub meaning: String,
    pub advice: String,
}
