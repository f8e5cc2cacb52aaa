//! The server's half of the three-way bind.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use blake2::Blake2sMac256;
use blake2::digest::{KeyInit, Mac};
use parking_lot::Mutex;
use relayd_common::{Moment, UdpPath};
use relayd_sessions::{Endpoint, Route};
use relayd_wire::disco::{self, CHALLENGE_LEN, Handshake, Step};
use relayd_wire::geneve::{Header, PROTOCOL_DISCO};
use relayd_wire::key::{DiscoKey, SecretKey};
use subtle::ConstantTimeEq;

/// How often the secret behind challenges changes. The previous one still verifies.
const SECRET_ROTATION: Duration = Duration::from_secs(2 * 60);
/// The largest handshake datagram that is opened. Today's have 160 bytes.
const HANDSHAKE_BYTES: usize = 1 << 10;

/// The keys that all shards of one peer relay share.
pub struct Binder {
    key: SecretKey,
    secrets: Mutex<Secrets>,
}

impl Binder {
    /// Each process has a new key: a client that sees one that it knows skips the handshake, and would hang on an
    /// endpoint that a crash has lost. The secrets are new too, so no earlier answer verifies.
    pub fn generate() -> Self {
        Self { key: SecretKey::generate(), secrets: Mutex::new(Secrets::new()) }
    }

    /// The `ServerDisco` of every new endpoint.
    pub fn key(&self) -> &SecretKey {
        &self.key
    }

    /// Handles what follows a Geneve header with the control bit, as udprelay's `handleSealedDiscoControlMsg` and
    /// `handleDiscoControlMsg` do.
    pub(crate) fn handle(
        &self,
        endpoint: &Endpoint,
        from: &UdpPath,
        header: Header,
        packet: &[u8],
        now: Moment,
    ) -> Result<Verdict, PeerDrop> {
        if header.protocol != PROTOCOL_DISCO || packet.len() > HANDSHAKE_BYTES {
            return Err(PeerDrop::Malformed);
        }
        let (sender, sealed) = disco::split(packet).ok_or(PeerDrop::Malformed)?;
        let side = endpoint.keys.iter().position(|key| *key == sender).ok_or(PeerDrop::Unauthenticated)?;
        let opened = endpoint.shared(side).open(sealed).ok_or(PeerDrop::Unauthenticated)?;
        let message = Handshake::parse(&opened).ok_or(PeerDrop::Malformed)?;
        let Handshake { step, vni, generation, remote, challenge } = message;
        if vni != endpoint.vni || remote != endpoint.keys[1 - side] || generation == 0 {
            return Err(PeerDrop::BadHandshake);
        }
        let secrets = self.secrets.lock().at(now);
        let attempt = |binds| BindAttempt { vni, generation, remote, address: from.remote, binds };
        match step {
            Step::Bind => {
                endpoint.note_challenge(side, now);
                let challenge = secrets.challenge(&attempt(endpoint.begin_handshake(side, generation)));
                let reply = Handshake { step: Step::Challenge, challenge, ..message };
                Ok(Verdict::Reply(reply.to_datagram(&endpoint.server.disco_key(), endpoint.shared(side))))
            }
            Step::Answer => endpoint
                .finish_handshake(side, generation, *from, now, |binds| {
                    secrets.verify(&attempt(binds), &challenge)
                })
                .then_some(Verdict::Bound { vni, side })
                .ok_or(PeerDrop::BadAnswer),
            Step::Challenge => Err(PeerDrop::BadHandshake),
        }
    }
}

// Challenges, and the rotating secrets behind them.

type Secret = [u8; 32];

/// What a challenge's MAC covers.
#[derive(Clone, Copy, Debug)]
pub struct BindAttempt {
    pub vni: u32,
    pub generation: u32,
    pub remote: DiscoKey,
    pub address: SocketAddr,
    /// Handshakes that this side has completed. Without it, a recorded bind would make its recorded answer
    /// good again.
    pub binds: u64,
}

impl BindAttempt {
    /// Keyed BLAKE2s-256, as in udprelay's `blakeMACFromBindMsg`, which does not cover `binds`.
    pub fn mac(&self, secret: &Secret) -> [u8; CHALLENGE_LEN] {
        let ip = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mac = Blake2sMac256::new(secret.into())
            .chain_update(self.vni.to_be_bytes())
            .chain_update(self.generation.to_be_bytes())
            .chain_update(self.remote.as_bytes())
            .chain_update(ip.octets())
            .chain_update(self.address.port().to_be_bytes())
            .chain_update(self.binds.to_be_bytes());
        mac.finalize().into_bytes().into()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Secrets {
    period: u64,
    current: Secret,
    previous: Secret,
}

impl Secrets {
    pub fn new() -> Self {
        Self { period: 0, current: rand::random(), previous: rand::random() }
    }

    /// Rotates on use, like udprelay's `maybeRotateMACSecretLocked`. A long pause retires both secrets.
    pub fn at(&mut self, now: Moment) -> Self {
        let period = now.since(Moment::START).as_secs() / SECRET_ROTATION.as_secs();
        if period > self.period {
            let previous = if period == self.period + 1 { self.current } else { rand::random() };
            *self = Self { period, current: rand::random(), previous };
        }
        *self
    }

    pub fn challenge(&self, attempt: &BindAttempt) -> [u8; CHALLENGE_LEN] {
        attempt.mac(&self.current)
    }

    pub fn verify(&self, attempt: &BindAttempt, answer: &[u8; CHALLENGE_LEN]) -> bool {
        [&self.current, &self.previous].into_iter().any(|secret| attempt.mac(secret).ct_eq(answer).into())
    }
}

/// What to do with a run of datagrams.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send them on unchanged.
    Forward(UdpPath),
    /// Send them on over this DERP connection. If the receiver has a UDP path, the small ones take that.
    Bridge {
        vni: u32,
        side: usize,
        derp: Route,
        udp: Option<UdpPath>,
    },
    /// Send this back.
    Reply(Vec<u8>),
    /// Nothing: a side has bound the address that the datagram came from.
    Bound {
        vni: u32,
        side: usize,
    },
    Drop(PeerDrop),
}

relayd_common::reasons! {
    /// Why the peer relay dropped a datagram.
    pub enum PeerDrop {
        /// Too short for a Geneve header, or a control datagram that holds no handshake.
        Malformed = "malformed",
        /// The byte that ended a train which arrived in pieces. It is no fault.
        TrainTail = "train_tail",
        UnknownVni = "unknown_vni",
        /// Data from an address that has not bound.
        UnboundSource = "unbound_source",
        /// Data for a side that has not bound.
        PeerUnbound = "peer_unbound",
        /// A handshake that neither of the endpoint's keys sealed.
        Unauthenticated = "unauthenticated",
        /// A handshake with the wrong step, VNI, peer or generation.
        BadHandshake = "bad_handshake",
        /// An answer that is replayed, late, or from another address than its bind.
        BadAnswer = "bad_answer",
        /// Data beyond a byte rate.
        OverRate = "over_rate",
        /// Data after the monthly quota is used up.
        OverQuota = "over_quota",
        /// A ping or a pong while the relay drains.
        Draining = "draining",
    }
}
