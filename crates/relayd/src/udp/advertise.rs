//! The addresses at which clients are told to look for the peer relay.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use relayd_common::limits::udp::MAX_ADVERTISED;

use crate::builder::Settings;
use crate::{Error, ErrorKind};

pub(super) const NO_ADDRESS: &str = "the peer relay listens on every interface and does not know its public \
    address; set advertise to HOST:PORT, or hostname to a name that resolves";

/// Empty if the peer relay is off or cannot tell.
pub(super) fn addresses(settings: &Settings, bound: Option<SocketAddr>) -> Result<Vec<SocketAddr>, Error> {
    let Some(bound) = bound else { return Ok(Vec::new()) };
    let found = if !settings.advertise.is_empty() {
        settings.advertise.iter().map(|entry| resolve(entry)).collect::<Result<Vec<_>, _>>()?.concat()
    } else if bound.ip().is_unspecified() {
        settings.hostname.as_deref().map(|hostname| of_hostname(hostname, bound)).unwrap_or_default()
    } else {
        vec![bound]
    };
    let mut addresses = Vec::new();
    for address in found.into_iter().map(|found| SocketAddr::new(found.ip().to_canonical(), found.port())) {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    if addresses.len() > MAX_ADVERTISED {
        let message =
            format!("the peer relay has {} addresses; advertise at most {MAX_ADVERTISED}", addresses.len());
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    if addresses.is_empty() {
        tracing::warn!("no endpoint can be allocated: {NO_ADDRESS}");
    }
    Ok(addresses)
}

fn resolve(entry: &str) -> Result<Vec<SocketAddr>, Error> {
    let invalid = |cause: &dyn std::fmt::Display| {
        let fix = "give the HOST:PORT that clients send to, such as 203.0.113.7:7777 or [2001:db8::7]:7777";
        Error::new(ErrorKind::Invalid, format!("cannot advertise {entry:?}: {cause}; {fix}"))
    };
    let addresses: Vec<_> = entry.trim().to_socket_addrs().map_err(|error| invalid(&error))?.collect();
    if addresses.iter().any(|address| address.port() == 0 || address.ip().is_unspecified()) {
        return Err(invalid(&"nothing can be sent there"));
    }
    Ok(addresses)
}

/// A failure does not stop the relay, which may have been started for DERP before its name exists.
fn of_hostname(hostname: &str, bound: SocketAddr) -> Vec<SocketAddr> {
    let host = hostname.trim_matches(['[', ']']);
    // Many hosts list their own public name in /etc/hosts under 127.0.1.1.
    let loopback_is_meant = host.parse::<IpAddr>().is_ok() || host.eq_ignore_ascii_case("localhost");
    let usable = |found: &SocketAddr| {
        (found.is_ipv4() || bound.is_ipv6()) && (loopback_is_meant || !found.ip().is_loopback())
    };
    match (host, bound.port()).to_socket_addrs() {
        Ok(found) => found.filter(usable).collect(),
        Err(error) => {
            tracing::warn!(hostname, %error, "cannot resolve the hostname");
            Vec::new()
        }
    }
}
