//! Noise's `25519_ChaChaPoly_BLAKE2s`, from the primitives that relayd already links.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use blake2::{Blake2s256, Digest};
use noise_protocol::{Cipher, DH, Hash};
use x25519_dalek::{PublicKey, StaticSecret};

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
