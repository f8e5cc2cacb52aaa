//! Which servers to link to: those of the options, and those that the DERP map has in this relay's region.

use relayd_common::limits::mesh::PEERS;
use relayd_dial::{ServerUrl, Trust};

use crate::config::MeshPeer;
use crate::control::directory::{MapServer, TailnetView};

/// The DERP servers of this relay's region, itself included. `None` while it is looking for its home.
///
/// Each is shown the mesh key. So among several tailnets only the operator's own, `default`, is believed.
pub(super) fn region(views: &[TailnetView]) -> Option<Vec<MapServer>> {
    let Some(view) = views.iter().find(|view| views.len() == 1 || &*view.name == "default") else {
        return Some(Vec::new());
    };
    let Some(own) = view.own_region else { return view.has_home.then(Vec::new) };
    let mut servers = Vec::from_iter(
        view.servers.iter().filter(|server| server.region == own && server.derp_port.is_some()).cloned(),
    );
    // During a rotation one server has two nodes, side by side.
    servers.dedup_by(|a, b| !a.ips.is_empty() && (&a.ips, a.derp_port) == (&b.ips, b.derp_port));
    servers.truncate(PEERS);
    Some(servers)
}

pub(super) fn of_server(server: &MapServer) -> Option<MeshPeer> {
    let url = ServerUrl::of_node(&server.host, &server.ips, server.derp_port?)?;
    let dial_host = server.ips.first().map_or(url.host.clone(), ToString::to_string);
    let (trust, url) = match server.cert_name.as_deref().map(|name| (name, name.parse())) {
        Some((_, Ok(pin))) => (Trust::Pin(pin), url),
        Some((name, Err(_))) => (Trust::Roots { ca_file: None }, ServerUrl::of_node(name, &[], url.port)?),
        None => (Trust::Roots { ca_file: None }, url),
    };
    Some(MeshPeer { url, dial_host, trust })
}

/// A pin in the map is newer than one in the options.
pub(super) fn merge(configured: &[MeshPeer], region: &[MapServer]) -> Vec<MeshPeer> {
    let (pinned, unpinned): (Vec<_>, Vec<_>) =
        region.iter().filter_map(of_server).partition(|peer| matches!(peer.trust, Trust::Pin(_)));
    let mut peers = Vec::<MeshPeer>::new();
    for peer in pinned.iter().chain(configured).chain(&unpinned) {
        if !peers.iter().any(|known| known.is_at(peer)) {
            peers.push(peer.clone());
        }
    }
    peers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_operators_own_tailnet_names_peers_and_its_pins_win() {
        let pin = |digit: &str| format!("sha256-raw:{}", digit.repeat(64));
        let server = |region, host: &str| MapServer {
            region,
            host: host.into(),
            cert_name: Some(pin("b")),
            derp_port: Some(443),
            ..MapServer::default()
        };
        let view = |name: &str| TailnetView {
            name: name.into(),
            own_region: Some(900),
            servers: vec![server(900, "a.test"), server(900, "not a name"), server(1, "far.test")],
            ..TailnetView::default()
        };
        assert!(
            region(&[view("customer"), view("other")]).unwrap().is_empty()
                && !region(&[view("customer")]).unwrap().is_empty()
        );
        let region = region(&[view("customer"), view("default")]).unwrap();
        let peers = |texts: [String; 2]| texts.map(|text| text.parse::<MeshPeer>().unwrap());
        let configured = peers([format!("a.test#{}", pin("a")), "c.test".into()]);
        assert_eq!(merge(&configured, &region), peers([format!("a.test#{}", pin("b")), "c.test".into()]));
    }
}
