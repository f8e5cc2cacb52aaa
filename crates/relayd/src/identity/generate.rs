//! The certificates that the relay signs for itself.

use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256, PKCS_ED25519,
};
use relayd_common::limits::admin::SELF_SIGNED_LIFETIME;
use rustls::pki_types::CertificateDer;
use time::{Duration, OffsetDateTime};

use crate::{Error, ErrorKind, NodeKey};

/// Clients read the DERP protocol version from the meta certificate's serial number.
const META_SERIAL: u64 = 2;

/// A server certificate for `names` and its private key, as one PEM text.
pub(super) fn leaf(names: Vec<String>) -> Result<String, Error> {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(failed)?;
    let mut params = params("relayd", names)?;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params.self_signed(&key).map_err(failed)?.pem() + &key.serialize_pem())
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
    let now = OffsetDateTime::now_utc();
    params.not_before = now - Duration::days(365);
    params.not_after = now + SELF_SIGNED_LIFETIME;
    // macOS wants basic constraints on a certificate that is its own issuer.
    params.is_ca = IsCa::ExplicitNoCa;
    Ok(params)
}

fn failed(cause: rcgen::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot make a certificate: {cause}"))
}
