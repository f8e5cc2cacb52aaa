//! What the options, DNS and the interfaces say about the peer relay's addresses.

use std::net::SocketAddr;

use relayd_common::limits::udp::MAX_ADVERTISED;

use super::names::Name;
use super::{distinct, interfaces, serves};
use crate::builder::Settings;
use crate::{Error, ErrorKind};

#[derive(Clone)]
pub(in crate::udp) struct Local {
    names: Vec<Name>,
    /// The socket's address, if the relay must discover where it is reached.
    wildcard: Option<SocketAddr>,
    interfaces: Vec<SocketAddr>,
}

impl Local {
    /// The entries of `advertise`, without asking DNS.
    pub fn configured_names(settings: &Settings) -> Result<Vec<Name>, Error> {
        if settings.advertise.len() > MAX_ADVERTISED {
            let message =
                format!("advertise has {} entries; keep at most {MAX_ADVERTISED}", settings.advertise.len());
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        settings.advertise.iter().map(|entry| Name::parse(entry)).collect()
    }

    /// Waits for DNS.
    pub fn new(settings: &Settings, bound: SocketAddr) -> Result<Self, Error> {
        let (names, wildcard) = if !settings.advertise.is_empty() {
            (Self::configured_names(settings)?, None)
        } else if bound.ip().is_unspecified() {
            (settings.hostname.iter().map(|host| Name::new(host, bound.port())).collect(), Some(bound))
        } else {
            (vec![Name::new(&bound.ip().to_string(), bound.port())], None)
        };
        Ok(Self { names, wildcard, interfaces: Vec::new() }.refreshed())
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
