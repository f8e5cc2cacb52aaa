//! Who may read `/debug/varz`: the rule of Tailscale's `tsweb`.

use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use aws_lc_rs::digest::{SHA256, digest};
use hyper::http::request::Parts;
use hyper::{Method, Uri};
use ipnet::IpNet;
use subtle::ConstantTimeEq;

use crate::config::VarzOptions;

/// The file that holds the key to `/debug/varz`.
const VARZ_KEY_BYTES: u64 = 4 << 10;

const TAILSCALE_V4: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(100, 64, 0, 0)), 10);
const TAILSCALE_V6: IpNet =
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd7a, 0x115c, 0xa1e0, 0, 0, 0, 0, 0)), 48);
/// Tailscale leaves this part of its range to ChromeOS's virtual machines.
const CHROME_OS: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(100, 115, 92, 0)), 23);

pub(super) struct Access(pub VarzOptions);

impl Access {
    /// May read a file.
    pub fn allows(&self, request: &Parts, client: IpAddr) -> bool {
        // A proxy on this host would otherwise let the whole world in as loopback.
        let direct = !request.headers.contains_key("x-forwarded-for");
        (direct && self.trusts(client.to_canonical())) || self.has_key(request)
    }

    fn trusts(&self, ip: IpAddr) -> bool {
        let is_tailscale =
            (TAILSCALE_V4.contains(&ip) && !CHROME_OS.contains(&ip)) || TAILSCALE_V6.contains(&ip);
        ip.is_loopback() || is_tailscale || self.0.ranges.iter().any(|range| range.contains(&ip))
    }

    fn has_key(&self, request: &Parts) -> bool {
        let (Some(path), Some(given)) = (&self.0.key_file, parameter(&request.uri, "debugkey")) else {
            return false;
        };
        let mut key = Vec::new();
        if let Err(cause) = File::open(path).and_then(|file| file.take(VARZ_KEY_BYTES).read_to_end(&mut key))
        {
            tracing::debug!("cannot read the key to /debug/varz from {}: {cause}", path.display());
            return false;
        }
        // Comparing digests hides the key's length too.
        let [key, given] = [key.trim_ascii(), given.as_bytes()].map(|bytes| digest(&SHA256, bytes));
        request.method == Method::GET && key.as_ref().ct_eq(given.as_ref()).into()
    }
}

/// The first value of a query parameter, decoded.
pub(super) fn parameter(uri: &Uri, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned()).filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trusts_loopback_tailscale_and_the_given_ranges() {
        let varz_allow = vec!["10.1.0.0/16".to_owned(), " 2001:db8::7".to_owned()];
        let access = Access(
            VarzOptions::parse(&crate::config::Settings { varz_allow, ..Default::default() }).unwrap(),
        );
        let request = hyper::Request::new(()).into_parts().0;
        let allows = |ip: &str| access.allows(&request, ip.parse().unwrap());
        for ip in
            "127.9.0.1 ::1 ::ffff:127.0.0.1 100.64.0.1 100.127.255.255 fd7a:115c:a1e0::1 10.1.2.3 2001:db8::7"
                .split(' ')
        {
            assert!(allows(ip), "{ip}");
        }
        for ip in "100.128.0.0 100.115.93.1 fd7a:115c:a1e1::1 10.2.0.1 192.168.0.1 2001:db8::8".split(' ') {
            assert!(!allows(ip), "{ip}");
        }
    }
}
