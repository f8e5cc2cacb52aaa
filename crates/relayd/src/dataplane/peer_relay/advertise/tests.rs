use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use relayd_common::Reason;
use relayd_wire::stun::BindingRequest;

use super::ProbeDrop;
use super::local::{self, Name};
use crate::Relay;
use crate::config::parse_advertised;

impl Name {
    fn parse(entry: &str) -> Result<Self, crate::Error> {
        parse_advertised(entry).map(|entry| Self::new(&entry.host, entry.port))
    }
}

const PATIENCE: Duration = Duration::from_secs(60);

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn wait_until(done: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "waited too long");
        std::thread::sleep(Duration::from_millis(5));
    }
}

struct StunServer(UdpSocket);

impl StunServer {
    fn listed_in(relay: &Relay) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let port = socket.local_addr().unwrap().port();
        relay.services.udp.peer_relay.advertiser.set_stun_servers("test", vec![("127.0.0.1".into(), port)]);
        Self(socket)
    }

    /// Waits for a request. Returns a response that names `seen`, and who asked.
    fn response(&self, seen: SocketAddr) -> (Vec<u8>, SocketAddr) {
        let (mut request, mut response) = ([0; 100], Vec::new());
        let (length, from) = self.0.recv_from(&mut request).unwrap();
        BindingRequest::parse(&request[..length]).unwrap().reply(seen, &mut response);
        (response, from)
    }
}

#[test]
fn advertises_what_stun_sees_from_its_own_port() {
    for bound in ["0.0.0.0:0", "[::]:0"] {
        let relay = Relay::builder().shards(2).peer_relay(address(bound)).start().unwrap();
        let udp = &relay.services.udp.peer_relay.advertiser;
        let advertises = |seen| udp.advertised.read().contains(&seen);
        let strays = || relay.services.udp.peer_relay.probe_drops.get(ProbeDrop::Stray);
        let [first, second, useless] = ["203.0.113.7:4000", "203.0.113.8:4001", "127.0.0.1:9"].map(address);

        let server = StunServer::listed_in(&relay);
        let (response, from) = server.response(first);
        assert_eq!(from.port(), relay.addresses().peer_relay.unwrap().port());
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&response, from).unwrap();
        let mut other_id = response.clone();
        other_id[8] ^= 1;
        server.0.send_to(&other_id, from).unwrap();
        wait_until(|| strays() == 2);
        assert!(!advertises(first));
        assert!(format!("{:?}", relay.stats()).contains(ProbeDrop::Stray.label()));

        let answer = |seen| {
            let server = StunServer::listed_in(&relay);
            let (response, from) = server.response(seen);
            server.0.send_to(&response, from).unwrap();
        };
        answer(first);
        wait_until(|| advertises(first));
        answer(useless);
        // The next round's request shows that the last round is over.
        let server = StunServer::listed_in(&relay);
        let (response, from) = server.response(second);
        assert!(advertises(first) && !advertises(useless));
        server.0.send_to(&response, from).unwrap();
        wait_until(|| advertises(second) && !advertises(first));
        udp.set_stun_servers("test", Vec::new());
        wait_until(|| !advertises(second));
    }
}

#[test]
fn a_name_keeps_its_last_good_answer() {
    let mut name = Name::parse(" relay.example:7 ").unwrap();
    let [first, second] = ["192.0.2.1:7", "192.0.2.2:7"].map(address);
    for (answer, kept) in [
        (Err(io::Error::other("no such name")), vec![]),
        (Ok(vec![second, first]), vec![first, second]),
        (Err(io::Error::other("timed out")), vec![first, second]),
        (Ok(vec![address("127.0.1.1:7")]), vec![first, second]),
        (Ok(vec![second]), vec![second]),
    ] {
        name.learn(answer);
        assert_eq!(name.addresses(), kept);
    }
}

#[test]
fn a_malformed_entry_is_refused() {
    for entry in
        ["", "a.test", "a.test:0", ":7", "::1:7", "[::]:7", "udp://a.test:7", "a b:7", "10.0.0.256:7"]
    {
        assert!(Name::parse(entry).is_err(), "{entry}");
    }
}

#[test]
fn chooses_interface_addresses_that_others_can_reach() {
    let ips = |list: &str| list.split(' ').map(|ip| ip.parse().unwrap()).collect::<Vec<IpAddr>>();
    let useless = "127.0.0.1 ::1 169.254.1.1 fe80::1 100.64.0.1 fd7a:115c:a1e0::1 fd00::1";
    assert_eq!(local::choose(ips(useless)), ips("fd00::1"));
    assert_eq!(
        local::choose(ips(&format!("{useless} 2001:db8::3 2001:db8::2 2001:db8::1 2001:db8:1::1 10.0.0.1"))),
        ips("10.0.0.1 2001:db8::1 2001:db8::2 2001:db8:1::1")
    );
}
