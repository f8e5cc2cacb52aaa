use std::sync::Arc;

use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};

use super::certificate::Certificate;
use crate::{Error, ErrorKind};

/// Gives every client the current certificate, whatever name it asks for. The certificate sits behind a
/// lock so that it can change under a `ServerConfig` that connections already share.
#[derive(Debug)]
pub(super) struct Resolver(RwLock<Certificate>);

impl Resolver {
    pub fn new(certificate: Certificate) -> Self {
        Self(RwLock::new(certificate))
    }

    pub fn pin(&self) -> Option<String> {
        self.0.read().pin.clone()
    }
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().certified.clone())
    }
}

pub(super) fn server_config(resolver: Arc<Resolver>) -> Result<Arc<ServerConfig>, Error> {
    // The provider is named because an embedding program may have installed another, or none.
    let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_protocol_versions(&[&TLS13, &TLS12])
        .map_err(|cause| Error::new(ErrorKind::System, format!("cannot set up TLS: {cause}")))?
        .with_no_client_auth()
        .with_cert_resolver(resolver);
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    // Stock clients never resume, so tickets and a cache would only cost login time and memory.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}
