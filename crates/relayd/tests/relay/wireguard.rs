//! Forwarded ports and the hub over real sockets, on both drivers with two shards.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use relayd::{Builder, ErrorKind, Io, NodeKey, Relay};
use relayd_wire::wireguard::key_text;
use relayd_wireguard::Mac1;

use crate::support::udp::{Peer, connect, receive, wait_until};

fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn builder(io: Io) -> Builder {
    Relay::builder().shards(2).io(io)
}

pub fn data(index: u32, number: u32) -> Vec<u8> {
    Mac1::of(&[0; 32]).imitate(&[4, index, number], 200)
}

pub fn server(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket
}

pub fn receive_from(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = [0; 2048];
    let (length, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..length].to_vec(), from)
}

pub fn pass(from: &UdpSocket, to: &UdpSocket, datagram: Vec<u8>) {
    from.send(&datagram).unwrap();
    while receive(to) != datagram {}
}

/// Members 1 and 2 then receive under the indices 100 and 200.
pub fn shake_hands(relay: &Relay, hub: SocketAddr) -> [UdpSocket; 2] {
    let [a, b] = [(); 2].map(|()| connect(hub));
    b.send(&Mac1::of(&[1; 32]).imitate(&[1, 5], 148)).unwrap();
    wait_until("the first call", || relay.stats().dropped("wireguard_hub", "member_absent") == 1);
    pass(&a, &b, Mac1::of(&[2; 32]).imitate(&[1, 100], 148));
    pass(&b, &a, Mac1::of(&[1; 32]).imitate(&[2, 200, 100], 92));
    pass(&a, &b, data(200, 0));
    [a, b]
}

#[test]
fn each_client_has_its_own_upstream_port_and_keeps_its_order() {
    for (io, address) in [(Io::Uring, "127.0.0.1:0"), (Io::Epoll, "[::1]:0")] {
        let server = server(address);
        let relay = builder(io)
            .wireguard_forward(any_port(), server.local_addr().unwrap().to_string())
            .start()
            .unwrap();
        let clients = [(); 4].map(|()| connect(relay.sessions().forwarded_ports[0].listen));
        clients[0].send(b"not WireGuard").unwrap();
        for number in 0..10 {
            for (client, index) in clients.iter().zip(0..) {
                client.send(&data(index, number)).unwrap();
            }
        }
        let mut sources = std::collections::BTreeSet::new();
        for _ in 0..40 {
            let (datagram, from) = receive_from(&server);
            sources.insert((from, datagram[4]));
            server.send_to(&datagram, from).unwrap();
        }
        for (client, index) in clients.iter().zip(0..) {
            assert!((0..10).all(|number| receive(client) == data(index, number)));
        }
        assert_eq!((sources.len(), relay.stats().wireguard_forward_clients), (4, 4));
        assert_eq!(relay.stats().dropped("wireguard_forward", "malformed"), 1);

        let upstream = sources.first().unwrap().0;
        self::server(address).send_to(&data(0, 0), upstream).unwrap();
        wait_until("the stray", || relay.stats().dropped("wireguard_forward", "wrong_source") == 1);
    }
}

#[test]
fn any_udp_passes_when_asked_and_a_name_is_resolved() {
    let server = server("[::]:0");
    let target = format!("localhost:{}", server.local_addr().unwrap().port());
    let relay = builder(Io::Uring).udp_forward(any_port(), target).start().unwrap();
    let client = connect(relay.sessions().forwarded_ports[0].listen);
    wait_until("the name", || relay.sessions().forwarded_ports[0].address.is_some());
    wait_until("the target", || {
        let before = relay.stats().dropped("wireguard_forward", "target_unresolved");
        client.send(b"hello").unwrap();
        let is_lost = || relay.stats().dropped("wireguard_forward", "target_unresolved") > before;
        wait_until("a verdict", || is_lost() || relay.stats().wireguard_forwarded.packets > 0);
        !is_lost()
    });
    assert_eq!(receive_from(&server).0, b"hello");
}

#[test]
fn the_hub_links_two_members_until_one_is_disconnected() {
    for io in [Io::Uring, Io::Epoll] {
        let hub = builder(io).wireguard_hub(any_port());
        let relay = hub
            .wireguard_peer("home", key_text(&[1; 32]))
            .wireguard_peer("home", key_text(&[2; 32]))
            .start()
            .unwrap();
        let [a, b] = [(); 2].map(|()| connect(relay.addresses().wireguard_hub.unwrap()));
        let pass = |from: &UdpSocket, to: &UdpSocket, datagram: Vec<u8>| {
            from.send(&datagram).unwrap();
            assert_eq!(receive(to), datagram);
        };
        b.send(&Mac1::of(&[1; 32]).imitate(&[1, 5], 148)).unwrap();
        wait_until("the first call", || relay.stats().dropped("wireguard_hub", "member_absent") == 1);
        pass(&a, &b, Mac1::of(&[2; 32]).imitate(&[1, 100], 148));
        pass(&b, &a, Mac1::of(&[1; 32]).imitate(&[2, 200, 100], 92));
        pass(&a, &b, data(200, 0));
        pass(&b, &a, data(100, 0));
        let members: Vec<_> = relay
            .sessions()
            .hub_members
            .iter()
            .map(|member| (member.address, member.received.packets))
            .collect();
        assert_eq!(members, [&a, &b].map(|socket| (socket.local_addr().ok(), 1)));

        assert!(relay.disconnect(NodeKey::from_bytes([2; 32])));
        a.send(&data(200, 1)).unwrap();
        wait_until("the drop", || relay.stats().dropped("wireguard_hub", "unknown_index") == 1);
    }
}

#[test]
fn wrong_settings_are_named_at_start() {
    let (start, taken) = (|| builder(Io::Epoll), SocketAddr::from(([127, 0, 0, 1], 51820)));
    let key = key_text(&[1; 32]);
    for (builder, cause) in [
        (start().wireguard_forward(any_port(), "home.example"), "HOST:PORT"),
        (start().stun(taken).udp_forward(taken, "127.0.0.1:1"), "51820 is used twice"),
        (start().wireguard_hub(any_port()), "wireguard-peer"),
        (start().wireguard_hub(any_port()).wireguard_peer("g", "ab".repeat(32)), "hexadecimal"),
        (start().wireguard_hub(any_port()).wireguard_peer("g", &key).wireguard_peer("h", &key), "two groups"),
    ] {
        let error = builder.start().unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_reload_adds_moves_and_removes_forwards_and_disturbs_no_other() {
    let [home, office] = [(); 2].map(|()| server("127.0.0.1:0"));
    let [first, second] = [1, 2].map(|port| SocketAddr::from(([127, 0, 14, port], 7777)));
    let with = |forwards: &[(SocketAddr, &UdpSocket)]| {
        let add = |builder: Builder, (listen, target): &(SocketAddr, &UdpSocket)| {
            builder.wireguard_forward(*listen, target.local_addr().unwrap().to_string())
        };
        forwards.iter().fold(builder(Io::Epoll).stun(any_port()), add)
    };
    let reach = |client: &UdpSocket, target: &UdpSocket| {
        client.send(&data(1, 1)).unwrap();
        receive_from(target).1
    };
    let relay = with(&[]).start().unwrap();
    assert_eq!(relay.reconfigure(with(&[(first, &home)])).unwrap().changed, ["wireguard_forward"]);
    let steady = connect(first);
    let upstream = reach(&steady, &home);

    let taken = UdpSocket::bind(second).unwrap();
    assert_eq!(relay.reconfigure(with(&[(second, &home)])).unwrap_err().kind(), ErrorKind::Bind);
    drop(taken);
    relay.reconfigure(with(&[(second, &home), (first, &home)])).unwrap();
    reach(&connect(second), &home);
    relay.reconfigure(with(&[(second, &office), (first, &home)])).unwrap();
    wait_until("its session to end", || relay.stats().wireguard_forward_clients == 1);
    reach(&connect(second), &office);
    wait_until("the counts", || relay.stats().wireguard_forwarded.packets == 3);
    relay.reconfigure(with(&[(first, &home)])).unwrap();
    wait_until("the port to close", || UdpSocket::bind(second).is_ok());
    assert_eq!(relay.stats().wireguard_forwarded.packets, 3);
    assert_eq!(reach(&steady, &home), upstream);
}

#[test]
fn every_service_answers_from_the_address_that_was_used_last() {
    let (target, everywhere) = (server("127.0.0.1:0"), SocketAddr::from(([0, 0, 0, 0], 0)));
    let relay = builder(Io::Epoll)
        .shards(1)
        .wireguard_forward(everywhere, target.local_addr().unwrap().to_string())
        .peer_relay(everywhere)
        .advertise("192.0.2.1:7")
        .wireguard_hub(everywhere)
        .wireguard_peer("g", key_text(&[1; 32]))
        .wireguard_peer("g", key_text(&[2; 32]));
    let relay = relay.start().unwrap();
    let at =
        |host: u8, bound: Option<SocketAddr>| SocketAddr::from(([127, 0, 0, host], bound.unwrap().port()));
    // A connected socket hears only the address that it sends to.
    let forward = Some(relay.sessions().forwarded_ports[0].listen);
    let client = connect(at(1, forward));
    for host in [1, 2] {
        client.connect(at(host, forward)).unwrap();
        client.send(&data(1, 1)).unwrap();
        target.send_to(&data(2, 2), receive_from(&target).1).unwrap();
        assert_eq!(receive(&client), data(2, 2));
    }

    let [a, b] = Peer::pair(&relay, [at(1, relay.addresses().peer_relay); 2]);
    a.socket.connect(at(2, relay.addresses().peer_relay)).unwrap();
    a.pass(&b, b"there");
    b.pass(&a, b"and back");

    let [a, b] = shake_hands(&relay, at(1, relay.addresses().wireguard_hub));
    a.connect(at(2, relay.addresses().wireguard_hub)).unwrap();
    pass(&a, &b, data(200, 1));
    pass(&b, &a, data(100, 1));
}
