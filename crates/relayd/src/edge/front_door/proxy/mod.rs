//! Whose word the relay takes for a client's address.

#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use httparse::Header;
use parking_lot::RwLock;
use ppp::{PartialResult, v1, v2};
use relayd_derp::Close;

use crate::ProxyHeader;
use crate::base::listen::canonical;
use crate::config::ProxyOptions;

/// A line of the PROXY protocol's version 1, by its specification.
const PROXY_LINE_BYTES: usize = 107;
/// A header of the PROXY protocol's version 2, with whatever the proxy adds to the addresses.
const PROXY_HEADER_BYTES: usize = 16 << 10;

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
        for hop in self.header_from(peer).into_iter().flat_map(|header| hops(header, headers)) {
            match hop {
                Some(hop) if self.trusts(client.ip()) => client = canonical(hop),
                _ => break,
            }
        }
        client
    }
}

// The HTTP headers in which proxies list a request's hops. They are read from the right, since the client
// wrote whatever stands left of its own address.

/// The nearest hop first. One that names no address is `None`, and one without a port has port 0.
pub(super) fn hops(kind: ProxyHeader, headers: &[Header]) -> impl Iterator<Item = Option<SocketAddr>> {
    let (name, most) = match kind {
        ProxyHeader::XForwardedFor => ("X-Forwarded-For", usize::MAX),
        ProxyHeader::Forwarded => ("Forwarded", usize::MAX),
        ProxyHeader::XRealIp => ("X-Real-IP", 1),
        ProxyHeader::ProxyProtocol => ("", 0),
    };
    let lines = headers.iter().rev().filter(move |header| header.name.eq_ignore_ascii_case(name));
    lines.flat_map(|header| split_from_right(header.value, b',')).take(most).map(move |element| {
        parse_node(if kind == ProxyHeader::Forwarded { for_parameter(element)? } else { element })
    })
}

fn split_from_right(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut quoted = false;
    text.rsplit(move |&byte| {
        quoted ^= byte == b'"';
        byte == separator && !quoted
    })
}

fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    // An escaped quote would have misled the split, and no address or host name needs one.
    if element.contains(&b'\\') {
        return None;
    }
    split_from_right(element, b';').find_map(|pair| {
        let (name, value) = pair.trim_ascii().split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    })
}

fn parse_node(node: &[u8]) -> Option<SocketAddr> {
    let node = str::from_utf8(node).ok()?.trim().trim_matches('"');
    node.parse().ok().or_else(|| {
        // `:_` begins a port that the proxy has obfuscated.
        let host = node.split(":_").next()?.trim_start_matches('[').trim_end_matches(']');
        Some((host.parse::<IpAddr>().ok()?, 0).into())
    })
}

// The header of the PROXY protocol, which comes before TLS.

const LINE_PREFIX: &[u8] = b"PROXY ";

pub(super) enum Preamble {
    /// Too few bytes have come to tell whether there is one.
    Undecided,
    Absent,
    Partial,
    Malformed,
    /// A proxy names no client on a connection of its own, such as a health check.
    Whole {
        client: Option<SocketAddr>,
        length: usize,
    },
}

impl Preamble {
    pub fn parse(bytes: &[u8]) -> Self {
        if bytes.starts_with(LINE_PREFIX) {
            Self::version_1(&bytes[..bytes.len().min(PROXY_LINE_BYTES)])
        } else if bytes.starts_with(v2::PROTOCOL_PREFIX) {
            Self::version_2(&bytes[..bytes.len().min(PROXY_HEADER_BYTES)])
        } else if LINE_PREFIX.starts_with(bytes) || v2::PROTOCOL_PREFIX.starts_with(bytes) {
            Self::Undecided
        } else {
            Self::Absent
        }
    }

    fn version_1(bytes: &[u8]) -> Self {
        // The parser takes some lines that are cut short for wrong ones, so it only gets whole ones.
        let Some(end) = bytes.iter().position(|&byte| byte == b'\n') else {
            return if bytes.len() < PROXY_LINE_BYTES { Self::Partial } else { Self::Malformed };
        };
        let line = str::from_utf8(&bytes[..=end]).ok().filter(|line| line.is_ascii());
        let client =
            match line.and_then(|line| v1::Header::try_from(line).ok()).map(|header| header.addresses) {
                Some(v1::Addresses::Tcp4(ends)) => Some((ends.source_address, ends.source_port).into()),
                Some(v1::Addresses::Tcp6(ends)) => Some((ends.source_address, ends.source_port).into()),
                Some(v1::Addresses::Unknown) => None,
                None => return Self::Malformed,
            };
        Self::Whole { client, length: end + 1 }
    }

    fn version_2(bytes: &[u8]) -> Self {
        let header = match v2::Header::try_from(bytes) {
            Ok(header) => header,
            Err(error) if error.is_incomplete() && bytes.len() < PROXY_HEADER_BYTES => return Self::Partial,
            Err(_) => return Self::Malformed,
        };
        let client = match header.addresses {
            _ if header.command == v2::Command::Local => None,
            v2::Addresses::IPv4(ends) => Some((ends.source_address, ends.source_port).into()),
            v2::Addresses::IPv6(ends) => Some((ends.source_address, ends.source_port).into()),
            v2::Addresses::Unix(_) | v2::Addresses::Unspecified => None,
        };
        Self::Whole { client, length: header.len() }
    }
}
