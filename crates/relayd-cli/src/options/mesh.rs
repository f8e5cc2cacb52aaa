//! The options that join the servers of a region.

use std::path::PathBuf;

use clap::Args;
use relayd::Builder;

use super::set;
use crate::values::text;

#[derive(Debug, Args)]
pub struct Mesh {
    /// A file with the secret that the servers of a region share: 64 hexadecimal digits
    #[arg(long, value_name = "FILE")]
    mesh_key_file: Option<PathBuf>,

    /// Another server of the region, or a name with the addresses of all; may be repeated
    #[arg(long, value_name = "HOST[:PORT][/DIAL_HOST][#PIN]", value_delimiter = ',')]
    mesh_with: Vec<String>,
}

impl Mesh {
    /// Reads the mesh key.
    pub fn configure(&self, builder: Builder) -> Result<Builder, String> {
        let builder = set(builder, Builder::mesh_with, &self.mesh_with);
        Ok(set(builder, Builder::mesh_key, self.mesh_key_file.as_deref().map(text::read).transpose()?))
    }
}
