//! The part of a packet filter that grants the use of a relay.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::go_json::List;

/// What to do when no grant lets a node use the relay.
pub const GRANT_ADVICE: &str = r#"Tag this node tag:relay and add to "grants" in the tailnet's policy: {"src":["*"],"dst":["tag:relay"],"app":{"tailscale.com/cap/relay":[]}}"#;

/// What to do when the policy gives this node the attribute that turns its relay off.
pub const DISABLED_ADVICE: &str =
    r#"Take disable-relay-server off this node, under "nodeAttrs" in the tailnet's policy."#;

const RELAY: &str = "tailscale.com/cap/relay";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct FilterRule {
    #[serde(rename = "SrcIPs", deserialize_with = "ranges")]
    sources: Vec<Range>,
    #[serde(rename = "CapGrant")]
    grants: List<CapGrant>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CapGrant {
    #[serde(deserialize_with = "ranges")]
    dsts: Vec<Range>,
    caps: List<String>,
    cap_map: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    sources: Vec<Range>,
    relays: Vec<Range>,
}

impl FilterRule {
    pub fn relay_grant(self) -> Option<Grant> {
        let mut relays = Vec::new();
        for CapGrant { dsts, caps, cap_map } in self.grants.items() {
            if caps.items().any(|cap| cap == RELAY) || cap_map.is_some_and(|map| map.contains_key(RELAY)) {
                relays.extend(dsts);
            }
        }
        (!relays.is_empty()).then_some(Grant { sources: self.sources, relays })
    }
}

impl Grant {
    pub fn names_relay(&self, relay: IpAddr) -> bool {
        self.relays.iter().any(|range| range.contains(relay))
    }

    pub fn allows(&self, source: IpAddr, relay: IpAddr) -> bool {
        self.names_relay(relay) && self.sources.iter().any(|range| range.contains(source))
    }
}

/// First and last address. Every IPv4 address sorts before every IPv6 one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range(IpAddr, IpAddr);

impl Range {
    /// `None` for what grants nothing, such as a `cap:` source, which Tailscale's relay ignores too.
    /// Follows `filter.parseIPSet`.
    pub fn parse(text: &str) -> Option<Self> {
        if text == "*" {
            return Some(Self(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::from_bits(u128::MAX).into()));
        }
        let Some((address, bits)) = text.split_once('/') else {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let range = Self(first.parse().ok()?, last.parse().ok()?);
            return (range.0.is_ipv4() == range.1.is_ipv4()).then_some(range);
        };
        let first: IpAddr = address.parse().ok()?;
        let bits: u32 = bits.parse().ok()?;
        let last = match first {
            IpAddr::V4(first) if bits <= 32 => {
                (first | Ipv4Addr::from_bits(u32::MAX.unbounded_shr(bits))).into()
            }
            IpAddr::V6(first) if bits <= 128 => {
                (first | Ipv6Addr::from_bits(u128::MAX.unbounded_shr(bits))).into()
            }
            _ => return None,
        };
        Some(Self(first, last))
    }

    pub fn contains(self, address: IpAddr) -> bool {
        (self.0..=self.1).contains(&address)
    }
}

fn ranges<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<Range>, D::Error> {
    Ok(List::<String>::deserialize(from)?.items().filter_map(|text| Range::parse(&text)).collect())
}
