//! The certificates and the requests that the relay signs for itself.

use std::path::Path;
use std::sync::Arc;

use rcgen::{
    CertificateParams, CustomExtension, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_ED25519,
};
use relayd_wire::key::SecretKey;
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde_json::Value;
use time::{Duration, OffsetDateTime};

use crate::api::Host;
use crate::base::state_dir::StateDir;
use crate::config::StateOptions;
use crate::{Error, ErrorKind, NodeKey};

/// How long a self-signed certificate lasts. A new one means a new pin for every client.
const SELF_SIGNED_LIFETIME: Duration = Duration::days(50 * 365);

/// The start of 2026, in Unix seconds.
pub(super) const SURELY_PAST: i64 = 1_767_225_600;

/// Clients read the DERP protocol version from the meta certificate's serial number.
const META_SERIAL: u64 = 2;
pub(super) const SERVER_NAME_PREFIX: &str = "relayd as ";

pub(super) fn key() -> Result<KeyPair, Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(failed)
}

/// A server certificate for `names` and its private key, as one PEM text.
pub(super) fn leaf(names: Vec<String>) -> Result<String, Error> {
    let key = key()?.serialize_pem();
    Ok(leaf_for_key(names, &key)? + &key)
}

/// The same with a server name of its own, which its common name records.
pub(super) fn leaf_as(server_name: &str, mut names: Vec<String>) -> Result<String, Error> {
    let key = key()?.serialize_pem();
    names.push(server_name.to_owned());
    Ok(sign_leaf(&format!("{SERVER_NAME_PREFIX}{server_name}"), names, &key)? + &key)
}

/// A server certificate for `names` and a PEM key, as PEM.
pub(super) fn leaf_for_key(names: Vec<String>, key: &str) -> Result<String, Error> {
    sign_leaf("relayd", names, key)
}

fn sign_leaf(common_name: &str, names: Vec<String>, key: &str) -> Result<String, Error> {
    let mut params = params(common_name, names)?;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params.self_signed(&KeyPair::from_pem(key).map_err(failed)?).map_err(failed)?.pem())
}

/// A signing request in DER, and its new key in PEM.
pub(super) fn request(host: &Host) -> Result<(Vec<u8>, String), Error> {
    let (key, mut params) = (key()?, CertificateParams::new([host.to_string()]).map_err(failed)?);
    params.distinguished_name = DistinguishedName::new();
    Ok((params.serialize_request(&key).map_err(failed)?.der().to_vec(), key.serialize_pem()))
}

/// The answer to a TLS-ALPN-01 challenge (RFC 8737). `digest` is a SHA-256.
pub(super) fn challenge(host: &Host, digest: &[u8]) -> Result<Arc<CertifiedKey>, Error> {
    let (key, mut params) = (key()?, params("ACME challenge", vec![host.to_string()])?);
    params.custom_extensions = vec![CustomExtension::new_acme_identifier(digest)];
    let signer = any_ecdsa_type(&PrivateKeyDer::Pkcs8(key.serialize_der().into())).map_err(failed)?;
    Ok(Arc::new(CertifiedKey::new(vec![params.self_signed(&key).map_err(failed)?.into()], signer)))
}

/// Tells a TLS 1.3 client the server's key during the handshake, which saves its login a round trip.
pub(super) fn meta(server: NodeKey) -> Result<CertificateDer<'static>, Error> {
    let key = KeyPair::generate_for(&PKCS_ED25519).map_err(failed)?;
    let mut params = params(&format!("derpkey{}", hex::encode(server.as_bytes())), Vec::new())?;
    params.serial_number = Some(META_SERIAL.into());
    Ok(params.self_signed(&key).map_err(failed)?.into())
}

fn params(common_name: &str, names: Vec<String>) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names).map_err(failed)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // Pinning clients check the dates too, and their clocks may be behind.
    // This host's may be wrong either way, as on a board that boots in 1970.
    let (now, known) =
        (OffsetDateTime::now_utc(), OffsetDateTime::UNIX_EPOCH + Duration::seconds(SURELY_PAST));
    params.not_before = now.min(known) - Duration::days(365);
    params.not_after = now.clamp(known, known + SELF_SIGNED_LIFETIME) + SELF_SIGNED_LIFETIME;
    // macOS wants basic constraints on a certificate that is its own issuer.
    params.is_ca = IsCa::ExplicitNoCa;
    Ok(params)
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::System, format!("cannot make a certificate: {cause}"))
}

// The DERP server's key: in derper's key file, or in the state directory.

const STATE_FILE: &str = "derp.key";
const LOSS: &str = "a new server key";

pub(super) fn load_or_make(
    key_file: Option<&Path>,
    options: &StateOptions,
    state: Option<&StateDir>,
) -> Result<SecretKey, Error> {
    let fresh = || SecretKey::generate().expose_text();
    if let Some(path) = key_file {
        let (directory, name) = StateDir::holding(path)?;
        let directory = directory.under(options);
        let text =
            directory.read_or_create(name, || Ok(format!("{{\n\t\"PrivateKey\": \"{}\"\n}}\n", fresh())))?;
        let cause = r#"it should hold {"PrivateKey": "privkey:<hex>"}"#;
        return parse_derper(&text).ok_or_else(|| directory.damaged(name, cause, LOSS));
    }
    let Some(state) = state else { return Ok(SecretKey::generate()) };
    let text = state.read_or_create(STATE_FILE, || Ok(fresh() + "\n"))?;
    text.parse().map_err(|cause| state.damaged(STATE_FILE, cause, LOSS))
}

/// Go matches field names in any letter case.
fn parse_derper(text: &str) -> Option<SecretKey> {
    let file: Value = serde_json::from_str(text).ok()?;
    let (_, key) = file.as_object()?.iter().find(|(name, _)| name.eq_ignore_ascii_case("PrivateKey"))?;
    key.as_str()?.parse().ok()
}
