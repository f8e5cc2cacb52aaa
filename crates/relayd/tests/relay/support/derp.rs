//! A blocking DERP client that can also misbehave.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use relayd::{Builder, Io, NodeKey, Relay, Tls};
use relayd_wire::derp::{HEADER_LEN, Header, kind, put_frame, split_key};
use relayd_wire::key::SecretKey;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

pub const FAST_START: &[u8] = b"GET /derp HTTP/1.1\r\nUpgrade: DERP\r\nDerp-Fast-Start: 1\r\n\r\n";

pub fn builder() -> Builder {
    Relay::builder().derp(([127, 0, 0, 1], 0).into()).shards(2)
}

/// A relay with two shards for each driver, with and without TLS.
pub fn every_kind_of_relay() -> impl Iterator<Item = Relay> {
    let kinds = [Io::Uring, Io::Epoll].into_iter().flat_map(|io| [(io, Tls::SelfSigned), (io, Tls::Off)]);
    kinds.map(|(io, tls)| builder().io(io).tls(tls).start().unwrap())
}

pub fn frame<const N: usize>(kind: u8, body: [&[u8]; N]) -> Vec<u8> {
    let mut frame = Vec::new();
    put_frame(&mut frame, kind, body);
    frame
}

pub fn client_info(secret: &SecretKey, server: NodeKey) -> Vec<u8> {
    let mut sealed = Vec::new();
    secret.shared_with(server.as_bytes()).seal(br#"{"version":2}"#, &mut sealed);
    frame(kind::CLIENT_INFO, [secret.node_key().as_bytes(), &sealed])
}

/// Trusts the relay's pin, if it has one.
pub fn tls_config(relay: &Relay) -> Option<Arc<ClientConfig>> {
    let pin = relay.derp_map().unwrap().pin()?.to_owned();
    Some(Arc::new(relayd_dial::Trust::Pin(pin.parse().unwrap()).client_config().unwrap()))
}

pub struct Client {
    pub key: NodeKey,
    pub socket: TcpStream,
    pub tls: Option<ClientConnection>,
}

impl Client {
    /// Opens a connection and sends nothing.
    pub fn dial(relay: &Relay, key: NodeKey) -> Self {
        Self::over(TcpStream::connect(relay.addresses().derp.unwrap()).unwrap(), relay, key)
    }

    pub fn over(socket: TcpStream, relay: &Relay, key: NodeKey) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let name = ServerName::try_from("localhost").unwrap();
        Self {
            key,
            socket,
            tls: tls_config(relay).map(|config| ClientConnection::new(config, name).unwrap()),
        }
    }

    /// Sends the request, the login and `early_data` in one write, and returns the frame that answers.
    pub fn apply(relay: &Relay, secret: &SecretKey, early_data: &[u8]) -> (Self, (u8, Vec<u8>)) {
        let mut client = Self::dial(relay, secret.node_key());
        client.write_all(&[FAST_START, &client_info(secret, relay.key()), early_data].concat()).unwrap();
        assert_eq!(client.next().unwrap().0, kind::SERVER_KEY);
        let answer = client.next().unwrap();
        (client, answer)
    }

    pub fn log_in_as(relay: &Relay, secret: &SecretKey) -> Self {
        let (client, (answer, _)) = Self::apply(relay, secret, &[]);
        assert_eq!(answer, kind::SERVER_INFO);
        client
    }

    pub fn log_in(relay: &Relay) -> Self {
        Self::log_in_as(relay, &SecretKey::generate())
    }

    pub fn send(&mut self, to: NodeKey, payload: &[u8]) {
        self.write_all(&frame(kind::SEND_PACKET, [to.as_bytes(), payload])).unwrap();
    }

    /// The kind and body of the next frame that is not a keep-alive.
    pub fn next(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let mut header = [0; HEADER_LEN];
        self.read_exact(&mut header)?;
        let header = Header::peek(&header).unwrap();
        let mut body = vec![0; header.body_len];
        self.read_exact(&mut body)?;
        if header.kind == kind::KEEP_ALIVE { self.next() } else { Ok((header.kind, body)) }
    }

    pub fn receive(&mut self) -> (NodeKey, Vec<u8>) {
        let (kind, body) = self.next().unwrap();
        assert_eq!(kind, kind::RECV_PACKET);
        split_key(&body).map(|(from, payload)| (from, payload.to_vec())).unwrap()
    }

    pub fn pass(&mut self, to: &mut Self, payload: &[u8]) {
        self.send(to.key, payload);
        assert!(to.receive() == (self.key, payload.to_vec()));
    }

    /// Returns once the relay has handled everything sent so far.
    pub fn ping(&mut self) {
        self.write_all(&frame(kind::PING, [b"12345678"])).unwrap();
        assert_eq!(self.next().unwrap(), (kind::PONG, b"12345678".to_vec()));
    }

    pub fn assert_closed(&mut self) {
        let error = loop {
            match self.next() {
                // A peer that is closed at the same time may be the first to go.
                Ok((kind, _)) => assert_eq!(kind, kind::PEER_GONE),
                Err(error) => break error,
            }
        };
        assert!(
            matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset),
            "{error}"
        );
    }
}

impl Read for Client {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(tls, &mut self.socket).read(out),
            None => self.socket.read(out),
        }
    }
}

impl Write for Client {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.write(bytes) };
        let mut stream = rustls::Stream::new(tls, &mut self.socket);
        let written = stream.write(bytes)?;
        stream.flush().map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
