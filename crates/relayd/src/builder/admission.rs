//! Who may use the relay.

use std::path::PathBuf;
use std::sync::Arc;

use relayd_common::tenant;

use super::Builder;
use crate::config::Tenanted;
use crate::{Applicant, Verdict};

impl Builder {
    /// Decides who may use DERP. With no source of admission, anyone may.
    ///
    /// The hook runs on the relay's own tokio runtime, away from the packet path, once the client has
    /// proved that it holds its key. A client whose hook panics or outlasts the login is not admitted.
    /// It is asked again every few minutes about each key that is in, and a refusal then ends its traffic.
    pub fn admission<F, A>(mut self, hook: F) -> Self
    where
        F: Fn(Applicant) -> A + Send + Sync + 'static,
        A: Future<Output = Verdict> + Send + 'static,
    {
        self.0.hook = Some(Arc::new(move |applicant| Box::pin(hook(applicant))));
        self
    }

    /// Lets anyone use DERP whom no source of admission knows. The peer relay still needs a grant.
    ///
    /// A relay that other hosts can reach needs this or a source of admission, or it does not start.
    pub fn admit_anyone(mut self, admit: bool) -> Self {
        self.0.admit_anyone = admit;
        self
    }

    /// Admits the keys in a file: one on each line, and after it a tenant if it has one. `#` starts a comment.
    ///
    /// Call it again for each further file. `TENANT=PATH` names the tenant of the lines that name none.
    pub fn allow_keys_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.keys_files.push(split_path(path.into()));
        self
    }

    /// Admits the keys that an HTTP or HTTPS URL allows, such as Headscale's `/verify`.
    ///
    /// Call it again for each further URL. `TENANT=URL` names the tenant of the keys that it admits.
    pub fn verify_url(mut self, url: impl Into<String>) -> Self {
        let url = url.into();
        let (tenant, url) = tenant::split(&url);
        self.0.verify_urls.push(Tenanted { tenant: tenant.map(str::to_owned), value: url.into() });
        self
    }

    /// Admits the nodes that the tailscaled at this Unix socket knows.
    ///
    /// Call it again for each further socket. `TENANT=PATH` names the tenant of the keys that it admits.
    pub fn tailscaled_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.tailscaled_sockets.push(split_path(path.into()));
        self
    }

    /// Whether a verify URL that cannot be reached admits everyone. An HTTP error never does. Off by default.
    pub fn fail_open(mut self, fail_open: bool) -> Self {
        self.0.fail_open = fail_open;
        self
    }

    /// Whether every source of admission must agree. By default any one may admit.
    pub fn require_all_checks(mut self, require_all: bool) -> Self {
        self.0.require_all_checks = require_all;
        self
    }

    /// As [`Self::allow_keys_file`], with the tenant as an argument. `path` is taken as it is.
    pub fn tenant_keys_file(mut self, tenant: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.0.keys_files.push(Tenanted { tenant: Some(tenant.into()), value: path.into() });
        self
    }

    /// As [`Self::verify_url`], with the tenant as an argument. `url` is taken as it is.
    pub fn tenant_verify_url(mut self, tenant: impl Into<String>, url: impl Into<String>) -> Self {
        self.0.verify_urls.push(Tenanted { tenant: Some(tenant.into()), value: url.into() });
        self
    }

    /// As [`Self::tailscaled_socket`], with the tenant as an argument. `path` is taken as it is.
    pub fn tenant_tailscaled_socket(mut self, tenant: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.0.tailscaled_sockets.push(Tenanted { tenant: Some(tenant.into()), value: path.into() });
        self
    }

    /// Lets clients whom no source of admission knows ask for peer-relay endpoints, as `relayd-client` does.
    ///
    /// A key that a tailnet admitted still needs that tailnet's grant, and one that got in only because its
    /// verify URL was unreachable gets no endpoint.
    pub fn allocate_for_anyone(mut self, allocate: bool) -> Self {
        self.0.allocate_for_anyone = allocate;
        self
    }
}

fn split_path(given: PathBuf) -> Tenanted<PathBuf> {
    match given.to_str().map(tenant::split) {
        Some((Some(tenant), path)) => Tenanted { tenant: Some(tenant.into()), value: path.into() },
        _ => Tenanted { tenant: None, value: given },
    }
}
