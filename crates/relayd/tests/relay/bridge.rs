//! Datagrams that the peer relay passes on over DERP.

use relayd::{Bridging, Builder, Relay};
use relayd_wire::disco::{self, PING_LEN, PONG_LEN};
use relayd_wire::geneve::{Header, PROTOCOL_DISCO};

use crate::allocator::{Asker, vouching};
use crate::mesh::{await_route, entry, member};
use crate::support::derp::Client;
use crate::support::udp::{Peer, connect, receive, wait_until};

const LARGE: [u8; 1000] = [7; 1000];

fn always() -> Builder {
    vouching().bridge(Bridging::Always)
}

struct Side {
    asker: Asker,
    udp: Peer,
}

/// A pair with an endpoint at `relay`, of which the first `proven` have shown whose their side is. Neither has bound.
fn pair(relay: &Relay, proven: usize) -> [Side; 2] {
    pair_of([Asker::new(relay), Asker::new(relay)], relay, proven)
}

fn pair_of(mut askers: [Asker; 2], relay: &Relay, proven: usize) -> [Side; 2] {
    let (keys, nodes) = (askers.each_ref().map(|it| it.disco), askers.each_ref().map(|it| it.client.key));
    for side in 0..proven {
        askers[side].ask(keys, nodes[1 - side]);
        let _both_hear = askers.each_mut().map(Asker::response);
    }
    let endpoint = relay.allocate(keys[0], keys[1]).unwrap();
    askers
        .map(|asker| Side { udp: Peer::new(&endpoint, &asker.secret, connect(endpoint.addresses[0])), asker })
}

fn bridged_pair(relay: &Relay) -> [Side; 2] {
    let before = relay.stats().bridged_directions;
    let [a, b] = pair(relay, 2);
    a.udp.bind(relay);
    b.udp.bind(relay);
    a.udp.pass(&b.udp, &LARGE);
    wait_until("the bridge", || relay.stats().bridged_directions == before + 2);
    [a, b]
}

impl Side {
    fn send(&self, payload: &[u8]) {
        self.udp.socket.send(&self.udp.data_datagram(payload)).unwrap();
    }

    fn disco(&self, length: usize) -> Vec<u8> {
        let mut packet = [&disco::MAGIC[..], self.asker.disco.as_bytes()].concat();
        packet.resize(length, 1);
        packet
    }
}

#[test]
fn large_packets_cross_under_the_senders_key_and_are_charged_once() {
    let relay = always().start().unwrap();
    let [a, mut b] = bridged_pair(&relay);
    let before = relay.stats().usage.bytes;
    a.send(&LARGE);
    assert_eq!(b.asker.client.receive(), (a.asker.client.key, LARGE.to_vec()));
    a.udp.pass(&b.udp, &[7; 399]);
    a.udp.pass(&b.udp, &a.disco(1000));
    wait_until("the usage", || relay.stats().usage.bytes - before == 1008 + 407 + 1008);
    assert_eq!((relay.stats().bridged.packets, relay.stats().bridged.bytes), (1, 1008));
    let links = relay.sessions().links;
    assert_eq!(links.iter().find(|link| link.key == b.asker.client.key).unwrap().way, "bridged");
}

#[test]
fn udp_takes_over_when_the_connection_goes_or_a_reload_says_so() {
    let relay = always().start().unwrap();
    let [a, Side { asker, udp }] = bridged_pair(&relay);
    drop(asker);
    wait_until("the receiver to leave", || relay.stats().derp_clients == 1);
    a.udp.pass(&udp, &LARGE);

    assert_eq!(relay.reconfigure(vouching().bridge(Bridging::Off)).unwrap().changed, ["bridge"]);
    udp.pass(&a.udp, &LARGE);
    wait_until("the bridge to end", || relay.stats().bridged_directions == 0);
    assert_eq!(relay.stats().bridged.packets, 0);
}

#[test]
fn nothing_crosses_unless_both_sides_are_proven_and_the_sender_has_bound() {
    let relay = always().start().unwrap();
    for proven in 0..2 {
        let [a, b] = pair(&relay, proven);
        a.udp.bind(&relay);
        a.send(&LARGE);
        wait_until("the drop", || relay.stats().dropped("peer_relay", "peer_unbound") == proven as u64 + 1);
        b.udp.bind(&relay);
        a.udp.pass(&b.udp, &LARGE);
        b.udp.pass(&a.udp, &LARGE);
    }
    let [a, _b] = pair(&relay, 2);
    a.send(&LARGE);
    wait_until("the drop", || relay.stats().dropped("peer_relay", "unbound_source") == 1);
    assert_eq!((relay.stats().bridged.packets, relay.stats().bridge_switches), (0, 0));
}

#[test]
fn the_half_bridge_returns_one_pong_for_each_ping() {
    let relay = vouching().start().unwrap();
    let [mut a, mut b] = pair(&relay, 2);
    a.udp.bind(&relay);
    let (ping, pong, key) = (a.disco(PING_LEN), b.disco(PONG_LEN), a.asker.client.key);
    for packet in [&ping[..], b"small", &LARGE] {
        a.send(packet);
        assert_eq!(b.asker.client.receive(), (key, packet.to_vec()));
    }
    // Another client's pong is not the one that is awaited.
    let mut other = Asker::new(&relay);
    other.client.pass(&mut a.asker.client, &pong);
    b.asker.client.send(key, &pong);
    let header = Header { control: false, protocol: PROTOCOL_DISCO, vni: relay.sessions().endpoints[0].vni };
    assert_eq!(receive(&a.udp.socket), [&header.to_bytes()[..], &pong].concat());
    b.asker.client.pass(&mut a.asker.client, &pong);
}

#[test]
fn a_pong_that_may_answer_a_ping_over_derp_never_returns_by_udp() {
    let relay = vouching().start().unwrap();
    let [mut a, mut b] = pair(&relay, 2);
    a.udp.bind(&relay);
    let (ping, pong) = (a.disco(PING_LEN), b.disco(PONG_LEN));
    for order in [[true, false], [false, true]] {
        for by_udp in order {
            if by_udp {
                a.send(&ping);
            } else {
                a.asker.client.send(b.asker.client.key, &ping);
            }
            assert_eq!(b.asker.client.receive().1, ping);
        }
        for _ in order {
            b.asker.client.pass(&mut a.asker.client, &pong);
        }
    }
}

#[test]
fn it_reaches_a_receiver_at_another_server_of_the_mesh() {
    let far = member("a").start().unwrap();
    let near = always().mesh_key("a".repeat(64)).mesh_with(entry(&far)).start().unwrap();
    let [mut a, Side { asker, .. }] = bridged_pair(&near);
    let mut moved = Client::log_in_as(&far, &asker.node);
    drop(asker);
    await_route(&near, &mut a.asker.client, &mut moved);
    a.send(&LARGE);
    assert_eq!(moved.receive(), (a.asker.client.key, LARGE.to_vec()));
}

#[test]
fn a_kick_ends_it() {
    let relay = always().start().unwrap();
    let [a, _b] = bridged_pair(&relay);
    relay.disconnect(a.asker.client.key);
    a.send(&LARGE);
    wait_until("the drop", || relay.stats().dropped("peer_relay", "unknown_vni") == 1);
    assert_eq!(relay.stats().bridged.packets, 0);
}

#[test]
fn a_thousand_flows_to_receivers_that_never_read_harm_nobody() {
    let relay = always().memory_limit(256 << 20).start().unwrap();
    let askers = Vec::from_iter((0..1000).map(|_| [Asker::new(&relay), Asker::new(&relay)]));
    // The half bridge needs no steering, and shares its queues with the bridge.
    let stalled =
        Vec::from_iter(askers.into_iter().map(|askers| pair_of(askers, &relay, 2)).inspect(|[a, _]| {
            a.udp.socket.send(&a.udp.bind_datagram()).unwrap();
            a.udp.socket.send(&a.udp.answer_datagram()).unwrap();
        }));
    let [healthy, mut reader] = bridged_pair(&relay);
    let dropped = || {
        ["memory_budget", "queue_full", "stale"]
            .map(|why| relay.stats().dropped("derp", why))
            .iter()
            .sum::<u64>()
    };
    while dropped() < 1000 {
        assert!(
            relay.stats().peer_relay_endpoints > 500,
            "the endpoints expired before their queues were full"
        );
        for some in stalled.chunks(4) {
            for [sender, _] in some {
                sender.send(&[7; 16_000]);
            }
            healthy.send(&LARGE);
            assert_eq!(reader.asker.client.receive().1, LARGE);
        }
    }
}
