//! Curve25519 keys in Tailscale's text forms, and the NaCl boxes that they seal.

use std::fmt;
use std::str::FromStr;

use crypto_box::SalsaBox;
use crypto_box::aead::Aead;
use x25519_dalek::{PublicKey, StaticSecret};

pub const KEY_LEN: usize = 32;
pub const NONCE_LEN: usize = 24;

/// Text that is not a key. It never holds the text, which may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected \"{prefix}\" followed by 64 hexadecimal digits")]
pub struct ParseKeyError {
    prefix: &'static str,
}

fn parse_key(text: &str, prefix: &'static str) -> Result<[u8; KEY_LEN], ParseKeyError> {
    let mut bytes = [0; KEY_LEN];
    let (start, digits) = text.trim().split_at_checked(prefix.len()).ok_or(ParseKeyError { prefix })?;
    let parsed = start.eq_ignore_ascii_case(prefix) && hex::decode_to_slice(digits, &mut bytes).is_ok();
    parsed.then_some(bytes).ok_or(ParseKeyError { prefix })
}

macro_rules! public_key {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name([u8; KEY_LEN]);

        impl $name {
            /// The key with these raw bytes.
            #[inline]
            pub const fn from_bytes(bytes: [u8; KEY_LEN]) -> Self {
                Self(bytes)
            }

            /// The raw bytes.
            #[inline]
            pub const fn as_bytes(&self) -> &[u8; KEY_LEN] {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{}", $prefix, hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = ParseKeyError;

            fn from_str(text: &str) -> Result<Self, ParseKeyError> {
                parse_key(text, $prefix).map(Self)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

public_key!(
    /// The public key that names a DERP client or server. Its text form is `nodekey:<hex>`.
    NodeKey,
    "nodekey:"
);
public_key!(
    /// The public key that names one side of a peer-relay endpoint. Its text form is `discokey:<hex>`.
    DiscoKey,
    "discokey:"
);

/// The private half of a node key or a disco key.
#[derive(Clone)]
pub struct SecretKey {
    secret: StaticSecret,
    public: [u8; KEY_LEN],
}

impl SecretKey {
    const PREFIX: &str = "privkey:";

    pub fn generate() -> Self {
        Self::from_bytes(rand::random())
    }

    pub fn from_bytes(bytes: [u8; KEY_LEN]) -> Self {
        let secret = StaticSecret::from(bytes);
        Self { public: PublicKey::from(&secret).to_bytes(), secret }
    }

    pub fn node_key(&self) -> NodeKey {
        NodeKey(self.public)
    }

    pub fn disco_key(&self) -> DiscoKey {
        DiscoKey(self.public)
    }

    pub fn expose_bytes(&self) -> [u8; KEY_LEN] {
        self.secret.to_bytes()
    }

    /// The `privkey:<hex>` form, for a key file. There is no `Display`, so that no log can print it.
    pub fn expose_text(&self) -> String {
        format!("{}{}", Self::PREFIX, hex::encode(self.secret.as_bytes()))
    }

    /// Costs a scalar multiplication: keep the result.
    pub fn shared_with(&self, public: &[u8; KEY_LEN]) -> SharedKey {
        SharedKey(SalsaBox::new(&(*public).into(), &self.secret.to_bytes().into()))
    }
}

impl FromStr for SecretKey {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        parse_key(text, Self::PREFIX).map(Self::from_bytes)
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SecretKey(for {})", hex::encode(self.public))
    }
}

/// Seals and opens the boxes between two keys.
pub struct SharedKey(SalsaBox);

impl SharedKey {
    /// Appends a random nonce and the box to `out`.
    pub fn seal(&self, message: &[u8], out: &mut Vec<u8>) {
        let nonce: [u8; NONCE_LEN] = rand::random();
        out.extend_from_slice(&nonce);
        // Sealing fails only when it is given associated data.
        out.extend(self.0.encrypt(&nonce.into(), message).unwrap_or_default());
    }

    /// Opens a nonce followed by a box.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, boxed) = sealed.split_first_chunk::<NONCE_LEN>()?;
        self.0.decrypt(nonce.into(), boxed).ok()
    }
}

impl fmt::Debug for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SharedKey")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derives_the_public_key_of_rfc_7748() {
        let secret = "privkey:77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a";
        let public = "nodekey:8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a";
        let key: SecretKey = secret.parse().unwrap();
        assert_eq!((key.node_key().to_string().as_str(), key.expose_text().as_str()), (public, secret));
        assert!(!format!("{key:?}").contains("77076d0a"));
    }

    #[test]
    fn parses_keys_as_people_paste_them_but_not_of_another_kind() {
        let key = SecretKey::generate().node_key();
        assert_eq!(format!(" {}\r\n", key.to_string().to_uppercase()).parse(), Ok(key));
        assert!(key.to_string().parse::<DiscoKey>().is_err());
        for wrong in ["", "nodekey:", "nodekey:12", "nodekeyé"] {
            assert!(wrong.parse::<NodeKey>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_box_opens_only_whole_and_for_its_addressee() {
        let [a, b, c] = [(); 3].map(|()| SecretKey::generate());
        let mut sealed = Vec::new();
        a.shared_with(&b.public).seal(b"hello", &mut sealed);
        let opener = b.shared_with(&a.public);
        assert_eq!(opener.open(&sealed).unwrap(), b"hello");
        assert!(c.shared_with(&a.public).open(&sealed).is_none());
        assert!((0..sealed.len()).all(|cut| opener.open(&sealed[..cut]).is_none()));
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn keys() {
        relayd_fuzz::text(&[&format!(" NodeKey:{}\n", "aB".repeat(KEY_LEN))], |text| {
            if let Ok(key) = text.parse::<NodeKey>() {
                assert!(key.to_string().eq_ignore_ascii_case(text.trim()));
            }
        });
    }
}
