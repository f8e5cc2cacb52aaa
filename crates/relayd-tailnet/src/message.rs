//! What relayd reads of a map response. Any field may be absent or null, and all others are skipped.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use relayd_wire::key::{DiscoKey, NodeKey};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::grant::FilterRule;
use crate::health::DisplayMessage;
use crate::ping::PingRequest;
use crate::region::DerpMap;

/// Go writes an empty list as null, and a nil entry too.
#[derive(Deserialize)]
pub struct List<T>(Option<Vec<Option<T>>>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> List<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_none()
    }

    pub fn contains(&self, wanted: &T) -> bool
    where
        T: PartialEq,
    {
        self.0.iter().flatten().flatten().any(|item| item == wanted)
    }

    pub fn items(self) -> impl Iterator<Item = T> {
        self.0.into_iter().flatten().flatten()
    }
}

pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// Text that does not parse counts as absent, so that one odd node cannot spoil a netmap.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr>(from: D) -> Result<Option<T>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.and_then(|text| text.parse().ok()))
}

/// Seconds since 1970, or `None` for never, which Go writes as the year 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expiry(pub Option<u64>);

impl FromStr for Expiry {
    type Err = time::error::Parse;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = OffsetDateTime::parse(text, &Rfc3339)?;
        Ok(Self((time.year() > 1).then(|| time.unix_timestamp().try_into().unwrap_or(0))))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct MapResponse {
    pub node: Option<Node>,
    pub peers: List<Node>,
    pub peers_changed: List<Node>,
    pub peers_removed: List<i64>,
    pub peers_changed_patch: List<Patch>,
    pub packet_filter: List<FilterRule>,
    pub packet_filters: Option<BTreeMap<String, List<FilterRule>>>,
    #[serde(rename = "DERPMap")]
    pub derp_map: Option<DerpMap>,
    pub ping_request: Option<PingRequest>,
    pub health: List<String>,
    pub display_messages: Option<BTreeMap<String, Option<DisplayMessage>>>,
    #[serde(rename = "TKAInfo")]
    pub lock: Option<LockInfo>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct LockInfo {
    pub disabled: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID", deserialize_with = "nullable")]
    pub id: i64,
    #[serde(deserialize_with = "parsed")]
    pub key: Option<NodeKey>,
    #[serde(deserialize_with = "parsed")]
    pub disco_key: Option<DiscoKey>,
    #[serde(deserialize_with = "parsed")]
    pub key_expiry: Option<Expiry>,
    #[serde(deserialize_with = "single_addresses")]
    pub addresses: Vec<IpAddr>,
    pub expired: Option<bool>,
    pub machine_authorized: Option<bool>,
    #[serde(rename = "UnsignedPeerAPIOnly")]
    pub unsigned: Option<bool>,
    pub key_signature: Option<IgnoredAny>,
    #[serde(rename = "CapMap", deserialize_with = "map_disables_relay")]
    pub relay_disabled: bool,
    /// The same in the older list, which Tailscale's client merges into the map.
    #[serde(rename = "Capabilities", deserialize_with = "list_disables_relay")]
    pub relay_disabled_in_list: bool,
}

const DISABLE_RELAY: &str = "disable-relay-server";

fn map_disables_relay<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    Ok(nullable::<_, BTreeMap<String, IgnoredAny>>(from)?.contains_key(DISABLE_RELAY))
}

fn list_disables_relay<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    Ok(List::<String>::deserialize(from)?.items().any(|name| name == DISABLE_RELAY))
}

fn single_addresses<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpAddr>, D::Error> {
    let single = |text: String| match text.split_once('/')? {
        (address, "32") => address.parse().map(IpAddr::V4).ok(),
        (address, "128") => address.parse().map(IpAddr::V6).ok(),
        _ => None,
    };
    Ok(List::deserialize(from)?.items().filter_map(single).collect())
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Patch {
    #[serde(rename = "NodeID", deserialize_with = "nullable")]
    pub id: i64,
    #[serde(deserialize_with = "parsed")]
    pub key: Option<NodeKey>,
    #[serde(deserialize_with = "parsed")]
    pub disco_key: Option<DiscoKey>,
    #[serde(deserialize_with = "parsed")]
    pub key_expiry: Option<Expiry>,
}
