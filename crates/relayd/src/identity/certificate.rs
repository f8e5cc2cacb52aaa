use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use x509_parser::parse_x509_certificate;

use super::state_dir::{read_text, storage};
use super::{Host, generate};
use crate::{Error, NodeKey};

/// A chain with its private key.
#[derive(Debug)]
pub(super) struct Certificate {
    pub certified: Arc<CertifiedKey>,
    /// Only a self-signed one has a pin: an issued one is renewed, which would break it.
    pub pin: Option<String>,
}

impl Certificate {
    pub fn from_files(cert: &Path, key: &Path) -> Result<Self, Error> {
        Self::from_pem(&read_text(cert)?, &read_text(key)?).map_err(|cause| {
            storage(format!(
                "cannot use the certificate {} with the key {}: {cause}; \
                 give a PEM chain, leaf first, and the leaf's unencrypted PEM key",
                cert.display(),
                key.display()
            ))
        })
    }

    /// The error never quotes the text, which holds a secret.
    pub fn from_pem(chain: &str, key: &str) -> Result<Self, String> {
        let (chain, pin) = parse_chain(chain)?;
        let key =
            PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "no whole private key was found")?;
        match CertifiedKey::from_der(chain, key, &default_provider()) {
            Ok(certified) => Ok(Self { certified: Arc::new(certified), pin }),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err("the key does not belong to the certificate".into())
            }
            Err(cause) => Err(cause.to_string()),
        }
    }

    /// Appends the meta certificate, except beside a pin, where the first pinning clients refuse it.
    pub fn with_meta(mut self, server: NodeKey) -> Result<Self, Error> {
        if self.pin.is_none() {
            Arc::make_mut(&mut self.certified).cert.push(generate::meta(server)?);
        }
        Ok(self)
    }

    /// Says now what clients would otherwise say only in their own logs.
    pub fn warn_if_refused(&self, host: Option<&Host>) {
        let Some(leaf) = self.certified.cert.first() else { return };
        if let Ok((_, parsed)) = parse_x509_certificate(leaf)
            && !parsed.validity().is_valid()
        {
            let (from, to) = (parsed.validity().not_before, parsed.validity().not_after);
            tracing::warn!("clients will refuse the certificate: it is valid from {from} to {to}; renew it");
        }
        let checked = host.filter(|host| self.pin.is_none() || matches!(host, Host::Name(_)));
        if let Some(host) = checked
            && let Ok(name) = ServerName::try_from(host.to_string())
            && let Ok(parsed) = ParsedCertificate::try_from(leaf)
            && rustls::client::verify_server_name(&parsed, &name).is_err()
        {
            tracing::warn!("clients may refuse the certificate: it does not name {host}; use one that does");
        }
    }
}

pub(super) fn pin_of_file(cert: &Path) -> Result<Option<String>, Error> {
    let unusable = |cause| storage(format!("cannot use {}: {cause}; give a PEM chain", cert.display()));
    Ok(parse_chain(&read_text(cert)?).map_err(unusable)?.1)
}

fn parse_chain(pem: &str) -> Result<(Vec<CertificateDer<'static>>, Option<String>), &'static str> {
    const MALFORMED: &str = "a certificate is cut short or malformed";
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let mut chain = chain.map_err(|_| MALFORMED)?;
    let leaf = chain.first().ok_or("no certificate was found")?;
    let (_, parsed) = parse_x509_certificate(leaf).map_err(|_| MALFORMED)?;
    let self_signed = parsed.subject().as_raw() == parsed.issuer().as_raw();
    let pin = self_signed.then(|| format!("sha256-raw:{}", hex::encode(digest(&SHA256, leaf))));
    if self_signed {
        // A pinning client refuses any further certificate.
        chain.truncate(1);
    }
    Ok((chain, pin))
}
