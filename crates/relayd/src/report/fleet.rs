//! What a relay tells the others of itself, through their database.

use relayd_wire::status::FleetServer;

use super::snapshot::Snapshot;
use crate::DerpMap;

/// Its rate is for the caller to work out.
pub(crate) fn server_report(snapshot: &Snapshot) -> FleetServer {
    let Snapshot { stats, sessions, .. } = snapshot;
    let traffic = [
        stats.derp_sent,
        stats.peer_relay_forwarded,
        stats.wireguard_forwarded,
        stats.wireguard_hub_forwarded,
    ];
    let down = sessions.mesh.iter().filter(|link| link.problem.is_some());
    FleetServer {
        name: snapshot.map.as_ref().map_or_else(|| snapshot.facts.server_key.to_string(), DerpMap::node_name),
        version: env!("CARGO_PKG_VERSION").into(),
        health: snapshot.unready.unwrap_or("ready").into(),
        clients: stats.derp_clients,
        endpoints: stats.peer_relay_endpoints,
        bytes: traffic.iter().map(|traffic| traffic.bytes).sum(),
        mesh_links_up: sessions.mesh.iter().filter(|link| link.state == "up").count(),
        mesh_links_down: down
            .map(|link| link.address.map_or(link.peer.clone(), |address| address.to_string()))
            .collect(),
        problems: snapshot.problems.iter().map(|problem| problem.kind.clone()).collect(),
        ..FleetServer::default()
    }
}
