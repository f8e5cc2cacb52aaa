//! Who the relay is: its DERP key and its certificate, and where they are kept.

mod certificate;
mod generate;
mod host;
mod self_signed;
mod state_dir;
mod tls;

use std::sync::Arc;

use relayd_wire::key::SecretKey;
use rustls::ServerConfig;

use self::certificate::Certificate;
pub(crate) use self::host::Host;
pub(crate) use self::state_dir::StateDir;
use self::tls::Resolver;
use crate::builder::Settings;
use crate::{Error, Tls};

const KEY_FILE: &str = "derp.key";

pub(crate) struct Identity {
    pub key: SecretKey,
    /// None if TLS or DERP is off.
    pub tls: Option<Arc<ServerConfig>>,
    resolver: Option<Arc<Resolver>>,
}

impl Identity {
    /// Reads the key and the certificate, and makes those that do not exist yet.
    pub fn load(settings: &Settings) -> Result<Self, Error> {
        let host = Host::of(settings)?;
        let state = settings.state_dir.as_deref().map(StateDir::open).transpose()?;
        let key = state.as_ref().map_or_else(|| Ok(SecretKey::generate()), stored_key)?;
        let certificate = match tls_in_use(settings) {
            Tls::Off => return Ok(Self { key, tls: None, resolver: None }),
            Tls::SelfSigned => self_signed::load_or_make(state.as_ref(), host.as_ref())?,
            Tls::Files { cert, key } => Certificate::from_files(cert, key)?,
        };
        certificate.warn_if_refused(host.as_ref());
        let resolver = Arc::new(Resolver::new(certificate.with_meta(key.node_key())?));
        Ok(Self { key, tls: Some(tls::server_config(resolver.clone())?), resolver: Some(resolver) })
    }

    /// `sha256-raw:<hex>`, if the certificate is self-signed.
    pub fn pin(&self) -> Option<String> {
        self.resolver.as_ref()?.pin()
    }

    /// The pin that [`Identity::load`] would give, found without writing anything.
    pub fn stored_pin(settings: &Settings) -> Result<Option<String>, Error> {
        match tls_in_use(settings) {
            Tls::Off => Ok(None),
            Tls::SelfSigned => {
                let state = settings.state_dir.as_deref().map(StateDir::open).transpose()?;
                Ok(self_signed::load(state.as_ref(), Host::of(settings)?.as_ref())?.pin)
            }
            Tls::Files { cert, .. } => certificate::pin_of_file(cert),
        }
    }
}

fn tls_in_use(settings: &Settings) -> &Tls {
    if settings.derp.is_some() { &settings.tls } else { &Tls::Off }
}

fn stored_key(state: &StateDir) -> Result<SecretKey, Error> {
    let make = || Ok(format!("{}\n", SecretKey::generate().expose_text()));
    let text = state.read_or_create(KEY_FILE, make)?;
    text.parse().map_err(|cause| state.damaged(KEY_FILE, cause, "a new server key"))
}
