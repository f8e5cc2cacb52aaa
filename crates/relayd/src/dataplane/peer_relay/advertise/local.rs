//! What the options, DNS and the interfaces say about the peer relay's addresses.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use relayd_common::is_private;
use relayd_common::limits::udp::MAX_ADVERTISED;

use crate::api::Host;
use crate::config::PeerRelayOptions;

/// IPv6 interface addresses that are advertised from one /64.
const ADVERTISED_PER_SUBNET: usize = 2;

#[derive(Clone)]
pub(crate) struct Local {
    names: Vec<Name>,
    /// The socket's address, if the relay must discover where it is reached.
    wildcard: Option<SocketAddr>,
    interfaces: Vec<SocketAddr>,
}

impl Local {
    /// Waits for DNS.
    pub fn new(options: &PeerRelayOptions, host: Option<&Host>, bound: SocketAddr) -> Self {
        let (names, wildcard) = if !options.advertise.is_empty() {
            (options.advertise.iter().map(|entry| Name::new(&entry.host, entry.port)).collect(), None)
        } else if bound.ip().is_unspecified() {
            (host.iter().map(|host| Name::new(&host.to_string(), bound.port())).collect(), Some(bound))
        } else {
            // Behind 1:1 NAT the socket has a private address, and the hostname leads to it.
            let is_behind_nat = is_private(bound.ip()) && !bound.ip().is_loopback();
            let hosts = host.filter(|_| is_behind_nat).map(ToString::to_string).into_iter();
            (hosts.chain([bound.ip().to_string()]).map(|host| Name::new(&host, bound.port())).collect(), None)
        };
        Self { names, wildcard, interfaces: Vec::new() }.refreshed()
    }

    pub fn wildcard(&self) -> Option<SocketAddr> {
        self.wildcard
    }

    pub fn may_change(&self) -> bool {
        self.wildcard.is_some() || !self.names.iter().all(Name::is_address)
    }

    /// Waits for DNS.
    pub fn refreshed(mut self) -> Self {
        for name in &mut self.names {
            name.resolve();
        }
        if let Some(bound) = self.wildcard {
            match addresses() {
                Ok(found) => {
                    self.interfaces = found.into_iter().map(|ip| (ip, bound.port()).into()).collect()
                }
                Err(error) => tracing::debug!(%error, "cannot list the network interfaces"),
            }
        }
        self
    }

    /// With those that STUN servers have `seen`. The interfaces are last, since a host may have too many.
    pub fn addresses(&self, seen: &[SocketAddr]) -> Vec<SocketAddr> {
        let all = self.names.iter().flat_map(Name::addresses).chain(seen).chain(&self.interfaces);
        distinct(all.filter(|address| self.wildcard.is_none_or(|bound| serves(bound, address))).copied())
    }
}

/// The first of each address, as many as are advertised.
pub(super) fn distinct(found: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for address in found.into_iter().map(|found| SocketAddr::new(found.ip().to_canonical(), found.port())) {
        if addresses.len() < MAX_ADVERTISED && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

/// An IPv6 socket on every interface serves IPv4 too.
pub(super) fn serves(bound: SocketAddr, address: &SocketAddr) -> bool {
    address.is_ipv4() || bound.is_ipv6()
}

// Which of this host's addresses are worth a client's try.

pub(super) fn addresses() -> io::Result<Vec<IpAddr>> {
    let up = if_addrs::get_if_addrs()?.into_iter().filter(|interface| interface.is_oper_up());
    // ZeroTier and NetBird may route through the tailnet, which would then be carrying itself.
    let plain = up.filter(|up| !(up.name.starts_with("zt") || up.name == "wt0" || up.name == "lo"));
    Ok(choose(plain.map(|interface| interface.ip()).collect()))
}

/// Sorted, so that the list changes only when the addresses do.
pub(super) fn choose(mut all: Vec<IpAddr>) -> Vec<IpAddr> {
    all.retain(|&ip| is_reachable(ip));
    all.sort_unstable();
    all.dedup();
    let is_unique_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unique_local());
    if !all.iter().all(is_unique_local) {
        all.retain(|ip| !is_unique_local(ip));
    }
    let same_subnet = |a: &IpAddr, b: &IpAddr| match (a, b) {
        (IpAddr::V6(a), IpAddr::V6(b)) => a.segments()[..4] == b.segments()[..4],
        _ => false,
    };
    all.chunk_by(same_subnet).flat_map(|subnet| subnet.iter().take(ADVERTISED_PER_SUBNET)).copied().collect()
}

/// Whether another host could send there without a tailnet.
pub(super) fn is_reachable(ip: IpAddr) -> bool {
    let special = match ip.to_canonical() {
        IpAddr::V4(ip) => {
            ip.is_loopback()
                || ip.is_link_local()
                || matches!(ip.octets(), [0 | 224.., ..] | [100, 64..128, ..])
        }
        IpAddr::V6(ip) => {
            ip.is_loopback()
                || ip.is_unspecified()
                || ip.is_multicast()
                || ip.is_unicast_link_local()
                || matches!(ip.segments(), [0xfd7a, 0x115c, 0xa1e0, ..])
        }
    };
    !special
}

// A host and port, with the last addresses that it resolved to.

#[derive(Clone)]
pub(crate) struct Name {
    host: String,
    port: u16,
    addresses: Vec<SocketAddr>,
    failing: bool,
}

impl Name {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.trim_matches(['[', ']']).to_owned(), port, addresses: Vec::new(), failing: false }
    }

    pub fn is_address(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok()
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Waits for DNS.
    pub fn resolve(&mut self) {
        self.learn((self.host.as_str(), self.port).to_socket_addrs().map(Iterator::collect));
    }

    /// A failure keeps the last good answer, and is logged once.
    pub fn learn(&mut self, answer: io::Result<Vec<SocketAddr>>) {
        // Many hosts list their own public name in /etc/hosts under 127.0.1.1.
        let loopback_is_meant = self.is_address() || self.host.eq_ignore_ascii_case("localhost");
        let usable = answer.and_then(|mut found| {
            found.retain(|found| {
                !found.ip().is_unspecified() && (loopback_is_meant || !found.ip().is_loopback())
            });
            // Resolvers rotate their answers.
            found.sort_unstable();
            if found.is_empty() { Err(io::Error::other("it has only local addresses")) } else { Ok(found) }
        });
        let was_failing = std::mem::replace(&mut self.failing, usable.is_err());
        match usable {
            Ok(found) => self.addresses = found,
            Err(_) if was_failing => {}
            Err(error) => tracing::warn!(
                kept = ?self.addresses,
                "cannot resolve {:?} for the peer relay: {error}; check its DNS record. relayd keeps trying",
                self.host
            ),
        }
    }
}
