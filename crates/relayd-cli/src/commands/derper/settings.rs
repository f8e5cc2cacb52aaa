//! Describes to the library the server that derper would be with these flags and variables.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use relayd::{Builder, Relay, Tls, Verdict};
use relayd_dial::ServerUrl;

use super::flags::Flags;
use super::listeners::Listeners;
use super::{certificate, rates};
use crate::options::set;
use crate::values::text::{self, parse_home, variable};

const ROOTS_KEY_FILE: &str = "/var/lib/derper/derper.key";
const TAILSCALED_SOCKET: &str = "/var/run/tailscale/tailscaled.sock";
/// What Go makes of a keep-alive time of 0.
const GO_KEEPALIVE: Duration = Duration::from_secs(15);
/// Linux takes no more.
const LONGEST_KEEPALIVE: Duration = Duration::from_secs(9 * 3600);

pub fn builder(flags: &Flags) -> Result<Builder, String> {
    refuse_fleet_flags(flags)?;
    let listeners = Listeners::of(flags)?;
    let mut builder = Relay::builder().derp(listeners.derp).tls(Tls::Off);
    if listeners.tls {
        let (tls, hostname) = (certificate::tls(flags)?, flags.text("hostname"));
        // With files of its own derper takes any text, which then only says what they are called.
        let is_used = !matches!(tls, Tls::Files { .. }) || ServerUrl::is_host(hostname);
        builder = set(builder.tls(tls), Builder::hostname, is_used.then_some(hostname));
    }
    builder = set(builder, Builder::http, listeners.http);
    builder = set(builder, Builder::stun, listeners.stun);
    builder = builder.limits(rates::limits(flags, listeners.tls)?);
    if !flags.is_on("dev") {
        builder = builder.derper_key_file(key_file(flags)?);
    }
    Ok(timeouts(pages(mesh(admission(builder, flags), flags)?, flags)?, flags))
}

fn refuse_fleet_flags(flags: &Flags) -> Result<(), String> {
    if flags.optional("secrets-url").is_some() && !flags.is_on("dev") {
        return Err(
            "-secrets-url is for setec, which serves Tailscale's own fleet; give the mesh key with -mesh-psk-file".into()
        );
    }
    for name in ["ace", "tcp-save-syn"].into_iter().filter(|name| flags.is_on(name)) {
        tracing::warn!("-{name} has no effect on relayd");
    }
    Ok(())
}

/// As `loadConfig` in cmd/derper.
fn key_file(flags: &Flags) -> Result<&str, &'static str> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let is_root = status.lines().any(|line| line.starts_with("Uid:\t0\t"));
    flags.optional("c").or(is_root.then_some(ROOTS_KEY_FILE)).ok_or("give the path of the key file with -c")
}

fn admission(mut builder: Builder, flags: &Flags) -> Builder {
    if flags.is_on("verify-clients") {
        builder = builder.tailscaled_socket(flags.optional("socket").unwrap_or(TAILSCALED_SOCKET));
    }
    if let Some(url) = flags.optional("verify-client-url") {
        builder = builder.verify_url(url).fail_open(flags.is_on("verify-client-url-fail-open"));
    }
    let refused: Vec<String> = list(flags.text("disallow-app-names")).into_iter().map(String::from).collect();
    let has_check =
        flags.is_on("verify-clients") || flags.optional("verify-client-url").is_some() || !refused.is_empty();
    if !refused.is_empty() {
        builder = builder.admission(move |applicant| {
            std::future::ready(match applicant.app_name.is_some_and(|name| refused.contains(&name)) {
                true => Verdict::refuse("this relay does not serve this application."),
                false => Verdict::admit(),
            })
        });
    }
    // derper is open unless a flag says otherwise.
    builder.require_all_checks(true).admit_anyone(!has_check)
}

fn mesh(builder: Builder, flags: &Flags) -> Result<Builder, String> {
    let key = if flags.is_on("dev") {
        text_variable("TAILSCALE_DERPER_MESH_KEY")
    } else {
        mesh_key_file(flags).map(|path| text::read(&path)).transpose()?
    };
    let key = key.as_deref().map(str::trim).filter(|key| !key.is_empty());
    let peers = list(flags.text("mesh-with"));
    if key.is_none() && !peers.is_empty() {
        return Err(
            "-mesh-with needs a key in -mesh-psk-file, or with -dev in TAILSCALE_DERPER_MESH_KEY".to_owned()
        );
    }
    Ok(set_usable(set(builder, Builder::mesh_key, key), Builder::mesh_with, peers))
}

/// The default is that of `defaultMeshPSKFile` in cmd/derper.
fn mesh_key_file(flags: &Flags) -> Option<PathBuf> {
    if flags.is_given("mesh-psk-file") {
        return flags.optional("mesh-psk-file").map(PathBuf::from);
    }
    let homes = ["/home/derp".into(), variable("HOME").unwrap_or_default()];
    homes.iter().map(|home| Path::new(home).join("keys/derp-mesh.key")).find(|path| path.exists())
}

fn pages(mut builder: Builder, flags: &Flags) -> Result<Builder, String> {
    let home = parse_home(flags.text("home")).map_err(|fix| format!("-home is not valid: {fix}"))?;
    builder = set_usable(builder, Builder::bootstrap_dns, list(flags.text("bootstrap-dns-names")));
    builder = set_usable(
        builder,
        Builder::unpublished_bootstrap_dns,
        list(flags.text("unpublished-bootstrap-dns-names")),
    );
    for ranges in ["TS_ALLOW_DEBUG_IP", "TS_DEBUG_TRUSTED_CIDRS"].into_iter().filter_map(text_variable) {
        builder = set(builder, Builder::varz_allow, list(&ranges));
    }
    builder = set(builder, Builder::varz_key_file, variable("TS_DEBUG_KEY_PATH"));
    Ok(set_usable(builder, Builder::home, [home])
        .home_on_every_path(true)
        .retired(!flags.is_on("derp"))
        .varz(true))
}

fn timeouts(builder: Builder, flags: &Flags) -> Builder {
    let keepalive = flags
        .time("tcp-keepalive-time")
        .map(|idle| if idle.is_zero() { GO_KEEPALIVE } else { idle.min(LONGEST_KEEPALIVE) });
    // A negative one is none.
    let limit = |name| flags.time(name).unwrap_or_default();
    let builder = set(builder, Builder::tcp_keepalive, keepalive);
    builder.tcp_user_timeout(limit("tcp-user-timeout")).tcp_write_timeout(limit("tcp-write-timeout"))
}

/// derper serves on beside a name that it can never look up or dial, so such a value is left out with a warning.
fn set_usable<T: Clone>(
    builder: Builder,
    method: fn(Builder, T) -> Builder,
    values: impl IntoIterator<Item = T>,
) -> Builder {
    let alone =
        || Relay::builder().derp((Ipv4Addr::LOCALHOST, 0).into()).tls(Tls::Off).mesh_key("1".repeat(64));
    let is_usable = |value: &T| {
        method(alone(), value.clone())
            .check()
            .inspect_err(|error| tracing::warn!("left out: {error}"))
            .is_ok()
    };
    values.into_iter().filter(is_usable).fold(builder, method)
}

fn list(text: &str) -> Vec<&str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
}

fn text_variable(name: &str) -> Option<String> {
    variable(name).map(|value| value.to_string_lossy().into_owned())
}
