use std::path::PathBuf;

/// The sources of admission as they were given, each with its `TENANT=` if it has one.
#[derive(Clone, Default)]
pub(crate) struct Checks {
    pub(super) keys_files: Vec<PathBuf>,
    pub(super) verify_urls: Vec<String>,
    pub(super) tailscaled_sockets: Vec<PathBuf>,
    pub(super) fail_open: bool,
    pub(super) require_all: bool,
}

impl crate::Builder {
    /// Admits the keys in a file: one on each line, and after it a tenant if it has one. `#` starts a comment.
    ///
    /// Call it again for each further file. `TENANT=PATH` names the tenant of the lines that name none.
    pub fn allow_keys_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.checks.keys_files.push(path.into());
        self
    }

    /// Admits the keys that an HTTP or HTTPS URL allows, such as Headscale's `/verify`.
    ///
    /// Call it again for each further URL. `TENANT=URL` names the tenant of the keys that it admits.
    pub fn verify_url(mut self, url: impl Into<String>) -> Self {
        self.0.checks.verify_urls.push(url.into());
        self
    }

    /// Admits the nodes that the tailscaled at this Unix socket knows.
    ///
    /// Call it again for each further socket. `TENANT=PATH` names the tenant of the keys that it admits.
    pub fn tailscaled_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.checks.tailscaled_sockets.push(path.into());
        self
    }

    /// Whether a verify URL that cannot be reached admits everyone. An HTTP error never does. Off by default.
    pub fn fail_open(mut self, fail_open: bool) -> Self {
        self.0.checks.fail_open = fail_open;
        self
    }

    /// Whether every source of admission must agree. By default any one may admit.
    pub fn require_all_checks(mut self, require_all: bool) -> Self {
        self.0.checks.require_all = require_all;
        self
    }
}
