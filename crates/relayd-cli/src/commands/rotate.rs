//! `relayd rotate`.

use clap::Args;

use super::derp_map::Format;
use crate::options::Options;
use crate::process::{Failure, output};

#[derive(Debug, Args)]
#[command(next_help_heading = "Rotate options")]
pub struct Rotate {
    /// Another DNS name of this host, for the new entry [default: one that is made up, beside the address]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Who reads the new entry
    #[arg(long, ignore_case = true, default_value = "headscale")]
    format: Format,
    /// Stop serving the old certificate, once every client has the new entry
    #[arg(long, conflicts_with = "server_name")]
    finish: bool,
}

impl Rotate {
    pub fn run(&self, options: &Options) -> Result<(), Failure> {
        let builder = options.builder().map_err(Failure::Usage)?;
        if self.finish {
            builder.finish_rotation()?;
            return output("the new certificate is now the only one\n");
        }
        let map = builder.begin_rotation(self.server_name.as_deref())?;
        tracing::info!(
            "both certificates serve now. Publish this entry, and later run `relayd rotate --finish`"
        );
        output(&map.render(self.format.into()))
    }
}
