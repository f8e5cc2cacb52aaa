//! What two clients say to each other. A message has the shape of a disco packet, which stock clients ignore,
//! and is sealed between the two node keys, which tells it from any payload.

use relayd_wire::allocation::Response;
use relayd_wire::derp::split_key;
use relayd_wire::disco;
use relayd_wire::key::{DiscoKey, KEY_LEN, NONCE_LEN, NodeKey, SharedKey};

/// Keeps messages apart from whatever else the same keys seal.
const TAG: &[u8] = b"relayd-client";
/// What the disco wrapper and its box add.
const WRAPPING: usize = disco::MAGIC.len() + KEY_LEN + NONCE_LEN + 16;

const HELLO: u8 = 1;
const OFFER: u8 = 2;
const PING: u8 = 3;
const PONG: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// Over DERP: the key with which the author binds.
    Hello { disco: DiscoKey, wants_reply: bool },
    /// Over DERP: an endpoint that the author was given for the two, like disco's `CallMeMaybeVia`.
    Offer(Response),
    /// Over an endpoint. `sent` counts the small payloads that the author has sent by UDP.
    Ping { token: u64, sent: u64 },
    /// Over an endpoint. `size` is the length of the ping as it arrived.
    Pong { token: u64, size: u16 },
}

/// Whom a packet names as its author, if it has the shape of a message.
pub(super) fn claimed_author(packet: &[u8]) -> Option<NodeKey> {
    disco::split(packet).map(|(author, _)| NodeKey::from_bytes(*author.as_bytes()))
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Opened {
    Message(Message),
    /// A message of a later version, or one of this client's that came back.
    Ignored,
}

impl Message {
    /// Pads the packet to `size`, if it is shorter.
    pub fn seal(&self, author: &NodeKey, shared: &SharedKey, size: usize) -> Vec<u8> {
        let body = match self {
            Self::Hello { disco, wants_reply } => {
                [&[HELLO, u8::from(*wants_reply)][..], disco.as_bytes()].concat()
            }
            Self::Offer(response) => [&[OFFER][..], &response.to_bytes()].concat(),
            Self::Ping { token, sent } => [&[PING][..], &token.to_be_bytes(), &sent.to_be_bytes()].concat(),
            Self::Pong { token, size } => [&[PONG][..], &token.to_be_bytes(), &size.to_be_bytes()].concat(),
        };
        // A box opens in both directions, so the author is named inside it too.
        let mut message = [TAG, author.as_bytes(), &body].concat();
        let mut packet = Vec::new();
        message.resize(message.len().max(size.saturating_sub(WRAPPING)), 0);
        disco::seal(&DiscoKey::from_bytes(*author.as_bytes()), shared, &message, &mut packet);
        packet
    }

    /// `None` if the packet is no message between this client and `peer`.
    pub fn open(packet: &[u8], peer: &NodeKey, shared: &SharedKey) -> Option<Opened> {
        let message = shared.open(disco::split(packet)?.1)?;
        let (author, body) = split_key(message.strip_prefix(TAG)?)?;
        Some(Self::parse(body).filter(|_| author == *peer).map_or(Opened::Ignored, Opened::Message))
    }

    /// Later versions may add to the end of all but an offer.
    fn parse(body: &[u8]) -> Option<Self> {
        match body {
            [HELLO, flags, rest @ ..] => Some(Self::Hello {
                disco: DiscoKey::from_bytes(*rest.first_chunk()?),
                wants_reply: flags & 1 != 0,
            }),
            [OFFER, rest @ ..] => Response::parse(rest).map(Self::Offer),
            [PING, rest @ ..] => {
                let (token, rest) = rest.split_first_chunk()?;
                let sent = rest.first_chunk().copied().map_or(0, u64::from_be_bytes);
                Some(Self::Ping { token: u64::from_be_bytes(*token), sent })
            }
            [PONG, rest @ ..] => {
                let (token, rest) = rest.split_first_chunk()?;
                Some(Self::Pong {
                    token: u64::from_be_bytes(*token),
                    size: u16::from_be_bytes(*rest.first_chunk()?),
                })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn messages() {
        let secret = relayd_wire::key::SecretKey::from_bytes([1; 32]);
        let (author, shared) = (secret.node_key(), secret.shared_with(&[9; 32]));
        relayd_fuzz::bytes(
            &[&[HELLO; 34], &[&[OFFER, 9, 0][..], &[7; 150]].concat(), &[PING; 9], &[PONG; 11]],
            |body| {
                if let Some(message) = Message::parse(body) {
                    assert_eq!(
                        Message::open(&message.seal(&author, &shared, 0), &author, &shared),
                        Some(Opened::Message(message))
                    );
                }
            },
        );
    }
}
