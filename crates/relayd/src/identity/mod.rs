//! Who the relay is: its DERP key and its certificate, and where they are kept.

mod acme;
mod certificate;
mod files;
mod generate;
mod host;
mod self_signed;
mod server_key;
mod state_dir;
mod tls;

use std::sync::Arc;

use relayd_runtime::HandshakeStream;
use relayd_wire::key::SecretKey;
use rustls::ServerConfig;

pub use self::acme::Acme;
use self::acme::Issuer;
use self::files::Files;
pub(crate) use self::host::Host;
pub(crate) use self::state_dir::StateDir;
use self::tls::Resolver;
use crate::builder::Settings;
use crate::context::Context;
use crate::{Error, Tls};

pub(crate) struct Identity {
    pub key: SecretKey,
    /// None if TLS or DERP is off.
    pub tls: Option<Arc<ServerConfig>>,
    source: Source,
}

enum Source {
    Off,
    Fixed(Arc<Resolver>),
    Files(Files),
    Acme(Box<Issuer>),
}

impl Source {
    fn resolver(&self) -> Option<&Arc<Resolver>> {
        match self {
            Self::Off => None,
            Self::Fixed(resolver) | Self::Files(Files { resolver, .. }) => Some(resolver),
            Self::Acme(issuer) => Some(&issuer.resolver),
        }
    }
}

impl Identity {
    /// Reads the key and the certificate, and makes those that do not exist yet.
    pub fn load(settings: &Settings) -> Result<Self, Error> {
        let host = Host::of(settings)?;
        let state = StateDir::of(settings)?;
        let key = server_key::load_or_make(settings, state.as_ref())?;
        let server = key.node_key();
        let source = match tls_in_use(settings) {
            Tls::Off => Source::Off,
            Tls::SelfSigned => {
                let certificate = self_signed::load_or_make(state.as_ref(), host.as_ref())?;
                certificate.warn_if_refused(host.as_ref());
                Source::Fixed(Resolver::new(certificate, server)?)
            }
            Tls::Files { cert, key } => Source::Files(Files::load(cert, key, host, server)?),
            Tls::FilesOrSelfSigned { cert, .. } if settings.rehearsal && !cert.exists() => Source::Off,
            Tls::FilesOrSelfSigned { cert, key } => {
                self_signed::make_files(cert, key, host.as_ref())?;
                Source::Files(Files::load(cert, key, host, server)?)
            }
            Tls::Acme(acme) => Source::Acme(Box::new(Issuer::load(acme, state, host, server)?)),
        };
        let acme = matches!(source, Source::Acme(_));
        let tls = source.resolver().map(|resolver| tls::server_config(resolver.clone(), acme)).transpose()?;
        Ok(Self { key, tls, source })
    }

    /// Reads certificate files again, or makes an ACME order that is due skip its pause. On an error the old
    /// certificate stays.
    pub fn reload_certificate(&self) -> Result<(), Error> {
        match &self.source {
            Source::Files(files) => files.reload()?,
            Source::Acme(issuer) => issuer.wake.notify_one(),
            Source::Off | Source::Fixed(_) => {}
        }
        Ok(())
    }

    pub fn certificate_days_left(&self) -> Option<f64> {
        Some(self.source.resolver()?.days_left())
    }

    /// The answer to the HTTP-01 challenge with this token, while it is under way.
    pub fn http_challenge(&self, token: &str) -> Option<String> {
        self.source.resolver()?.http_answer(token)
    }

    /// `sha256-raw:<hex>`, if the certificate is self-signed.
    pub fn pin(&self) -> Option<String> {
        self.source.resolver()?.pin()
    }

    /// The pin that [`Identity::load`] would give, found without writing anything.
    pub fn stored_pin(settings: &Settings) -> Result<Option<String>, Error> {
        match tls_in_use(settings) {
            Tls::Off | Tls::Acme(_) => Ok(None),
            Tls::SelfSigned => {
                let state = StateDir::of(settings)?;
                Ok(self_signed::load(state.as_ref(), Host::of(settings)?.as_ref())?.pin)
            }
            Tls::Files { cert, .. } | Tls::FilesOrSelfSigned { cert, .. } => certificate::pin_of_file(cert),
        }
    }
}

pub(crate) fn tls_in_use(settings: &Settings) -> &Tls {
    if settings.derp.is_some() { &settings.tls } else { &Tls::Off }
}

/// Follows the certificate files, or renews through ACME, for as long as the relay runs.
pub(crate) async fn maintain(context: Arc<Context>) {
    match &context.identity.source {
        Source::Files(files) => files.watch().await,
        Source::Acme(issuer) => issuer.keep_fresh(context.addresses).await,
        Source::Off | Source::Fixed(_) => {}
    }
}

/// Whether this is a TLS-ALPN-01 check. If so it has been answered, and the connection must carry no more.
pub(crate) async fn answer_challenge(stream: &mut HandshakeStream) -> bool {
    let challenge = stream.application_protocol() == Some(tls::ACME_PROTOCOL);
    // The authority hangs up once the handshake is done.
    while challenge && stream.buffered().is_empty() && stream.fill().await.is_ok() {}
    challenge
}
