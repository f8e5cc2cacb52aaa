//! The header of the PROXY protocol, which comes before TLS.

use std::net::SocketAddr;

use ppp::{PartialResult, v1, v2};
use relayd_common::limits::front_door::{PROXY_HEADER_BYTES, PROXY_LINE_BYTES};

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
