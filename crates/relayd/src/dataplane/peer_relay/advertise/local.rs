//! What the options, DNS and the interfaces say about the peer relay's addresses.

use std::net::SocketAddr;

use relayd_common::is_private;

use super::addresses::{distinct, serves};
use super::interfaces;
use super::names::Name;
use crate::api::Host;
use crate::config::PeerRelayOptions;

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
        self.names.iter_mut().for_each(Name::resolve);
        if let Some(bound) = self.wildcard {
            match interfaces::addresses() {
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
