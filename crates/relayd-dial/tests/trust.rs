//! Which certificates a dialer accepts.
#![cfg(test)]

use std::sync::Arc;

use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair, date_time_ymd};
use relayd_dial::{Dialer, Error, Pin, Step, Trust, connect_tcp};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

fn params(name: &str, is_ca: bool) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::NoCa };
    params
}

fn self_signed(params: &CertificateParams) -> (Certificate, KeyPair) {
    let key = KeyPair::generate().unwrap();
    (params.self_signed(&key).unwrap(), key)
}

fn pinned(certificate: &Certificate) -> Trust {
    Trust::Pin(Pin::of(certificate.der()).to_string().parse().unwrap())
}

fn rooted(certificate: &Certificate) -> (Trust, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, certificate.pem()).unwrap();
    (Trust::Roots { ca_file: Some(file.path().into()) }, file)
}

/// A handshake with a server on loopback, which the dialer knows as `host`.
async fn handshake(host: &str, trust: &Trust, chain: &[&Certificate], key: &KeyPair) -> Result<(), Error> {
    let chain = chain.iter().map(|certificate| certificate.der().clone()).collect();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let dialer = Dialer::new(format!("https://{host}").parse()?, trust)?;
    let stream = connect_tcp("127.0.0.1", listener.local_addr().unwrap().port()).await?;
    let server = TlsAcceptor::from(Arc::new(config)).accept(listener.accept().await.unwrap().0);
    tokio::join!(dialer.secure(stream), server).0.map(drop)
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Error>, step: Step, words: &str) {
    let error = outcome.err().unwrap();
    assert!(error.to_string().starts_with(&step.to_string()) && error.to_string().contains(words), "{error}");
}

#[tokio::test]
async fn a_pin_covers_one_certificate_and_its_dns_name() {
    let (leaf, key) = self_signed(&params("a.example", false));
    let [meta, other] = ["derpkey00", "other"].map(|name| self_signed(&params(name, false)).0);
    let pin = pinned(&leaf);
    handshake("a.example", &pin, &[&leaf, &meta], &key).await.unwrap();
    handshake("127.0.0.1", &pin, &[&leaf], &key).await.unwrap();
    assert_fails(handshake("b.example", &pin, &[&leaf], &key).await, Step::Tls, "Use a name");
    assert_fails(handshake("a.example", &pin, &[&leaf, &other], &key).await, Step::Tls, "intermediates");
    assert_fails(handshake("a.example", &pinned(&other), &[&leaf], &key).await, Step::Tls, "not the pinned");
}

#[tokio::test]
async fn roots_admit_what_they_signed() {
    let authority = params("ca", true);
    let key = KeyPair::generate().unwrap();
    let (root, root_key) = self_signed(&authority);
    let leaf = params("a.example", false).signed_by(&key, &Issuer::new(authority, root_key)).unwrap();
    let (trust, _file) = rooted(&root);
    let (stranger, stranger_key) = self_signed(&params("a.example", false));
    handshake("a.example", &trust, &[&leaf], &key).await.unwrap();
    assert_fails(handshake("b.example", &trust, &[&leaf], &key).await, Step::Tls, "Use a name");
    assert_fails(handshake("a.example", &trust, &[&stranger], &stranger_key).await, Step::Tls, "pin");
}

#[tokio::test]
async fn a_leaf_among_the_roots_is_admitted_for_its_names() {
    for is_ca in [false, true] {
        let (leaf, key) = self_signed(&params("127.0.0.1", is_ca));
        let (trust, _file) = rooted(&leaf);
        handshake("127.0.0.1", &trust, &[&leaf], &key).await.unwrap();
        assert_fails(handshake("127.0.0.2", &trust, &[&leaf], &key).await, Step::Tls, "Use a name");
    }
}

#[tokio::test]
async fn no_trust_outlasts_a_certificate() {
    let mut expired = params("a.example", true);
    expired.not_after = date_time_ymd(2001, 1, 1);
    let (leaf, key) = self_signed(&expired);
    let (roots, _file) = rooted(&leaf);
    for trust in [pinned(&leaf), roots] {
        assert_fails(handshake("a.example", &trust, &[&leaf], &key).await, Step::Tls, "Renew");
    }
}

#[test]
fn trust_that_cannot_work_is_refused_before_any_connection() {
    let empty = NamedTempFile::new().unwrap();
    let roots = Trust::Roots { ca_file: Some(empty.path().into()) };
    assert_fails(roots.client_config(), Step::Trust, "no certificate");
    assert_fails("sha256-raw:12".parse::<Pin>(), Step::Trust, "64 hexadecimal");
    assert_fails(
        Dialer::new("http://a".parse().unwrap(), &Trust::Pin(Pin::of(b""))),
        Step::Trust,
        "https://",
    );
}
