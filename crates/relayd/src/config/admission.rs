use std::path::PathBuf;

use relayd_common::limits::admission::{SOURCES, TENANT_BYTES};
use relayd_common::tenant;

use super::settings::{Settings, Tenanted};
use crate::Error;
use crate::api::{Hook, invalid};

pub(crate) struct AdmissionOptions {
    pub keys_files: Vec<Tenanted<PathBuf>>,
    pub tailscaled_sockets: Vec<Tenanted<PathBuf>>,
    pub verify_urls: Vec<Tenanted<String>>,
    pub hook: Option<Hook>,
    pub admit_anyone: bool,
    /// Never set without a verify URL.
    pub fail_open: bool,
    pub require_all: bool,
}

impl AdmissionOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Self, Error> {
        let paths = settings.keys_files.iter().chain(&settings.tailscaled_sockets).map(|path| &path.tenant);
        let tenants: Vec<_> = paths.chain(settings.verify_urls.iter().map(|url| &url.tenant)).collect();
        if tenants.len() > SOURCES {
            return Err(invalid(format!("too many sources of admission: configure at most {SOURCES}")));
        }
        if let Some(name) = tenants.into_iter().flatten().find(|name| !tenant::is_name(name)) {
            return Err(invalid(format!(
                "the tenant name {name:?} needs 1 to {TENANT_BYTES} letters, digits, - or _"
            )));
        }
        Ok(Self {
            keys_files: settings.keys_files.clone(),
            tailscaled_sockets: settings.tailscaled_sockets.clone(),
            verify_urls: settings.verify_urls.clone(),
            hook: settings.hook.clone(),
            admit_anyone: settings.admit_anyone,
            fail_open: settings.fail_open && !settings.verify_urls.is_empty(),
            require_all: settings.require_all_checks,
        })
    }
}
