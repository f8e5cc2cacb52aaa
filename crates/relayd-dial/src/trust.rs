use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_parser::parse_x509_certificate;

use crate::{Error, Step};

/// Which certificate a server must show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trust {
    /// Exactly this one.
    Pin(Pin),
    /// One that is among the roots or signed by them. The roots are the system's, or those in
    /// `SSL_CERT_FILE` and `SSL_CERT_DIR` if either is set, and those in a further PEM file.
    Roots { ca_file: Option<PathBuf> },
    /// Any at all, as a DERP map asks with `InsecureForTests`.
    Anything,
}

impl Trust {
    /// A pin in its text form if there is one, and else the roots.
    pub fn from_options(pin: Option<&str>, ca_file: Option<&Path>) -> Result<Self, Error> {
        pin.map_or(Ok(Self::Roots { ca_file: ca_file.map(Path::to_owned) }), |pin| pin.parse().map(Self::Pin))
    }

    /// May read files, so keep the result.
    pub fn client_config(&self) -> Result<ClientConfig, Error> {
        let rule = match self {
            Self::Pin(pin) => Rule::Pin(*pin),
            Self::Anything => Rule::Anything,
            Self::Roots { ca_file } => load_roots(ca_file.as_deref())?,
        };
        tls_config(rule)
    }
}

pub(crate) fn tls_config(rule: Rule) -> Result<ClientConfig, Error> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Verifier { rule, algorithms: provider.signature_verification_algorithms };
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Step::Trust.failed(error, "This is a bug: please report it."))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    // A resumed session shows no certificate, so it would hide one that has expired.
    config.resumption = Resumption::disabled();
    Ok(config)
}

fn load_roots(ca_file: Option<&Path>) -> Result<Rule, Error> {
    let system = rustls_native_certs::load_native_certs();
    let mut certificates = system.certs;
    certificates.extend(ca_file.map(read_ca_file).transpose()?.unwrap_or_default());
    if certificates.is_empty() {
        let why = system.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
        let fix =
            "Install ca-certificates, correct SSL_CERT_FILE and SSL_CERT_DIR, or give a CA file or a pin.";
        return Err(Step::Trust.failed(format_args!("found no root certificate{why}"), fix));
    }
    let pins = certificates.iter().map(|certificate| Pin::of(certificate)).collect();
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    Ok(Rule::Roots { store, pins })
}

/// Whether one of the system's roots has the name of this certificate's issuer, so that it needs no intermediate.
pub fn is_issued_by_a_root(certificate: &[u8]) -> bool {
    let Ok((_, leaf)) = parse_x509_certificate(certificate) else { return false };
    let roots = rustls_native_certs::load_native_certs().certs;
    roots
        .iter()
        .any(|root| parse_x509_certificate(root).is_ok_and(|(_, root)| root.subject() == leaf.issuer()))
}

fn read_ca_file(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let cause = match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if !certificates.is_empty() => return Ok(certificates),
        Ok(_) => "it holds no certificate".to_owned(),
        Err(error) => error.to_string(),
    };
    let fix = "Give a readable PEM file with a BEGIN CERTIFICATE block.";
    Err(Step::Trust.failed(format_args!("{}: {cause}", path.display()), fix))
}

/// The SHA-256 of a whole certificate. Its text form is `sha256-raw:<hex>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pin([u8; SHA256_OUTPUT_LEN]);

impl Pin {
    const PREFIX: &str = "sha256-raw:";

    pub fn of(certificate: &[u8]) -> Self {
        let mut hash = [0; SHA256_OUTPUT_LEN];
        hash.copy_from_slice(digest(&SHA256, certificate).as_ref());
        Self(hash)
    }
}

impl FromStr for Pin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim().to_ascii_lowercase();
        let mut hash = [0; SHA256_OUTPUT_LEN];
        match text.strip_prefix(Self::PREFIX).map(|digits| hex::decode_to_slice(digits, &mut hash)) {
            Some(Ok(())) => Ok(Self(hash)),
            _ => Err(Step::Trust.failed(
                "the pin is not \"sha256-raw:\" followed by 64 hexadecimal digits",
                "Copy it from the server's entry in the DERP map.",
            )),
        }
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, hex::encode(self.0))
    }
}

// Accepts the certificates that Tailscale's client accepts: see `tlsdial.SetConfigExpectedCertHash`.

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
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        let shown = Pin::of(leaf);
        match &self.rule {
            Rule::Anything => return Ok(ServerCertVerified::assertion()),
            Rule::Pin(pin) if *pin != shown => {
                return Err(rustls::Error::General(format!(
                    "the server's certificate is {shown}, not the pinned one"
                )));
            }
            Rule::Pin(_) if !others.iter().all(|other| is_meta(other)) => {
                return Err(rustls::Error::General(
                    "a pinned certificate must come without intermediates".into(),
                ));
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
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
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
