//! The options for relaying plain WireGuard.

use std::net::SocketAddr;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};
use relayd::Builder;

use crate::values::address::Listen;

/// The group of the members that the flag names.
const DEFAULT: &str = "default";

#[derive(Debug, Args)]
pub struct WireGuard {
    /// Forward a UDP port to a WireGuard server, whose name may change its address; may be repeated
    #[arg(long, value_name = "ADDR=HOST:PORT", value_delimiter = ',', value_parser = forward)]
    wireguard_forward: Vec<(SocketAddr, String)>,

    /// The same for any protocol over UDP, such as AmneziaWG or OpenVPN
    #[arg(long, value_name = "ADDR=HOST:PORT", value_delimiter = ',', value_parser = forward)]
    udp_forward: Vec<(SocketAddr, String)>,

    /// A hub for WireGuard peers that are all behind NAT, on UDP [default: off]
    #[arg(long, value_name = "ADDR|off")]
    wireguard_hub: Option<Listen>,

    /// The public key of a member of the hub; may be repeated
    #[arg(long, value_name = "[NAME=]PUBLIC_KEY", value_delimiter = ',')]
    wireguard_peer: Vec<String>,

    #[arg(skip)]
    pub groups: Vec<GroupTable>,
}

/// A `[[wireguard-group]]` of the config file.
#[derive(Debug, Parser)]
#[command(name = "wireguard-group")]
pub struct GroupTable {
    #[arg(long, required = true, value_parser = NonEmptyStringValueParser::new())]
    name: String,
    #[arg(long, required = true, value_delimiter = ',')]
    peers: Vec<String>,
}

fn forward(text: &str) -> Result<(SocketAddr, String), String> {
    let expected = "expected LISTEN=TARGET, such as :51820=home.example.com:51820";
    let (listen, target) = text.split_once('=').ok_or(expected)?;
    Ok((listen.parse::<Listen>()?.0.ok_or(expected)?, target.to_owned()))
}

impl WireGuard {
    pub fn configure(&self, mut builder: Builder) -> Builder {
        for (listen, target) in &self.wireguard_forward {
            builder = builder.wireguard_forward(*listen, target);
        }
        for (listen, target) in &self.udp_forward {
            builder = builder.udp_forward(*listen, target);
        }
        match self.wireguard_hub {
            Some(Listen(None)) => return builder,
            Some(Listen(Some(address))) => builder = builder.wireguard_hub(address),
            None => {}
        }
        let flagged = self.wireguard_peer.iter().map(|key| (DEFAULT, key));
        let grouped =
            self.groups.iter().flat_map(|group| group.peers.iter().map(|key| (group.name.as_str(), key)));
        flagged.chain(grouped).fold(builder, |builder, (group, key)| builder.wireguard_peer(group, key))
    }
}
