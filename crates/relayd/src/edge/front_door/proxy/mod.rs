//! Whose word the relay takes for a client's address.

mod forwarded;
mod preamble;

use std::net::{IpAddr, SocketAddr};

use relayd_derp::Close;

use std::sync::Arc;

use parking_lot::RwLock;

use self::preamble::Preamble;
use crate::ProxyHeader;
use crate::base::listen::canonical;
use crate::config::ProxyOptions;

pub(crate) struct Proxies(RwLock<Arc<ProxyOptions>>);

impl Proxies {
    pub fn new(options: ProxyOptions) -> Self {
        Self(RwLock::new(Arc::new(options)))
    }

    pub fn replace(&self, options: ProxyOptions) {
        *self.0.write() = Arc::new(options);
    }

    pub fn options(&self) -> Arc<ProxyOptions> {
        self.0.read().clone()
    }

    pub(super) fn trusts(&self, address: IpAddr) -> bool {
        self.options().ranges.iter().any(|range| range.contains(&address))
    }

    fn header_from(&self, peer: SocketAddr) -> Option<ProxyHeader> {
        self.options().header.filter(|_| self.trusts(peer.ip()))
    }

    /// The client's address, and how many of a connection's first bytes told it. `None` asks for more bytes.
    pub(super) fn read_preamble(
        &self,
        peer: SocketAddr,
        bytes: &[u8],
    ) -> Result<Option<(SocketAddr, usize)>, Close> {
        let expected = self.header_from(peer) == Some(ProxyHeader::ProxyProtocol);
        match (Preamble::parse(bytes), expected) {
            (Preamble::Undecided, _) | (Preamble::Partial, true) => Ok(None),
            (Preamble::Absent, false) => Ok(Some((peer, 0))),
            (_, false) => Err(Close::UnexpectedProxyHeader),
            // Were it optional, a proxy that sends none would pass on one that its client had made up.
            (Preamble::Absent | Preamble::Malformed, true) => Err(Close::BadProxyHeader),
            (Preamble::Whole { client, length }, true) => Ok(Some((client.map_or(peer, canonical), length))),
        }
    }

    /// The client of a request that came from `peer`: the last hop that is not a trusted proxy.
    pub(super) fn client_of(&self, peer: SocketAddr, headers: &[httparse::Header]) -> SocketAddr {
        let mut client = peer;
        for hop in self.header_from(peer).into_iter().flat_map(|header| forwarded::hops(header, headers)) {
            match hop {
                Some(hop) if self.trusts(client.ip()) => client = canonical(hop),
                _ => break,
            }
        }
        client
    }
}

#[cfg(test)]
mod tests;
