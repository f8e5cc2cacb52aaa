//! Who the relay is: its DERP key and its certificate, and where they are kept.

mod acme;
mod certificate;
mod files;
mod generate;
pub(crate) mod rotation;
mod self_signed;
mod tls;

use std::sync::Arc;

use relayd_runtime::HandshakeStream;
use relayd_wire::key::SecretKey;
use rustls::ServerConfig;

use self::acme::Issuer;
use self::certificate::{Certificate, unix_now};
use self::files::Files;
use self::rotation::Stored;
use self::tls::Resolver;
pub(crate) use self::tls::Witness;
use super::state_dir::StateDir;
use crate::api::{Host, Pinned, invalid};
use crate::config::{IdentityOptions, StateOptions};
use crate::{Addresses, Error, Pem, Tls};

pub(crate) struct Identity {
    pub key: SecretKey,
    /// None if TLS or DERP is off.
    pub tls: Option<Arc<ServerConfig>>,
    pub host: Option<Host>,
    source: Source,
}

#[derive(Default)]
pub(crate) struct CertificateHealth {
    /// In seconds from now. None until ACME gives the first.
    pub valid: Option<std::ops::Range<i64>>,
    /// The hostname, if clients check it and the certificate lacks it.
    pub misses: Option<Host>,
    /// Why the last new certificate could not be had, or used.
    pub renewal_error: Option<String>,
}

enum Source {
    Off,
    Fixed(Arc<Resolver>),
    Stored(Stored),
    Files(Files),
    Acme(Box<Issuer>),
}

impl Source {
    fn resolver(&self) -> Option<&Arc<Resolver>> {
        match self {
            Self::Off => None,
            Self::Fixed(resolver)
            | Self::Stored(Stored { resolver, .. })
            | Self::Files(Files { resolver, .. }) => Some(resolver),
            Self::Acme(issuer) => Some(issuer.resolver()),
        }
    }
}

impl Identity {
    /// Reads the key and the certificate, and makes those that do not exist yet.
    pub fn load(options: &IdentityOptions, storage: &StateOptions) -> Result<Self, Error> {
        let host = options.host.clone();
        let state = StateDir::of(storage)?;
        let key = generate::load_or_make(options.key_file.as_deref(), storage, state.as_ref())?;
        let server = key.node_key();
        let source = match &options.tls {
            Tls::Off => Source::Off,
            Tls::SelfSigned => {
                let certificate = self_signed::load_or_make(state.as_ref(), host.as_ref())?;
                certificate.warn_if_refused(host.as_ref());
                let resolver = Resolver::new(certificate, server)?;
                match state {
                    Some(state) => {
                        let stored = Stored { resolver, state, host };
                        stored.refresh()?;
                        Source::Stored(stored)
                    }
                    None => Source::Fixed(resolver),
                }
            }
            Tls::Files { cert, key } => Source::Files(Files::load(cert, key, host, server)?),
            Tls::FilesOrSelfSigned { cert, .. } if storage.dry_run && !cert.exists() => Source::Off,
            Tls::FilesOrSelfSigned { cert, key } => {
                self_signed::make_files(cert, key, host.as_ref())?;
                Source::Files(Files::load(cert, key, host, server)?)
            }
            Tls::Pem(pem) => Source::Fixed(Resolver::new(from_memory(pem, host.as_ref())?, server)?),
            Tls::Acme(acme) => Source::Acme(Box::new(Issuer::load(acme, state, host, server)?)),
        };
        let acme = matches!(source, Source::Acme(_));
        let tls = source.resolver().map(|resolver| tls::server_config(resolver.clone(), acme)).transpose()?;
        Ok(Self { key, tls, host: options.host.clone(), source })
    }

    /// Reads the files that `tls` names, takes its certificate if that is in memory, or makes an ACME order that is
    /// due skip its pause. On an error the old certificate stays.
    pub fn reload_certificate(&self, tls: &Tls) -> Result<(), Error> {
        match &self.source {
            Source::Files(files) => files.reload(match tls {
                Tls::Files { cert, key } | Tls::FilesOrSelfSigned { cert, key } => {
                    Some([cert.clone(), key.clone()])
                }
                _ => None,
            })?,
            Source::Stored(stored) => stored.refresh()?,
            Source::Acme(issuer) => issuer.wake.notify_one(),
            Source::Fixed(resolver) if let Tls::Pem(pem) = tls => {
                let renewed = resolver.renew(from_memory(pem, None)?, self.host.as_ref());
                renewed
                    .map_err(|fault| invalid(format!("clients would refuse the new certificate: {fault}")))?;
            }
            Source::Off | Source::Fixed(_) => {}
        }
        Ok(())
    }

    pub fn certificate_days_left(&self) -> Option<f64> {
        Some(self.source.resolver()?.days_left())
    }

    pub fn certificate_health(&self) -> Option<CertificateHealth> {
        let resolver = self.source.resolver()?;
        Some(CertificateHealth {
            valid: resolver.valid().map(|valid| valid.start - unix_now()..valid.end - unix_now()),
            misses: self.host.clone().filter(|host| resolver.misses(host)),
            renewal_error: resolver.renewal_error.lock().clone(),
        })
    }

    /// The answer to the HTTP-01 challenge with this token, while it is under way.
    pub fn http_challenge(&self, token: &str) -> Option<String> {
        self.source.resolver()?.http_answer(token)
    }

    /// The self-signed certificates that are served: the default, and during a rotation the next.
    pub fn pins(&self) -> Vec<Pinned> {
        self.source.resolver().map(|resolver| resolver.pins()).unwrap_or_default()
    }

    /// Those that [`Identity::load`] would give, found without writing anything.
    pub fn stored_pins(options: &IdentityOptions, storage: &StateOptions) -> Result<Vec<Pinned>, Error> {
        Ok(match &options.tls {
            Tls::Off | Tls::Acme(_) => Vec::new(),
            Tls::SelfSigned => {
                let state = StateDir::of(storage)?;
                let host = options.host.as_ref();
                let next =
                    state.as_ref().map(|state| rotation::load_next(state, host)).transpose()?.flatten();
                let current = self_signed::load(state.as_ref(), host)?;
                [current].iter().chain(&next).filter_map(Certificate::pinned).collect()
            }
            Tls::Files { cert, .. } | Tls::FilesOrSelfSigned { cert, .. } => {
                Vec::from_iter(certificate::pin_of_file(cert)?)
            }
            Tls::Pem(pem) => Vec::from_iter(from_memory(pem, None)?.pinned()),
        })
    }

    /// The TLS config for one connection. During a rotation it notes which entry of the map the client has.
    pub fn tls_for_client(&self) -> (Option<Arc<ServerConfig>>, Option<Arc<Witness>>) {
        let witness = self.source.resolver().and_then(Witness::of);
        let config = self.tls.clone().map(|config| match &witness {
            Some(witness) => {
                let mut config = ServerConfig::clone(&config);
                config.cert_resolver = witness.clone();
                Arc::new(config)
            }
            None => config,
        });
        (config, witness)
    }

    /// Tells the rotation that is under way from every other.
    pub fn rotation(&self) -> Option<u32> {
        Some(Witness::of(self.source.resolver()?)?.rotation())
    }

    /// Follows the certificate files, or renews through ACME, for as long as the relay runs.
    pub async fn maintain(self: Arc<Self>, addresses: Addresses) {
        match &self.source {
            Source::Files(files) => files.watch().await,
            Source::Stored(stored) => stored.watch().await,
            Source::Acme(issuer) => issuer.keep_fresh(addresses).await,
            Source::Off | Source::Fixed(_) => {}
        }
    }
}

fn from_memory(pem: &Pem, host: Option<&Host>) -> Result<Certificate, Error> {
    let certificate = Certificate::from_pem(&pem.chain, &pem.key).map_err(|cause| {
        let fix = "give a PEM chain, leaf first, and the leaf's unencrypted PEM key";
        invalid(format!("cannot use the certificate that was given in memory: {cause}; {fix}"))
    })?;
    certificate.warn_if_refused(host);
    Ok(certificate)
}

/// Whether this is a TLS-ALPN-01 check. If so it has been answered, and the connection must carry no more.
pub(crate) async fn answer_challenge(stream: &mut HandshakeStream) -> bool {
    let challenge = stream.application_protocol() == Some(tls::ACME_PROTOCOL);
    // The authority hangs up once the handshake is done.
    while challenge && stream.buffered().is_empty() && stream.fill().await.is_ok() {}
    challenge
}
