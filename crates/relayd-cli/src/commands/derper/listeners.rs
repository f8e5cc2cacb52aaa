//! The ports that `main` in cmd/derper would open.

use std::net::{SocketAddr, ToSocketAddrs};

use super::flags::Flags;
use crate::values::address::every_interface;

const HTTPS_PORT: u16 = 443;

#[derive(Debug, PartialEq)]
pub struct Listeners {
    pub derp: SocketAddr,
    pub tls: bool,
    pub http: Option<SocketAddr>,
    pub stun: Option<SocketAddr>,
}

impl Listeners {
    pub fn of(flags: &Flags) -> Result<Self, String> {
        let text = if flags.is_on("dev") { ":3340" } else { flags.text("a") };
        let derp = resolve(text).ok_or_else(|| {
            format!("{text:?} is not valid for -a: expected :port, ip:port, [ip]:port, or a name of this host and a port")
        })?;
        let beside = |flag| {
            let port = flags.whole(flag).and_then(|port| u16::try_from(port).ok());
            let mut address = derp;
            address.set_port(port.ok_or_else(|| format!("-{flag} must be from 0 to 65535"))?);
            Ok::<_, String>(address)
        };
        let tls = flags.text("certmode") == "manual" || derp.port() == HTTPS_PORT;
        // Read even without TLS, so that `-http-port -1` is not reported as unused.
        let wants_http = flags.whole("http-port") >= Some(0);
        if wants_http && !tls && flags.is_given("http-port") {
            tracing::warn!("-http-port has no effect without TLS, as in derper");
        }
        let http = (tls && wants_http).then(|| beside("http-port")).transpose()?;
        // derper serves on without STUN.
        let warn = |fault: &String| tracing::warn!("STUN is off: {fault}");
        let stun = flags.is_on("stun").then(|| beside("stun-port").inspect_err(warn).ok()).flatten();
        Ok(Self { derp, tls, http, stun })
    }
}

/// As Go's `net.Listen` reads an address: `0.0.0.0` includes IPv6, and of a name's addresses IPv4 comes first.
fn resolve(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.rsplit_once(':')?;
    let port = match port {
        "https" => HTTPS_PORT,
        "http" => 80,
        "" => 0,
        number => number.parse().ok()?,
    };
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None if host.contains(':') => return None,
        None => host,
    };
    if host.is_empty() {
        return Some(every_interface(port));
    }
    let address = (host, port).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)?;
    Some(if address.ip().is_unspecified() { every_interface(port) } else { address })
}

#[cfg(test)]
mod tests {
    use super::super::flags::parse_line;
    use super::*;

    fn of(line: &str) -> Result<String, String> {
        let Listeners { derp, tls, http, stun } = Listeners::of(&parse_line(line)?)?;
        Ok(format!("{derp} {tls} {http:?} {stun:?}"))
    }

    #[test]
    fn tls_and_port_80_come_with_port_443_or_manual_mode() {
        for (line, expected) in [
            ("", "[::]:443 true Some([::]:80) Some([::]:3478)"),
            ("-a 0.0.0.0:https -http-port -1 -stun=false", "[::]:443 true None None"),
            ("-a localhost:8443 -stun-port 1", "127.0.0.1:8443 false None Some(127.0.0.1:1)"),
            ("-a [::1]:8443 -certmode manual", "[::1]:8443 true Some([::1]:80) Some([::1]:3478)"),
            ("-a :1 -stun-port -1", "[::]:1 false None None"),
            ("-dev -a 192.0.2.1:443", "[::]:3340 false None Some([::]:3478)"),
        ] {
            assert_eq!(of(line).unwrap(), expected, "{line}");
        }
        for wrong in ["-a=", "-a 443", "-a ::1:443", "-a [::1:443", "-a :65536", "-http-port 65536"] {
            assert!(of(wrong).is_err(), "{wrong}");
        }
    }
}
