//! `relayd derp-map`.

use std::net::SocketAddr;

use clap::ValueEnum;
use relayd::{DerpMapFormat, Io, Relay};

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

pub async fn run(options: &Options, format: Format, others: &[String]) -> Result<(), Failure> {
    let builder = options.builder().map_err(Failure::Usage)?;
    let map = match others {
        [] => builder.derp_map()?,
        _ => options.mesh.configure(builder).map_err(Failure::Usage)?.region_map(others).await?,
    };
    for caveat in caveats(options) {
        tracing::warn!("{caveat}");
    }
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

// What relayd prints once it serves.

pub fn describe(relay: &Relay, options: &Options) -> String {
    let addresses = relay.addresses();
    let map = relay.derp_map().ok();
    let tls = match map.as_ref().and_then(|map| map.pin()) {
        _ if options.certificates.tls == Some(TlsMode::Off) => "tcp, plain HTTP",
        Some(_) => "tcp, TLS with a self-signed certificate",
        None => "tcp, TLS",
    };
    let service = |address: Option<SocketAddr>, how: &str| match address {
        Some(address) => format!("{address} ({how})"),
        None => "off".to_owned(),
    };
    let rows = [
        ("DERP", service(addresses.derp, tls)),
        ("HTTP", service(addresses.http, "tcp")),
        ("STUN", service(addresses.stun, "udp")),
        ("peer relay", service(addresses.peer_relay, "udp")),
        ("admin", service(addresses.admin, "tcp, HTTP, with the status page")),
        ("driver", if relay.io() == Io::Uring { "io_uring" } else { "epoll" }.to_owned()),
        ("server key", relay.key().to_string()),
        ("state", options.state_dir().display().to_string()),
    ];
    let mut text = format!("relayd {} is serving\n", env!("CARGO_PKG_VERSION"));
    text.extend(rows.map(|(name, value)| format!("  {name:<12}{value}\n")));
    let forwards = relay.sessions().forwarded_ports.into_iter();
    text.extend(
        forwards.map(|port| format!("  {:<12}{} (udp) to {}\n", "forward", port.listen, port.target)),
    );
    text.extend(addresses.wireguard_hub.map(|address| format!("  {:<12}{address} (udp)\n", "hub")));
    if let Some(map) = map {
        text += "\n# DERP map for Headscale: save it as a file and list that under derp.paths.\n";
        text += "# For Tailscale's policy file, add `derp-map --format tailscale` to this command.\n";
        text.extend(caveats(options).map(|caveat| format!("# Note: {caveat}.\n")));
        text += &map.render(DerpMapFormat::Headscale);
    }
    text + "\n"
}
