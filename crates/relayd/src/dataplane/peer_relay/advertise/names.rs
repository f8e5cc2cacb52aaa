//! A host and port, with the last addresses that it resolved to.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

#[derive(Clone)]
pub(crate) struct Name {
    host: String,
    port: u16,
    addresses: Vec<SocketAddr>,
    failing: bool,
}

impl Name {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.trim_matches(['[', ']']).to_owned(), port, addresses: Vec::new(), failing: false }
    }

    pub fn is_address(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok()
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Waits for DNS.
    pub fn resolve(&mut self) {
        self.learn((self.host.as_str(), self.port).to_socket_addrs().map(Iterator::collect));
    }

    /// A failure keeps the last good answer, and is logged once.
    pub fn learn(&mut self, answer: io::Result<Vec<SocketAddr>>) {
        // Many hosts list their own public name in /etc/hosts under 127.0.1.1.
        let loopback_is_meant = self.is_address() || self.host.eq_ignore_ascii_case("localhost");
        let usable = answer.and_then(|mut found| {
            found.retain(|found| {
                !found.ip().is_unspecified() && (loopback_is_meant || !found.ip().is_loopback())
            });
            // Resolvers rotate their answers.
            found.sort_unstable();
            if found.is_empty() { Err(io::Error::other("it has only local addresses")) } else { Ok(found) }
        });
        let was_failing = std::mem::replace(&mut self.failing, usable.is_err());
        match usable {
            Ok(found) => self.addresses = found,
            Err(_) if was_failing => {}
            Err(error) => tracing::warn!(
                kept = ?self.addresses,
                "cannot resolve {:?} for the peer relay: {error}; check its DNS record. relayd keeps trying",
                self.host
            ),
        }
    }
}
