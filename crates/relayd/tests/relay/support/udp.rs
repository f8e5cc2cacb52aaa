//! A peer-relay client.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use relayd::{DiscoKey, Endpoint, Relay};
use relayd_wire::disco::{Handshake, Step};
use relayd_wire::geneve::{Header, PROTOCOL_WIREGUARD};
use relayd_wire::key::{SecretKey, SharedKey};

const PATIENCE: Duration = Duration::from_secs(20);

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A loopback socket that hears only `server`, as a client behind NAT does.
pub fn connect(server: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind(if server.is_ipv4() { "127.0.0.1:0" } else { "[::1]:0" }).unwrap();
    socket.connect(server).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

pub fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match socket.recv(&mut buffer) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            length => return buffer[..length.unwrap()].to_vec(),
        }
    }
}

/// One side of an endpoint.
pub struct Peer {
    pub socket: UdpSocket,
    pub vni: u32,
    key: DiscoKey,
    remote: DiscoKey,
    shared: SharedKey,
}

impl Peer {
    /// Allocates an endpoint and binds both sides, each through its own address of the relay.
    pub fn pair(relay: &Relay, through: [SocketAddr; 2]) -> [Self; 2] {
        let keys = [SecretKey::generate(), SecretKey::generate()];
        let endpoint = relay.allocate(keys[0].disco_key(), keys[1].disco_key()).unwrap();
        [0, 1].map(|side| {
            let peer = Self::new(&endpoint, &keys[side], connect(through[side]));
            peer.bind(relay);
            peer
        })
    }

    pub fn new(endpoint: &Endpoint, secret: &SecretKey, socket: UdpSocket) -> Self {
        let (key, shared) = (secret.disco_key(), secret.shared_with(endpoint.server_disco.as_bytes()));
        let remote = endpoint.client_disco.into_iter().find(|other| *other != key).unwrap();
        Self { socket, vni: endpoint.vni, key, remote, shared }
    }

    pub fn bind_datagram(&self) -> Vec<u8> {
        let bind = Handshake {
            step: Step::Bind,
            vni: self.vni,
            generation: 1,
            remote: self.remote,
            challenge: [0; 32],
        };
        bind.to_datagram(&self.key, &self.shared)
    }

    /// Waits for a challenge, and returns the answer to it.
    pub fn answer_datagram(&self) -> Vec<u8> {
        let challenge = Handshake::from_datagram(&receive(&self.socket), &self.shared).unwrap();
        assert_eq!(challenge.step, Step::Challenge);
        Handshake { step: Step::Answer, ..challenge }.to_datagram(&self.key, &self.shared)
    }

    /// Nothing acknowledges an answer, so this asks the relay's handle.
    pub fn bind(&self, relay: &Relay) {
        self.socket.send(&self.bind_datagram()).unwrap();
        self.socket.send(&self.answer_datagram()).unwrap();
        let bound = (self.key, self.socket.local_addr().ok());
        wait_until("the bind", || {
            let mut sides = relay.sessions().endpoints.into_iter().flat_map(|endpoint| endpoint.sides);
            sides.any(|side| (side.disco_key, side.address) == bound)
        });
    }

    pub fn data_datagram(&self, payload: &[u8]) -> Vec<u8> {
        [&Header { control: false, protocol: PROTOCOL_WIREGUARD, vni: self.vni }.to_bytes(), payload].concat()
    }

    /// Checks that a payload arrives unchanged, and next.
    pub fn pass(&self, to: &Self, payload: &[u8]) {
        let datagram = self.data_datagram(payload);
        self.socket.send(&datagram).unwrap();
        assert_eq!(receive(&to.socket), datagram);
    }
}
