use std::fmt;
use std::net::IpAddr;

use rustls::pki_types::DnsName;

use crate::{Error, ErrorKind};

/// A checked hostname. A name is in lower case, has no final dot, and is safe in a file name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Ip(IpAddr),
    Name(String),
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let fix = match text.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            Ok(ip) if ip.is_unspecified() || ip.is_multicast() => "give an address that clients can dial",
            Ok(ip) => return Ok(Self::Ip(ip)),
            Err(_) if DnsName::try_from(text).is_ok() => {
                return Ok(Self::Name(text.trim_end_matches('.').to_ascii_lowercase()));
            }
            Err(_) if !text.is_ascii() => "write an international name in its xn-- form",
            Err(_) => {
                "give a DNS name or an IP address, such as relay.example.com or 2001:db8::1, \
                 with no scheme, port or brackets"
            }
        };
        Err(Error::new(ErrorKind::Invalid, format!("the hostname {text:?} cannot be used: {fix}")))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}
