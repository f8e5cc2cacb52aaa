//! Ties a TLS key to a node key.
//!
//! A node key cannot sign. So in place of a certificate each side shows a box between the two node keys, which names its author and
//! holds the author's public TLS key. Only those two can make such a box, and TLS 1.3 proves the key in it.

use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use quinn::TransportConfig;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use relayd_wire::derp::split_key;
use relayd_wire::key::{NodeKey, SecretKey, SharedKey};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

/// Keeps vouchers apart from whatever else the same keys seal. It is also the ALPN protocol.
const TAG: &[u8] = b"relayd-quic/1";

/// A node key, and the TLS key that this process has made for it.
pub(super) struct Identity {
    node: SecretKey,
    signer: Arc<dyn SigningKey>,
    provider: Arc<CryptoProvider>,
    transport: Arc<TransportConfig>,
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

impl Identity {
    pub fn new(node: SecretKey, transport: TransportConfig) -> Result<Self, String> {
        let provider = Arc::new(default_provider());
        let document = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1()).map_err(text)?;
        let der = PrivatePkcs8KeyDer::from(document.as_ref().to_vec());
        let signer = provider.key_provider.load_private_key(der.into()).map_err(text)?;
        Ok(Self { node, signer, provider, transport: Arc::new(transport) })
    }

    pub fn key(&self) -> NodeKey {
        self.node.node_key()
    }

    /// What this side shows to `peer`, and what checks the peer's.
    fn between(&self, peer: NodeKey) -> Result<(Arc<SingleCertAndKey>, Arc<Verifier>), String> {
        let shared = self.node.shared_with(peer.as_bytes());
        let public = self.signer.public_key().ok_or("the TLS key has no public half")?;
        let mut voucher = Vec::new();
        // A box opens in both directions, so the author is named inside it.
        shared.seal(&[TAG, self.key().as_bytes(), &public].concat(), &mut voucher);
        let certified = CertifiedKey::new(vec![voucher.into()], self.signer.clone());
        Ok((Arc::new(certified.into()), Arc::new(Verifier { peer, shared, provider: self.provider.clone() })))
    }

    pub fn client_for(&self, peer: NodeKey) -> Result<quinn::ClientConfig, String> {
        let (own, verifier) = self.between(peer)?;
        let tls = rustls::ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13]);
        let mut tls = tls
            .map_err(text)?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_cert_resolver(own);
        // A resumed session would show no voucher.
        (tls.alpn_protocols, tls.resumption) = (vec![TAG.to_vec()], Resumption::disabled());
        let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(text)?));
        config.transport_config(self.transport.clone());
        Ok(config)
    }

    pub fn server_for(&self, peer: NodeKey) -> Result<quinn::ServerConfig, String> {
        let (own, verifier) = self.between(peer)?;
        let tls = rustls::ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13]);
        let mut tls = tls.map_err(text)?.with_client_cert_verifier(verifier).with_cert_resolver(own);
        (tls.alpn_protocols, tls.send_tls13_tickets) = (vec![TAG.to_vec()], 0);
        let mut config =
            quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).map_err(text)?));
        // Another address is another key.
        config.transport_config(self.transport.clone()).migration(false);
        Ok(config)
    }
}

/// Takes only a voucher from one peer, and a handshake that is signed with the key in it.
#[derive(Debug)]
struct Verifier {
    peer: NodeKey,
    shared: SharedKey,
    provider: Arc<CryptoProvider>,
}

impl Verifier {
    fn tls_key(&self, voucher: &[u8]) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
        let message = self.shared.open(voucher).unwrap_or_default();
        match message.strip_prefix(TAG).and_then(split_key) {
            Some((author, key)) if author == self.peer => Ok(key.to_vec().into()),
            _ => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }
}

/// What rustls asks of a verifier on either side.
macro_rules! verifies_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            voucher: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &self.tls_key(voucher)?, signed, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        voucher: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.tls_key(voucher).map(|_| ServerCertVerified::assertion())
    }

    verifies_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        voucher: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.tls_key(voucher).map(|_| ClientCertVerified::assertion())
    }

    verifies_signatures!();
}

#[cfg(test)]
mod tests {
    use rustls::client::ResolvesClientCert;

    use super::*;

    #[test]
    fn a_voucher_holds_only_from_its_author_and_for_its_addressee() {
        let [a, b, c] =
            [(); 3].map(|()| Identity::new(SecretKey::generate(), TransportConfig::default()).unwrap());
        let voucher = |from: &Identity, to: &Identity| {
            from.between(to.key()).unwrap().0.resolve(&[], &[SignatureScheme::ED25519]).unwrap().cert[0]
                .clone()
        };
        let at_b = b.between(a.key()).unwrap().1;
        assert_eq!(at_b.tls_key(&voucher(&a, &b)).unwrap(), a.signer.public_key().unwrap());
        for wrong in [voucher(&b, &a), voucher(&c, &b), voucher(&a, &c), Vec::new().into()] {
            assert!(at_b.tls_key(&wrong).is_err());
        }
    }
}
