//! A relay with kernel TLS, and clients that choose their cipher.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertifiedKey, KeyPair};
use relayd::{Io, Ktls, Relay, Tls};
use relayd_wire::derp::{kind, split_key};
use relayd_wire::key::SecretKey;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ClientConfig, ClientConnection, RootCertStore, SupportedCipherSuite};

use crate::support::derp::{Client, FAST_START, builder, client_info};
use crate::support::udp::wait_until;

pub struct Rig {
    pub relay: Relay,
    certificate: CertifiedKey<KeyPair>,
}

impl Rig {
    pub fn start(io: Io, ktls: Ktls) -> Self {
        let (directory, certificate) = (tempfile::tempdir().unwrap(), certificate());
        let (cert, key) = (directory.path().join("cert"), directory.path().join("key"));
        std::fs::write(&cert, certificate.cert.pem()).unwrap();
        std::fs::write(&key, certificate.signing_key.serialize_pem()).unwrap();
        Self {
            relay: builder().io(io).ktls(ktls).tls(Tls::Files { cert, key }).start().unwrap(),
            certificate,
        }
    }

    pub fn on_each_driver() -> impl Iterator<Item = Self> {
        [Io::Uring, Io::Epoll].into_iter().map(|io| Self::start(io, Ktls::On))
    }

    /// A client that has shaken hands, and the request and login that it has yet to send.
    pub fn dial(&self, suite: SupportedCipherSuite) -> (Client, Vec<u8>) {
        let secret = SecretKey::generate();
        let client = connect(self.relay.addresses().derp.unwrap(), &self.certificate, suite);
        (
            Client { key: secret.node_key(), ..client },
            [FAST_START, &client_info(&secret, self.relay.key())].concat(),
        )
    }

    pub fn log_in(&self, suite: SupportedCipherSuite) -> Client {
        let (mut client, login) = self.dial(suite);
        client.write_all(&login).unwrap();
        assert_eq!(client.next().unwrap().0, kind::SERVER_KEY);
        assert_eq!(client.next().unwrap().0, kind::SERVER_INFO);
        client
    }

    pub fn mode(&self, client: &Client) -> &'static str {
        self.relay.sessions().clients.iter().find(|session| session.key == client.key).unwrap().tls
    }

    pub fn await_closes(&self, reason: &'static str, count: u64) {
        wait_until(reason, || self.relay.stats().closed(reason) == count);
    }
}

pub fn certificate() -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap()
}

pub fn connect(
    address: SocketAddr,
    certificate: &CertifiedKey<KeyPair>,
    suite: SupportedCipherSuite,
) -> Client {
    let (cipher_suites, kx_groups) =
        (vec![suite], vec![aws_lc_rs::kx_group::X25519, aws_lc_rs::kx_group::SECP256R1]);
    let provider = CryptoProvider { cipher_suites, kx_groups, ..aws_lc_rs::default_provider() };
    let mut roots = RootCertStore::empty();
    roots.add(certificate.cert.der().clone()).unwrap();
    let config =
        ClientConfig::builder_with_provider(provider.into()).with_protocol_versions(&[suite.version()]);
    let config = Arc::new(config.unwrap().with_root_certificates(roots).with_no_client_auth());
    let mut tls = ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap();
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    tls.complete_io(&mut socket).unwrap();
    Client { key: SecretKey::generate().node_key(), socket, tls: Some(tls) }
}

/// The records for whatever `act` makes the client say. They are not sent.
pub fn records(client: &mut Client, act: impl FnOnce(&mut ClientConnection)) -> Vec<u8> {
    let (tls, mut records) = (client.tls.as_mut().unwrap(), Vec::new());
    act(tls);
    while tls.wants_write() {
        tls.write_tls(&mut records).unwrap();
    }
    records
}

pub fn sealed(client: &mut Client, plaintext: &[u8]) -> Vec<u8> {
    records(client, |tls| tls.writer().write_all(plaintext).unwrap())
}

/// Passes over the notices that earlier senders have left.
pub fn next_payload(client: &mut Client) -> Vec<u8> {
    let (kind, body) =
        std::iter::repeat_with(|| client.next().unwrap()).find(|frame| frame.0 != kind::PEER_GONE).unwrap();
    assert_eq!(kind, kind::RECV_PACKET);
    split_key(&body).unwrap().1.to_vec()
}

/// rustls reports an end without close_notify as an error.
pub fn assert_close_notify(client: &mut Client) {
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

pub fn kernel_counter(name: &str) -> u64 {
    let counters = std::fs::read_to_string("/proc/net/tls_stat").unwrap();
    counters.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap().parse().unwrap()
}

/// The counter came with the feature.
pub fn kernel_rekeys() -> bool {
    std::fs::read_to_string("/proc/net/tls_stat").unwrap().contains("TlsRxRekeyOk")
}
