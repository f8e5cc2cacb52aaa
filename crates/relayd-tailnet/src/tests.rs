use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_wire::key::{DiscoKey, NodeKey};
use serde_json::{Value, json};

use crate::auth_key::AuthKey;
use crate::fault::Fault;
use crate::frames::Frames;
use crate::grant::Range;
use crate::netmap::Contents;
use crate::{Config, Denial, Netmap, Store, Tailnet, noise, read_netmap, store};

fn key(n: u8) -> NodeKey {
    NodeKey::from_bytes([n; 32])
}

fn node(id: u8) -> Value {
    let disco = DiscoKey::from_bytes([id; 32]);
    json!({"ID": id, "Key": key(id), "DiscoKey": disco, "Addresses": [format!("100.64.0.{id}/32")],
           "KeyExpiry": "0001-01-01T00:00:00Z"})
}

fn grant(source: &str, relay: &str) -> Value {
    json!([{"SrcIPs": [source], "CapGrant": [{"Dsts": [relay], "CapMap": {"tailscale.com/cap/relay": null}}]}])
}

fn after(deltas: &[Value]) -> Netmap {
    let mut contents = Contents::default();
    let first = json!({"Node": node(1), "Peers": [node(2)], "PacketFilter": grant("*", "100.64.0.1/32")});
    for frame in [first].iter().chain(deltas) {
        contents.apply(serde_json::from_value(frame.clone()).unwrap()).unwrap();
    }
    Netmap::new(contents)
}

#[test]
fn deltas_decide_who_may_allocate() {
    let all = grant("100.64.0.2-100.64.0.9", "0.0.0.0/0");
    let flagged = |flag: &str| {
        let mut peer = node(2);
        peer[flag] = json!(true);
        json!({"PeersChanged": [peer]})
    };
    for (delta, denial) in [
        (json!({"KeepAlive": true, "Peers": [], "PacketFilter": null}), None),
        (json!({"PacketFilter": []}), Some(Denial::NoGrant)),
        (json!({"PacketFilter": grant("100.64.0.3", "100.64.0.1/32")}), Some(Denial::NoGrant)),
        (json!({"PacketFilter": grant("*", "100.64.0.7/32")}), Some(Denial::NoGrant)),
        (json!({"PacketFilters": {"base": null}}), Some(Denial::NoGrant)),
        (json!({"PacketFilters": {"other": null}}), None),
        (json!({"PacketFilter": all, "PacketFilters": {"*": null}}), Some(Denial::NoGrant)),
        (json!({"PacketFilters": {"*": null, "!": all}}), None),
        (json!({"PeersRemoved": [2]}), Some(Denial::UnknownNode)),
        (json!({"Peers": [node(3)]}), Some(Denial::UnknownNode)),
        (
            json!({"PeersChangedPatch": [{"NodeID": 2, "KeyExpiry": "2020-01-01T00:00:00.5+01:00"}]}),
            Some(Denial::NodeExpired),
        ),
        (json!({"Node": {"CapMap": {"disable-relay-server": null}}}), Some(Denial::RelayDisabled)),
        (json!({"Node": {"Capabilities": ["disable-relay-server"]}}), Some(Denial::RelayDisabled)),
        (flagged("Expired"), Some(Denial::NodeExpired)),
        (flagged("UnsignedPeerAPIOnly"), Some(Denial::UnsignedPeer)),
    ] {
        let netmap = after(std::slice::from_ref(&delta));
        assert_eq!(netmap.may_allocate(&key(2), SystemTime::now()).err(), denial, "{delta}");
    }
}

#[test]
fn odd_fields_are_harmless() {
    let text = r#"{"New":{"a":["\ud800"]},"Peers":[null,{"\u0049D":2,"Key":"KEY","DiscoKey":"?","Addresses":null}],
        "DERPMap":{"Regions":{"1":null,"9":{"Nodes":[{"HostName":"a\u002eb","IPv4":"none","STUNPort":-1}]}}}}"#;
    let netmap =
        read_netmap(text.replace("KEY", &key(2).to_string().replace(':', r"\u003a")).as_bytes()).unwrap();
    assert!(netmap.admits(&key(2), SystemTime::now()));
    let derp = &netmap.regions()[0].nodes[0];
    assert_eq!((&*derp.host, derp.ips.len(), derp.derp_port, derp.stun_port), ("a.b", 0, Some(443), None));
}

#[tokio::test]
async fn frames_are_split_and_bounded() {
    let bytes = Bytes::from_static(b"\x02\0\0\0{}\x0b\0\0\0{\"Node\":{}}\xff\xff\xff\xff");
    let mut frames = Frames::new(Full::new(bytes).map_err(Fault::unreachable));
    assert!(frames.next().await.unwrap().node.is_none());
    assert!(frames.next().await.unwrap().node.is_some());
    assert!(frames.next().await.err().unwrap().describe(None).contains("over the limit"));
}

#[test]
fn a_fault_shows_neither_the_auth_key_nor_a_line_break() {
    let text = Fault::rejected("bad tskey-1\nforged", "Fix.").describe(Some("tskey-1"));
    assert_eq!(text, r"bad [auth key]\nforged. Fix.");
}

#[test]
fn an_oauth_secret_goes_to_the_api_of_its_own_control_server() {
    let parse = |key: &str, control: &str| AuthKey::parse(key, &["tag:a".into()], &control.parse().unwrap());
    let api = |key: &str, control: &str| parse(key, control).unwrap().oauth.unwrap().api.to_string();
    assert_eq!(api("tskey-client-a-b", crate::DEFAULT_CONTROL_URL), "https://api.tailscale.com/");
    assert_eq!(api("tskey-client-a-b", "https://hs.example:8443"), "https://hs.example:8443/");
    assert_eq!(
        api("tskey-client-a-b?baseURL=https://api.example", "https://hs.example"),
        "https://api.example/"
    );
    for wrong in ["?ephemeral=maybe", "?hush", "?baseURL=file:///", "--TLhush", "--TLhush-hush"] {
        let problem = parse(&format!("tskey-client-a-hush{wrong}"), "https://hs.example").err().unwrap();
        assert!(!problem.contains("hush"), "{problem}");
    }
}

/// Files of the first release.
#[test]
fn state_without_the_later_fields_opens() {
    let memory = Memory::default();
    let url = "http://127.0.0.1:1";
    let secret = relayd_wire::key::SecretKey::from_bytes([1; 32]).expose_text();
    let keys = json!({"machine": secret, "node": secret, "disco": secret, "registered": true});
    memory.write("keys.json", &json!({"version": 1, "servers": {url: keys}}).to_string()).unwrap();
    let peer = json!({"id": 2, "key": key(2), "disco": null, "addresses": [], "expiry": null,
                      "unsigned": false, "authorized": true});
    let netmap = json!({"own": null, "peers": {"2": peer}, "filters": {}, "regions": []});
    memory
        .write("netmap.json", &json!({"version": 1, "control_url": url, "netmap": netmap}).to_string())
        .unwrap();
    assert!(store::Keys::load_or_create(&memory, url).unwrap().registered);
    assert!(Netmap::new(store::load_netmap(&memory, url).unwrap()).admits(&key(2), SystemTime::now()));
}

#[derive(Default)]
struct Memory(Mutex<BTreeMap<String, String>>);

impl Store for Memory {
    fn read(&self, name: &str) -> Result<Option<String>, String> {
        Ok(self.0.lock().get(name).cloned())
    }

    fn write(&self, name: &str, text: &str) -> Result<(), String> {
        self.0.lock().insert(name.into(), text.into());
        Ok(())
    }
}

#[tokio::test]
async fn a_restart_is_the_same_node_of_the_same_server() {
    let memory = Arc::new(Memory::default());
    let url = "http://127.0.0.1:1";
    let open = |url: &str| {
        let config = Config {
            name: "t".into(),
            control_url: url.into(),
            auth_key: None,
            ca_file: None,
            hostname: "h".into(),
            tags: Vec::new(),
        };
        Tailnet::new(config, Some(memory.clone()))
    };
    let first = open(url).unwrap();
    first.adopt(first.node_secret()).await;
    store::save_netmap(&*memory, url, &after(&[]).contents).unwrap();
    let view = |node: Tailnet| (node.node_secret().node_key(), node.netmap().borrow().peer_count());
    let (own, _) = view(first);
    let (other, peers) = view(open("http://127.0.0.1:2").unwrap());
    assert!(other != own && peers == 0);
    assert_eq!(view(open("http://127.0.0.1:1/").unwrap()), (own, 1));
    memory.write("netmap.json", "{").unwrap();
    assert_eq!(view(open(url).unwrap()), (own, 0));
    memory.write("keys.json", "{").unwrap();
    assert!(open(url).err().unwrap().contains("keys.json is damaged"));
    assert_eq!(memory.read("keys.json").unwrap().unwrap(), "{");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn peers_follow_a_model(steps in prop::collection::vec((0..4u8, 2..6u8), 0..12)) {
        let mut model = BTreeMap::from([(2, 2)]);
        let deltas: Vec<_> = steps.into_iter().map(|(kind, id)| match kind {
            0 => { model = BTreeMap::from([(id, id)]); json!({"Peers": [node(id)]}) }
            1 => { model.insert(id, id); json!({"PeersChanged": [node(id)]}) }
            2 => { model.remove(&id); json!({"PeersRemoved": [id]}) }
            _ => {
                model.entry(id).and_modify(|key| *key = id + 10);
                json!({"PeersChangedPatch": [{"NodeID": id, "Key": key(id + 10)}]})
            }
        }).collect();
        let netmap = after(&deltas);
        for n in 0..16 {
            prop_assert_eq!(netmap.admits(&key(n), SystemTime::now()), model.values().any(|&key| key == n));
            prop_assert_eq!(netmap.node_with_disco(&DiscoKey::from_bytes([n; 32])), model.get(&n).map(|&n| key(n)));
        }
    }

    #[test]
    fn a_prefix_holds_the_addresses_that_share_its_bits(base: u32, bits in 0..=32u32, flip in 0..32u32) {
        let first = Ipv4Addr::from_bits(base & !u32::MAX.unbounded_shr(bits));
        let range = Range::parse(&format!("{first}/{bits}")).unwrap();
        prop_assert_eq!(range.contains(Ipv4Addr::from_bits(base ^ (1 << (31 - flip))).into()), flip >= bits);
        prop_assert!(!range.contains(first.to_ipv6_mapped().into()));
    }

    #[test]
    fn the_early_payload_is_skipped_wherever_it_is_cut(length in 0..20u8, cut in 0..40usize) {
        let stream = [&b"\xff\xff\xffTS\0\0\0"[..], &[length], &[0; 40]].concat();
        let start = 9 + usize::from(length);
        prop_assert_eq!(noise::http_start(&stream[..cut]).unwrap(), (cut >= start).then_some(start));
        prop_assert_eq!(noise::http_start(&stream[start..]).unwrap(), Some(0));
    }
}
