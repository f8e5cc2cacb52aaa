//! What relayd reads of a `tailcfg.MapResponse`. Any field may be absent or null, and all others are skipped.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use relayd_wire::key::{DiscoKey, NodeKey};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::go_json::{List, nullable, parsed};
use crate::grant::FilterRule;
use crate::region::DerpMap;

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
    pub online_change: Option<BTreeMap<i64, bool>>,
    pub user_profiles: List<UserProfile>,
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
pub struct UserProfile {
    #[serde(rename = "ID", deserialize_with = "nullable")]
    pub id: i64,
    #[serde(deserialize_with = "nullable")]
    pub login_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DisplayMessage {
    #[serde(deserialize_with = "nullable")]
    pub title: String,
    #[serde(deserialize_with = "nullable")]
    pub text: String,
    pub primary_action: Option<Action>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Action {
    #[serde(rename = "URL", deserialize_with = "nullable")]
    pub url: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct PingRequest {
    #[serde(rename = "URL", deserialize_with = "nullable")]
    pub url: String,
    #[serde(rename = "URLIsNoise", deserialize_with = "nullable")]
    pub url_is_noise: bool,
    #[serde(deserialize_with = "nullable")]
    pub types: String,
    /// In Base64.
    #[serde(deserialize_with = "nullable")]
    pub payload: String,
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
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub user: i64,
    pub tags: List<String>,
    pub online: Option<bool>,
    #[serde(rename = "HomeDERP")]
    pub home: Option<i64>,
    pub expired: Option<bool>,
    pub machine_authorized: Option<bool>,
    #[serde(rename = "UnsignedPeerAPIOnly")]
    pub unsigned: Option<bool>,
    pub key_signature: Option<IgnoredAny>,
    #[serde(rename = "CapMap", deserialize_with = "attributes_of_map")]
    pub attributes: Vec<Attribute>,
    /// The same in the older list, which Tailscale's client merges into the map.
    #[serde(rename = "Capabilities", deserialize_with = "attributes_of_list")]
    pub listed_attributes: Vec<Attribute>,
}

/// The node attributes that a relay obeys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attribute {
    DisableRelayServer,
    NeverGsoEqualTail,
    DisableUdpGso,
    DisableUdpGro,
}

fn known_attributes(names: impl Iterator<Item = String>) -> Vec<Attribute> {
    names.filter_map(|name| serde_json::from_value(name.into()).ok()).collect()
}

fn attributes_of_map<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Attribute>, D::Error> {
    Ok(known_attributes(nullable::<_, BTreeMap<String, IgnoredAny>>(from)?.into_keys()))
}

fn attributes_of_list<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Attribute>, D::Error> {
    Ok(known_attributes(List::<String>::deserialize(from)?.items()))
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
    pub online: Option<bool>,
    #[serde(rename = "DERPRegion")]
    pub home: Option<i64>,
    #[serde(deserialize_with = "parsed")]
    pub key: Option<NodeKey>,
    #[serde(deserialize_with = "parsed")]
    pub disco_key: Option<DiscoKey>,
    #[serde(deserialize_with = "parsed")]
    pub key_expiry: Option<Expiry>,
}
