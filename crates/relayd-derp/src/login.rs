//! The three frames of a login, and the one that explains a refusal.

use relayd_wire::derp::{
    ClientInfo, HEADER_LEN, HEALTH_TEXT_BYTES, Header, MAGIC, PROTOCOL_VERSION, ServerInfo, kind, open_info,
    put_frame, seal_info, split_key,
};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey, SharedKey};

use crate::Close;

/// The client-info frame.
const CLIENT_INFO_BYTES: usize = 256 << 10;

/// The frame with which the server opens: derpserver's `sendServerKey`.
pub fn put_greeting(out: &mut Vec<u8>, server: &NodeKey) {
    put_frame(out, kind::SERVER_KEY, [MAGIC, server.as_bytes()]);
}

/// A Health frame, whose text a stock client shows to its user.
pub fn health(text: &str) -> Vec<u8> {
    let mut frame = Vec::new();
    put_frame(&mut frame, kind::HEALTH, [&text.as_bytes()[..text.floor_char_boundary(HEALTH_TEXT_BYTES)]]);
    frame
}

/// A client that has proved that it holds its key.
pub struct Login {
    pub key: NodeKey,
    pub info: ClientInfo,
    shared: SharedKey,
}

impl Login {
    /// Reads the client-info frame at the start of `bytes`, and says how long it was. `None` asks for more.
    /// Follows derpserver's `recvClientKey`.
    pub fn read(bytes: &[u8], server: &SecretKey) -> Result<Option<(Self, usize)>, Close> {
        let Some(header) = Header::peek(bytes) else { return Ok(None) };
        if header.kind != kind::CLIENT_INFO {
            return Err(Close::BadLogin);
        }
        if header.body_len > CLIENT_INFO_BYTES {
            return Err(Close::OversizedFrame);
        }
        let Some(body) = bytes.get(HEADER_LEN..header.frame_len()) else { return Ok(None) };
        let (key, sealed) = split_key(body).ok_or(Close::BadLogin)?;
        let shared = server.shared_with(key.as_bytes());
        let info = open_info(&shared, sealed).ok_or(Close::BadLogin)?;
        Ok(Some((Self { key, info, shared }, header.frame_len())))
    }

    /// The server-info frame, which tells the client that it is in: derpserver's `sendServerInfo`.
    pub fn welcome(&self, allocator: Option<DiscoKey>, takes_mesh_key: bool) -> Vec<u8> {
        let mut frame = Vec::new();
        put_frame(
            &mut frame,
            kind::SERVER_INFO,
            [&seal_info(&self.shared, &ServerInfo { version: PROTOCOL_VERSION, allocator, takes_mesh_key })],
        );
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client_info(claimed: NodeKey, sealer: &SecretKey, server: &SecretKey, json: &str) -> Vec<u8> {
        let mut sealed = Vec::new();
        let mut frame = Vec::new();
        sealer.shared_with(server.node_key().as_bytes()).seal(json.as_bytes(), &mut sealed);
        put_frame(&mut frame, kind::CLIENT_INFO, [claimed.as_bytes(), &sealed]);
        frame
    }

    #[test]
    fn a_login_needs_the_whole_frame_and_the_private_key() {
        let [client, impostor, server] = [(); 3].map(|()| SecretKey::generate());
        let read = |bytes: &[u8]| {
            Login::read(bytes, &server).map(|read| read.map(|(login, used)| (login.key, used)))
        };
        let frame = client_info(client.node_key(), &client, &server, r#"{"version":2,"Novel":[1]}"#);
        assert_eq!(read(&[&frame, &b"early"[..]].concat()), Ok(Some((client.node_key(), frame.len()))));
        assert!((0..frame.len()).all(|cut| read(&frame[..cut]) == Ok(None)));
        assert_eq!(read(&client_info(client.node_key(), &impostor, &server, "{}")), Err(Close::BadLogin));
        assert_eq!(read(&client_info(client.node_key(), &client, &server, "{")), Err(Close::BadLogin));
        assert_eq!(read(&[kind::CLIENT_INFO, 0, 4, 0, 1]), Err(Close::OversizedFrame));
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn client_info() {
        let [server, client] = [1, 2].map(|byte| SecretKey::from_bytes([byte; 32]));
        let shared = client.shared_with(server.node_key().as_bytes());
        let json = format!(r#"{{"version":2,"IsProber":true,"meshKey":"{}"}}"#, "ab".repeat(32));
        relayd_fuzz::bytes(
            &[json.as_bytes(), &[&[kind::CLIENT_INFO, 0, 0, 0, 80][..], &[7; 80]].concat()],
            |bytes| {
                // As the frame, and then as what its box holds, which no fuzzer could reach from outside.
                assert!(!matches!(Login::read(bytes, &server), Ok(Some(_))));
                if open_info::<ClientInfo>(&shared, &sealed(&shared, bytes)).is_some() {
                    let mut frame = Vec::new();
                    put_frame(
                        &mut frame,
                        kind::CLIENT_INFO,
                        [client.node_key().as_bytes(), &sealed(&shared, bytes)],
                    );
                    let (login, length) = Login::read(&frame, &server).unwrap().unwrap();
                    assert_eq!((login.key, length), (client.node_key(), frame.len()));
                }
            },
        );
    }

    fn sealed(shared: &SharedKey, message: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::new();
        shared.seal(message, &mut sealed);
        sealed
    }
}
