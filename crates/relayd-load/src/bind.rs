//! The clients' half of the peer relay's three-way bind.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use relayd_runtime::udp::{SocketOptions, bind_group};
use relayd_wire::disco::{CHALLENGE_LEN, Handshake, Step};
use relayd_wire::geneve::{HEADER_LEN, Header, PROTOCOL_WIREGUARD};
use relayd_wire::key::{DiscoKey, SecretKey, SharedKey};

use crate::Error;

/// Tries at binding a peer-relay endpoint.
const BIND_ATTEMPTS: usize = 20;
/// How long one try waits for each reply.
const BIND_REPLY: Duration = Duration::from_millis(500);
/// What each UDP socket asks of the kernel, in each direction.
pub const SOCKET_BYTES: usize = 4 << 20;

/// An endpoint that a peer relay has allocated.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub address: SocketAddr,
    pub server_disco: DiscoKey,
    pub vni: u32,
}

/// Two clients that are bound to one endpoint.
pub struct PeerPair {
    pub(crate) allocation: Allocation,
    pub(crate) sender: Side,
    pub(crate) receiver: Side,
    generation: u32,
}

pub(crate) struct Side {
    pub socket: UdpSocket,
    key: DiscoKey,
    shared: SharedKey,
}

impl PeerPair {
    /// Makes two keys, has `allocate` make their endpoint, and binds both. It blocks.
    pub fn new(allocate: impl FnOnce([DiscoKey; 2]) -> io::Result<Allocation>) -> Result<Self, Error> {
        let keys = [(); 2].map(|()| SecretKey::generate());
        Self::with_keys(&keys, allocate(keys.each_ref().map(SecretKey::disco_key))?, BIND_ATTEMPTS)
    }

    /// Binds both sides of an endpoint that was made for these keys.
    pub fn with_keys(keys: &[SecretKey; 2], allocation: Allocation, attempts: usize) -> Result<Self, Error> {
        let sender = Side::new(&keys[0], &allocation)?;
        let receiver = Side::new(&keys[1], &allocation)?;
        let mut pair = Self { allocation, sender, receiver, generation: 0 };
        pair.bind_within(attempts).map(|()| pair)
    }

    /// Binds both sides anew. Nothing acknowledges a bind, so an empty packet is then passed between them.
    pub fn bind(&mut self) -> Result<(), Error> {
        self.bind_within(BIND_ATTEMPTS)
    }

    fn bind_within(&mut self, attempts: usize) -> Result<(), Error> {
        let mut outcome = Ok(());
        for _ in 0..attempts {
            outcome = self.attempt();
            if !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
                break;
            }
        }
        outcome.map_err(|cause| Error::Bind { address: self.allocation.address, cause })
    }

    pub(crate) fn data_header(&self) -> [u8; HEADER_LEN] {
        Header { control: false, protocol: PROTOCOL_WIREGUARD, vni: self.allocation.vni }.to_bytes()
    }

    fn attempt(&mut self) -> io::Result<()> {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        // The sender goes last, so that its packet follows its answer on the same path.
        self.receiver.handshake(self.allocation.vni, self.generation, self.sender.key)?;
        self.sender.handshake(self.allocation.vni, self.generation, self.receiver.key)?;
        self.sender.socket.send(&self.data_header())?;
        self.receiver.wait_for(|datagram| (datagram == self.data_header()).then_some(()))
    }
}

impl Side {
    fn new(secret: &SecretKey, allocation: &Allocation) -> io::Result<Self> {
        let local: IpAddr = match allocation.address.ip() {
            ip if ip.is_loopback() => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let options = SocketOptions { buffer_bytes: SOCKET_BYTES, trains: true, may_fragment: false };
        let socket = bind_group((local, 0).into(), 1, options)?.1.pop();
        let socket = UdpSocket::from(socket.ok_or(io::ErrorKind::AddrNotAvailable)?);
        socket.connect(allocation.address)?;
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(BIND_REPLY))?;
        Ok(Self {
            socket,
            key: secret.disco_key(),
            shared: secret.shared_with(allocation.server_disco.as_bytes()),
        })
    }

    fn handshake(&self, vni: u32, generation: u32, remote: DiscoKey) -> io::Result<()> {
        let send = |message: Handshake| self.socket.send(&message.to_datagram(&self.key, &self.shared));
        send(Handshake { step: Step::Bind, vni, generation, remote, challenge: [0; CHALLENGE_LEN] })?;
        let challenge = self.wait_for(|datagram| {
            Handshake::from_datagram(datagram, &self.shared)
                .filter(|reply| reply.step == Step::Challenge && reply.generation == generation)
        })?;
        send(Handshake { step: Step::Answer, ..challenge }).map(drop)
    }

    /// Skips the replies to earlier attempts.
    fn wait_for<T>(&self, accept: impl Fn(&[u8]) -> Option<T>) -> io::Result<T> {
        let mut buffer = [0; 1024];
        let started = Instant::now();
        while started.elapsed() < BIND_REPLY {
            match self.socket.recv(&mut buffer).map(|length| accept(&buffer[..length])) {
                Ok(Some(accepted)) => return Ok(accepted),
                Ok(None) => {}
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}
