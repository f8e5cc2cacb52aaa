//! Whose word the relay takes for a client's address.

mod forwarded;
mod preamble;

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use relayd_derp::Close;

use self::preamble::Preamble;
use crate::builder::Settings;
use crate::{Builder, Error, ErrorKind};

/// How a trusted proxy names the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProxyHeader {
    /// The PROXY protocol, version 1 or 2. A trusted proxy must begin every connection with it.
    ProxyProtocol,
    /// The HTTP header `X-Forwarded-For`.
    XForwardedFor,
    /// The HTTP header `X-Real-IP`.
    XRealIp,
    /// The HTTP header `Forwarded`, of RFC 7239.
    Forwarded,
}

impl Builder {
    /// Adds an IP address or a CIDR range of proxies in front of DERP. It needs [`Self::proxy_header`].
    pub fn trusted_proxy(mut self, range: impl Into<String>) -> Self {
        self.0.trusted_proxies.push(range.into());
        self
    }

    /// Takes clients' addresses from this header alone, and only from a [`Self::trusted_proxy`].
    pub fn proxy_header(mut self, header: ProxyHeader) -> Self {
        self.0.proxy_header = Some(header);
        self
    }
}

pub(crate) struct Proxies {
    ranges: Vec<IpNet>,
    header: Option<ProxyHeader>,
}

impl Proxies {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        let invalid = |message: &str| Error::new(ErrorKind::Invalid, message);
        let parse = |text: &String| {
            parse_range(text.trim()).ok_or_else(|| {
                invalid(&format!("trusted-proxy {text:?} is not an IP address or a range such as 10.0.0.0/8"))
            })
        };
        let ranges: Vec<_> = settings.trusted_proxies.iter().map(parse).collect::<Result<_, _>>()?;
        match (ranges.is_empty(), settings.proxy_header) {
            (false, None) => Err(invalid(
                "trusted-proxy needs proxy-header, which says how the proxy names the client: proxy-protocol, \
                 x-forwarded-for, x-real-ip or forwarded",
            )),
            (true, Some(_)) => Err(invalid(
                "proxy-header needs trusted-proxy, the address or range that the proxy connects from",
            )),
            (_, header) => Ok(Self { ranges, header }),
        }
    }

    pub(super) fn trusts(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }

    fn header_from(&self, peer: SocketAddr) -> Option<ProxyHeader> {
        self.header.filter(|_| self.trusts(peer.ip()))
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

/// An IPv4 address that a dual-stack socket reports as IPv6 becomes IPv4 again.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

pub(crate) fn parse_range(text: &str) -> Option<IpNet> {
    let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?;
    let address = range.addr().to_canonical();
    // A range of IPv4-mapped addresses has 96 more bits than its IPv4 form.
    let mapping_bits = range.max_prefix_len() - IpNet::from(address).max_prefix_len();
    IpNet::new(address, range.prefix_len().checked_sub(mapping_bits)?).ok()
}

#[cfg(test)]
mod tests;
