//! The ts2021 transport: a Noise IK handshake, then records. Follows `controlbase.ClientDeferred`
//! and `controlbase.Conn`.

use std::io;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use blake2::{Blake2s256, Digest};
use noise_protocol::patterns::noise_ik;
use noise_protocol::{Cipher, CipherState, DH, HandshakeState, Hash};
use relayd_wire::key::SecretKey;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream, split};
use x25519_dalek::{PublicKey, StaticSecret};

/// Any other reply, and the payload that may come before HTTP/2.
pub(crate) const REPLY_BYTES: usize = 1 << 20;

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

// Noise's `25519_ChaChaPoly_BLAKE2s`, from the primitives that relayd already links.

pub const TAG_LEN: usize = 16;

pub struct X25519;

impl DH for X25519 {
    type Key = [u8; 32];
    type Pubkey = [u8; 32];
    type Output = [u8; 32];

    fn name() -> &'static str {
        "25519"
    }

    fn genkey() -> [u8; 32] {
        rand::random()
    }

    fn pubkey(secret: &[u8; 32]) -> [u8; 32] {
        PublicKey::from(&StaticSecret::from(*secret)).to_bytes()
    }

    fn dh(secret: &[u8; 32], public: &[u8; 32]) -> Result<[u8; 32], ()> {
        let shared = StaticSecret::from(*secret).diffie_hellman(&PublicKey::from(*public));
        shared.was_contributory().then(|| shared.to_bytes()).ok_or(())
    }
}

#[derive(Default)]
pub struct Blake2s(Blake2s256);

impl Hash for Blake2s {
    type Block = [u8; 64];
    type Output = [u8; 32];

    fn name() -> &'static str {
        "BLAKE2s"
    }

    fn input(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn result(&mut self) -> [u8; 32] {
        std::mem::take(&mut self.0).finalize().into()
    }
}

pub struct ChaChaPoly;

/// Tailscale's nonce is big-endian (`controlbase.nonce`), and Noise's little-endian. They agree in the handshake,
/// where it is always zero.
fn prepare(key: &[u8; 32], counter: u64) -> Result<(LessSafeKey, Nonce), ()> {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    let key = UnboundKey::new(&CHACHA20_POLY1305, key).map_err(drop)?;
    Ok((LessSafeKey::new(key), Nonce::assume_unique_for_key(nonce)))
}

/// The trait's caller sizes every buffer: the text's length, plus the tag's where it is sealed.
impl Cipher for ChaChaPoly {
    type Key = [u8; 32];

    fn name() -> &'static str {
        "ChaChaPoly"
    }

    fn encrypt(key: &[u8; 32], counter: u64, ad: &[u8], plain: &[u8], out: &mut [u8]) {
        out[..plain.len()].copy_from_slice(plain);
        Self::encrypt_in_place(key, counter, ad, out, plain.len());
    }

    fn encrypt_in_place(key: &[u8; 32], counter: u64, ad: &[u8], buffer: &mut [u8], length: usize) -> usize {
        let sealed = prepare(key, counter).and_then(|(key, nonce)| {
            key.seal_in_place_separate_tag(nonce, Aad::from(ad), &mut buffer[..length]).map_err(drop)
        });
        match sealed {
            Ok(tag) => buffer[length..length + TAG_LEN].copy_from_slice(tag.as_ref()),
            // The trait cannot fail, and plaintext must not go out.
            Err(()) => buffer.fill(0),
        }
        length + TAG_LEN
    }

    fn decrypt(key: &[u8; 32], counter: u64, ad: &[u8], sealed: &[u8], out: &mut [u8]) -> Result<(), ()> {
        let mut buffer = sealed.to_vec();
        let length = Self::decrypt_in_place(key, counter, ad, &mut buffer, sealed.len())?;
        out.copy_from_slice(&buffer[..length]);
        Ok(())
    }

    fn decrypt_in_place(
        key: &[u8; 32],
        counter: u64,
        ad: &[u8],
        buffer: &mut [u8],
        length: usize,
    ) -> Result<usize, ()> {
        let (key, nonce) = prepare(key, counter)?;
        key.open_in_place(nonce, Aad::from(ad), &mut buffer[..length]).map(|plain| plain.len()).map_err(drop)
    }
}

/// The version of the control protocol that this node claims, which is that of Tailscale 1.106. Clients use a relay
/// from 121 on, and Headscale serves only the last ten releases. Before raising it, read what each step promises at
/// `tailcfg.CurrentCapabilityVersion`.
pub const CAPABILITY_VERSION: u16 = 152;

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
