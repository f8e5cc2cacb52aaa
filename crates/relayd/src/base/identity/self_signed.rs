//! Self-signed certificates in the state directory.
//!
//! A pinning client checks a DNS name against the certificate, but not an IP address. So each name has a
//! file of its own, all addresses share one, and no change of hostname overwrites a pin.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::certificate::Certificate;
use super::generate;
use crate::api::Host;
use crate::api::storage;
use crate::base::state_dir::StateDir;
use crate::{Error, ErrorKind};

const FOR_ADDRESSES: &str = "self-signed.pem";

pub(super) fn load_or_make(state: Option<&StateDir>, host: Option<&Host>) -> Result<Certificate, Error> {
    let Some(state) = state else {
        let pem = generate::leaf(names(host))?;
        return Certificate::from_pem(&pem, &pem).map_err(|cause| Error::new(ErrorKind::System, cause));
    };
    let file = file_name(host);
    let pem = state.read_or_create(&file, || {
        if let Some(others) = hostnames_kept(state) {
            tracing::warn!(
                "this hostname needs a new certificate, so the pin changes: update the DERP map. \
                 The certificate for {others} is kept, and serves again if the hostname changes back"
            );
        }
        generate::leaf(names(host))
    })?;
    let certificate = parse(state, &file, &pem)?;
    // Whatever the clock says now, no client takes this one.
    if certificate.valid.as_ref().is_none_or(|valid| valid.end > generate::SURELY_PAST) {
        return Ok(certificate);
    }
    let renewed = generate::leaf(names(host))?;
    state.replace(&format!("previous.{file}"), &pem).and_then(|()| state.replace(&file, &renewed))?;
    tracing::warn!(
        "the certificate was made under a wrong clock, so there is a new one: update the DERP map"
    );
    parse(state, &file, &renewed)
}

/// Makes a certificate file if there is none, for the key file if there is one. Overwrites neither.
pub(super) fn make_files(cert: &Path, key: &Path, host: Option<&Host>) -> Result<(), Error> {
    let ((cert_directory, cert_name), (key_directory, key_name)) =
        (StateDir::holding(cert)?, StateDir::holding(key)?);
    if cert_directory.read(cert_name)?.is_some() {
        return Ok(());
    }
    if cert == key {
        return cert_directory.read_or_create(cert_name, || generate::leaf(names(host))).map(drop);
    }
    let key = key_directory.read_or_create(key_name, || Ok(generate::key()?.serialize_pem()))?;
    cert_directory.read_or_create(cert_name, || generate::leaf_for_key(names(host), &key))?;
    // Other programs may take it as a root. It serves all the same if the mode cannot be set.
    let _ = fs::set_permissions(cert, Permissions::from_mode(0o644));
    tracing::info!("made the self-signed certificate {}", cert.display());
    Ok(())
}

pub(super) fn load(state: Option<&StateDir>, host: Option<&Host>) -> Result<Certificate, Error> {
    let Some(state) = state else {
        let message =
            "without a state directory the pin is new at each start; set one, or ask the running relay";
        return Err(Error::new(ErrorKind::Invalid, message));
    };
    let file = file_name(host);
    if let Some(pem) = state.read(&file)? {
        return parse(state, &file, &pem);
    }
    let directory = state.path().display();
    Err(storage(match hostnames_kept(state) {
        Some(others) => format!(
            "{directory} has no certificate for this hostname, only for {others}; \
             give the hostname that the relay runs with"
        ),
        None => format!(
            "{directory} has no certificate yet; run `relayd init` or start the relay once, or give the state directory that it runs with"
        ),
    }))
}

fn parse(state: &StateDir, file: &str, pem: &str) -> Result<Certificate, Error> {
    Certificate::from_pem(pem, pem)
        .map_err(|cause| state.damaged(file, cause, "a new pin, which the DERP map must then be given"))
}

pub(super) fn file_name(host: Option<&Host>) -> String {
    match host {
        Some(Host::Name(name)) => format!("self-signed.{name}.pem"),
        _ => FOR_ADDRESSES.to_owned(),
    }
}

pub(super) fn names(host: Option<&Host>) -> Vec<String> {
    match host {
        Some(host) => vec![host.to_string()],
        None => ["localhost", "127.0.0.1", "::1"].map(String::from).into(),
    }
}

fn hostnames_kept(state: &StateDir) -> Option<String> {
    let hostname = |file: String| match file.as_str() {
        FOR_ADDRESSES => Some("IP addresses".to_owned()),
        _ => Some(file.strip_prefix("self-signed.")?.strip_suffix(".pem")?.to_owned()),
    };
    let kept: Vec<_> = state.names().filter_map(hostname).collect();
    (!kept.is_empty()).then(|| kept.join(", "))
}
