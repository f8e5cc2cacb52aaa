//! Challenges, and the rotating secrets behind them.

use std::net::{IpAddr, SocketAddr};

use blake2::Blake2sMac256;
use blake2::digest::{KeyInit, Mac};
use relayd_common::Moment;
use relayd_common::limits::udp::SECRET_ROTATION;
use relayd_wire::disco::CHALLENGE_LEN;
use relayd_wire::key::DiscoKey;
use subtle::ConstantTimeEq;

type Secret = [u8; 32];

/// What a challenge's MAC covers.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub vni: u32,
    pub generation: u32,
    pub remote: DiscoKey,
    pub address: SocketAddr,
    /// Handshakes that this side has completed. Without it, a recorded bind would make its recorded answer
    /// good again.
    pub binds: u64,
}

impl Claim {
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

    pub fn challenge(&self, claim: &Claim) -> [u8; CHALLENGE_LEN] {
        claim.mac(&self.current)
    }

    pub fn verify(&self, claim: &Claim, answer: &[u8; CHALLENGE_LEN]) -> bool {
        [&self.current, &self.previous].into_iter().any(|secret| claim.mac(secret).ct_eq(answer).into())
    }
}
