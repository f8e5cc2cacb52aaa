//! The options of one tailnet.

use std::fmt;
use std::path::PathBuf;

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
