//! The peers that `--peer` and the config name.

use std::net::SocketAddr;

use relayd_client::NodeKey;
use relayd_command::address::Listen;
use relayd_common::limits::tunnel::PEERS;
use relayd_wire::members::is_name;
use serde::Deserialize;

#[derive(Clone)]
pub struct Peer {
    pub key: NodeKey,
    pub name: Option<String>,
    /// The UDP address that stands for it.
    pub local: Option<SocketAddr>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    key: String,
    name: Option<String>,
    local: Option<String>,
}

/// An error names a value by its place, since its text may be a secret.
pub fn parse(
    tables: &[Table],
    flags: &[String],
    own: NodeKey,
    to: Option<SocketAddr>,
) -> Result<Vec<Peer>, String> {
    if tables.len() + flags.len() > PEERS {
        return Err(format!(
            "there are {} peers; give one tunnel at most {PEERS}",
            tables.len() + flags.len()
        ));
    }
    if to.is_some_and(|to| to.port() == 0 || to.ip().is_unspecified()) {
        return Err("--to needs an address and a port to send to, such as 127.0.0.1:51820".to_owned());
    }
    let tables = tables.iter().zip(1..).map(|(table, place)| ("[[peer]]", place, of_table(table)));
    let flags = flags.iter().zip(1..).map(|(flag, place)| ("--peer", place, of_flag(flag)));
    let mut peers = Vec::new();
    for (source, place, peer) in tables.chain(flags) {
        let peer = peer.and_then(|peer| check(&peer, &peers, own, to).map(|()| peer));
        peers.push(peer.map_err(|problem| format!("{source} number {place}: {problem}"))?);
    }
    Ok(peers)
}

/// By its key or its name.
pub fn find(peers: &[Peer], who: &str) -> Result<NodeKey, String> {
    let name = who.trim().to_lowercase();
    match peers.iter().find(|peer| peer.name.as_ref() == Some(&name)) {
        Some(peer) => Ok(peer.key),
        None if is_name(&name) => {
            Err(format!("no peer is called {name}; give its key, or a name that `status` lists"))
        }
        None => parse_key(who),
    }
}

fn parse_key(text: &str) -> Result<NodeKey, String> {
    text.parse().map_err(|cause| {
        format!("{cause}. Use what `relayd keygen` printed on the peer, and not a private or a WireGuard key")
    })
}

fn of_flag(value: &str) -> Result<Peer, String> {
    let expected = "expected KEY=ADDR, such as nodekey:...=127.0.0.1:51821";
    // A WireGuard key, the likeliest mistake, itself ends in `=`.
    let (key, local) = value.rsplit_once('=').ok_or(expected)?;
    Ok(Peer { key: parse_key(key)?, name: None, local: Some(local.parse::<Listen>()?.0.ok_or(expected)?) })
}

fn of_table(Table { key, name, local }: &Table) -> Result<Peer, String> {
    let name = name.as_deref().map(str::to_lowercase);
    if name.as_deref().is_some_and(|name| !is_name(name)) {
        return Err("a name has up to 63 letters from a to z, digits and -".into());
    }
    let local = local.as_deref().map(str::parse::<Listen>).transpose()?.and_then(|listen| listen.0);
    Ok(Peer { key: parse_key(key)?, name, local })
}

pub fn check(peer: &Peer, earlier: &[Peer], own: NodeKey, to: Option<SocketAddr>) -> Result<(), String> {
    let key = peer.key;
    if key == own {
        return Err(format!("{key} is this host's own key; give the other host's"));
    }
    if earlier.iter().any(|other| other.key == key || (other.name.is_some() && other.name == peer.name)) {
        return Err(format!("{key} or its name is given twice; give each peer once"));
    }
    let Some(local) = peer.local else { return Ok(()) };
    let is_local = |address: SocketAddr| {
        address.port() == local.port()
            && (address.ip() == local.ip() || (local.ip().is_unspecified() && address.ip().is_loopback()))
    };
    Err(if local.port() != 0 && earlier.iter().filter_map(|other| other.local).any(is_local) {
        format!("{local} is given twice; give each peer a port of its own")
    } else if to.is_some_and(is_local) {
        format!("{local} is also --to, which must be the application's port and not the tunnel's")
    } else if to.is_some_and(|to| to.is_ipv4() != local.is_ipv4()) && !local.ip().is_unspecified() {
        format!("{local} cannot send to --to; use IPv4 for both, or IPv6")
    } else {
        return Ok(());
    })
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn peers() {
        let own = NodeKey::from_bytes([1; 32]);
        relayd_fuzz::text(&[&format!("nodekey:{}=:1 {own}=127.0.0.1:2", "ab".repeat(32))], |text| {
            let values: Vec<_> = text.split(' ').map(String::from).collect();
            assert!(parse(&[], &values, own, None).unwrap_or_default().iter().all(|peer| peer.key != own));
        });
    }
}
