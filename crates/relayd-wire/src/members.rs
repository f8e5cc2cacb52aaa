//! Invitations to a tunnel, and what a member and its relay say to each other over DERP.
//!
//! An invitation is a private key that the relay admits until it is used. The host logs in with it, and asks to [`Request::Join`]
//! with keys of its own.

use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use relayd_common::text::is_invisible;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::derp::split_key;
use crate::key::{NodeKey, SecretKey, SharedKey};
use crate::wireguard;

/// Starts each packet between a member and the server's key.
pub const MAGIC: &[u8] = b"relayd-members";
const PREFIX: &str = "invitation1-";

/// It has no `Display`, because it is a secret.
pub struct Invitation {
    /// `URL[#PIN]`.
    pub relay: String,
    pub server: NodeKey,
    pub secret: SecretKey,
}

impl Invitation {
    pub fn expose_text(&self) -> String {
        let mut bytes = [self.server.as_bytes(), &self.secret.expose_bytes(), self.relay.as_bytes()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        PREFIX.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }
}

impl FromStr for Invitation {
    type Err = &'static str;

    /// A terminal or a mail may have broken it into lines, and the command may be in front of it.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text: String = text.chars().filter(|&c| !c.is_whitespace() && !is_invisible(c)).collect();
        let (_, encoded) = text
            .split_once(PREFIX)
            .ok_or("that is no invitation; `relayd invite NAME` on the relay makes one")?;
        let read = || {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?;
            let (body, _) = bytes
                .split_last_chunk()
                .filter(|&(body, sum)| crc32fast::hash(body).to_be_bytes() == *sum)?;
            let (server, rest) = split_key(body)?;
            let (secret, relay) = rest.split_first_chunk()?;
            Some(Self {
                relay: str::from_utf8(relay).ok()?.into(),
                server,
                secret: SecretKey::from_bytes(*secret),
            })
        };
        read().ok_or("the invitation is cut short or changed; copy all of it again")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Member {
    pub name: String,
    pub key: NodeKey,
    /// As `wg` prints it.
    pub wireguard_key: String,
    pub address: Ipv4Addr,
}

impl Member {
    /// Whether its fields can stand in a config file and on a command line as they are.
    pub fn is_sound(&self) -> bool {
        is_name(&self.name)
            && wireguard::parse_key(&self.wireguard_key)
                .is_ok_and(|key| wireguard::key_text(&key) == self.wireguard_key)
    }
}

/// A DNS label in lower case.
pub fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && !text.starts_with('-')
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Roster {
    /// It rises with each change, so that an old roster cannot be played back.
    pub revision: u64,
    pub members: Vec<Member>,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    /// `proof` is a box from `key` to the server, which holds the invitation's public key.
    Join { key: NodeKey, wireguard_key: String, proof: Vec<u8> },
    /// For the roster, unless it is still at this revision.
    List { revision: u64 },
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Reply {
    /// With the addresses of the peer relay, which a default route must spare.
    Roster(Roster, Vec<IpAddr>),
    Unchanged,
    /// Unasked.
    Changed,
    Refused(String),
}

pub fn seal(message: &impl Serialize, shared: &SharedKey) -> Vec<u8> {
    let mut packet = MAGIC.to_vec();
    shared.seal(&serde_json::to_vec(message).unwrap_or_default(), &mut packet);
    packet
}

pub fn open<Message: DeserializeOwned>(packet: &[u8], shared: &SharedKey) -> Option<Message> {
    serde_json::from_slice(&shared.open(packet.strip_prefix(MAGIC)?)?).ok()
}

// The admin API.

/// The body of `POST /v1/invitations`.
#[derive(Deserialize, Serialize)]
pub struct Invite {
    pub name: String,
    pub seconds: u64,
    pub address: Option<Ipv4Addr>,
    pub url: Option<String>,
}

/// Its answer.
#[derive(Deserialize, Serialize)]
pub struct Invited {
    pub invitation: String,
    pub address: Ipv4Addr,
}

/// The body of `POST /v1/invitations/revoke`, and its answer.
#[derive(Deserialize, Serialize)]
pub struct Revoke {
    pub name: String,
}

/// A row of `GET /v1/invitations`. A member has a key, and an open invitation expires.
#[derive(Deserialize, Serialize)]
pub struct Listed {
    pub name: String,
    pub address: Ipv4Addr,
    pub key: Option<NodeKey>,
    pub expires_in_seconds: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn sample() -> Invitation {
        let secret = SecretKey::from_bytes([1; 32]);
        Invitation { relay: "https://relay.example".into(), server: NodeKey::from_bytes([2; 32]), secret }
    }

    #[test]
    fn an_invitation_survives_pasting_and_a_cut_is_noticed() {
        let text = sample().expose_text();
        let pasted = format!("\u{feff}relayd tunnel join {}\r\n  {}\n", &text[..70], &text[70..]);
        assert_eq!(pasted.parse::<Invitation>().unwrap().expose_text(), text);
        assert!((0..text.len()).all(|cut| text[..cut].parse::<Invitation>().is_err()));
    }

    #[test]
    fn the_largest_roster_fits_one_packet() {
        let (name, wireguard_key) = ("a".repeat(63), wireguard::key_text(&[1; 32]));
        let member =
            Member { name, key: sample().server, wireguard_key, address: [192, 168, 100, 100].into() };
        assert!(
            member.is_sound()
                && !Member { wireguard_key: member.wireguard_key.clone() + "\n", ..member.clone() }
                    .is_sound()
        );
        let roster =
            Roster { revision: u64::MAX, members: vec![member; relayd_common::limits::admission::MEMBERS] };
        let addresses = vec![[0xffff; 8].into(); relayd_common::limits::udp::MAX_ADVERTISED];
        let packet = seal(&Reply::Roster(roster, addresses), &sample().secret.shared_with(&[9; 32]));
        assert!(packet.len() <= crate::derp::MAX_PACKET_LEN, "{}", packet.len());
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn invitations() {
        relayd_fuzz::text(&[&super::tests::sample().expose_text()], |text| {
            if let Ok(invitation) = text.parse::<Invitation>() {
                assert_eq!(invitation.expose_text().parse::<Invitation>().unwrap().relay, invitation.relay);
            }
        });
    }
}
