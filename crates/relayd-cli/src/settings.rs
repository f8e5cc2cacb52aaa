//! Fills in the defaults that depend on other options, and describes the relay to the library.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use relayd::{Builder, Relay, Tls};

use crate::address::{Listen, every_interface};
use crate::config::{ADMIN_TOKEN_VARIABLE, text, variable};
use crate::options::{Options, TlsMode};

pub fn builder(options: &Options) -> Result<Builder, String> {
    let address = |given: Option<Listen>, local: u16, public: u16| match given {
        Some(Listen(address)) => address,
        None if options.hostname.is_some() => Some(every_interface(public)),
        None => Some(SocketAddr::from((Ipv4Addr::LOCALHOST, local))),
    };
    let mut builder = Relay::builder().tls(tls(options)?).io(options.io.into()).state_dir(state_dir(options));
    builder = builder.ktls(options.ktls.into());
    builder = set(builder, Builder::hostname, options.hostname.clone());
    builder = set(builder, Builder::derp, address(options.listen, 3340, 443));
    builder = options.certificates.configure(builder, options);
    builder = set(builder, Builder::stun, address(options.stun, 3478, 3478));
    builder = set(builder, Builder::peer_relay, address(options.peer_relay, 7777, 7777));
    builder = set(builder, Builder::advertise, options.advertise.iter().map(|address| address.trim()));
    builder = options.wireguard.configure(builder);
    builder = set(builder, Builder::admin, options.admin.0);
    builder = options.proxies.configure(builder);
    builder = options.site.configure(builder);
    builder = options.admission.configure(builder);
    builder = builder.limits(options.rates.limits()?);
    builder = builder.pin_cpus(options.pin_cpus.clone());
    builder = set(builder, Builder::tcp_congestion, options.tcp_congestion.as_deref().map(str::to_lowercase));
    builder = set(builder, Builder::udp_buffer, options.udp_buffer);
    builder = set(builder, Builder::memory_limit, options.memory_limit);
    Ok(set(builder, Builder::shards, options.shards.map(usize::from)))
}

/// Apart from [`builder`], so that a command which serves nothing needs no access to secrets.
pub fn with_secrets(builder: Builder, options: &Options) -> Result<Builder, String> {
    #[cfg(feature = "tailnet")]
    let builder = options.tailnets.configure(builder)?;
    #[cfg(not(feature = "tailnet"))]
    if variable(crate::config::AUTH_KEY_VARIABLE).is_some() {
        return Err(
            "this relayd was built without the tailnet feature; unset TS_AUTHKEY to run an open relay".into(),
        );
    }
    let builder = set(builder, Builder::mesh_with, &options.mesh_with);
    let builder =
        set(builder, Builder::mesh_key, options.mesh_key_file.as_deref().map(text::read).transpose()?);
    let builder = options.certificates.with_secrets(builder, options.tls)?;
    Ok(set(builder, Builder::admin_token, admin_token(options)?))
}

pub fn admin_token(options: &Options) -> Result<Option<String>, String> {
    let token = match &options.admin_token_file {
        Some(path) => Some(text::read(path)?),
        None => variable(ADMIN_TOKEN_VARIABLE).map(|token| token.to_string_lossy().into_owned()),
    };
    Ok(token.map(|token| token.trim().to_owned()))
}

pub fn state_dir(options: &Options) -> PathBuf {
    // systemd sets STATE_DIRECTORY, to a list.
    let of_service = || std::env::split_paths(&variable("STATE_DIRECTORY")?).next();
    let under =
        |name, rest| variable(name).map(|base| PathBuf::from(base).join(rest)).filter(|p| p.is_absolute());
    (options.state_dir.clone())
        .or_else(of_service)
        .or_else(|| under("XDG_STATE_HOME", "relayd"))
        .or_else(|| under("HOME", ".local/state/relayd"))
        .unwrap_or_else(|| "/var/lib/relayd".into())
}

pub fn set<T>(
    builder: Builder,
    setter: fn(Builder, T) -> Builder,
    values: impl IntoIterator<Item = T>,
) -> Builder {
    values.into_iter().fold(builder, setter)
}

fn tls(options: &Options) -> Result<Tls, String> {
    let has_files = options.cert.is_some() || options.key.is_some();
    let mode = options.tls.unwrap_or(if has_files { TlsMode::Files } else { TlsMode::SelfSigned });
    if has_files && mode != TlsMode::Files {
        tracing::warn!("--cert and --key are not used, because --tls is not files");
    }
    match (mode, options.cert.clone(), options.key.clone()) {
        (TlsMode::SelfSigned, ..) => Ok(Tls::SelfSigned),
        (TlsMode::Acme, ..) => Ok(Tls::Acme(options.certificates.acme())),
        (TlsMode::Off, ..) => Ok(Tls::Off),
        (TlsMode::Files, Some(cert), Some(key)) => Ok(Tls::Files { cert, key }),
        (TlsMode::Files, ..) => Err("a certificate from files needs both --cert and --key".to_owned()),
    }
}
