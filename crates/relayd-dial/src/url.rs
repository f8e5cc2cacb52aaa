use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use rustls::pki_types::ServerName;

use crate::{Error, Step};

/// Where a DERP server is: `https://HOST[:PORT]` or `http://HOST[:PORT]`, with or without `/derp`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerUrl {
    pub tls: bool,
    /// A DNS name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

impl ServerUrl {
    /// A node of a DERP map. Beside an address its `HostName` may be any label, or none.
    pub fn of_node(host_name: &str, ips: &[std::net::IpAddr], port: u16) -> Option<Self> {
        let named = Some(host_name.trim_matches(['[', ']'])).filter(|name| Self::is_host(name));
        let host = named.map(str::to_ascii_lowercase).or_else(|| ips.first().map(ToString::to_string))?;
        Some(Self { tls: true, host, port })
    }

    /// Whether it is a DNS name or an IP address.
    pub fn is_host(text: &str) -> bool {
        ServerName::try_from(text).is_ok()
    }

    /// The value of the `Host` header.
    pub fn authority(&self) -> String {
        if self.port == default_port(self.tls) { self.bracketed_host() } else { self.host_and_port() }
    }

    pub(crate) fn host_and_port(&self) -> String {
        format!("{}:{}", self.bracketed_host(), self.port)
    }

    fn bracketed_host(&self) -> String {
        if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() }
    }
}

fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

impl FromStr for ServerUrl {
    type Err = Error;

    /// The error leaves the text out, because it may hold a password.
    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = |cause| Step::Url.failed(cause, "Write https://HOST[:PORT] or http://HOST[:PORT].");
        let uri: http::Uri = text.trim().parse().map_err(|_| wrong("it is not a URL"))?;
        let (tls, authority) = match (uri.scheme_str(), uri.authority()) {
            (Some("https"), Some(authority)) => (true, authority),
            (Some("http"), Some(authority)) => (false, authority),
            _ => return Err(wrong("it starts with neither https:// nor http://")),
        };
        if authority.as_str().contains('@') {
            return Err(wrong("DERP takes no user name or password"));
        }
        if !matches!(uri.path(), "" | "/" | "/derp" | "/derp/") || uri.query().is_some() {
            return Err(wrong("DERP is always at /derp"));
        }
        let port = match authority.port_u16() {
            Some(port @ 1..) => port,
            None if authority.as_str() == authority.host() => default_port(tls),
            _ => return Err(wrong("the port is not a number from 1 to 65535")),
        };
        let host = match authority.host().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(address) => address.parse::<Ipv6Addr>().is_ok().then_some(address),
            None => Some(authority.host()).filter(|&name| Self::is_host(name)),
        };
        let host = host.ok_or_else(|| wrong("the host is neither a DNS name nor an IP address"))?;
        Ok(Self { tls, host: host.to_ascii_lowercase(), port })
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_urls_as_people_write_them() {
        for (text, tls, host, port) in [
            (" HTTPS://Relay.Example/derp\n", true, "relay.example", 443),
            ("http://127.0.0.1:3340/", false, "127.0.0.1", 3340),
            ("http://[::1]", false, "::1", 80),
        ] {
            assert_eq!(text.parse::<ServerUrl>().unwrap(), ServerUrl { tls, host: host.into(), port });
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, cause) in [
            ("relay.example:443", "neither https://"),
            ("https://a:65536", "port"),
            ("https://a:0", "port"),
            ("https://me:secret@a", "password"),
            ("https://a/other", "always at /derp"),
            ("https://[a]", "host"),
            ("https://a\r\nb", "not a URL"),
        ] {
            let message = text.parse::<ServerUrl>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("secret"), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_parses_prints_to_the_same(text in r"https?://(\[::1\])?[a1:.\[\]/@]{0,6}") {
            if let Ok(url) = text.parse::<ServerUrl>() {
                prop_assert_eq!(url.to_string().parse::<ServerUrl>().unwrap(), url);
            }
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn urls_proxies_and_pins() {
        let seeds = [
            "https://A.test:8443/derp",
            "http://[::1]",
            "me:a%20b@proxy.test:3128",
            &crate::Pin::of(b"").to_string(),
        ];
        relayd_fuzz::text(&seeds, |text| {
            if let Ok(url) = text.parse::<ServerUrl>() {
                assert_eq!(url.to_string().parse::<ServerUrl>().ok(), Some(url));
            }
            assert!(
                text.parse::<crate::Pin>()
                    .ok()
                    .is_none_or(|pin| pin.to_string().eq_ignore_ascii_case(text.trim()))
            );
            assert!(
                text.parse::<crate::HttpProxy>()
                    .err()
                    .is_none_or(|error| matches!(error, Error::Failed { step: Step::Proxy, .. }))
            );
        });
    }
}
