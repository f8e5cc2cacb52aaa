//! Requests for endpoints at the server's own key.

use std::net::TcpListener;

use relayd::{Builder, DiscoKey, NodeKey, Relay, Verdict};
use relayd_wire::allocation::{Request, Response, UNASKED};
use relayd_wire::derp::{ServerInfo, open_info};
use relayd_wire::disco;
use relayd_wire::key::{SecretKey, SharedKey};

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

fn with_peer_relay() -> Builder {
    builder().peer_relay(([127, 0, 0, 1], 0).into())
}

pub fn vouching() -> Builder {
    with_peer_relay().admission(|_| async { Verdict::admit_as("lab") })
}

fn log_in(relay: &Relay, secret: &SecretKey) -> (Client, Option<DiscoKey>) {
    let (client, (_, info)) = Client::apply(relay, secret, &[]);
    let info: ServerInfo = open_info(&secret.shared_with(relay.key().as_bytes()), &info).unwrap();
    (client, info.allocator)
}

pub struct Asker {
    pub client: Client,
    server: NodeKey,
    pub node: SecretKey,
    pub secret: SecretKey,
    pub disco: DiscoKey,
    shared: SharedKey,
}

impl Asker {
    /// Returns once the allocator is listening.
    pub fn new(relay: &Relay) -> Self {
        let (node, secret) = (SecretKey::generate(), SecretKey::generate());
        let (mut client, allocator) = log_in(relay, &node);
        let before = relay.stats().dropped("allocator", "not_a_request");
        wait_until("the allocator", || {
            client.send(relay.key(), b"junk");
            relay.stats().dropped("allocator", "not_a_request") > before
        });
        let shared = secret.shared_with(allocator.unwrap().as_bytes());
        Self { client, server: relay.key(), disco: secret.disco_key(), node, secret, shared }
    }

    fn packet(&self, message: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        disco::seal(&self.disco, &self.shared, message, &mut packet);
        packet
    }

    pub fn ask(&mut self, clients: [DiscoKey; 2], peer: NodeKey) {
        let packet = self.packet(&Request { clients, generation: 7 }.to_bytes_naming(&peer));
        self.client.send(self.server, &packet);
    }

    pub fn response(&mut self) -> Response {
        let (from, packet) = self.client.receive();
        assert_eq!(from, self.server);
        Response::parse(&self.shared.open(disco::split(&packet).unwrap().1).unwrap()).unwrap()
    }
}

fn assert_denied(relay: &Relay, reason: &str) {
    let (mut asker, peer) = (Asker::new(relay), Asker::new(relay));
    asker.ask([asker.disco, peer.disco], peer.client.key);
    let newest = || relay.sessions().endpoint_history.first().map(|record| (record.requester, record.reason));
    wait_until("the denial", || newest() == Some((Some(asker.client.key), reason)));
    assert_eq!((relay.stats().dropped("allocator", reason), relay.stats().peer_relay_endpoints), (1, 0));
}

#[test]
fn it_is_announced_only_with_a_peer_relay_and_is_no_client() {
    assert_eq!(log_in(&builder().start().unwrap(), &SecretKey::generate()).1, None);
    let relay = with_peer_relay().start().unwrap();
    let asker = Asker::new(&relay);
    assert!(!relay.disconnect(relay.key()));
    let clients: Vec<_> = relay.sessions().clients.iter().map(|client| (client.key, client.shard)).collect();
    assert_eq!(clients, [(asker.client.key, 0)]);
    assert_eq!((relay.stats().derp_clients, relay.stats().derp_logins), (1, 1));

    let mut events = relay.events();
    relay.shutdown();
    assert_eq!(std::iter::from_fn(|| events.blocking_recv()).count(), 1);
}

#[test]
fn both_sides_hear_of_the_endpoint_and_disconnecting_either_ends_it() {
    let relay = vouching().start().unwrap();
    for loser in 0..2 {
        let (mut asker, mut peer) = (Asker::new(&relay), Asker::new(&relay));
        asker.ask([asker.disco, peer.disco], peer.client.key);
        let response = asker.response();
        assert_eq!(
            (response.generation, &response.addresses[..]),
            (7, relay.addresses().peer_relay.as_slice())
        );
        assert_eq!(peer.response(), Response { generation: UNASKED, ..response });
        let endpoint = relay.sessions().endpoints.remove(0);
        assert_eq!((endpoint.requester, endpoint.tenant.as_deref()), (Some(asker.client.key), Some("lab")));
        relay.disconnect([asker.client.key, peer.client.key][loser]);
        assert_eq!(relay.stats().peer_relay_endpoints, 0);
    }
}

#[test]
fn an_endpoint_follows_its_owner_out_of_a_tenant_and_ends_with_it_even_after_it_has_left() {
    let relay = vouching().start().unwrap();
    let (mut asker, peer) = (Asker::new(&relay), Asker::new(&relay));
    asker.ask([asker.disco, peer.disco], peer.client.key);
    asker.response();
    drop((asker, peer));
    wait_until("both to leave", || relay.stats().derp_clients == 0);
    relay.reconfigure(with_peer_relay().admission(|_| async { Verdict::admit() })).unwrap();
    wait_until("the tenant to go", || relay.sessions().endpoints[0].tenant.is_none());
    relay.reconfigure(with_peer_relay().admission(|_| async { Verdict::refuse("no") })).unwrap();
    wait_until("the endpoint to end", || relay.stats().peer_relay_endpoints == 0);
    assert_ne!(relay.sessions().endpoint_history[0].reason, "never_bound");
}

#[test]
fn an_open_relay_allocates_only_when_its_operator_says_so() {
    let relay = with_peer_relay().start().unwrap();
    assert_denied(&relay, "not_vouched");
    assert!(relay.reconfigure(with_peer_relay().allocate_for_anyone(true)).unwrap().needs_restart.is_empty());
    let mut asker = Asker::new(&relay);
    // As a stock client words it, with no peer named.
    let request = Request { clients: [asker.disco, SecretKey::generate().disco_key()], generation: 3 };
    let packet = asker.packet(&request.to_bytes());
    asker.client.send(relay.key(), &packet);
    assert_eq!(asker.response().generation, 3);
}

#[test]
fn fail_open_never_suffices() {
    let verifier = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/verify", verifier.local_addr().unwrap());
    std::thread::spawn(move || verifier.incoming().for_each(drop));
    let relay = with_peer_relay().verify_url(url).fail_open(true).allocate_for_anyone(true).start().unwrap();
    assert_denied(&relay, "fail_open");
}

#[test]
fn wrong_requests_and_floods_are_counted() {
    let relay = vouching().start().unwrap();
    let (mut asker, stranger) = (Asker::new(&relay), SecretKey::generate());
    asker.ask([stranger.disco_key(), SecretKey::generate().disco_key()], asker.client.key);
    asker.ask([asker.disco, stranger.disco_key()], stranger.node_key());
    asker.ask([asker.disco; 2], asker.client.key);
    for reason in ["not_in_pair", "peer_not_connected", "no_endpoint_available"] {
        wait_until(reason, || relay.stats().dropped("allocator", reason) == 1);
    }
    wait_until("the rate limit", || {
        (0..500).for_each(|_| asker.client.send(relay.key(), b"junk"));
        relay.stats().dropped("allocator", "rate_limited") > 0
    });
    assert_eq!(relay.stats().peer_relay_endpoints, 0);
}

#[test]
fn an_endpoint_comes_back_only_while_its_keys_are_admitted() {
    let state = tempfile::tempdir().unwrap();
    let refused = std::sync::Arc::new(parking_lot::Mutex::new(None));
    let settings = || {
        let refused = refused.clone();
        builder().state_dir(state.path()).peer_relay(([127, 0, 13, 20], 7777).into()).admission(
            move |applicant| {
                let is_refused = *refused.lock() == Some(applicant.key);
                async move { if is_refused { Verdict::refuse("gone") } else { Verdict::admit_as("lab") } }
            },
        )
    };
    let relay = settings().start().unwrap();
    let pairs = [(); 3].map(|()| {
        let (mut asker, peer) = (Asker::new(&relay), Asker::new(&relay));
        asker.ask([asker.disco, peer.disco], peer.client.key);
        asker.response();
        [asker.client.key, peer.client.key]
    });
    relay.shutdown();

    *refused.lock() = Some(pairs[0][1]);
    let relay = settings().start().unwrap();
    let owners = || {
        relay.sessions().endpoints.into_iter().map(|endpoint| endpoint.requester.unwrap()).collect::<Vec<_>>()
    };
    wait_until("two of three", || owners() == [pairs[1][0], pairs[2][0]]);
    assert_eq!(relay.sessions().endpoints[0].tenant.as_deref(), Some("lab"));
    // Neither of its keys has logged in to this process.
    *refused.lock() = Some(pairs[1][1]);
    relay.reconfigure(settings()).unwrap();
    wait_until("the revocation", || owners() == [pairs[2][0]]);
}
