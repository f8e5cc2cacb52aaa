use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use relayd_dial::ServerUrl;
use serde_json::{Map, Value, json};

use super::Host;
use crate::{Error, ErrorKind};

/// The first of the region IDs that Tailscale leaves to its users.
const REGION: u16 = 900;
const REGION_NAME: &str = "relayd";
const HTTPS_PORT: u16 = 443;

/// A DERP map of one region and one node, which tells clients how to reach a relay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DerpMap {
    pub(crate) region: u32,
    pub(crate) host: Host,
    pub(crate) derp_port: Option<u16>,
    pub(crate) stun_port: Option<u16>,
    pin: Option<String>,
}

/// The ways to write a [`DerpMap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DerpMapFormat {
    /// YAML, for a file in Headscale's `derp.paths`.
    Headscale,
    /// JSON: the value of `derpMap` in a Tailscale policy file, or a document for Headscale's `derp.urls`.
    Tailscale,
}

impl DerpMap {
    /// `named` is the hostname option, and `is_plain` says that the DERP listener speaks no TLS.
    pub(crate) fn new(
        named: Option<Host>,
        is_plain: bool,
        derp: Option<SocketAddr>,
        stun: Option<SocketAddr>,
    ) -> Result<Self, Error> {
        let Some(bound) = derp.or(stun).map(|address| address.ip().to_canonical()) else {
            let message = "a relay that serves neither DERP nor STUN has no DERP map entry; switch one on";
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        // Stock clients always speak TLS, so the hostname of a plain listener is that of its proxy.
        let proxied = is_plain && named.is_some();
        let local = if bound.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { bound };
        Ok(Self {
            region: REGION.into(),
            host: named.unwrap_or(Host::Ip(local)),
            derp_port: derp.map(|address| if proxied { HTTPS_PORT } else { address.port() }),
            stun_port: stun.map(|address| address.port()),
            pin: None,
        })
    }

    pub(crate) fn pinned(self, pin: Option<String>) -> Self {
        Self { pin, ..self }
    }

    pub(crate) fn has_port_zero(&self) -> bool {
        [self.derp_port, self.stun_port].contains(&Some(0))
    }

    /// The `sha256-raw:<hex>` that clients check a self-signed certificate against.
    pub fn pin(&self) -> Option<&str> {
        self.pin.as_deref()
    }

    /// The URL that clients dial. `tls` is whether the listener itself speaks it.
    pub(crate) fn url(&self, tls: bool) -> Option<String> {
        let port = self.derp_port?;
        Some(ServerUrl { tls: tls || port == HTTPS_PORT, host: self.host.to_string(), port }.to_string())
    }

    /// The text to paste, with a final newline.
    pub fn render(&self, format: DerpMapFormat) -> String {
        let region = vec![
            ("RegionID", json!(REGION)),
            ("RegionCode", json!(REGION_NAME)),
            ("RegionName", json!(REGION_NAME)),
        ];
        match format {
            DerpMapFormat::Headscale => {
                // A JSON scalar is also a YAML scalar.
                let lines = |fields: Fields, indent: &str| {
                    let line = |(name, value): &(&str, Value)| format!("{}: {value}", name.to_lowercase());
                    fields.iter().map(line).collect::<Vec<_>>().join(&format!("\n{indent}"))
                };
                let (region, node) = (lines(region, "    "), lines(self.node(), "        "));
                format!("regions:\n  {REGION}:\n    {region}\n    nodes:\n      - {node}\n")
            }
            DerpMapFormat::Tailscale => {
                let object = |fields: Fields| -> Map<String, Value> {
                    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
                };
                let mut region = object(region);
                region.insert("Nodes".to_owned(), json!([object(self.node())]));
                format!("{:#}\n", json!({ "Regions": { REGION.to_string(): region } }))
            }
        }
    }

    /// The fields of Go's `tailcfg.DERPNode`.
    fn node(&self) -> Fields {
        let hostname = match self.host {
            // On port 443 clients put the hostname into a URL as it is.
            Host::Ip(IpAddr::V6(ip)) if self.derp_port == Some(HTTPS_PORT) => format!("[{ip}]"),
            _ => self.host.to_string(),
        };
        let mut node = vec![
            ("Name", json!(format!("{REGION}a"))),
            ("RegionID", json!(REGION)),
            ("HostName", json!(hostname)),
        ];
        node.extend(self.pin().map(|pin| ("CertName", json!(pin))));
        match self.host {
            Host::Ip(IpAddr::V4(ip)) => node.extend([("IPv4", json!(ip)), ("IPv6", json!("none"))]),
            Host::Ip(IpAddr::V6(ip)) => node.extend([("IPv4", json!("none")), ("IPv6", json!(ip))]),
            Host::Name(_) => {}
        }
        node.push(self.derp_port.map_or(("STUNOnly", json!(true)), |port| ("DERPPort", json!(port))));
        node.push(("STUNPort", json!(self.stun_port.map_or(-1, i32::from))));
        node
    }
}

type Fields = Vec<(&'static str, Value)>;
