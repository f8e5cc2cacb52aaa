//! What `status` shows.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use relayd_client::{Client, NodeKey, Path};
use relayd_command::table::{or_dash, short_key, table};
use serde::{Deserialize, Serialize};

use crate::peers;
use crate::ports::Ports;

#[derive(Deserialize, Serialize)]
pub struct Status {
    key: NodeKey,
    relays: Vec<Relay>,
    peers: Vec<Peer>,
    /// Forwarded TCP connections that are open.
    forwards: usize,
    pub drops: BTreeMap<String, u64>,
}

#[derive(Deserialize, Serialize)]
struct Relay {
    url: String,
    connected: bool,
    problem: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Peer {
    name: Option<String>,
    key: NodeKey,
    local: Option<SocketAddr>,
    /// `udp`, `steered`, `tls` or `none`.
    path: String,
    relay: Option<String>,
    round_trip_ms: Option<f64>,
    /// Datagrams.
    sent: u64,
    received: u64,
    dropped: u64,
}

impl Status {
    pub fn of(key: NodeKey, client: &Client, peers: &[peers::Peer], ports: &Ports, forwards: usize) -> Self {
        let relays = client.relays();
        let peer = |peer: &peers::Peer| {
            let (status, port) = (client.peer_status(peer.key).ok()?, ports.of(&peer.key));
            let [sent, received, dropped] =
                port.map_or([0; 3], |port| [&port.sent, &port.received, &port.dropped].map(|it| it.get()));
            let path = match status.path {
                Path::Udp if status.is_steered => "steered",
                Path::Udp => "udp",
                Path::Derp => "tls",
                _ => "none",
            };
            Some(Peer {
                name: peer.name.clone(),
                key: peer.key,
                local: port.map(|port| port.address),
                path: path.into(),
                relay: status.relay.and_then(|place| relays.get(place)).map(|relay| relay.url.clone()),
                round_trip_ms: status.round_trip.map(|time| time.as_secs_f64() * 1000.0),
                sent,
                received,
                dropped: dropped + status.dropped,
            })
        };
        Self {
            key,
            peers: peers.iter().filter_map(peer).collect(),
            relays: relays
                .into_iter()
                .map(|it| Relay { url: it.url, connected: it.is_connected, problem: it.problem })
                .collect(),
            forwards,
            drops: ports
                .drops()
                .chain(client.drops())
                .map(|(reason, count)| (reason.into(), count))
                .collect(),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "This host is {}, with {} TCP connections.\n", self.key, self.forwards)?;
        let relays = self.relays.iter().map(|relay| {
            let state =
                if relay.connected { "connected" } else { relay.problem.as_deref().unwrap_or("connecting") };
            [relay.url.clone(), state.into()]
        });
        let peers = self.peers.iter().map(|peer| {
            [
                peer.name.clone().unwrap_or_else(|| short_key(&peer.key.to_string())),
                or_dash(peer.local),
                peer.path.clone(),
                or_dash(peer.relay.as_ref()),
                or_dash(peer.round_trip_ms.map(|time| format!("{time:.1} ms"))),
                peer.sent.to_string(),
                peer.received.to_string(),
                peer.dropped.to_string(),
            ]
        });
        let heads = ["PEER", "LOCAL", "PATH", "LAST HEARD AT", "ROUND TRIP", "SENT", "RECEIVED", "DROPPED"];
        let drops = self
            .drops
            .iter()
            .filter(|&(_, &count)| count > 0)
            .map(|(reason, count)| [reason.clone(), count.to_string()]);
        write!(
            f,
            "{}{}{}",
            table("Relays", None, relays),
            table("Peers", Some(heads), peers),
            table("Drops", None, drops)
        )
    }
}
