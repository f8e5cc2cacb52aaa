use std::fmt;
use std::str::FromStr;

use crate::{NodeKey, ParseKeyError};

/// The private key with which a client logs in. It parses from `privkey:<hex>`.
#[derive(Clone)]
pub struct SecretKey(pub(crate) relayd_wire::key::SecretKey);

impl SecretKey {
    /// A new random key.
    pub fn generate() -> Self {
        Self(relayd_wire::key::SecretKey::generate())
    }

    /// The key at which peers reach this client.
    pub fn public_key(&self) -> NodeKey {
        self.0.node_key()
    }

    /// The `privkey:<hex>` form, for a key file. There is no `Display`, so that no log can print it.
    pub fn expose_text(&self) -> String {
        self.0.expose_text()
    }
}

impl FromStr for SecretKey {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        text.parse().map(Self)
    }
}

/// Shows the public key alone.
impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
