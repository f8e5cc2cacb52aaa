//! Flows that outlive the relay. Each test has a loopback address of its own, since its ports must stay the same.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use relayd::{Builder, Limits, Relay};
use relayd_wire::key::SecretKey;
use relayd_wire::wireguard::key_text;
use tempfile::tempdir;

use crate::support::udp::{Peer, connect, receive, wait_until};
use crate::wireguard::{data, pass, receive_from, server, shake_hands};

fn address(test: u8) -> SocketAddr {
    ([127, 0, 13, test], 7777).into()
}

fn in_state(state: &Path) -> Builder {
    Relay::builder().shards(2).state_dir(state)
}

fn flows_file(state: &Path) -> Option<PathBuf> {
    let mut paths = fs::read_dir(state).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.file_name().unwrap().to_str().unwrap().starts_with("flows."))
}

fn pair(relay: &Relay) -> [Peer; 2] {
    Peer::pair(relay, [relay.addresses().peer_relay.unwrap(); 2])
}

#[test]
fn an_endpoint_carries_on_and_nothing_from_before_gains_power() {
    let state = tempdir().unwrap();
    let start = || in_state(state.path()).peer_relay(address(1)).start().unwrap();
    let relay = start();
    let keys = [(); 2].map(|()| SecretKey::generate());
    let allocate = |relay: &Relay, keys: &[SecretKey; 2]| {
        relay.allocate(keys[0].disco_key(), keys[1].disco_key()).unwrap()
    };
    let before = allocate(&relay, &keys);
    let [a, b] = keys.each_ref().map(|key| Peer::new(&before, key, connect(address(1))));
    [&a, &b].into_iter().for_each(|peer| peer.bind(&relay));
    let moved = Peer::new(&before, &keys[0], connect(address(1)));
    moved.socket.send(&moved.bind_datagram()).unwrap();
    let old_answer = moved.answer_datagram();
    relay.shutdown();
    assert_eq!(fs::metadata(flows_file(state.path()).unwrap()).unwrap().mode() & 0o777, 0o600);

    let relay = start();
    wait_until("the endpoint", || relay.stats().peer_relay_endpoints == 1);
    a.pass(&b, b"with no handshake");
    moved.socket.send(&moved.bind_datagram()).unwrap();
    moved.answer_datagram();
    moved.socket.send(&old_answer).unwrap();
    wait_until("the refusal", || relay.stats().dropped("peer_relay", "bad_answer") == 1);
    b.pass(&a, b"to the same address");
    moved.bind(&relay);

    let again = allocate(&relay, &keys);
    assert_eq!(
        (again.vni, again.lamport_id, again.server_disco),
        (before.vni, before.lamport_id, before.server_disco)
    );
    let new = allocate(&relay, &[(); 2].map(|()| SecretKey::generate()));
    assert!(
        new.vni != before.vni + 1
            && new.lamport_id > before.lamport_id + 1
            && new.server_disco != before.server_disco
    );
}

#[test]
fn a_damaged_stale_or_newer_file_costs_the_flows_and_not_the_start() {
    let state = tempdir().unwrap();
    let start = || in_state(state.path()).peer_relay(address(2)).start().unwrap();
    pair(&start());
    let path = flows_file(state.path()).unwrap();
    let good = fs::read_to_string(&path).unwrap();
    let edited = |pointer: &str, value: u64| {
        let mut file: serde_json::Value = serde_json::from_str(&good).unwrap();
        *file.pointer_mut(pointer).unwrap() = value.into();
        file.to_string()
    };
    let wrong = [
        good[..good.len() / 2].to_owned(),
        edited("/format", 2),
        edited("/written", 1),
        edited("/written", u64::MAX),
        edited("/flows/endpoints/0/sides/0/last_seen", 1),
        edited("/flows/endpoints/0/server", 9),
    ];
    for text in wrong {
        fs::write(&path, &text).unwrap();
        let relay = start();
        let [a, b] = pair(&relay);
        a.pass(&b, b"anew");
        assert_eq!(relay.stats().peer_relay_endpoints, 1, "{text}");
    }
}

#[test]
fn a_change_is_stored_while_it_runs_and_another_relay_takes_none_of_it() {
    let state = tempdir().unwrap();
    let first = in_state(state.path()).peer_relay(address(3)).start().unwrap();
    let [a, _] = pair(&first);
    let own = a.socket.local_addr().unwrap().to_string();
    wait_until("the file", || {
        flows_file(state.path()).is_some_and(|path| fs::read_to_string(path).unwrap().contains(&own))
    });
    first.shutdown();
    for other in [
        in_state(state.path()).peer_relay(address(4)),
        in_state(state.path()).peer_relay(address(3)).hostname("b.test"),
    ] {
        assert_eq!(other.start().unwrap().stats().peer_relay_endpoints, 0);
    }
}

fn hub(state: &Path, test: u8, members: &[u8]) -> Builder {
    let builder = in_state(state).wireguard_hub(address(test));
    members.iter().fold(builder, |builder, &member| builder.wireguard_peer("home", key_text(&[member; 32])))
}

#[test]
fn a_hub_session_lasts_over_restarts_and_reloads_for_as_long_as_its_members_do() {
    let state = tempdir().unwrap();
    let with = |members: &[u8]| hub(state.path(), 5, members);
    let [a, b] = shake_hands(&with(&[1, 2]).start().unwrap(), address(5));
    let relay = with(&[3, 2, 1]).start().unwrap();
    pass(&b, &a, data(100, 1));
    assert_eq!(relay.reconfigure(with(&[4, 1, 2])).unwrap().changed, ["wireguard_peer"]);
    pass(&a, &b, data(200, 2));
    relay.shutdown();
    let stored = fs::read(flows_file(state.path()).unwrap()).unwrap();
    assert_eq!(with(&[1, 3]).start().unwrap().stats().wireguard_hub_sessions, 0);

    fs::write(flows_file(state.path()).unwrap(), stored).unwrap();
    let relay = with(&[1, 2]).start().unwrap();
    pass(&a, &b, data(200, 3));
    assert!(relay.reload(with(&[1, 3])).unwrap().is_empty());
    a.send(&data(200, 4)).unwrap();
    wait_until("the drop", || relay.stats().dropped("wireguard_hub", "unknown_index") == 1);
}

#[test]
fn a_forward_keeps_its_upstream_ports_so_the_target_can_speak_first() {
    let (state, target) = (tempdir().unwrap(), server("127.0.0.1:0"));
    let to = |target: String| in_state(state.path()).wireguard_forward(address(6), target).start().unwrap();
    let relay = to(target.local_addr().unwrap().to_string());
    // Enough that some belong to each shard.
    let clients = [(); 12].map(|()| {
        let client = connect(address(6));
        client.send(&data(1, 0)).unwrap();
        let (_, upstream) = receive_from(&target);
        target.send_to(&data(2, 0), upstream).unwrap();
        receive(&client);
        (client, upstream)
    });
    wait_until("the answers", || relay.stats().wireguard_forwarded.packets == 24);
    relay.shutdown();

    // Keep-alives, which the target does not answer, move half of them to another shard.
    let relay = to(target.local_addr().unwrap().to_string());
    for (client, upstream) in &clients {
        client.send(&data(1, 0)).unwrap();
        assert_eq!(receive_from(&target).1, *upstream);
    }
    wait_until("each to be on one shard", || relay.stats().wireguard_forward_clients == 12);
    relay.shutdown();

    let relay = to(target.local_addr().unwrap().to_string());
    for number in 1..3 {
        for (client, upstream) in &clients {
            target.send_to(&data(2, number), upstream).unwrap();
            assert_eq!(receive(client), data(2, number));
            client.send(&data(1, number)).unwrap();
            assert_eq!(receive_from(&target), (data(1, number), *upstream));
        }
    }
    wait_until("each to be on one shard", || relay.stats().wireguard_forward_clients == 12);
    relay.shutdown();
    assert_eq!(to("127.0.0.1:9".into()).stats().wireguard_forward_clients, 0);
}

#[test]
fn forwards_that_share_a_port_keep_their_own_sessions_and_a_wider_address_waits_for_a_restart() {
    let (state, target) = (tempdir().unwrap(), server("127.0.0.1:0"));
    let on = |addresses: &[SocketAddr]| {
        let to = target.local_addr().unwrap().to_string();
        addresses
            .iter()
            .fold(in_state(state.path()), |builder, &listen| builder.wireguard_forward(listen, &to))
    };
    let both = [address(17), address(18)];
    let relay = on(&both).start().unwrap();
    let client = connect(both[1]);
    client.send(&data(1, 0)).unwrap();
    let (_, upstream) = receive_from(&target);
    target.send_to(&data(2, 0), upstream).unwrap();
    receive(&client);
    wait_until("the answer", || relay.stats().wireguard_forwarded.packets == 2);
    relay.shutdown();

    let relay = on(&both).start().unwrap();
    assert_eq!(relay.reload(on(&["0.0.0.0:7777".parse().unwrap()])).unwrap(), ["wireguard_forward"]);
    target.send_to(&data(2, 1), upstream).unwrap();
    assert_eq!(receive(&client), data(2, 1));
}

/// The files are as release 73052b1 wrote them, but for the year of the usage, which must not be over.
#[test]
fn a_state_directory_of_format_1_opens_whole_and_stays_as_it_is() {
    let state = tempdir().unwrap();
    let originals = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/relay/format-1")).unwrap();
    let files: Vec<_> = originals
        .map(|entry| entry.unwrap())
        .map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap()))
        .collect();
    files.iter().for_each(|(name, bytes)| fs::write(state.path().join(name), bytes).unwrap());
    let builder = in_state(state.path()).derp(([127, 0, 0, 1], 0).into()).peer_relay(address(7));
    #[cfg(feature = "tailnet")]
    let builder = builder.tailnet(relayd::Tailnet::new("default").control_url("http://127.0.0.1:1"));
    let relay = builder.admit_anyone(true).limits(Limits::new().monthly_quota(1 << 40)).start().unwrap();
    assert_eq!(
        relay.key().to_string(),
        "nodekey:5ca5550e9855b68822c9c037c502fea6a13f6f6ea70e594894a7ca22f561d107"
    );
    assert_eq!(
        relay.derp_map().unwrap().pin(),
        Some("sha256-raw:b7d5107cec82a9901c0e54d06e309dac694f7cfe02f9f161c3732da6195cc9ff")
    );
    assert_eq!(relay.stats().usage.bytes, 38799);
    pair(&relay);
    relay.shutdown();
    files
        .iter()
        .for_each(|(name, bytes)| assert!(fs::read(state.path().join(name)).unwrap() == *bytes, "{name:?}"));
}
