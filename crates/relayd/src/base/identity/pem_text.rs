//! Finds certificates and keys in PEM text, as tools and people write it. No error quotes the text.

use rustls::pki_types::{CertificateDer, PrivateKeyDer};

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
