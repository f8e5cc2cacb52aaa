//! The options that make the relay a node of tailnets.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};
use relayd::{Builder, Tailnet};

use crate::values::auth_key;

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
        let (variable, key) = auth_key::from_variables()?.unzip();
        let mut in_variable = key.flatten();
        // Beside tables the key is probably one of theirs, and must not go to Tailscale's server unasked.
        if control_url.is_some() || auth_key_file.is_some() || (variable.is_some() && self.tables.is_empty())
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
                "{} is only for the tailnet {DEFAULT:?}; give each other an auth-key-file",
                variable.unwrap_or_default()
            );
        }
        Ok(builder)
    }
}

impl Membership {
    fn describe(&self, name: &str, in_variable: Option<String>) -> Result<Tailnet, String> {
        let in_file = self.auth_key_file.as_deref().map(auth_key::read).transpose()?.flatten();
        if in_file.is_some() && in_variable.is_some() && in_file != in_variable {
            tracing::warn!("the auth key in the environment is not used, because auth-key-file has one");
        }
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
