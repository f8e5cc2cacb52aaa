//! Tailscale's discovery messages: the wrapper, and the three messages that bind a peer-relay endpoint.

use crate::geneve;
use crate::key::{DiscoKey, KEY_LEN, NONCE_LEN, SharedKey};

/// The largest packet that may use the disco lane.
pub const DISCO_PACKET_BYTES: usize = 1 << 10;
/// A stock client's sealed ping without padding, and its sealed pong. No other message has the pong's length.
pub const PING_LEN: usize = 124;
pub const PONG_LEN: usize = 110;

pub const MAGIC: [u8; 6] = *b"TS\xf0\x9f\x92\xac";
pub const CHALLENGE_LEN: usize = 32;

/// Whether a packet has the shape of a disco message, as in `disco.LooksLikeDiscoWrapper`. Anyone can fake it.
#[inline]
pub fn looks_like_disco(packet: &[u8]) -> bool {
    packet.len() >= MAGIC.len() + KEY_LEN + NONCE_LEN && packet.starts_with(&MAGIC)
}

/// The key that a disco packet claims to come from, and its nonce and box.
pub fn split(packet: &[u8]) -> Option<(DiscoKey, &[u8])> {
    let (sender, sealed) = packet.strip_prefix(&MAGIC)?.split_first_chunk()?;
    (sealed.len() >= NONCE_LEN).then_some((DiscoKey::from_bytes(*sender), sealed))
}

/// Appends a disco packet to `out`.
pub fn seal(sender: &DiscoKey, shared: &SharedKey, message: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&MAGIC);
    out.extend_from_slice(sender.as_bytes());
    shared.seal(message, out);
}

/// A step of the three-way bind, with its message type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Bind = 4,
    Challenge = 5,
    Answer = 6,
}

/// A message of the three-way bind. Its fields are those of `disco.BindUDPRelayEndpointCommon`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handshake {
    pub step: Step,
    pub vni: u32,
    /// The client's number for this handshake. Zero is invalid.
    pub generation: u32,
    /// The other client.
    pub remote: DiscoKey,
    /// Padding in a bind, which makes it as long as the challenge that it draws.
    pub challenge: [u8; CHALLENGE_LEN],
}

impl Handshake {
    /// Reads an opened box. Later versions may add to the end.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let (&[kind, _version], rest) = message.split_first_chunk()?;
        let step =
            [Step::Bind, Step::Challenge, Step::Answer].into_iter().find(|&step| step as u8 == kind)?;
        let (vni, rest) = rest.split_first_chunk()?;
        let (generation, rest) = rest.split_first_chunk()?;
        let (remote, rest) = rest.split_first_chunk()?;
        Some(Self {
            step,
            vni: u32::from_be_bytes(*vni),
            generation: u32::from_be_bytes(*generation),
            remote: DiscoKey::from_bytes(*remote),
            challenge: *rest.first_chunk()?,
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let vni = self.vni.to_be_bytes();
        let generation = self.generation.to_be_bytes();
        [&[self.step as u8, 0][..], &vni, &generation, self.remote.as_bytes(), &self.challenge].concat()
    }

    /// The whole datagram: Geneve header, disco wrapper and box.
    pub fn to_datagram(&self, sender: &DiscoKey, shared: &SharedKey) -> Vec<u8> {
        let header = geneve::Header { control: true, protocol: geneve::PROTOCOL_DISCO, vni: self.vni };
        let mut datagram = header.to_bytes().to_vec();
        seal(sender, shared, &self.to_bytes(), &mut datagram);
        datagram
    }

    /// The reverse of [`Self::to_datagram`], for a client, which knows whom it expects.
    pub fn from_datagram(datagram: &[u8], shared: &SharedKey) -> Option<Self> {
        let (_, packet) = geneve::Header::parse(datagram).filter(|(header, _)| header.control)?;
        Self::parse(&shared.open(split(packet)?.1)?)
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn wrappers_and_handshakes() {
        relayd_fuzz::bytes(&[&[&MAGIC[..], &[7; 60]].concat(), &[Step::Bind as u8; 74]], |bytes| {
            assert_eq!(split(bytes).is_some(), looks_like_disco(bytes));
            assert!(
                Handshake::parse(bytes)
                    .is_none_or(|message| bytes[2..].starts_with(&message.to_bytes()[2..]))
            );
        });
    }
}
