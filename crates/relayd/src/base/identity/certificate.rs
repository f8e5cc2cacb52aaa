use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use x509_parser::parse_x509_certificate;

use super::generate::SERVER_NAME_PREFIX;
use crate::Error;
use crate::api::{Host, Pinned, storage};
use crate::base::state_dir::read_text;

/// A chain with its private key.
#[derive(Debug)]
pub(super) struct Certificate {
    pub certified: Arc<CertifiedKey>,
    /// Only a self-signed one has a pin: an issued one is renewed, which would break it.
    pub pin: Option<String>,
    /// The name that clients ask for, if a rotation made it.
    pub server_name: Option<String>,
    /// In Unix seconds. None for a stand-in that no client trusts.
    pub valid: Option<Range<i64>>,
}

impl Certificate {
    /// The error never quotes the text, which holds a secret.
    pub fn from_pem(chain: &str, key: &str) -> Result<Self, String> {
        let Chain { certificates, pin, server_name, valid, public_key } = parse_chain(chain)?;
        let key = default_provider().key_provider.load_private_key(private_key(key)?).map_err(|_| {
            "the key is damaged, or is not RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519"
        })?;
        // rustls's own check refuses certificates that clients accept beside a pin, such as those of X.509 version 1.
        if key.public_key().is_some_and(|own| *own != public_key[..]) {
            return Err(
                "the key does not belong to the certificate, which must come before its issuers".into()
            );
        }
        Ok(Self {
            certified: Arc::new(CertifiedKey::new(certificates, key)),
            pin,
            server_name,
            valid: Some(valid),
        })
    }

    pub fn pinned(&self) -> Option<Pinned> {
        Some(Pinned { pin: self.pin.clone()?, server_name: self.server_name.clone() })
    }

    /// Why clients would refuse this one, if they accept the other.
    pub fn is_worse_than(&self, other: &Self, host: Option<&Host>) -> Option<String> {
        let fault = |certificate: &Self| match (&certificate.valid, host) {
            (Some(valid), _) if unix_now() < valid.start => Some("it is not valid yet".to_owned()),
            (valid, _) if valid.as_ref().is_none_or(|valid| valid.end < unix_now()) => {
                Some("it has expired".to_owned())
            }
            (_, Some(host)) if certificate.misses(host) => Some(format!("it does not name {host}")),
            _ => None,
        };
        let lost_issuer = || {
            let [leaf] = &self.certified.cert[..] else { return None };
            let (_, leaf) = parse_x509_certificate(leaf).ok()?;
            let (_, issuer) = parse_x509_certificate(other.certified.cert.get(1)?).ok()?;
            let is_needed = issuer.subject() == leaf.issuer() && issuer.subject() != issuer.issuer();
            is_needed.then(|| "its issuer's certificate no longer follows it".to_owned())
        };
        fault(self).or_else(lost_issuer).filter(|_| fault(other).is_none())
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
        if self.pin.is_none() && self.certified.cert.len() == 1 && !relayd_dial::is_issued_by_a_root(leaf) {
            tracing::warn!(
                "clients will refuse the certificate unless they trust its issuer itself: no intermediate follows it; \
                 give the whole chain, such as fullchain.pem"
            );
        }
        if let Some(host) = host.filter(|host| self.misses(host)) {
            tracing::warn!("clients may refuse the certificate: it does not name {host}; use one that does");
        }
    }
}

pub(super) fn pin_of_file(cert: &Path) -> Result<Option<Pinned>, Error> {
    let unusable = |cause| storage(format!("cannot use {}: {cause}; give a PEM chain", cert.display()));
    let Chain { pin, server_name, .. } = parse_chain(&read_text(cert)?).map_err(unusable)?;
    Ok(pin.map(|pin| Pinned { pin, server_name }))
}

pub(super) fn unix_now() -> i64 {
    time::OffsetDateTime::now_utc().unix_timestamp()
}

struct Chain {
    certificates: Vec<CertificateDer<'static>>,
    pin: Option<String>,
    server_name: Option<String>,
    valid: Range<i64>,
    public_key: Vec<u8>,
}

fn parse_chain(pem: &str) -> Result<Chain, String> {
    const MALFORMED: &str = "a certificate is cut short or malformed";
    let mut chain = certificates(pem)?;
    let leaf = chain.first().ok_or("no certificate was found")?;
    let (_, parsed) = parse_x509_certificate(leaf).map_err(|_| MALFORMED)?;
    if chain.iter().skip(1).any(|issuer| parse_x509_certificate(issuer).is_err()) {
        return Err(MALFORMED.into());
    }
    let valid = parsed.validity().not_before.timestamp()..parsed.validity().not_after.timestamp();
    let self_signed = parsed.subject().as_raw() == parsed.issuer().as_raw();
    let pin = self_signed.then(|| relayd_dial::Pin::of(leaf).to_string());
    let common_name = parsed.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
    let server_name = common_name.and_then(|name| name.strip_prefix(SERVER_NAME_PREFIX)).map(String::from);
    let public_key = parsed.public_key().raw.to_vec();
    if self_signed {
        // A pinning client refuses any further certificate.
        chain.truncate(1);
    }
    Ok(Chain { certificates: chain, pin, server_name, valid, public_key })
}

// Finds certificates and keys in PEM text, as tools and people write it. No error quotes the text.

fn blocks(text: &str, what: &str) -> Result<Vec<pem::Pem>, String> {
    // The parser passes over a block that has no end, which would silently lose an issuer.
    let blocks =
        pem::parse_many(text).ok().filter(|blocks| blocks.len() == text.matches("-----BEGIN").count());
    match blocks.ok_or_else(|| format!("a {what} is cut short or malformed"))? {
        none if none.is_empty() => Err(format!(
            "no {what} was found: the file is empty, or is not PEM (openssl converts DER and PKCS #12)"
        )),
        blocks => Ok(blocks),
    }
}

pub(super) fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let blocks = blocks(text, "certificate")?;
    let found: Vec<_> = blocks.iter().filter(|block| block.tag() == "CERTIFICATE").collect();
    let instead = match blocks.first().map_or("", |block| block.tag()) {
        _ if !found.is_empty() => {
            return Ok(found.iter().map(|block| block.contents().to_vec().into()).collect());
        }
        label if label.ends_with("REQUEST") => "a signing request",
        label if label.ends_with("KEY") => "a key",
        _ => "another kind of PEM block",
    };
    Err(format!("no certificate was found, only {instead}"))
}

/// As in Go, the key's form is told from its bytes and not from its label.
pub(super) fn private_key(text: &str) -> Result<PrivateKeyDer<'static>, String> {
    const NO_KEY: &str = "no whole private key was found";
    if text.contains("BEGIN ENCRYPTED") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err("the key has a passphrase, which `openssl pkey -in KEY -out NEW` takes off".into());
    }
    let mut blocks = blocks(text, "private key").map_err(|cause| format!("{NO_KEY}: {cause}"))?.into_iter();
    let block = blocks.find(|block| block.tag().ends_with("PRIVATE KEY")).ok_or(NO_KEY)?;
    PrivateKeyDer::try_from(block.into_contents())
        .map_err(|_| "the key is not PKCS #1, PKCS #8 or SEC 1".into())
}
