//! Moving between DERP and the peer relay.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use relayd::{Relay, Tls};
use relayd_client::{Path, SecretKey};
use tokio::net::UdpSocket;
use tokio_util::task::AbortOnDropHandle;

use crate::rig::{User, any_port, builder, converse_by, derp_only, wait_until, with_udp};

/// A NAT in front of the peer relay, which the relay advertises in place of its own address.
struct Nat {
    front: Arc<UdpSocket>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// None blocks everything.
    relay: Option<SocketAddr>,
    mappings: HashMap<SocketAddr, (Arc<std::net::UdpSocket>, AbortOnDropHandle<()>)>,
}

impl Nat {
    async fn start() -> Arc<Self> {
        let front = Arc::new(UdpSocket::bind(any_port()).await.unwrap());
        let nat = Arc::new(Self { front, state: Mutex::default() });
        tokio::spawn(nat.clone().carry_out());
        nat
    }

    fn start_relay(&self, builder: relayd::Builder) -> Relay {
        let relay = builder.advertise(self.front.local_addr().unwrap().to_string()).start().unwrap();
        self.state.lock().relay = relay.addresses().peer_relay;
        relay
    }

    async fn carry_out(self: Arc<Self>) {
        let mut buffer = [0; 2048];
        loop {
            let (length, client) = self.front.recv_from(&mut buffer).await.unwrap();
            let mut state = self.state.lock();
            let Some(relay) = state.relay else { continue };
            let (outside, _) = state.mappings.entry(client).or_insert_with(|| {
                let outside = std::net::UdpSocket::bind(any_port()).unwrap();
                outside.set_nonblocking(true).unwrap();
                let back = UdpSocket::from_std(outside.try_clone().unwrap()).unwrap();
                (
                    Arc::new(outside),
                    AbortOnDropHandle::new(tokio::spawn(self.clone().carry_back(back, client))),
                )
            });
            outside.send_to(&buffer[..length], relay).unwrap();
        }
    }

    async fn carry_back(self: Arc<Self>, outside: UdpSocket, client: SocketAddr) {
        let mut buffer = [0; 2048];
        while let Ok(length) = outside.recv(&mut buffer).await {
            self.front.send_to(&buffer[..length], client).await.unwrap();
        }
    }
}

async fn pair_on_udp(first: &Relay, second: &Relay) -> (User, User) {
    let (a, b) = (User::of(first).await, User::of(second).await);
    converse_by(Path::Udp, &a, &b).await;
    (a, b)
}

#[tokio::test]
async fn traffic_leaves_udp_when_it_is_blocked_and_returns() {
    let nat = Nat::start().await;
    let relay = nat.start_relay(with_udp());
    let (a, b) = pair_on_udp(&relay, &relay).await;
    let open = nat.state.lock().relay.take();
    converse_by(Path::Derp, &a, &b).await;
    nat.state.lock().relay = open;
    converse_by(Path::Udp, &a, &b).await;
}

#[tokio::test]
async fn a_new_nat_mapping_is_bound() {
    let nat = Nat::start().await;
    let relay = nat.start_relay(with_udp());
    let (a, b) = pair_on_udp(&relay, &relay).await;
    // Their ports stay taken, so that the new ones differ.
    let old: Vec<_> = nat.state.lock().mappings.drain().map(|(_, (socket, _))| socket).collect();
    converse_by(Path::Udp, &a, &b).await;
    let bound = relay.sessions().endpoints[0].sides.clone().map(|side| side.address);
    assert!(old.iter().all(|socket| !bound.contains(&socket.local_addr().ok())));
}

#[tokio::test]
async fn udp_returns_after_the_relay_restarts() {
    let nat = Nat::start().await;
    let relay = nat.start_relay(with_udp().tls(Tls::Off));
    let ((a, b), address) = (pair_on_udp(&relay, &relay).await, relay.addresses().derp.unwrap());
    relay.shutdown_async().await;
    let relay = nat.start_relay(with_udp().tls(Tls::Off).derp(address));
    converse_by(Path::Udp, &a, &b).await;
    assert_eq!(relay.stats().peer_relay_endpoints, 1);
}

#[tokio::test]
async fn a_payload_takes_udp_if_it_fits() {
    let relay = with_udp().start().unwrap();
    let (a, b) = pair_on_udp(&relay, &relay).await;
    for (size, by_derp) in [(0, false), (1452, false), (9000, true)] {
        wait_until(&format!("{size} bytes"), async || {
            let before = relay.stats().derp_received;
            a.reaches(&b, &vec![7; size]).await && (relay.stats().derp_received != before) == by_derp
        })
        .await;
    }
}

#[tokio::test]
async fn clients_of_different_servers_meet_at_the_one_that_has_a_peer_relay() {
    let member = |builder: relayd::Builder| builder.tls(Tls::Off).mesh_key("a".repeat(64));
    let (near, far) = (member(with_udp()).start().unwrap(), member(derp_only()).start().unwrap());
    for (relay, settings) in [(&near, with_udp()), (&far, derp_only())] {
        let entries = [&near, &far].map(|peer| format!("http://{}", peer.addresses().derp.unwrap()));
        relay.reconfigure(entries.into_iter().fold(member(settings), relayd::Builder::mesh_with)).unwrap();
    }
    let (a, _b) = pair_on_udp(&near, &far).await;
    assert_eq!(near.sessions().endpoints[0].requester, Some(a.key));
}

#[tokio::test]
async fn listed_keys_get_udp_and_revoking_either_side_ends_it() {
    let (home, secrets) = (tempfile::tempdir().unwrap(), [(); 2].map(|()| SecretKey::generate()));
    let (file, keys) = (home.path().join("keys"), secrets.each_ref().map(SecretKey::public_key));
    std::fs::write(&file, format!("{}\n{}\n", keys[0], keys[1])).unwrap();
    let private = || derp_only().peer_relay(any_port()).allow_keys_file(&file);
    let relay = private().start().unwrap();
    let [a, b] =
        secrets.map(|key| User { key: key.public_key(), client: builder(&relay, key).start().unwrap() });
    converse_by(Path::Udp, &a, &b).await;

    let (owner, other) = if relay.sessions().endpoints[0].requester == Some(a.key) { (a, b) } else { (b, a) };
    std::fs::write(&file, owner.key.to_string()).unwrap();
    relay.reconfigure(private()).unwrap();
    wait_until("the end of UDP", async || other.client.path(owner.key) == Path::Disconnected).await;
    wait_until("the next request", async || relay.stats().dropped("allocator", "peer_not_connected") > 0)
        .await;
    assert_eq!(relay.stats().peer_relay_endpoints, 0);
}

#[tokio::test]
async fn a_client_that_may_not_allocate_stays_on_derp() {
    let relay = derp_only().peer_relay(any_port()).start().unwrap();
    let (a, b) = (User::of(&relay).await, User::of(&relay).await);
    converse_by(Path::Derp, &a, &b).await;
    wait_until("the denial", async || relay.stats().dropped("allocator", "not_vouched") > 0).await;
    converse_by(Path::Derp, &a, &b).await;
}
