use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use x509_parser::parse_x509_certificate;

use crate::Error;
use crate::api::Host;
use crate::api::storage;
use crate::base::state_dir::read_text;

/// A chain with its private key.
#[derive(Debug)]
pub(super) struct Certificate {
    pub certified: Arc<CertifiedKey>,
    /// Only a self-signed one has a pin: an issued one is renewed, which would break it.
    pub pin: Option<String>,
    /// In Unix seconds. None for a stand-in that no client trusts.
    pub valid: Option<Range<i64>>,
}

impl Certificate {
    /// The error never quotes the text, which holds a secret.
    pub fn from_pem(chain: &str, key: &str) -> Result<Self, String> {
        let Chain { certificates, pin, valid } = parse_chain(chain)?;
        let key =
            PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "no whole private key was found")?;
        match CertifiedKey::from_der(certificates, key, &default_provider()) {
            Ok(certified) => Ok(Self { certified: Arc::new(certified), pin, valid: Some(valid) }),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err("the key does not belong to the certificate".into())
            }
            Err(cause) => Err(cause.to_string()),
        }
    }

    /// Appends the meta certificate, except beside a pin, where the first pinning clients refuse it.
    pub fn with_meta(mut self, meta: &CertificateDer<'static>) -> Self {
        if self.pin.is_none() {
            Arc::make_mut(&mut self.certified).cert.push(meta.clone());
        }
        self
    }

    pub fn names(&self, host: &Host) -> bool {
        let leaf = self.certified.cert.first().and_then(|leaf| ParsedCertificate::try_from(leaf).ok());
        leaf.zip(ServerName::try_from(host.to_string()).ok())
            .is_some_and(|(leaf, name)| rustls::client::verify_server_name(&leaf, &name).is_ok())
    }

    /// Whether clients would refuse it for that host. Beside a pin they check a name, but not an address.
    pub fn misses(&self, host: &Host) -> bool {
        (self.pin.is_none() || matches!(host, Host::Name(_))) && !self.names(host)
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
        if let Some(host) = host.filter(|host| self.misses(host)) {
            tracing::warn!("clients may refuse the certificate: it does not name {host}; use one that does");
        }
    }
}

pub(super) fn pin_of_file(cert: &Path) -> Result<Option<String>, Error> {
    let unusable = |cause| storage(format!("cannot use {}: {cause}; give a PEM chain", cert.display()));
    Ok(parse_chain(&read_text(cert)?).map_err(unusable)?.pin)
}

pub(super) fn unix_now() -> i64 {
    time::OffsetDateTime::now_utc().unix_timestamp()
}

struct Chain {
    certificates: Vec<CertificateDer<'static>>,
    pin: Option<String>,
    valid: Range<i64>,
}

fn parse_chain(pem: &str) -> Result<Chain, &'static str> {
    const MALFORMED: &str = "a certificate is cut short or malformed";
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let mut chain = chain.map_err(|_| MALFORMED)?;
    let leaf = chain.first().ok_or("no certificate was found")?;
    let (_, parsed) = parse_x509_certificate(leaf).map_err(|_| MALFORMED)?;
    if chain.iter().skip(1).any(|issuer| parse_x509_certificate(issuer).is_err()) {
        return Err(MALFORMED);
    }
    let valid = parsed.validity().not_before.timestamp()..parsed.validity().not_after.timestamp();
    let self_signed = parsed.subject().as_raw() == parsed.issuer().as_raw();
    let pin = self_signed.then(|| relayd_dial::Pin::of(leaf).to_string());
    if self_signed {
        // A pinning client refuses any further certificate.
        chain.truncate(1);
    }
    Ok(Chain { certificates: chain, pin, valid })
}
