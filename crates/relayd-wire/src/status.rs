//! The JSON that the admin listener gives to the status page, `relayd status` and `relayd doctor`.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::key::NodeKey;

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
    pub host: Vec<Condition>,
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
    pub address: SocketAddr,
    pub tenant: Option<String>,
    /// `derp`, `peer_relay` if it also has an endpoint that is relaying, or `mesh` for another server.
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
    pub age_seconds: u64,
    pub bytes: u64,
    pub bytes_per_second: f64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Talker {
    /// A key, or an endpoint.
    pub name: String,
    pub address: Option<SocketAddr>,
    pub tenant: Option<String>,
    /// `derp`, `mesh`, `peer_relay` or `wireguard_hub`.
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
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Drops {
    pub service: String,
    pub reason: String,
    pub packets: u64,
}

/// One check of the host, made by the relay's own process.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Condition {
    pub name: String,
    pub summary: String,
    /// What it costs, and the fix.
    pub problem: Option<String>,
}

impl Condition {
    pub fn new(name: &str, summary: impl Into<String>, problem: Option<String>) -> Self {
        Self { name: name.to_owned(), summary: summary.into(), problem }
    }
}
