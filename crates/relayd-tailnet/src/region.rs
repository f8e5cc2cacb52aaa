//! The tailnet's DERP map.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::go_json::{List, nullable, parsed};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub id: u32,
    /// The map asks that no node make this its home.
    pub avoid: bool,
    pub nodes: Vec<DerpNode>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DerpNode {
    pub host: String,
    /// Addresses to use in place of DNS.
    pub ips: Vec<IpAddr>,
    pub cert_name: Option<String>,
    /// `None` if it serves only STUN.
    pub derp_port: Option<u16>,
    pub stun_port: Option<u16>,
    /// The map asks that its certificate not be checked.
    pub insecure: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DerpMap {
    regions: Option<BTreeMap<String, Option<MapRegion>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct MapRegion {
    avoid: Option<bool>,
    no_measure_no_home: Option<bool>,
    nodes: List<MapNode>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct MapNode {
    #[serde(deserialize_with = "nullable")]
    host_name: String,
    cert_name: Option<String>,
    #[serde(rename = "IPv4", deserialize_with = "parsed")]
    ipv4: Option<IpAddr>,
    #[serde(rename = "IPv6", deserialize_with = "parsed")]
    ipv6: Option<IpAddr>,
    #[serde(rename = "DERPPort")]
    derp_port: Option<i64>,
    #[serde(rename = "STUNPort")]
    stun_port: Option<i64>,
    #[serde(rename = "STUNOnly")]
    stun_only: Option<bool>,
    insecure_for_tests: Option<bool>,
}

impl DerpMap {
    /// In order of id. `None` means that they have not changed.
    pub fn regions(self) -> Option<Vec<Region>> {
        let convert = |(id, region): (String, Option<MapRegion>)| {
            let MapRegion { avoid, no_measure_no_home, nodes } = region?;
            let avoid = avoid == Some(true) || no_measure_no_home == Some(true);
            Some(Region { id: id.parse().ok()?, avoid, nodes: nodes.items().map(MapNode::convert).collect() })
        };
        let mut regions: Vec<_> = self.regions?.into_iter().filter_map(convert).collect();
        regions.sort_by_key(|region| region.id);
        Some(regions)
    }
}

impl MapNode {
    fn convert(self) -> DerpNode {
        // Zero is the default, and a negative port is off.
        let port = |port: Option<i64>, default: u16| match port {
            None | Some(0) => Some(default),
            Some(port) => port.try_into().ok(),
        };
        DerpNode {
            host: self.host_name,
            ips: self.ipv4.into_iter().chain(self.ipv6).collect(),
            cert_name: self.cert_name.filter(|name| !name.is_empty()),
            derp_port: port(self.derp_port, 443).filter(|_| self.stun_only != Some(true)),
            stun_port: port(self.stun_port, 3478),
            insecure: self.insecure_for_tests == Some(true),
        }
    }
}
