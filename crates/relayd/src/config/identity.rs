use std::path::PathBuf;

use super::settings::Settings;
use crate::api::Host;
use crate::{Error, Tls};

pub(crate) struct StateOptions {
    pub directory: Option<PathBuf>,
    /// Whether writes are only pretended.
    pub dry_run: bool,
}

impl StateOptions {
    pub fn of(settings: &Settings) -> Self {
        Self { directory: settings.state_dir.clone(), dry_run: settings.dry_run }
    }
}

pub(crate) struct IdentityOptions {
    pub host: Option<Host>,
    /// [`Tls::Off`] if DERP is off.
    pub tls: Tls,
    /// derper's key file, in place of the state directory's.
    pub key_file: Option<PathBuf>,
}

impl IdentityOptions {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        Ok(Self {
            host: settings.hostname.as_deref().map(Host::parse).transpose()?,
            tls: if settings.derp.is_some() { settings.tls.clone() } else { Tls::Off },
            key_file: settings.key_file.clone(),
        })
    }
}
