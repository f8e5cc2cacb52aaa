use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use relayd_dial::ServerUrl;
use rustls::pki_types::DnsName;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Error, ErrorKind, Tls};

/// The first of the region IDs that Tailscale leaves to its users.
const REGION: u32 = 900;
const REGION_CODE: &str = "relayd";
const HTTPS_PORT: u16 = 443;

/// A DERP map of one region, which tells clients how to reach a relay, and perhaps the others of its region.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct DerpMap {
    pub(crate) region: u32,
    code: String,
    name: String,
    pub(crate) host: Host,
    /// At most one of each family. They replace DNS.
    ips: Vec<IpAddr>,
    pub(crate) derp_port: Option<u16>,
    pub(crate) stun_port: Option<u16>,
    pin: Option<String>,
    /// What clients ask for in TLS, in place of the host, to get the certificate with that pin.
    pub(crate) server_name: Option<String>,
    /// The old certificate of a rotation, for clients that cannot dial that name.
    fallback: Option<Pinned>,
    /// The region's other servers.
    pub(crate) others: Vec<Self>,
}

/// What the operator says of the entry.
#[derive(Clone, Default)]
pub(crate) struct MapOptions {
    pub region: Option<u32>,
    pub code: Option<String>,
    pub name: Option<String>,
    pub ips: Vec<IpAddr>,
    pub derp_port: Option<u16>,
    pub stun_port: Option<u16>,
}

/// A self-signed certificate, as the DERP map tells of it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Pinned {
    pub pin: String,
    /// One that a rotation made has its own.
    pub server_name: Option<String>,
}

impl Pinned {
    fn has_made_up_name(&self) -> bool {
        self.server_name.as_ref().is_some_and(|name| name.ends_with(".invalid"))
    }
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
        options: &MapOptions,
    ) -> Result<Self, Error> {
        let Some(bound) = derp.or(stun).map(|address| address.ip().to_canonical()) else {
            let message = "a relay that serves neither DERP nor STUN has no DERP map entry; switch one on";
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        // Stock clients always speak TLS, so the hostname of a plain listener is that of its proxy.
        let proxied = is_plain && named.is_some();
        let local = if bound.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { bound };
        let host = named.unwrap_or(Host::Ip(local));
        let region = options.region.unwrap_or(REGION);
        // Clients show the code, so two relays should not share one.
        let default_code =
            if region == REGION { REGION_CODE.into() } else { format!("{REGION_CODE}-{region}") };
        let code = options.code.clone().unwrap_or(default_code);
        let own_ip = if let Host::Ip(ip) = host { Some(ip) } else { None };
        let derp_port = |address: SocketAddr| if proxied { HTTPS_PORT } else { address.port() };
        Ok(Self {
            region,
            name: options.name.clone().unwrap_or_else(|| code.clone()),
            code,
            host,
            ips: own_ip.into_iter().chain(options.ips.iter().copied()).collect(),
            derp_port: derp.map(|address| options.derp_port.unwrap_or(derp_port(address))),
            stun_port: stun.map(|address| options.stun_port.unwrap_or(address.port())),
            pin: None,
            server_name: None,
            fallback: None,
            others: Vec::new(),
        })
    }

    /// `pins` are those that are served, the default first. That one needs no made-up name.
    pub(crate) fn pinned(self, pins: &[Pinned]) -> Self {
        let by_real_name = |it: &Pinned| Pinned {
            server_name: it.server_name.clone().filter(|_| !it.has_made_up_name()),
            ..it.clone()
        };
        let (pinned, fallback) = match pins {
            [old, next] => (Some(next.clone()), next.has_made_up_name().then(|| by_real_name(old))),
            _ => (pins.first().map(by_real_name), None),
        };
        let (pin, server_name) = pinned.map(|pinned| (pinned.pin, pinned.server_name)).unzip();
        Self { pin, server_name: server_name.flatten(), fallback, ..self }
    }

    /// Whether clients can dial it without DNS.
    pub(crate) fn has_address(&self) -> bool {
        !self.ips.is_empty()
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
        let id = self.region;
        let region =
            vec![("RegionID", json!(id)), ("RegionCode", json!(self.code)), ("RegionName", json!(self.name))];
        match format {
            DerpMapFormat::Headscale => {
                // A JSON scalar is also a YAML scalar.
                let lines = |fields: Fields, indent: &str| {
                    let line = |(name, value): &(&str, Value)| format!("{}: {value}", name.to_lowercase());
                    fields.iter().map(line).collect::<Vec<_>>().join(&format!("\n{indent}"))
                };
                let nodes: String =
                    self.nodes().map(|node| format!("      - {}\n", lines(node, "        "))).collect();
                format!("regions:\n  {id}:\n    {}\n    nodes:\n{nodes}", lines(region, "    "))
            }
            DerpMapFormat::Tailscale => {
                let object = |fields: Fields| -> Map<String, Value> {
                    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
                };
                let mut region = object(region);
                region.insert("Nodes".to_owned(), self.nodes().map(object).collect());
                format!("{:#}\n", json!({ "Regions": { id.to_string(): region } }))
            }
        }
    }

    /// By name, so that every server prints the same.
    fn nodes(&self) -> impl Iterator<Item = Fields> {
        let by_name: BTreeMap<_, _> =
            self.others.iter().chain([self]).map(|it| (it.node_name(), it)).collect();
        by_name.into_iter().flat_map(|(name, server)| match &server.fallback {
            // A proxy cannot look the first up, so its clients go on to the second, and say which they would rather have.
            Some(old) => {
                let made_up = server.server_name.as_deref().unwrap_or_default();
                vec![server.node(made_up), server.clone().pinned(std::slice::from_ref(old)).node(&name)]
            }
            None => vec![server.node(&name)],
        })
    }

    /// Clients tell nodes apart by it. Several may have one hostname.
    pub(crate) fn node_name(&self) -> String {
        let place = self.ips.first().map_or_else(|| self.host.to_string(), IpAddr::to_string);
        let port = self.derp_port.or(self.stun_port).filter(|&port| port != HTTPS_PORT);
        format!("{}-{place}{}", self.region, port.map(|port| format!("-{port}")).unwrap_or_default())
    }

    /// The fields of Go's `tailcfg.DERPNode`.
    fn node(&self, name: &str) -> Fields {
        let hostname = match (&self.server_name, &self.host) {
            (Some(name), _) => name.clone(),
            // On port 443 clients put the hostname into a URL as it is.
            (None, Host::Ip(IpAddr::V6(ip))) if self.derp_port == Some(HTTPS_PORT) => format!("[{ip}]"),
            (None, host) => host.to_string(),
        };
        let mut node =
            vec![("Name", json!(name)), ("RegionID", json!(self.region)), ("HostName", json!(hostname))];
        node.extend(self.pin().map(|pin| ("CertName", json!(pin))));
        // A family that is left out is looked up in DNS, which only the relay's own name is sure to be in.
        let is_in_dns =
            !self.has_address() || (self.server_name.is_none() && matches!(self.host, Host::Name(_)));
        for (field, is_ipv4) in [("IPv4", true), ("IPv6", false)] {
            let ip = self.ips.iter().find(|ip| ip.is_ipv4() == is_ipv4).map(|ip| json!(ip));
            node.extend(ip.or((!is_in_dns).then(|| json!("none"))).map(|value| (field, value)));
        }
        node.push(self.derp_port.map_or(("STUNOnly", json!(true)), |port| ("DERPPort", json!(port))));
        node.push(("STUNPort", json!(self.stun_port.map_or(-1, i32::from))));
        node
    }
}

type Fields = Vec<(&'static str, Value)>;

/// A checked hostname. A name is in lower case, has no final dot, and is safe in a file name.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Host {
    Ip(IpAddr),
    Name(String),
}

impl Host {
    /// As [`Self::parse`], except that derper makes a certificate for any address, such as 0.0.0.0 on a host whose own changes.
    pub fn parse_for(text: &str, tls: &Tls) -> Result<Self, Error> {
        match (text.parse::<IpAddr>(), tls) {
            (Ok(ip), Tls::FilesOrSelfSigned { .. }) => Ok(Self::Ip(ip.to_canonical())),
            _ => Self::parse(text),
        }
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        let fix = match text.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            Ok(ip) if ip.is_unspecified() || ip.is_multicast() => "give an address that clients can dial",
            Ok(ip) => return Ok(Self::Ip(ip)),
            Err(_) if DnsName::try_from(text).is_ok() => {
                return Ok(Self::Name(text.trim_end_matches('.').to_ascii_lowercase()));
            }
            Err(_) if !text.is_ascii() => "write an international name in its xn-- form",
            Err(_) => {
                "give a DNS name or an IP address, such as relay.example.com or 2001:db8::1, \
                 with no scheme, port or brackets"
            }
        };
        Err(Error::new(ErrorKind::Invalid, format!("the hostname {text:?} cannot be used: {fix}")))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}
