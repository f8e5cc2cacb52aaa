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

fn ledger(state: &Path) -> PathBuf {
    state.join("ledger.db")
}

fn copy(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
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
    assert_eq!(fs::metadata(ledger(state.path())).unwrap().mode() & 0o777, 0o600);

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
fn damaged_or_stale_rows_cost_the_flows_and_not_the_start() {
    let state = tempdir().unwrap();
    let start = || in_state(state.path()).peer_relay(address(2)).start().unwrap();
    pair(&start());
    let good = fs::read(ledger(state.path())).unwrap();
    for edit in [
        "UPDATE flows SET state = substr(state, 1, 99)",
        "UPDATE flows SET state = json_set(state, '$.sides[0].last_seen', 1)",
        "UPDATE flows SET state = json_set(state, '$.server', 'none')",
        "UPDATE relay SET value = json_set(value, '$.wall', 1) WHERE name = 'clock'",
        "UPDATE relay SET value = json_set(value, '$.wall', 1 << 62) WHERE name = 'clock'",
    ] {
        fs::write(ledger(state.path()), &good).unwrap();
        rusqlite::Connection::open(ledger(state.path())).unwrap().execute_batch(edit).unwrap();
        let relay = start();
        let [a, b] = pair(&relay);
        a.pass(&b, b"anew");
        assert_eq!(relay.stats().peer_relay_endpoints, 1, "{edit}");
    }
}

#[test]
fn a_change_is_stored_while_it_runs_and_another_relay_takes_none_of_it() {
    let state = tempdir().unwrap();
    let first = in_state(state.path()).peer_relay(address(3)).start().unwrap();
    let [a, b] = pair(&first);
    let own = [&a, &b].map(|peer| peer.socket.local_addr().unwrap().to_string());
    // A copy is what a crash would leave.
    let crashed = tempdir().unwrap();
    wait_until("the row", || {
        copy(state.path(), crashed.path());
        let stored = rusqlite::Connection::open(ledger(crashed.path()))
            .and_then(|db| db.query_row("SELECT state FROM flows", [], |row| row.get::<_, String>(0)));
        stored.is_ok_and(|stored| own.iter().all(|address| stored.contains(address)))
    });
    first.shutdown();
    let again = in_state(crashed.path()).peer_relay(address(3)).start().unwrap();
    wait_until("the endpoint", || again.stats().peer_relay_endpoints == 1);
    again.shutdown();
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
    let stored = fs::read(ledger(state.path())).unwrap();
    assert_eq!(with(&[1, 3]).start().unwrap().stats().wireguard_hub_sessions, 0);

    fs::write(ledger(state.path()), stored).unwrap();
    let relay = with(&[1, 2]).start().unwrap();
    pass(&a, &b, data(200, 3));
    assert!(relay.reconfigure(with(&[1, 3])).unwrap().needs_restart.is_empty());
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
    assert_eq!(
        relay.reconfigure(on(&["0.0.0.0:7777".parse().unwrap()])).unwrap().needs_restart,
        ["wireguard_forward"]
    );
    target.send_to(&data(2, 1), upstream).unwrap();
    assert_eq!(receive(&client), data(2, 1));
}

/// The files are as that release wrote them, but for the year of the usage.
#[test]
fn a_state_directory_of_73052b1_opens_whole() {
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
    assert_eq!(sent(&relay, "9999-12"), [("(unattributed)".into(), 38799)]);
    pair(&relay);
    relay.shutdown();
    for (name, bytes) in
        files.iter().filter(|(name, _)| !["format", "usage.json"].contains(&name.to_str().unwrap()))
    {
        assert!(fs::read(state.path().join(name)).unwrap() == *bytes, "{name:?}");
    }
}

fn sent(relay: &Relay, month: &str) -> Vec<(String, u64)> {
    let mut sums = std::collections::BTreeMap::new();
    for row in relay.usage(Some(month)).unwrap() {
        *sums.entry(row.machine.name().to_owned()).or_default() += row.bytes.values().sum::<u64>();
    }
    sums.into_iter().collect()
}

/// The files are as that release wrote them when it was killed. The test moves their times up to now.
#[test]
fn a_state_directory_of_f0fbf0b_opens_whole_with_its_flows() {
    let state = tempdir().unwrap();
    copy(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/relay/format-1-flows").as_ref(), state.path());
    let old_files = || {
        let paths = fs::read_dir(state.path()).unwrap().map(|entry| entry.unwrap().path());
        Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|kind| kind == "json")))
    };
    fn shift(value: &mut serde_json::Value, millis: u64) {
        for (name, value) in value.as_object_mut().into_iter().flatten() {
            match value.as_u64() {
                Some(time) if ["written", "since", "offered", "last_seen", "expires"].contains(&&**name) => {
                    *value = (time + millis).into()
                }
                _ => shift(value, millis),
            }
        }
        value.as_array_mut().into_iter().flatten().for_each(|value| shift(value, millis));
    }
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    for path in old_files() {
        let mut file: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let age = file["written"].as_u64().map_or(0, |written| now - written);
        shift(&mut file, age);
        fs::write(path, file.to_string()).unwrap();
    }
    let builder = hub(state.path(), 21, &[1, 2])
        .peer_relay(address(20))
        .wireguard_forward(address(22), address(23).to_string());
    for _restart in 0..2 {
        let relay = builder.clone().start().unwrap();
        wait_until("the endpoint", || relay.stats().peer_relay_endpoints == 1);
        let sessions = relay.sessions();
        assert!(sessions.endpoints[0].sides.iter().all(|side| side.address.is_some()));
        let mut services = Vec::from_iter(sessions.flows.iter().map(|flow| flow.service));
        services.sort();
        assert_eq!(services, ["wireguard_forward", "wireguard_hub"]);
        assert_eq!(
            Vec::from_iter(sent(&relay, "2026-12").into_iter().map(|(_, bytes)| bytes)),
            [508, 400, 200, 200]
        );
        wait_until("the old files to go", || old_files().is_empty());
        assert!(relay.problems().is_empty());
    }
}
