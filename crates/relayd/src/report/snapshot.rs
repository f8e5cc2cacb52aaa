//! Everything that any report shows, as plain data. A rendering reads nothing else.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use relayd_common::Moment;
use relayd_runtime::Driver;
use relayd_sessions::ledger::Quota;
use relayd_sessions::metering::ByteRate;
use relayd_wire::finding::Finding;
use relayd_wire::status::Block;

use crate::base::ledger::Trouble;
use crate::control::mesh::Health;
use crate::dataplane::derp::DerpCounts;
use crate::edge::site::Arrivals;
use crate::{Addresses, DerpMap, NodeKey, Sessions, Stats};

/// What is fixed at the start.
pub(crate) struct Facts {
    pub started: SystemTime,
    pub driver: Driver,
    pub shards: usize,
    pub addresses: Addresses,
    pub server_key: NodeKey,
    /// What the host granted.
    pub conditions: Vec<Finding>,
}

pub(crate) struct Snapshot {
    pub at: Moment,
    pub facts: Arc<Facts>,
    pub stats: Stats,
    /// Without clients, endpoints and their history, unless the detail was asked for.
    pub sessions: Sessions,
    /// All zero, unless the detail was asked for.
    pub keys: KeyCounts,
    pub derp: DerpCounts,
    pub arrivals: Arc<Arrivals>,
    pub gone_notices: u64,
    /// During a rotation, the clients that were not seen to have the new entry.
    pub on_old_entry: Option<Vec<String>>,
    /// The services at which clients' addresses were looked at.
    pub seen_at: BTreeSet<&'static str>,
    /// Over IPv4 and IPv6.
    pub stun_replies: [u64; 2],
    pub bootstrap_dns: Vec<(&'static str, u64)>,
    pub admission: String,
    pub verifiers_down: Vec<String>,
    /// The kind of source, the outcome, and how often it came.
    pub admission_checks: Vec<(&'static str, &'static str, u64)>,
    pub admin_refusals: Vec<(&'static str, u64)>,
    pub key_rate: Option<ByteRate>,
    /// Those that are used up, or nearly.
    pub quotas: Vec<Quota>,
    /// Those of users, tags and machines: the rule's place, what is used, and the quota.
    pub limit_quotas: Vec<(usize, u64, u64)>,
    pub mesh: Health,
    pub unready: Option<&'static str>,
    pub is_draining: bool,
    /// If there is a shared one: what is wrong with it.
    pub database: Option<Option<String>>,
    pub store: Trouble,
    /// Those that a netmap has dropped, and those that none ever listed.
    pub unlisted_keys: [Vec<String>; 2],
    pub turned_away: u64,
    pub rate_pauses: u64,
    pub usage_save_failures: u64,
    /// The relay's own entry.
    pub map: Option<DerpMap>,
    pub derp_url: Option<String>,
    /// Of the certificate that is served at that URL.
    pub pin: Option<String>,
    pub memory: Vec<MemoryPart>,
    pub room: Finding,
    pub kernel: Finding,
    pub offloads: String,
    pub proxy_protocol: bool,
    pub needs_restart: Vec<&'static str>,
    /// As of the monitor's last look.
    pub problems: Vec<Finding>,
    pub advertised: Vec<SocketAddr>,
    pub blocks: Vec<Block>,
    /// Empty if only the counts were asked for.
    pub process: Process,
}

#[derive(Default)]
pub(crate) struct KeyCounts {
    pub local: usize,
    /// Connected only to another server of the region.
    pub remote: usize,
    /// Connected more than once, and the connections of those.
    pub duplicated: usize,
    pub duplicates: usize,
    /// Connections of clients that could not reach the first node of the region.
    pub not_ideal: usize,
}

pub(crate) struct MemoryPart {
    pub name: &'static str,
    pub budget: usize,
    pub charged: usize,
}

#[derive(Default)]
pub(crate) struct Process {
    pub open_files: Option<f64>,
    pub file_limit: Option<f64>,
    pub resident_bytes: Option<f64>,
    pub virtual_bytes: Option<f64>,
    pub cpu_seconds: Option<f64>,
}
