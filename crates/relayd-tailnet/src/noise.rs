//! The ts2021 transport: a Noise IK handshake, then records. Follows `controlbase.ClientDeferred`
//! and `controlbase.Conn`.

use std::io;

use noise_protocol::patterns::noise_ik;
use noise_protocol::{CipherState, HandshakeState};
use relayd_common::limits::tailnet::REPLY_BYTES;
use relayd_wire::key::SecretKey;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream, split};

use crate::suite::{Blake2s, ChaChaPoly, TAG_LEN, X25519};
use crate::version::CAPABILITY_VERSION;

const INITIATION: u8 = 1;
const RESPONSE: u8 = 2;
const ERROR: u8 = 3;
const RECORD: u8 = 4;
const RESPONSE_LEN: usize = 48;
/// A record is at most 4096 bytes with its header and tag.
const PLAIN_LEN: usize = 4096 - 3 - TAG_LEN;
const EARLY_MAGIC: &[u8] = b"\xff\xff\xffTS";

type Key = CipherState<ChaChaPoly>;

pub struct Handshake(HandshakeState<X25519, ChaChaPoly, Blake2s>);

/// The keys for sending and for receiving.
pub struct Keys(Key, Key);

impl Handshake {
    /// Also returns the first message, which travels in the upgrade request.
    pub fn start(machine: &SecretKey, server: [u8; 32]) -> io::Result<(Self, Vec<u8>)> {
        let prologue = format!("Tailscale Control Protocol v{CAPABILITY_VERSION}");
        let machine = Some(machine.expose_bytes());
        let mut state = HandshakeState::new(noise_ik(), true, prologue, machine, None, Some(server), None);
        let body = state.write_message_vec(&[]).map_err(|_| io::Error::other("its key is not usable"))?;
        Ok((Self(state), [&CAPABILITY_VERSION.to_be_bytes()[..], &message(INITIATION, &body)].concat()))
    }

    pub async fn finish(mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Keys> {
        let body = read_message(stream, RESPONSE).await?;
        if body.len() != RESPONSE_LEN || self.0.read_message_vec(&body).is_err() {
            return Err(io::Error::other("it does not hold the key that it published"));
        }
        let (send, receive) = self.0.get_ciphers();
        Ok(Keys(send, receive))
    }
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u16).to_be_bytes(), body].concat()
}

async fn read_message(stream: &mut (impl AsyncRead + Unpin), expected: u8) -> io::Result<Vec<u8>> {
    let kind = stream.read_u8().await?;
    let mut body = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut body).await?;
    match kind {
        _ if kind == expected => Ok(body),
        ERROR => Err(io::Error::other(format!("it refused Noise: {}", String::from_utf8_lossy(&body)))),
        _ => Err(io::Error::other(format!("it sent a Noise message of type {kind}"))),
    }
}

async fn read_record(stream: &mut (impl AsyncRead + Unpin), key: &mut Key) -> io::Result<Vec<u8>> {
    let sealed = read_message(stream, RECORD).await?;
    let plain = (sealed.len() >= TAG_LEN).then(|| key.decrypt_vec(&sealed).ok()).flatten();
    plain.ok_or_else(|| io::Error::other("a Noise record is damaged"))
}

/// Where HTTP/2 starts, past the payload that a server may send first. `None` means that `head` is too short to tell.
/// Follows `ts2021.Conn.readHeader`.
pub fn http_start(head: &[u8]) -> io::Result<Option<usize>> {
    let Some(header) = head.first_chunk::<9>() else { return Ok(None) };
    if !header.starts_with(EARLY_MAGIC) {
        return Ok(Some(0));
    }
    let [.., a, b, c, d] = *header;
    let length = u32::from_be_bytes([a, b, c, d]) as usize;
    if length > REPLY_BYTES {
        return Err(io::Error::other("its early payload is too long"));
    }
    Ok(Some(header.len() + length).filter(|&start| start <= head.len()))
}

/// Encrypts from `plain` to the network and decrypts the other way, until either closes.
pub async fn copy_records(
    network: impl AsyncRead + AsyncWrite,
    keys: Keys,
    plain: DuplexStream,
) -> io::Result<()> {
    let Keys(mut send, mut receive) = keys;
    let (from_network, mut to_network) = split(network);
    let (mut from_plain, mut to_plain) = split(plain);
    let inward = async {
        let mut from_network = BufReader::new(from_network);
        let mut head = Vec::new();
        let start = loop {
            head.extend(read_record(&mut from_network, &mut receive).await?);
            if let Some(start) = http_start(&head)? {
                break start;
            }
        };
        let mut bytes = head.split_off(start);
        loop {
            to_plain.write_all(&bytes).await?;
            bytes = read_record(&mut from_network, &mut receive).await?;
        }
    };
    let outward = async {
        let mut buffer = vec![0; PLAIN_LEN];
        while let length @ 1.. = from_plain.read(&mut buffer).await? {
            to_network.write_all(&message(RECORD, &send.encrypt_vec(&buffer[..length]))).await?;
            to_network.flush().await?;
        }
        Ok(())
    };
    tokio::select! { end = inward => end, end = outward => end }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn messages_and_the_early_payload() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        relayd_fuzz::bytes(
            &[b"\xff\xff\xffTS\0\0\0\x02{}rest", &message(RECORD, b"sealed"), &message(ERROR, b"no")],
            |bytes| {
                assert!(http_start(bytes).ok().flatten().is_none_or(|start| start <= bytes.len()));
                let body = runtime.block_on(read_message(&mut &*bytes, RECORD));
                assert!(body.ok().is_none_or(|body| bytes.starts_with(&message(RECORD, &body))));
            },
        );
    }
}
