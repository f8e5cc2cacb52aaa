//! Who may use DERP, and the admin listener.

use std::net::SocketAddr;
use std::path::PathBuf;

use relayd_common::limits::admission::{SOURCES, TENANT_BYTES};
use relayd_common::tenant;

use super::settings::{Settings, Tenanted};
use crate::Error;
use crate::api::{Hook, Host, invalid};

pub(crate) struct AdmissionOptions {
    pub keys_files: Vec<Tenanted<PathBuf>>,
    pub tailscaled_sockets: Vec<Tenanted<PathBuf>>,
    pub verify_urls: Vec<Tenanted<String>>,
    pub hook: Option<Hook>,
    pub invitations: bool,
    pub admit_anyone: bool,
    /// Never set without a verify URL.
    pub fail_open: bool,
    pub require_all: bool,
}

impl AdmissionOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Self, Error> {
        let paths = settings.keys_files.iter().chain(&settings.tailscaled_sockets).map(|path| &path.tenant);
        let tenants: Vec<_> = paths.chain(settings.verify_urls.iter().map(|url| &url.tenant)).collect();
        let has_source = !tenants.is_empty() || settings.hook.is_some() || settings.invitations;
        if tenants.len() > SOURCES {
            return Err(invalid(format!("too many sources of admission: configure at most {SOURCES}")));
        }
        if let Some(name) = tenants.into_iter().flatten().find(|name| !tenant::is_name(name)) {
            return Err(invalid(format!(
                "the tenant name {name:?} needs 1 to {TENANT_BYTES} letters, digits, - or _"
            )));
        }
        #[cfg(feature = "tailnet")]
        let has_source = has_source || !settings.tailnets.is_empty();
        if let Some(how) = way_in(settings).filter(|_| !has_source && !settings.admit_anyone) {
            return Err(invalid(format!(
                "others can reach this relay ({how}), and nothing says who may use it. Add one line: control-url = \"URL\" \
                 for a tailnet's nodes, allow-keys-file = \"FILE\" for a list of keys, verify-url = \"URL\" to ask Headscale, \
                 invitations = true for tunnels, or admit-anyone = true (--admit-anyone) for a relay that is open to all"
            )));
        }
        Ok(Self {
            keys_files: settings.keys_files.clone(),
            tailscaled_sockets: settings.tailscaled_sockets.clone(),
            verify_urls: settings.verify_urls.clone(),
            hook: settings.hook.clone(),
            invitations: settings.invitations,
            admit_anyone: settings.admit_anyone,
            fail_open: settings.fail_open && !settings.verify_urls.is_empty(),
            require_all: settings.require_all_checks,
        })
    }
}

/// What shows that other hosts can reach the DERP listener.
fn way_in(settings: &Settings) -> Option<String> {
    let listen = settings.derp?;
    let is_local = |host: &Host| match host {
        Host::Ip(ip) => ip.is_loopback(),
        Host::Name(name) => name == "localhost",
    };
    let host = settings.hostname.as_deref().and_then(|name| Host::parse(name).ok());
    if let Some(host) = host.filter(|host| !is_local(host)) {
        Some(format!("its hostname is {host}"))
    } else if !listen.ip().to_canonical().is_loopback() {
        Some(format!("it listens on {listen}"))
    } else if let Some(ip) = settings.public_ips.iter().find(|ip| !ip.is_loopback()) {
        Some(format!("its public address is {ip}"))
    } else {
        (!settings.trusted_proxies.is_empty() || settings.public_derp_port.is_some())
            .then(|| "it is behind a proxy".into())
    }
}

#[derive(Clone)]
pub(crate) struct AdminOptions {
    pub listen: SocketAddr,
    pub token: Option<String>,
}

impl AdminOptions {
    /// Refuses settings that would make the listener impossible to use.
    pub(super) fn parse(settings: &Settings) -> Result<Option<Self>, Error> {
        let Some(listen) = settings.admin else { return Ok(None) };
        match settings.admin_token.as_deref() {
            Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(invalid(
                    "the admin token must be one word of printable ASCII; make one with openssl rand -hex 32",
                ))
            }
            _ => Ok(Some(Self { listen, token: settings.admin_token.clone() })),
        }
    }
}
