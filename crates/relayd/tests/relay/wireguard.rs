//! Forwarded ports and the hub over real sockets, on both drivers with two shards.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use relayd::{Builder, ErrorKind, Io, NodeKey, Relay};
use relayd_wire::wireguard::key_text;
use relayd_wireguard::Mac1;

use crate::support::udp::{connect, receive, wait_until};

fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn builder(io: Io) -> Builder {
    Relay::builder().shards(2).io(io)
}

fn data(index: u32, number: u32) -> Vec<u8> {
    Mac1::of(&[0; 32]).imitate(&[4, index, number], 200)
}

fn server(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket
}

fn receive_from(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = [0; 2048];
    let (length, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..length].to_vec(), from)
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
