//! The HTTP headers in which proxies list a request's hops. They are read from the right, since the client
//! wrote whatever stands left of its own address.

use std::net::{IpAddr, SocketAddr};

use httparse::Header;

use crate::ProxyHeader;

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
