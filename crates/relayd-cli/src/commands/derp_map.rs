//! `relayd derp-map`.

use clap::ValueEnum;

use crate::options::{Options, TlsMode};
use crate::process::{Failure, output};
use crate::values::address::Listen;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Format {
    Headscale,
    Tailscale,
}

impl From<Format> for relayd::DerpMapFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Headscale => Self::Headscale,
            Format::Tailscale => Self::Tailscale,
        }
    }
}

pub fn run(options: &Options, format: Format) -> Result<(), Failure> {
    let map = options.builder().map_err(Failure::Usage)?.derp_map()?;
    caveats(options).for_each(|caveat| tracing::warn!("{caveat}"));
    output(&map.render(format.into()))
}

/// What the operator must know before pasting the DERP map entry.
pub fn caveats(options: &Options) -> impl Iterator<Item = &'static str> {
    let derp = options.derp.listen != Some(Listen(None));
    [
        (options.derp.hostname.is_none(), "no --hostname was given, so the entry has a local address"),
        (
            derp && options.certificates.tls == Some(TlsMode::Off)
                && options.derp_map.public_derp_port.is_none(),
            "stock clients need TLS, so the entry's DERP port must be that of a proxy that ends it",
        ),
        (!derp, "this node serves STUN only, so add it to a region that also has a DERP node"),
    ]
    .into_iter()
    .filter_map(|(applies, caveat)| applies.then_some(caveat))
}
