//! The options that make the relay a node of tailnets.

use std::fs;
use std::path::{Path, PathBuf};

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};
use relayd::{Builder, Tailnet};

use crate::values::text;
use crate::values::variables::{AUTH_KEY_VARIABLE, variable};

/// The name of the tailnet that the flags describe.
const DEFAULT: &str = "default";

#[derive(Debug, Args)]
pub struct Tailnets {
    #[command(flatten)]
    default: Membership,

    #[arg(skip)]
    pub tables: Vec<TailnetTable>,
}

/// A `[[tailnet]]` of the config file.
#[derive(Debug, Parser)]
#[command(name = "tailnet")]
pub struct TailnetTable {
    #[arg(long, required = true, value_parser = NonEmptyStringValueParser::new())]
    name: String,
    #[command(flatten)]
    membership: Membership,
}

#[derive(Debug, Args)]
struct Membership {
    /// The control server of a tailnet to join [default: Tailscale's, once an auth key is given]
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    control_url: Option<String>,

    /// A file that holds the tailnet's auth key, which TS_AUTHKEY may hold instead
    #[arg(long, value_name = "FILE")]
    auth_key_file: Option<PathBuf>,

    /// The PEM certificate of a private authority that signed the control server's
    #[arg(long, value_name = "FILE")]
    control_ca: Option<PathBuf>,

    /// The relay's machine name in the tailnet
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node_name: Option<String>,

    /// The tags that the relay asks for in the tailnet, which an OAuth client secret needs
    #[arg(long, value_name = "TAG", value_delimiter = ',')]
    advertise_tags: Vec<String>,
}

impl Tailnets {
    /// Reads the auth keys, and adds each tailnet to the relay.
    pub fn configure(&self, mut builder: Builder) -> Result<Builder, String> {
        let Membership { control_url, auth_key_file, control_ca, node_name, advertise_tags } = &self.default;
        let in_variable =
            variable(AUTH_KEY_VARIABLE).map(|key| auth_key(&key.to_string_lossy(), AUTH_KEY_VARIABLE));
        let mut in_variable = in_variable.transpose()?.flatten();
        // Beside tables the key is probably one of theirs, and must not go to Tailscale's server unasked.
        if control_url.is_some()
            || auth_key_file.is_some()
            || (in_variable.is_some() && self.tables.is_empty())
        {
            if self.tables.iter().any(|table| table.name == DEFAULT) {
                return Err(format!(
                    "control-url and auth-key-file describe the tailnet {DEFAULT:?}, and so does a [[tailnet]]; keep one"
                ));
            }
            builder = builder.tailnet(self.default.describe(DEFAULT, in_variable.take())?);
        } else if control_ca.is_some() || node_name.is_some() || !advertise_tags.is_empty() {
            tracing::warn!(
                "--control-ca, --node-name and --advertise-tags are not used without --control-url or an auth key"
            );
        }
        for TailnetTable { name, membership } in &self.tables {
            builder = builder.tailnet(membership.describe(name, in_variable.take_if(|_| name == DEFAULT))?);
        }
        if in_variable.is_some() {
            tracing::warn!(
                "{AUTH_KEY_VARIABLE} is only for the tailnet {DEFAULT:?}; give each other an auth-key-file"
            );
        }
        Ok(builder)
    }
}

impl Membership {
    fn describe(&self, name: &str, in_variable: Option<String>) -> Result<Tailnet, String> {
        let in_file = self.auth_key_file.as_deref().map(read_auth_key).transpose()?.flatten();
        let mut tailnet = Tailnet::new(name);
        if let Some(key) = in_file.or(in_variable) {
            tailnet = tailnet.auth_key(key);
        }
        if let Some(url) = &self.control_url {
            tailnet = tailnet.control_url(url.trim());
        }
        if let Some(path) = &self.control_ca {
            tailnet = tailnet.ca_file(path.clone());
        }
        if let Some(name) = &self.node_name {
            tailnet = tailnet.node_name(name.trim());
        }
        Ok(self.advertise_tags.iter().fold(tailnet, |tailnet, tag| tailnet.advertise_tag(tag.trim())))
    }
}

/// A key is needed once, so its file may be gone or emptied by the next start.
fn read_auth_key(path: &Path) -> Result<Option<String>, String> {
    let (key, lack) = match fs::exists(path) {
        Ok(false) if path.file_name().is_some_and(|name| looks_like_key(&name.to_string_lossy())) => {
            return Err(format!(
                "auth-key-file takes a path; put the key in a file or in {AUTH_KEY_VARIABLE}"
            ));
        }
        Ok(false) => (None, "does not exist"),
        _ => (auth_key(&text::read(path)?, &path.display().to_string())?, "is empty"),
    };
    if key.is_none() {
        tracing::warn!(
            "the auth key file {} {lack}; a relay that has joined needs none, and any other waits for a login",
            path.display()
        );
    }
    Ok(key)
}

/// Tailscale's keys, and Headscale's new and old ones.
fn looks_like_key(text: &str) -> bool {
    text.starts_with("tskey-")
        || text.starts_with("hskey-")
        || (text.len() >= 48 && text.bytes().all(|c| c.is_ascii_hexdigit()))
}

/// The key without what editors and env files put around it. No message holds any of it.
fn auth_key(text: &str, source: &str) -> Result<Option<String>, String> {
    let key =
        text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '"' | '\''));
    if !key.bytes().all(|c| c.is_ascii_graphic()) {
        return Err(format!("{source} holds more than an auth key; keep the key alone, on one line"));
    }
    Ok((!key.is_empty()).then(|| key.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_works_as_people_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (saved, key) in
            [("k-1", Some("k-1")), ("\u{feff} \"k-1\"\u{a0}\r\n\r\n", Some("k-1")), (" \r\n", None)]
        {
            fs::write(&file, saved).unwrap();
            assert_eq!(read_auth_key(file.path()).unwrap().as_deref(), key);
        }
    }
}
