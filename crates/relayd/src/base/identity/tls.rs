use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};

use super::certificate::{Certificate, unix_now};
use super::generate;
use crate::api::{Host, Pinned};
use crate::{Error, ErrorKind, NodeKey};

/// The application protocol of a TLS-ALPN-01 check.
pub(super) const ACME_PROTOCOL: &[u8] = b"acme-tls/1";
const HTTP_PROTOCOL: &[u8] = b"http/1.1";

/// The answer to the ACME challenge that is under way.
#[derive(Debug)]
pub(super) enum Proof {
    Http { token: String, answer: String },
    Tls(Arc<CertifiedKey>),
}

/// Gives every client the current certificate, unless it asks for the next one's name. The certificate sits behind a
/// lock so that it can change under a `ServerConfig` that connections already share.
#[derive(Debug)]
pub(super) struct Resolver {
    current: RwLock<Certificate>,
    next: RwLock<Option<Certificate>>,
    meta: CertificateDer<'static>,
    proof: RwLock<Option<Proof>>,
    pub renewal_error: Mutex<Option<String>>,
}

impl Resolver {
    pub fn new(certificate: Certificate, server: NodeKey) -> Result<Arc<Self>, Error> {
        let meta = generate::meta(server)?;
        Ok(Arc::new(Self {
            current: RwLock::new(certificate.with_meta(&meta)),
            meta,
            next: RwLock::default(),
            proof: RwLock::default(),
            renewal_error: Mutex::default(),
        }))
    }

    /// Connections that exist are not touched.
    pub fn replace(&self, certificate: Certificate) {
        *self.renewal_error.lock() = None;
        let pin = certificate.pin.clone();
        let old = std::mem::replace(&mut *self.current.write(), certificate.with_meta(&self.meta));
        tracing::info!(days_left = self.days_left().round(), "serving a new certificate");
        if pin != old.pin && self.next.read().as_ref().is_none_or(|next| next.pin != pin) {
            tracing::warn!(
                "the certificate's pin is now {}: update the DERP map",
                pin.as_deref().unwrap_or("gone")
            );
        }
    }

    /// The same, unless clients would refuse it and do not refuse the one in use.
    pub fn renew(&self, certificate: Certificate, host: Option<&Host>) -> Result<(), String> {
        if let Some(fault) = certificate.is_worse_than(&self.current.read(), host) {
            return Err(fault);
        }
        certificate.warn_if_refused(host);
        self.replace(certificate);
        Ok(())
    }

    pub fn offer_next(&self, next: Option<Certificate>) {
        let mut offered = self.next.write();
        if let Some(next) =
            next.as_ref().filter(|next| offered.as_ref().is_none_or(|old| old.pin != next.pin))
        {
            tracing::info!(
                server_name = next.server_name,
                pin = next.pin,
                "also serving the next certificate"
            );
        }
        *offered = next;
    }

    /// The current one first.
    pub fn pins(&self) -> Vec<Pinned> {
        let current = self.current.read().pinned();
        current.into_iter().chain(self.next.read().as_ref().and_then(Certificate::pinned)).collect()
    }

    pub fn pin(&self) -> Option<String> {
        self.current.read().pin.clone()
    }

    pub fn misses(&self, host: &Host) -> bool {
        self.current.read().misses(host)
    }

    pub fn valid(&self) -> Option<Range<i64>> {
        self.current.read().valid.clone()
    }

    pub fn days_left(&self) -> f64 {
        self.valid().map_or(0.0, |valid| (valid.end - unix_now()) as f64 / 86_400.0)
    }

    pub fn offer(&self, proof: Option<Proof>) {
        *self.proof.write() = proof;
    }

    pub fn http_answer(&self, asked: &str) -> Option<String> {
        match &*self.proof.read() {
            Some(Proof::Http { token, answer }) if token == asked => Some(answer.clone()),
            _ => None,
        }
    }
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        // An authority offers no other protocol (RFC 8737).
        if hello.alpn().is_some_and(|offered| offered.eq([ACME_PROTOCOL]))
            && let Some(Proof::Tls(answer)) = &*self.proof.read()
        {
            return Some(answer.clone());
        }
        if let (Some(asked), Some(next)) = (hello.server_name(), &*self.next.read())
            && next.server_name.as_deref() == Some(asked)
        {
            return Some(next.certified.clone());
        }
        Some(self.current.read().certified.clone())
    }
}

/// Serves one connection during a rotation, and sees whether its client has the new entry.
#[derive(Debug)]
pub(crate) struct Witness {
    resolver: Arc<Resolver>,
    next_name: String,
    has_seen_it: AtomicBool,
}

impl Witness {
    pub(super) fn of(resolver: &Arc<Resolver>) -> Option<Arc<Self>> {
        let next_name = resolver.next.read().as_ref()?.server_name.clone()?;
        Some(Arc::new(Self { resolver: resolver.clone(), next_name, has_seen_it: false.into() }))
    }

    pub(super) fn rotation(&self) -> u32 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.next_name) as u32
    }

    /// The rotation, if the client has asked for the next certificate, or has named its node as the one that it could not reach.
    pub fn known_rotation(&self, ideal_node: Option<&str>) -> Option<u32> {
        (self.has_seen_it.load(Relaxed) || ideal_node == Some(&self.next_name)).then(|| self.rotation())
    }
}

impl ResolvesServerCert for Witness {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.has_seen_it.store(hello.server_name() == Some(&self.next_name), Relaxed);
        self.resolver.resolve(hello)
    }
}

pub(super) fn server_config(resolver: Arc<Resolver>, acme: bool) -> Result<Arc<ServerConfig>, Error> {
    // The provider is named because an embedding program may have installed another, or none.
    let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_protocol_versions(&[&TLS13, &TLS12])
        .map_err(|cause| Error::new(ErrorKind::System, format!("cannot set up TLS: {cause}")))?
        .with_no_client_auth()
        .with_cert_resolver(resolver);
    config.alpn_protocols = vec![HTTP_PROTOCOL.to_vec()];
    config.alpn_protocols.extend(acme.then(|| ACME_PROTOCOL.to_vec()));
    // Stock clients never resume, so tickets and a cache would only cost login time and memory.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}
