//! STUN and the peer relay over real sockets, on both drivers with two shards.

use std::net::{SocketAddr, UdpSocket};

use crate::support::udp::{Peer, connect, receive, wait_until};
use relayd::{Builder, DiscoKey, ErrorKind, Event, Io, Relay};
use relayd_common::{Tally, Volume};
use relayd_runtime::udp::{BatchSocket, Sender};
use relayd_wire::key::SecretKey;

const STUN_REQUEST: &[u8] = b"\0\x01\0\0\x21\x12\xa4\x42transaction!";

fn builder(address: &str) -> Builder {
    Relay::builder().shards(2).stun(address.parse().unwrap()).peer_relay(address.parse().unwrap())
}

fn on_both_drivers(address: &str, test: impl Fn(&Relay, SocketAddr)) {
    for io in [Io::Uring, Io::Epoll] {
        let relay = builder(address).hostname("127.0.0.1").io(io).start().unwrap();
        test(&relay, relay.addresses().peer_relay.unwrap());
    }
}

fn with_ip(ip: &str, address: SocketAddr) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), address.port())
}

fn keys() -> [DiscoKey; 2] {
    [(); 2].map(|()| SecretKey::generate().disco_key())
}

fn wait_for_drops(relay: &Relay, service: &str, reason: &str, count: u64) {
    wait_until(reason, || relay.stats().dropped(service, reason) == count);
}

/// Sends datagrams of one size as a single GSO train.
fn send_train(socket: &UdpSocket, datagrams: &[Vec<u8>]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let _entered = runtime.enter();
    let batch_socket = BatchSocket::new(socket.try_clone().unwrap().into()).unwrap();
    let (train, mut sender, sent, drops) =
        (datagrams.concat(), Sender::default(), Volume::default(), Tally::default());
    let mut sending = sender.begin(&batch_socket, &sent, &drops);
    sending.push(&socket.peer_addr().unwrap().into(), &train, datagrams[0].len());
    sending.finish();
    assert_eq!(sent.packets.get(), datagrams.len() as u64);
}

#[test]
fn forwards_every_size_both_ways_and_counts_it() {
    on_both_drivers("127.0.0.1:0", |relay, address| {
        // Enough pairs that some have their sides on different shards.
        for _ in 0..8 {
            let [a, b] = Peer::pair(relay, [address; 2]);
            for size in [0, 1400, 65_499] {
                a.pass(&b, &vec![1; size]);
                b.pass(&a, &vec![2; size]);
            }
        }
        let each = (3, 3 * 8 + 1400 + 65_499);
        wait_until("the counters", || {
            let mut sides = relay.sessions().endpoints.into_iter().flat_map(|endpoint| endpoint.sides);
            sides.all(|side| (side.received.packets, side.received.bytes) == each)
        });
        let stats = relay.stats();
        assert_eq!((stats.peer_relay_endpoints, stats.peer_relay_forwarded.bytes), (8, 16 * each.1));
        assert!(stats.drops.iter().all(|row| row.packets == 0));
    });
}

#[test]
fn joins_ipv4_to_ipv6_and_speaks_from_the_address_that_each_side_used() {
    for (wildcard, ips) in [("[::]:0", ["127.0.0.2", "::1"]), ("0.0.0.0:0", ["127.0.0.2", "127.0.0.3"])] {
        on_both_drivers(wildcard, |relay, address| {
            let [a, b] = Peer::pair(relay, ips.map(|ip| with_ip(ip, address)));
            for (from, to) in [(&a, &b), (&b, &a)] {
                from.pass(to, b"single");
                let train: Vec<_> = (0..10).map(|n| from.data_datagram(&[n; 1200])).collect();
                send_train(&from.socket, &train);
                assert!(train.iter().all(|datagram| receive(&to.socket) == *datagram));
            }
        });
    }
}

#[test]
fn only_a_fresh_handshake_moves_a_side() {
    on_both_drivers("127.0.0.1:0", |relay, address| {
        let [mut a, b] = Peer::pair(relay, [address; 2]);
        a.socket.send(&a.bind_datagram()).unwrap();
        let answer = a.answer_datagram();
        let old = std::mem::replace(&mut a.socket, connect(address));
        a.socket.send(&answer).unwrap();
        wait_for_drops(relay, "peer_relay", "bad_answer", 1);
        a.socket.send(&a.data_datagram(b"too soon")).unwrap();
        wait_for_drops(relay, "peer_relay", "unbound_source", 1);
        b.socket.send(&b.data_datagram(b"old")).unwrap();
        assert_eq!(receive(&old), b.data_datagram(b"old"));

        a.bind(relay);
        old.send(&a.bind_datagram()).unwrap();
        old.send(&answer).unwrap();
        wait_for_drops(relay, "peer_relay", "bad_answer", 2);
        old.send(&a.data_datagram(b"too late")).unwrap();
        wait_for_drops(relay, "peer_relay", "unbound_source", 2);
        a.pass(&b, b"moved");
        b.pass(&a, b"followed");
    });
}

#[test]
fn takes_apart_a_train_of_several_vnis_and_a_handshake() {
    on_both_drivers("127.0.0.1:0", |relay, address| {
        let ([a, b], [mut c, d]) = (Peer::pair(relay, [address; 2]), Peer::pair(relay, [address; 2]));
        c.socket = a.socket.try_clone().unwrap();
        c.bind(relay);
        let bind = a.bind_datagram();
        let data = |peer: &Peer, n: u8| peer.data_datagram(&vec![n; bind.len() - 8]);
        let stray = vec![0; bind.len()];
        let tail = a.data_datagram(b"short");
        let train = [
            data(&a, 1),
            data(&a, 2),
            data(&c, 3),
            bind.clone(),
            stray.clone(),
            stray,
            data(&a, 4),
            data(&c, 5),
            tail,
        ];
        send_train(&a.socket, &train);
        for (to, index) in [(&b, 0), (&b, 1), (&b, 6), (&b, 8), (&d, 2), (&d, 7)] {
            assert_eq!(receive(&to.socket), train[index]);
        }
        assert_eq!(a.answer_datagram().len(), bind.len());
        wait_for_drops(relay, "peer_relay", "unknown_vni", 2);
        for runt in [&b""[..], b"1234567"] {
            a.socket.send(runt).unwrap();
        }
        wait_for_drops(relay, "peer_relay", "malformed", 2);
        a.pass(&b, b"unharmed");
    });
}

#[test]
fn stun_tells_each_client_its_address_and_answers_nothing_else() {
    on_both_drivers("[::]:0", |relay, _| {
        for ip in ["127.0.0.2", "::1"] {
            let socket = connect(with_ip(ip, relay.addresses().stun.unwrap()));
            for datagram in [&b"junk"[..], &[0; 3000], STUN_REQUEST] {
                socket.send(datagram).unwrap();
            }
            let reply = receive(&socket);
            let unmask =
                |bytes: &[u8]| bytes.iter().zip(&STUN_REQUEST[4..]).map(|(a, b)| a ^ b).collect::<Vec<_>>();
            let (port, octets) = match socket.local_addr().unwrap() {
                SocketAddr::V4(own) => (own.port(), own.ip().octets().to_vec()),
                SocketAddr::V6(own) => (own.port(), own.ip().octets().to_vec()),
            };
            assert_eq!((&reply[..2], &reply[4..20]), (&[1, 1][..], &STUN_REQUEST[4..]));
            assert_eq!((unmask(&reply[26..28]), unmask(&reply[28..])), (port.to_be_bytes().to_vec(), octets));
            socket.send(&reply).unwrap();
        }
        for reason in ["malformed", "unreadable", "not_binding_request"] {
            wait_for_drops(relay, "stun", reason, 2);
        }
        wait_until("the count of replies", || relay.stats().stun_replies == 2);
    });
}

#[test]
fn a_pair_has_one_endpoint() {
    let (relay, [a, b]) = (builder("127.0.0.1:0").start().unwrap(), keys());
    let mut events = relay.events();
    let first = relay.allocate(a, b).unwrap();
    assert_eq!(relay.allocate(b, a).unwrap(), first);
    assert_eq!(first.addresses, [relay.addresses().peer_relay.unwrap()]);
    assert_eq!(relay.allocate(a, a).unwrap_err().kind(), ErrorKind::Invalid);
    let second = relay.allocate(a, keys()[0]).unwrap();
    for endpoint in [first, second] {
        assert!(
            matches!(events.blocking_recv(), Some(Event::EndpointAllocated { vni, .. }) if vni == endpoint.vni)
        );
    }
}

#[test]
fn advertises_what_it_is_told_or_says_what_it_lacks() {
    let [a, b] = keys();
    let allocate = |builder: Builder| builder.start()?.allocate(a, b);
    let told = builder("[::]:0").advertise("127.0.0.9:1").advertise("[::1]:2").advertise("127.0.0.9:1");
    assert_eq!(format!("{:?}", allocate(told).unwrap().addresses), "[127.0.0.9:1, [::1]:2]");
    assert_eq!(
        allocate(builder("[::]:0").hostname("127.0.0.9")).unwrap().addresses[0].ip().to_string(),
        "127.0.0.9"
    );
    for (builder, kind, hint) in [
        (builder("[::]:0").advertise("127.0.0.9"), ErrorKind::Invalid, "HOST:PORT"),
        (builder("[::]:0").advertise("0.0.0.0:7777"), ErrorKind::Invalid, "HOST:PORT"),
        (Relay::builder().stun("127.0.0.1:0".parse().unwrap()), ErrorKind::Unavailable, "is off"),
    ] {
        let error = allocate(builder).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(hint), "{error}");
    }
}

#[test]
fn a_second_relay_cannot_share_the_port_but_may_follow() {
    let first = builder("127.0.0.1:0").start().unwrap();
    let second = Relay::builder().shards(2).peer_relay(first.addresses().peer_relay.unwrap());
    assert_eq!(second.clone().start().unwrap_err().kind(), ErrorKind::Bind);
    let [a, b] = keys();
    let before = first.allocate(a, b).unwrap();
    first.shutdown();
    assert_ne!(second.start().unwrap().allocate(a, b).unwrap().server_disco, before.server_disco);
}
