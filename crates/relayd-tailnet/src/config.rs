//! The options of one tailnet.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use relayd_dial::Trust;
use relayd_dial::http_client::{HttpClient, Options, Proxies, Via};

use crate::noise::REPLY_BYTES;

/// Connecting, and each request that does not wait for a person.
pub(crate) const REQUEST: Duration = Duration::from_secs(30);

pub const DEFAULT_CONTROL_URL: &str = "https://controlplane.tailscale.com";

#[derive(Clone)]
pub struct Config {
    /// Names the tailnet in the log.
    pub name: String,
    pub control_url: String,
    pub auth_key: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub hostname: String,
    /// The tags that the node asks for.
    pub tags: Vec<String>,
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("name", &self.name).finish_non_exhaustive()
    }
}

// The HTTP client for requests outside Noise.

/// Trusts the system's roots and `control-ca`, and follows no redirect.
pub fn client(config: &Config, is_https: bool) -> Result<HttpClient, String> {
    let trust = Trust::Roots { ca_file: config.ca_file.clone() };
    // Plain HTTP must work on a host that has no roots.
    let tls = is_https.then(|| trust.client_config()).transpose().map_err(|error| error.to_string())?;
    let via = Via::Proxy(Proxies::from_environment().into());
    let options = Options { via, tls, timeout: REQUEST, reply_bytes: REPLY_BYTES, pool: None };
    HttpClient::new(options).map_err(|error| error.to_string())
}
