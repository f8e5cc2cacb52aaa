//! The pages of the DERP listener.

use std::path::PathBuf;

use super::Builder;
use crate::Home;

impl Builder {
    /// Chooses what the DERP listener serves at `/`.
    pub fn home(mut self, home: Home) -> Self {
        self.0.home = home;
        self
    }

    /// Answers `/derp` with 404 and keeps the other pages, for a server that stays up for bootstrap DNS.
    pub fn retired(mut self, retired: bool) -> Self {
        self.0.retired = retired;
        self
    }

    /// Adds a name whose addresses `/bootstrap-dns` lists, for clients whose own DNS is broken.
    pub fn bootstrap_dns(mut self, name: impl Into<String>) -> Self {
        self.0.bootstrap_dns.push(name.into());
        self
    }

    /// Adds a name that `/bootstrap-dns` gives only to those who ask for it. In `NAME/RECORD`, the second
    /// part is a TXT record that holds the percentage of clients who get an answer.
    pub fn unpublished_bootstrap_dns(mut self, name: impl Into<String>) -> Self {
        self.0.unpublished_bootstrap_dns.push(name.into());
        self
    }

    /// Answers a path that is unknown as it does `/`, which derper does, and not with 404.
    pub fn home_on_every_path(mut self, everywhere: bool) -> Self {
        self.0.home_on_every_path = everywhere;
        self
    }

    /// Serves metrics under derper's names at `/debug/varz`, to loopback and Tailscale addresses.
    pub fn varz(mut self, serve: bool) -> Self {
        self.0.varz = serve;
        self
    }

    /// Also lets this address, or a range such as `10.0.0.0/8`, read `/debug/varz`.
    pub fn varz_allow(mut self, range: impl Into<String>) -> Self {
        self.0.varz_allow.push(range.into());
        self
    }

    /// Also lets anyone read `/debug/varz?debugkey=KEY` whose key is the text of this file at the time.
    pub fn varz_key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.varz_key_file = Some(path.into());
        self
    }
}
