//! DERP frames: a kind, a big-endian length, and a body.

use serde::{Deserialize, Serialize};

use crate::key::{DiscoKey, KEY_LEN, NodeKey, SharedKey};

/// The explanation in a Health frame.
pub const HEALTH_TEXT_BYTES: usize = 512;

pub const MAGIC: &[u8; 8] = b"DERP\xf0\x9f\x94\x91";
pub const PROTOCOL_VERSION: u32 = 2;
pub const HEADER_LEN: usize = 5;
pub const MAX_PACKET_LEN: usize = 64 << 10;
pub const PING_LEN: usize = 8;

/// The first byte of a frame.
pub mod kind {
    pub const SERVER_KEY: u8 = 0x01;
    pub const CLIENT_INFO: u8 = 0x02;
    pub const SERVER_INFO: u8 = 0x03;
    pub const SEND_PACKET: u8 = 0x04;
    pub const RECV_PACKET: u8 = 0x05;
    pub const KEEP_ALIVE: u8 = 0x06;
    pub const NOTE_PREFERRED: u8 = 0x07;
    pub const PEER_GONE: u8 = 0x08;
    pub const PEER_PRESENT: u8 = 0x09;
    pub const FORWARD_PACKET: u8 = 0x0a;
    pub const WATCH_CONNS: u8 = 0x10;
    pub const CLOSE_PEER: u8 = 0x11;
    pub const PING: u8 = 0x12;
    pub const PONG: u8 = 0x13;
    pub const HEALTH: u8 = 0x14;
}

/// The last byte of a peer-gone frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gone {
    Disconnected = 0,
    NotHere = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: u8,
    pub body_len: usize,
}

impl Header {
    /// `None` until five bytes are there.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Option<Self> {
        let &[kind, length @ ..] = bytes.first_chunk::<HEADER_LEN>()?;
        Some(Self { kind, body_len: u32::from_be_bytes(length) as usize })
    }

    #[inline]
    pub fn frame_len(self) -> usize {
        self.body_len.saturating_add(HEADER_LEN)
    }
}

/// The length of the frame whose body is `parts`.
#[inline]
pub fn frame_len<const N: usize>(parts: &[&[u8]; N]) -> usize {
    HEADER_LEN + parts.iter().map(|part| part.len()).sum::<usize>()
}

/// Appends a frame whose body is `parts`, one after another.
#[inline]
pub fn put_frame<const N: usize>(out: &mut Vec<u8>, kind: u8, parts: [&[u8]; N]) {
    let [a, b, c, d] = ((frame_len(&parts) - HEADER_LEN) as u32).to_be_bytes();
    out.extend_from_slice(&[kind, a, b, c, d]);
    for part in parts {
        out.extend_from_slice(part);
    }
}

/// Splits the key off the front of a body.
#[inline]
pub fn split_key(body: &[u8]) -> Option<(NodeKey, &[u8])> {
    body.split_first_chunk::<KEY_LEN>().map(|(key, rest)| (NodeKey::from_bytes(*key), rest))
}

/// The secret that the servers of a region share. It has no `Debug` and no `==`.
#[derive(Clone, Serialize)]
#[serde(into = "String")]
pub struct MeshKey([u8; KEY_LEN]);

impl MeshKey {
    /// In constant time.
    pub fn matches(&self, other: &Self) -> bool {
        subtle::ConstantTimeEq::ct_eq(&self.0[..], &other.0[..]).into()
    }

    /// For boxes that only the servers of a region can make or open.
    pub fn shared(&self) -> SharedKey {
        let secret = crate::key::SecretKey::from_bytes(self.0);
        secret.shared_with(secret.node_key().as_bytes())
    }
}

impl std::str::FromStr for MeshKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; KEY_LEN];
        match hex::decode_to_slice(
            text.trim_start_matches(relayd_common::text::is_invisible).trim(),
            &mut bytes,
        ) {
            Ok(()) if bytes != [0; KEY_LEN] => Ok(Self(bytes)),
            _ => Err("a mesh key is 64 hexadecimal digits, not all zero"),
        }
    }
}

impl From<MeshKey> for String {
    fn from(key: MeshKey) -> Self {
        hex::encode(key.0)
    }
}

/// What a client seals into its login. Unknown fields are skipped.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ClientInfo {
    #[serde(alias = "Version")]
    pub version: u32,
    #[serde(
        rename = "meshKey",
        skip_serializing_if = "Option::is_none",
        deserialize_with = "mesh_key_if_any"
    )]
    pub mesh_key: Option<MeshKey>,
    #[serde(rename = "IsProber", skip_serializing_if = "std::ops::Not::not")]
    pub is_prober: bool,
    #[serde(rename = "AppName", skip_serializing_if = "Option::is_none")]
    pub app_name: Option<String>,
}

impl ClientInfo {
    /// An ordinary client of this protocol version.
    pub fn current() -> Self {
        Self { version: PROTOCOL_VERSION, ..Self::default() }
    }
}

/// Some clients send an empty or a zero key to say that they have none.
fn mesh_key_if_any<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<MeshKey>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.and_then(|text| text.parse().ok()))
}

/// What the server seals into its answer.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ServerInfo {
    pub version: u32,
    /// Set if requests for peer-relay endpoints, sealed to this key, are taken at the server's own.
    #[serde(rename = "relaydAllocator", skip_serializing_if = "Option::is_none")]
    pub allocator: Option<DiscoKey>,
    /// Whether the client's mesh key was taken.
    #[serde(rename = "relaydMeshPeer", skip_serializing_if = "std::ops::Not::not")]
    pub takes_mesh_key: bool,
}

/// `info` as JSON in a box, which is how both login frames carry it.
pub fn seal_info(shared: &SharedKey, info: &impl Serialize) -> Vec<u8> {
    let mut sealed = Vec::new();
    shared.seal(&serde_json::to_vec(info).unwrap_or_default(), &mut sealed);
    sealed
}

/// `None` if the box does not open or holds something else.
pub fn open_info<T: serde::de::DeserializeOwned>(shared: &SharedKey, sealed: &[u8]) -> Option<T> {
    serde_json::from_slice(&shared.open(sealed)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_and_reads_a_header() {
        let mut frame = Vec::new();
        put_frame(&mut frame, kind::HEALTH, [&[7; 256], b"ab"]);
        assert_eq!(frame[..6], [0x14, 0, 0, 1, 2, 7]);
        assert_eq!(Header::peek(&frame), Some(Header { kind: kind::HEALTH, body_len: 258 }));
        assert_eq!(Header::peek(&frame[..4]), None);
        assert_eq!(MAGIC, "DERP🔑".as_bytes());
    }
}
