//! Accepts the certificates that Tailscale's client accepts: see `tlsdial.SetConfigExpectedCertHash`.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::parse_x509_certificate;

use crate::Pin;

const META_NAME_PREFIX: &str = "derpkey";

#[derive(Debug)]
pub(crate) enum Rule {
    Pin(Pin),
    Anything,
    /// `pins` holds each root's hash.
    Roots {
        store: RootCertStore,
        pins: Vec<Pin>,
    },
}

#[derive(Debug)]
pub(crate) struct Verifier {
    pub rule: Rule,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        let shown = Pin::of(leaf);
        match &self.rule {
            Rule::Anything => return Ok(ServerCertVerified::assertion()),
            Rule::Pin(pin) if *pin != shown => {
                return Err(Error::General(format!(
                    "the server's certificate is {shown}, not the pinned one"
                )));
            }
            Rule::Pin(_) if !others.iter().all(|other| is_meta(other)) => {
                return Err(Error::General("a pinned certificate must come without intermediates".into()));
            }
            Rule::Pin(_) => check_dates(leaf, now)?,
            // webpki refuses a leaf with CA:true, which is what `openssl req -x509` makes.
            Rule::Roots { pins, .. } if pins.contains(&shown) => check_dates(leaf, now)?,
            Rule::Roots { store, .. } => {
                verify_server_cert_signed_by_trust_anchor(&parsed, store, others, now, self.algorithms.all)?;
            }
        }
        if !matches!((&self.rule, name), (Rule::Pin(_), ServerName::IpAddress(_))) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// The extra certificate that carries a DERP server's key: `derpserver.Server.initMetacert`.
fn is_meta(certificate: &[u8]) -> bool {
    parse_x509_certificate(certificate).is_ok_and(|(_, parsed)| {
        let mut names = parsed.subject().iter_common_name();
        names.any(|name| name.as_str().is_ok_and(|name| name.starts_with(META_NAME_PREFIX)))
    })
}

fn check_dates(leaf: &[u8], now: UnixTime) -> Result<(), CertificateError> {
    let (_, parsed) = parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
    match i64::try_from(now.as_secs()).unwrap_or(i64::MAX) {
        now if now < parsed.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > parsed.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}
