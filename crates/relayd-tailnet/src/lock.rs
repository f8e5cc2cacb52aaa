//! Tailnet lock: the signature without which other nodes drop this one. Follows `tka/sig.go`.

use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use blake2::{Blake2s256, Digest};
use ciborium::Value;
use relayd_wire::key::{NodeKey, SecretKey};

/// Tailnet lock signatures within one another. Clients read no more.
const SIGNATURE_DEPTH: usize = 16;

const ROTATION: u8 = 2;
const CREDENTIAL: u8 = 3;

/// `tka.NodeKeySignature`. In CBOR its fields have the keys 1 to 6, and empty ones are left out.
#[derive(Clone, Default)]
pub struct Signature {
    kind: u8,
    node_key: Vec<u8>,
    key_id: Vec<u8>,
    signature: Vec<u8>,
    nested: Option<Box<Signature>>,
    wrapping_key: Vec<u8>,
}

impl Signature {
    pub fn parse(cbor: &[u8]) -> Option<Self> {
        Self::from_value(ciborium::de::from_reader_with_recursion_limit(cbor, SIGNATURE_DEPTH).ok()?)
    }

    fn from_value(value: Value) -> Option<Self> {
        let mut parsed = Self::default();
        for (key, value) in value.into_map().ok()? {
            match u8::try_from(key.as_integer()?).ok()? {
                1 => parsed.kind = value.as_integer()?.try_into().ok()?,
                2 => parsed.node_key = value.into_bytes().ok()?,
                3 => parsed.key_id = value.into_bytes().ok()?,
                4 => parsed.signature = value.into_bytes().ok()?,
                5 => parsed.nested = Some(Box::new(Self::from_value(value)?)),
                6 => parsed.wrapping_key = value.into_bytes().ok()?,
                _ => {}
            }
        }
        Some(parsed)
    }

    fn to_value(&self) -> Value {
        let bytes = |field: &[u8]| (!field.is_empty()).then(|| Value::from(field));
        let fields = [
            Some(self.kind.into()),
            bytes(&self.node_key),
            bytes(&self.key_id),
            bytes(&self.signature),
            self.nested.as_deref().map(Self::to_value),
            bytes(&self.wrapping_key),
        ];
        Value::Map((1u8..).zip(fields).filter_map(|(key, field)| Some((key.into(), field?))).collect())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut cbor = Vec::new();
        // Writing to memory cannot fail.
        let _ = ciborium::into_writer(&self.to_value(), &mut cbor);
        cbor
    }

    /// This signature and those within it, newest first.
    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |link| link.nested.as_deref())
    }

    /// Wraps this signature in a rotation signature for `node_key`.
    fn rotate(self, node_key: Vec<u8>, signer: &Ed25519KeyPair) -> Self {
        let mut rotation = Self { kind: ROTATION, node_key, nested: Some(Box::new(self)), ..Self::default() };
        rotation.signature = signer.sign(&Blake2s256::digest(rotation.to_bytes())).as_ref().to_vec();
        rotation
    }
}

/// `key.NodePublic.MarshalBinary`.
fn binary(node: NodeKey) -> Vec<u8> {
    [&b"np"[..], node.as_bytes()].concat()
}

/// What `tailscale lock sign` appends to an auth key: a private key, and the signature that lets it sign nodes.
pub struct Credential {
    delegation: Signature,
    key: Ed25519KeyPair,
}

impl Credential {
    /// Takes what follows `--TL`, as `tka.DecodeWrappedAuthkey` does.
    pub fn parse(text: &str) -> Option<Self> {
        let (delegation, key) = text.split_once('-')?;
        let delegation = Signature::parse(&BASE64_STANDARD_NO_PAD.decode(delegation).ok()?)?;
        let key = BASE64_STANDARD_NO_PAD.decode(key).ok()?;
        let (seed, public) = key.split_at_checked(32)?;
        let key = Ed25519KeyPair::from_seed_and_public_key(seed, public).ok()?;
        (delegation.kind == CREDENTIAL && delegation.wrapping_key == public)
            .then_some(Self { delegation, key })
    }

    /// `tka.SignByCredential`.
    pub fn sign(&self, node: NodeKey) -> Signature {
        self.delegation.clone().rotate(binary(node), &self.key)
    }
}

/// The node's own key, with which it carries its signature over to a new node key.
pub struct LockKey(Ed25519KeyPair);

impl LockKey {
    /// Derived from the machine key, so it need not be stored.
    pub fn of(machine: &SecretKey) -> Option<Self> {
        let mut seed = [0; 32];
        let secret = Salt::new(HKDF_SHA256, b"relayd").extract(&machine.expose_bytes());
        secret.expand(&[b"tailnet lock key"], HKDF_SHA256).ok()?.fill(&mut seed).ok()?;
        Ed25519KeyPair::from_seed_unchecked(&seed).ok().map(Self)
    }

    pub fn public_hex(&self) -> String {
        hex::encode(self.0.public_key())
    }

    /// Whether other nodes would accept what [`Self::resign`] makes of `old`.
    pub fn can_resign(&self, old: &Signature) -> bool {
        let wrapping_key = old.chain().map(|link| &link.wrapping_key).find(|key| !key.is_empty());
        wrapping_key.is_some_and(|key| key == self.0.public_key().as_ref())
    }

    /// `tka.ResignNKS`.
    pub fn resign(&self, old: Signature, node: NodeKey) -> Signature {
        let node_key = binary(node);
        if old.node_key == node_key { old } else { self.trim(old).rotate(node_key, &self.0) }
    }

    /// Leaves room for one more link, as `tka.maybeTrimRotationSignatureChain` does.
    fn trim(&self, old: Signature) -> Signature {
        let chain: Vec<_> = old.chain().collect();
        match chain.split_last() {
            Some((&first, rotations)) if chain.len() >= SIGNATURE_DEPTH => {
                let newest = rotations.iter().take(SIGNATURE_DEPTH - 2).rev();
                newest.fold(first.clone(), |inner, link| inner.rotate(link.node_key.clone(), &self.0))
            }
            _ => old,
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn signatures() {
        let key = LockKey::of(&SecretKey::from_bytes([1; 32])).unwrap();
        let node = |n| NodeKey::from_bytes([n; 32]);
        let direct = Signature { kind: 1, node_key: binary(node(0)), ..Signature::default() };
        let rotated = |times| (1..=times).fold(direct.clone(), |old, n| key.resign(old, node(n))).to_bytes();
        relayd_fuzz::bytes(&[&rotated(0), &rotated(1), &rotated(20)], |cbor| {
            if let Some(old) = Signature::parse(cbor) {
                let new = key.resign(old, node(99)).to_bytes();
                assert_eq!(Signature::parse(&new).unwrap().to_bytes(), new);
            }
        });
    }
}
