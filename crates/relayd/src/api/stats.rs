//! What the relay says of itself: counts, usage, problems, addresses, and the outcome of a reload.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::text::printable;
use relayd_common::{Reason, Tally, Volume};
use serde::Serialize;

use crate::{Machine, NodeKey};

/// Counts since the relay started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// DERP connections that are logged in now.
    pub derp_clients: u64,
    /// Of those, the ones whose client calls this relay its home.
    pub derp_home_clients: u64,
    /// DERP logins that succeeded.
    pub derp_logins: u64,
    /// Times that a DERP connection moved to another shard.
    pub derp_moves: u64,
    /// Times that a busy connection waited to let its packets gather.
    pub derp_batch_pauses: u64,
    /// Packets that DERP clients sent.
    pub derp_received: Traffic,
    /// Packets written to DERP clients.
    pub derp_sent: Traffic,
    /// Of the packets received, those that another server of the region forwarded.
    pub mesh_packets_received: u64,
    /// Packets routed to another server of the region.
    pub mesh_packets_sent: u64,
    /// Peer-relay endpoints that exist now.
    pub peer_relay_endpoints: u64,
    /// Datagrams that the peer relay passed on.
    pub peer_relay_forwarded: Traffic,
    /// Of those, the ones that it passed on over DERP. They count in `derp_sent` too.
    pub bridged: Traffic,
    /// Directions of endpoints that are bridged now, apart from the half bridge.
    pub bridged_directions: u64,
    /// Times that a direction went onto the bridge, or off it.
    pub bridge_switches: u64,
    /// Clients that have a session on a forwarded port now.
    pub wireguard_forward_clients: u64,
    /// Datagrams that forwarded ports passed on, in both directions.
    pub wireguard_forwarded: Traffic,
    /// WireGuard sessions that the hub has linked and that have not expired.
    pub wireguard_hub_sessions: u64,
    /// Datagrams that the hub passed on.
    pub wireguard_hub_forwarded: Traffic,
    /// Of the datagrams that those three passed on, the ones that the kernel did.
    pub kernel_forwarded: Traffic,
    /// Flows that the kernel forwards now, in one direction or both.
    pub kernel_flows: u64,
    /// STUN requests answered.
    pub stun_replies: u64,
    /// Days until the certificate expires: negative once it has, 0 until ACME gives the first, and none
    /// without TLS.
    pub certificate_days_left: Option<f64>,
    /// The relay's bytes in this month. With a state directory they include those from before a restart.
    pub usage: MonthlyUsage,
    /// The same for each tenant.
    pub tenant_usage: BTreeMap<String, MonthlyUsage>,
    /// Dropped packets, with an entry for every service and reason.
    pub drops: Vec<DropCount>,
    /// Closed connections of the DERP listener, with an entry for every reason.
    pub closes: BTreeMap<&'static str, u64>,
}

impl Stats {
    /// Packets that `service` dropped for `reason`.
    pub fn dropped(&self, service: &str, reason: &str) -> u64 {
        self.drops
            .iter()
            .find(|row| row.service == service && row.reason == reason)
            .map_or(0, |row| row.packets)
    }

    /// Connections that were closed for `reason`.
    pub fn closed(&self, reason: &str) -> u64 {
        self.closes.get(reason).copied().unwrap_or(0)
    }

    /// Adds one shard's drops to the rows of `service`.
    pub(crate) fn add_drops<R: Reason>(&mut self, service: &'static str, tally: &Tally<R>) {
        for &reason in R::ALL {
            self.add_drop(service, reason.label(), tally.get(reason));
        }
    }

    pub(crate) fn add_drop(&mut self, service: &'static str, reason: &'static str, packets: u64) {
        match self.drops.iter_mut().find(|row| row.service == service && row.reason == reason) {
            Some(row) => row.packets += packets,
            None => self.drops.push(DropCount { service, reason, packets }),
        }
    }
}

/// Packets and their payload bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Packets.
    pub packets: u64,
    /// Payload bytes.
    pub bytes: u64,
}

impl Traffic {
    pub(crate) fn of(volume: &Volume) -> Self {
        Self { packets: volume.packets.get(), bytes: volume.bytes.get() }
    }

    pub(crate) fn add(&mut self, volume: &Volume) {
        self.packets += volume.packets.get();
        self.bytes += volume.bytes.get();
    }
}

/// How many packets one service dropped for one reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DropCount {
    /// Which part of the relay, such as `derp`, `peer_relay` or `stun`.
    pub service: &'static str,
    /// The same label as in the metrics.
    pub reason: &'static str,
    /// Packets dropped.
    pub packets: u64,
}

/// What the relay or one tenant has carried in this calendar month of UTC.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MonthlyUsage {
    /// Bytes charged.
    pub bytes: u64,
    /// Its quota in bytes, if it has one.
    pub quota: Option<u64>,
}

/// What one machine has sent through the relay in a calendar month of UTC.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MachineUsage {
    /// Its tenant.
    pub tenant: Option<String>,
    /// A machine that has no name goes by its key.
    pub machine: Machine,
    /// The latest key that it used.
    pub key: Option<NodeKey>,
    /// Bytes by protocol: `derp`, `mesh`, `peer_relay`, `wireguard_hub`, `wireguard_forward` or `unknown`.
    pub bytes: BTreeMap<String, u64>,
}

/// Something that is wrong with a relay now. It goes away by itself once its cause does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// The same label as in the metrics.
    pub kind: &'static str,
    /// Whether a service is broken, and not only at risk or broken for some.
    pub is_failure: bool,
    /// The evidence. It may quote untrusted text, which `Display` escapes.
    pub seen: String,
    /// The likely cause.
    pub cause: String,
    /// What to do.
    pub fix: String,
    /// How long it has lasted.
    pub age: Duration,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&format!("{}. {} {}", self.seen, self.cause, self.fix)))
    }
}

/// What a reload did. Settings go by the names of their [`Builder`](crate::Builder) methods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reloaded {
    /// Those that have a new value now. Files are read again whether or not their setting is listed.
    pub changed: Vec<&'static str>,
    /// Those that keep their value until a restart.
    pub needs_restart: Vec<&'static str>,
}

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
