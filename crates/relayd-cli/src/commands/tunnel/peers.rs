//! The values of `--peer`.

use std::net::SocketAddr;

use relayd_client::NodeKey;
use relayd_common::limits::tunnel::PEERS;

use crate::values::address::Listen;

pub struct Peer {
    pub key: NodeKey,
    pub local: SocketAddr,
}

/// An error names a value by its place, since its text may be a secret.
pub fn parse(values: &[String], own: NodeKey, to: Option<SocketAddr>) -> Result<Vec<Peer>, String> {
    if values.len() > PEERS {
        return Err(format!("there are {} peers; give one tunnel at most {PEERS}", values.len()));
    }
    if to.is_some_and(|to| to.port() == 0 || to.ip().is_unspecified()) {
        return Err("--to needs an address and a port to send to, such as 127.0.0.1:51820".to_owned());
    }
    let mut peers = Vec::new();
    for (value, place) in values.iter().zip(1..) {
        let peer = parse_one(value).and_then(|peer| check(&peer, &peers, own, to).map(|()| peer));
        peers.push(peer.map_err(|problem| format!("--peer number {place}: {problem}"))?);
    }
    Ok(peers)
}

fn parse_one(value: &str) -> Result<Peer, String> {
    let expected = "expected KEY=ADDR, such as nodekey:...=127.0.0.1:51821";
    // A WireGuard key, the likeliest mistake, itself ends in `=`.
    let (key, local) = value.rsplit_once('=').ok_or(expected)?;
    let key = key.parse().map_err(|cause| {
        format!("{cause}. Use what `relayd keygen` printed on the peer, and not a private or a WireGuard key")
    })?;
    Ok(Peer { key, local: local.parse::<Listen>()?.0.ok_or(expected)? })
}

fn check(peer: &Peer, earlier: &[Peer], own: NodeKey, to: Option<SocketAddr>) -> Result<(), String> {
    let Peer { key, local } = *peer;
    let is_local = |address: SocketAddr| {
        address.port() == local.port()
            && (address.ip() == local.ip() || (local.ip().is_unspecified() && address.ip().is_loopback()))
    };
    Err(if key == own {
        format!("{key} is this host's own key; give the other host's")
    } else if earlier.iter().any(|other| other.key == key) {
        format!("{key} is given twice; give each peer once")
    } else if local.port() != 0 && earlier.iter().any(|other| is_local(other.local)) {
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
            assert!(parse(&values, own, None).unwrap_or_default().iter().all(|peer| peer.key != own));
        });
    }
}
