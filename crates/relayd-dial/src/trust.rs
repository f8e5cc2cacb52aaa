use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::verify::{Rule, Verifier};
use crate::{Error, Pin, Step};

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

fn read_ca_file(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let cause = match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if !certificates.is_empty() => return Ok(certificates),
        Ok(_) => "it holds no certificate".to_owned(),
        Err(error) => error.to_string(),
    };
    let fix = "Give a readable PEM file with a BEGIN CERTIFICATE block.";
    Err(Step::Trust.failed(format_args!("{}: {cause}", path.display()), fix))
}
