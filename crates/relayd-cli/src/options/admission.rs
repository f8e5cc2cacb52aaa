//! The options that say who may use DERP, besides tailnets.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};
use relayd::Builder;

#[derive(Debug, Args)]
pub struct Admission {
    /// Admit the node keys in this file; may be repeated
    #[arg(long, value_name = "[TENANT=]FILE")]
    allow_keys_file: Vec<PathBuf>,

    /// Admit the nodes that this URL allows, such as Headscale's /verify; may be repeated
    // Only the library checks it, because a parser's error here would repeat its password.
    #[arg(long, value_name = "[TENANT=]URL")]
    verify_url: Vec<String>,

    /// Admit the nodes that the tailscaled at this socket knows; may be repeated
    #[arg(long, value_name = "[TENANT=]PATH")]
    tailscaled_socket: Vec<PathBuf>,

    /// Admit the hosts that `relayd invite` lets join, and introduce them to each other
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    invitations: Option<bool>,

    /// Admit everyone while a verify URL cannot be reached
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    fail_open: Option<bool>,

    /// Admit a node only if every source of admission agrees
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    require_all_checks: Option<bool>,

    /// Keep DERP open to every client, although a tailnet or another source of admission is configured
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    admit_anyone: Option<bool>,

    /// Give UDP endpoints to tunnel and library clients that no source of admission knows
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    allocate_for_anyone: Option<bool>,
}

impl Admission {
    pub fn configure(&self, mut builder: Builder) -> Builder {
        builder = self.allow_keys_file.iter().fold(builder, Builder::allow_keys_file);
        builder = self.verify_url.iter().fold(builder, Builder::verify_url);
        builder = self.tailscaled_socket.iter().fold(builder, Builder::tailscaled_socket);
        builder
            .invitations(self.invitations == Some(true))
            .admit_anyone(self.admit_anyone == Some(true))
            .allocate_for_anyone(self.allocate_for_anyone == Some(true))
            .fail_open(self.fail_open == Some(true))
            .require_all_checks(self.require_all_checks == Some(true))
    }
}
