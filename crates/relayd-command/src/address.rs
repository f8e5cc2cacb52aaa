use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

/// Where a service listens. None is `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen(pub Option<SocketAddr>);

pub fn every_interface(port: u16) -> SocketAddr {
    (Ipv6Addr::UNSPECIFIED, port).into()
}

/// Where this host reaches a listener of its own.
pub fn from_this_host(bound: SocketAddr) -> SocketAddr {
    if bound.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, bound.port()).into() } else { bound }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self(None));
        }
        if let Ok(port) = text.parse::<u16>() {
            return Err(format!(
                "write :{port} for every interface, or 127.0.0.1:{port} for this host alone"
            ));
        }
        let address = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(every_interface),
            None => text.parse().ok(),
        };
        let expected = "expected ip:port, [ip]:port, :port or off, with no name and a port up to 65535";
        address.map(|address| Self(Some(address))).ok_or_else(|| expected.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_form_and_nothing_else() {
        for (text, address) in [(":443", "[::]:443"), (" 10.0.0.1:1 ", "10.0.0.1:1"), ("[::1]:0", "[::1]:0")]
        {
            assert_eq!(text.parse(), Ok(Listen(Some(address.parse().unwrap()))));
        }
        assert_eq!("OFF".parse(), Ok(Listen(None)));
        for wrong in ["", ":", "443", ":65536", "::1", "::1:80", "10.0.0.1", "localhost:80", "é:1"] {
            assert!(wrong.parse::<Listen>().is_err(), "{wrong}");
        }
    }
}
