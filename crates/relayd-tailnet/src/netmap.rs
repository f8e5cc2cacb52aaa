//! What relayd keeps of a netmap, how deltas change it, and what it allows.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use relayd_common::limits::admission::MACHINE_TAGS;
use relayd_common::limits::tailnet::PEERS;
use relayd_common::offload::{Gso, Offloads};
use relayd_wire::key::{DiscoKey, NodeKey};
use relayd_wire::machine::{Machine, cut};
use serde::{Deserialize, Serialize};

use crate::go_json::List;
use crate::grant::{DISABLED_ADVICE, FilterRule, GRANT_ADVICE, Grant};
use crate::message::{Attribute, Expiry, MapResponse, Node, Patch};
use crate::region::{DerpMap, Region};

/// Named packet filters that hold a relay grant.
const FILTERS: usize = 10_000;

relayd_common::reasons! {
    /// Why a node may not allocate an endpoint.
    pub enum Denial {
        /// It is not in the netmap, or has no disco key there.
        UnknownNode = "unknown_node",
        NodeExpired = "node_expired",
        NoGrant = "no_grant",
        /// It is outside tailnet lock, and may reach only the peer API.
        UnsignedPeer = "unsigned_peer",
        /// This node has the attribute `disable-relay-server`.
        RelayDisabled = "relay_disabled",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: i64,
    pub key: Option<NodeKey>,
    disco: Option<DiscoKey>,
    addresses: Vec<IpAddr>,
    expiry: Expiry,
    unsigned: bool,
    pub authorized: bool,
    #[serde(default)]
    name: Box<str>,
    #[serde(default)]
    user: i64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tags: Vec<String>,
}

impl Member {
    fn new(node: Node) -> Self {
        let expired = (node.expired == Some(true)).then_some(Expiry(Some(0)));
        Self {
            id: node.id,
            key: node.key,
            disco: node.disco_key,
            addresses: node.addresses,
            expiry: expired.or(node.key_expiry).unwrap_or_default(),
            unsigned: node.unsigned == Some(true),
            authorized: node.machine_authorized == Some(true),
            name: cut(&node.name).into(),
            user: node.user,
            tags: node.tags.items().take(MACHINE_TAGS).map(|tag| cut(&tag)).collect(),
        }
    }

    fn patch(&mut self, patch: &Patch) {
        self.key = patch.key.or(self.key);
        self.disco = patch.disco_key.or(self.disco);
        self.expiry = patch.key_expiry.unwrap_or(self.expiry);
    }

    /// A node that has never polled has a key of zeros.
    pub fn disco(&self) -> Option<DiscoKey> {
        self.disco.filter(|key| *key.as_bytes() != [0; 32])
    }

    /// `None` if its key never expires.
    pub fn seconds_left(&self, now: SystemTime) -> Option<u64> {
        let now = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.expiry.0.map(|expiry| expiry.saturating_sub(now))
    }

    pub fn expired(&self, now: SystemTime) -> bool {
        self.seconds_left(now) == Some(0)
    }
}

/// The netmap's data, which is also its stored form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub own: Option<Member>,
    peers: BTreeMap<i64, Member>,
    filters: BTreeMap<String, Vec<Grant>>,
    regions: Vec<Region>,
    #[serde(default)]
    pub relay_disabled: bool,
    /// This node's.
    #[serde(default)]
    attributes: Vec<Attribute>,
    /// Login names. A stream sends each once, so none is dropped with its last node.
    #[serde(default)]
    users: BTreeMap<i64, String>,
}

impl Contents {
    /// Follows `controlclient.mapSession.updateStateFromResponse`.
    pub fn apply(&mut self, response: MapResponse) -> Result<(), String> {
        if let Some(node) = response.node {
            self.attributes = [&node.attributes[..], &node.listed_attributes].concat();
            self.relay_disabled = self.attributes.contains(&Attribute::DisableRelayServer);
            self.own = Some(Member::new(node));
        }
        if let Some(regions) = response.derp_map.and_then(DerpMap::regions) {
            self.regions = regions;
        }
        for profile in response.user_profiles.items() {
            if self.users.len() < PEERS {
                self.users.insert(profile.id, cut(&profile.login_name));
            }
        }
        let entry = |node: Node| (node.id, Member::new(node));
        let all: BTreeMap<_, _> = response.peers.items().map(entry).collect();
        // As in `mapSession.updatePeersStateFromResponse`, an empty list means no change, and any other replaces
        // the peers and overrides the deltas.
        if all.is_empty() {
            for id in response.peers_removed.items() {
                self.peers.remove(&id);
            }
            self.peers.extend(response.peers_changed.items().map(entry));
            for patch in response.peers_changed_patch.items() {
                let own = self.own.as_mut().filter(|own| own.id == patch.id);
                for member in own.into_iter().chain(self.peers.get_mut(&patch.id)) {
                    member.patch(&patch);
                }
            }
        } else {
            self.peers = all;
        }
        if !response.packet_filter.is_null() {
            self.set_filter("base".into(), response.packet_filter);
        }
        let mut named = response.packet_filters.unwrap_or_default();
        if named.remove("*").is_some_and(|rules| rules.is_null()) {
            self.filters.clear();
        }
        for (name, rules) in named {
            self.set_filter(name, rules);
        }
        if self.peers.len() > PEERS || self.filters.len() > FILTERS {
            return Err(format!("its netmap has over {PEERS} peers or over {FILTERS} packet filters"));
        }
        Ok(())
    }

    fn set_filter(&mut self, name: String, rules: List<FilterRule>) {
        let grants: Vec<_> = rules.items().filter_map(FilterRule::relay_grant).collect();
        if grants.is_empty() {
            self.filters.remove(&name);
        } else {
            self.filters.insert(name, grants);
        }
    }

    fn own_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.own.iter().flat_map(|own| own.addresses.iter().copied())
    }

    pub fn grants_anyone(&self) -> bool {
        let names_relay = |grant: &Grant| self.own_addresses().any(|own| grant.names_relay(own));
        self.filters.values().flatten().any(names_relay)
            && (self.peers.is_empty() || self.peers.values().any(|peer| self.grants(peer)))
    }

    /// As in `LocalBackend.PeerCaps`, the first pair of addresses of one family decides.
    fn grants(&self, peer: &Member) -> bool {
        let pair = peer.addresses.iter().find_map(|&source| {
            self.own_addresses().find(|own| own.is_ipv4() == source.is_ipv4()).map(|own| (source, own))
        });
        pair.is_some_and(|(source, own)| {
            self.filters.values().flatten().any(|grant| grant.allows(source, own))
        })
    }
}

/// The tailnet as this node saw it at one moment.
#[derive(Debug, Default)]
pub struct Netmap {
    pub(crate) contents: Contents,
    by_key: HashMap<NodeKey, i64>,
    /// A node may list any disco key, so one that two list proves nothing.
    by_disco: HashMap<DiscoKey, Option<NodeKey>>,
}

impl Netmap {
    pub(crate) fn new(contents: Contents) -> Self {
        let peers = || contents.peers.values();
        let by_key = peers().filter_map(|peer| Some((peer.key?, peer.id))).collect();
        let mut by_disco = HashMap::new();
        for (disco, key) in peers().filter_map(|peer| peer.disco().zip(peer.key)) {
            by_disco.entry(disco).and_modify(|owner| *owner = None).or_insert(Some(key));
        }
        Self { contents, by_key, by_disco }
    }

    fn live_peer(&self, key: &NodeKey, now: SystemTime) -> Result<&Member, Denial> {
        let peer =
            self.by_key.get(key).and_then(|id| self.contents.peers.get(id)).ok_or(Denial::UnknownNode)?;
        if peer.expired(now) { Err(Denial::NodeExpired) } else { Ok(peer) }
    }

    /// Whether this is a peer that is visible and has not expired.
    pub fn admits(&self, key: &NodeKey, now: SystemTime) -> bool {
        self.live_peer(key, now).is_ok()
    }

    /// The peer's disco key, if it may allocate endpoints on this node.
    pub fn may_allocate(&self, key: &NodeKey, now: SystemTime) -> Result<DiscoKey, Denial> {
        match self.live_peer(key, now)? {
            _ if self.contents.relay_disabled => Err(Denial::RelayDisabled),
            peer if peer.unsigned => Err(Denial::UnsignedPeer),
            peer if !self.contents.grants(peer) => Err(Denial::NoGrant),
            peer => peer.disco().ok_or(Denial::UnknownNode),
        }
    }

    pub fn machine(&self, key: &NodeKey) -> Option<Machine> {
        let Contents { own, peers, users, .. } = &self.contents;
        let node = self.by_key.get(key).and_then(|id| peers.get(id));
        let node = node.or(own.as_ref().filter(|own| own.key == Some(*key)))?;
        let domain = own.as_ref().and_then(|own| Some(own.name.split_once('.')?.1));
        Machine::of_node(&node.name, domain, users.get(&node.user).map(String::as_str), &node.tags)
    }

    pub fn keys(&self) -> impl Iterator<Item = &NodeKey> {
        self.by_key.keys()
    }

    pub fn node_with_disco(&self, disco: &DiscoKey) -> Option<NodeKey> {
        *self.by_disco.get(disco)?
    }

    /// The fix, if the policy lets no node use the relay.
    pub fn missing_grant(&self) -> Option<&'static str> {
        if self.contents.relay_disabled {
            return Some(DISABLED_ADVICE);
        }
        (!self.contents.grants_anyone()).then_some(GRANT_ADVICE)
    }

    /// What this node's attributes allow. Control sets them for hosts that it knows to mangle trains.
    pub fn offloads(&self) -> Offloads {
        let has = |attribute| self.contents.attributes.contains(&attribute);
        let gso = match (has(Attribute::DisableUdpGso), has(Attribute::NeverGsoEqualTail)) {
            (true, _) => Gso::Off,
            (false, true) => Gso::Unequal,
            (false, false) => Gso::On,
        };
        Offloads { gso, gro: !has(Attribute::DisableUdpGro) }
    }

    pub fn peer_count(&self) -> usize {
        self.contents.peers.len()
    }

    /// In order of id.
    pub fn regions(&self) -> &[Region] {
        &self.contents.regions
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    /// Each line is one frame of the stream.
    #[test]
    fn netmaps_and_deltas() {
        let stream = r#"{"Node":{"ID":1,"Addresses":["100.64.0.1/32"]},"Peers":[{"ID":2,"Key":"nodekey:KEY","DiscoKey":"discokey:KEY","KeyExpiry":"2030-01-02T03:04:05Z","Addresses":["100.64.0.2/32","fd7a::2/128"]}]}
        {"PacketFilters":{"*":null,"a":[{"SrcIPs":["*","10.0.0.1-10.0.0.9"],"CapGrant":[{"Dsts":["100.64.0.0/10"],"CapMap":{"tailscale.com/cap/relay":null}}]}]}}
        {"DERPMap":{"Regions":{"9":{"Nodes":[{"HostName":"a","DERPPort":1,"IPv4":"10.0.0.1"}]}}},"PeersRemoved":[3],"PeersChangedPatch":[{"NodeID":2,"KeyExpiry":"0001-01-01T00:00:00Z"}]}"#;
        relayd_fuzz::text(&[&stream.replace("KEY", &"ab".repeat(32))], |stream| {
            let mut contents = Contents::default();
            for response in stream.lines().filter_map(|frame| serde_json::from_str(frame).ok()) {
                contents.apply(response).unwrap();
            }
            assert_eq!(
                serde_json::from_str::<Contents>(&serde_json::to_string(&contents).unwrap()).unwrap(),
                contents
            );
            let netmap = Netmap::new(contents);
            for key in netmap.by_key.keys().filter(|key| netmap.may_allocate(key, UNIX_EPOCH).is_ok()) {
                assert!(netmap.admits(key, UNIX_EPOCH) && netmap.missing_grant().is_none());
            }
        });
    }
}
