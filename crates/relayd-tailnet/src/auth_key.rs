//! Parses the configured auth key.

use blake2::{Blake2s256, Digest};
use relayd_dial::ServerUrl;

use crate::lock::Credential;
use crate::oauth::{self, OAuthClient};

pub struct AuthKey {
    /// Without a credential or attributes.
    pub secret: String,
    /// Present if `secret` is an OAuth client's, which the control server must not see.
    pub oauth: Option<OAuthClient>,
    pub credential: Option<Credential>,
}

impl AuthKey {
    /// No error holds any of the text.
    pub fn parse(text: &str, tags: &[String], control: &ServerUrl) -> Result<Self, String> {
        let (key, credential) = match text.split_once("--TL") {
            Some((key, credential)) => {
                let damaged = "the tailnet lock signature in the auth key, after --TL, is damaged. Copy the \
                               whole output of `tailscale lock sign`.";
                (key, Some(Credential::parse(credential).ok_or(damaged)?))
            }
            None => (text, None),
        };
        if key.is_empty() {
            return Err("the auth key has nothing before --TL. Copy all of it.".into());
        }
        if !key.starts_with(oauth::PREFIX) {
            return Ok(Self { secret: key.into(), oauth: None, credential });
        }
        let (secret, attributes) = key.split_once('?').unwrap_or((key, ""));
        let oauth = OAuthClient::new(attributes, tags, control)?;
        Ok(Self { secret: secret.into(), oauth: Some(oauth), credential })
    }
}

/// A hash that can be stored to notice when the auth key changes. Having no key has a hash too.
pub fn fingerprint(key: Option<&AuthKey>) -> String {
    hex::encode(Blake2s256::digest(key.map_or("", |key| &key.secret)))
}

/// `tailcfg.CheckTag`.
pub fn check_tag(tag: &str) -> Result<(), String> {
    let name = tag.strip_prefix("tag:").unwrap_or_default();
    if name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    {
        return Ok(());
    }
    Err(format!(
        "{tag:?} is not a tag. Write tag:NAME, where NAME is a letter and then letters, digits or -."
    ))
}
