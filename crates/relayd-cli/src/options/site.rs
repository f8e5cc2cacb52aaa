//! The options of the DERP listener's pages and timeouts.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};
use relayd::{Builder, Home};

use super::set;
use crate::values::amount;
use crate::values::text::parse_home;

#[derive(Debug, Args)]
pub struct Site {
    /// What the DERP listener serves at /
    #[arg(long, value_name = "page|blank|URL", default_value = "page", value_parser = parse_home)]
    home: Home,

    /// A name whose addresses /bootstrap-dns lists; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    bootstrap_dns: Vec<String>,

    /// A name that /bootstrap-dns gives only to those who ask for it; may be repeated
    #[arg(long, value_name = "NAME[/TXT]", value_delimiter = ',')]
    unpublished_bootstrap_dns: Vec<String>,

    /// Refuse DERP and keep the other pages, such as /bootstrap-dns
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    retired: Option<bool>,

    /// Serve derper's metrics at /debug/varz, to loopback and Tailscale addresses
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    varz: Option<bool>,

    /// Further addresses that may read /debug/varz; may be repeated
    #[arg(long, value_name = "IP|CIDR", value_delimiter = ',')]
    varz_allow: Vec<String>,

    /// A file that holds the key for /debug/varz?debugkey=KEY
    #[arg(long, value_name = "FILE")]
    varz_key_file: Option<PathBuf>,

    /// How long a DERP connection may be idle before TCP probes it [default: 0, never]
    #[arg(long, value_name = "TIME", value_parser = amount::parse)]
    tcp_keepalive: Option<Duration>,

    /// How long bytes may go unacknowledged before a DERP connection ends [default: 0, the system's limit]
    #[arg(long, value_name = "TIME", value_parser = amount::parse)]
    tcp_user_timeout: Option<Duration>,

    /// How long a DERP client may accept no bytes; 0 is for ever [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = amount::parse)]
    tcp_write_timeout: Option<Duration>,
}

impl Site {
    pub fn configure(&self, mut builder: Builder) -> Builder {
        builder = set(builder, Builder::bootstrap_dns, &self.bootstrap_dns);
        builder = set(builder, Builder::unpublished_bootstrap_dns, &self.unpublished_bootstrap_dns);
        builder = set(builder, Builder::retired, self.retired);
        builder = set(builder, Builder::varz, self.varz);
        builder = set(builder, Builder::varz_allow, &self.varz_allow);
        builder = set(builder, Builder::varz_key_file, &self.varz_key_file);
        builder = set(builder, Builder::tcp_keepalive, self.tcp_keepalive);
        builder = set(builder, Builder::tcp_user_timeout, self.tcp_user_timeout);
        builder = set(builder, Builder::tcp_write_timeout, self.tcp_write_timeout);
        builder.home(self.home.clone())
    }
}
