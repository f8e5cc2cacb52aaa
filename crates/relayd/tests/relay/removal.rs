//! Whoever is removed stays out.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};

use relayd::{Builder, Limits, Relay, TenantLimits, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;
use socket2::{Domain, Socket, Type};
use tokio::sync::Semaphore;

use crate::support::derp::{Client, FAST_START, builder, client_info};
use crate::support::udp::wait_until;

/// Sends a login from 127.0.0.`host`, and does not wait for the answer.
fn knock(relay: &Relay, secret: &SecretKey, host: u8) -> Client {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, host], 0)).into()).unwrap();
    socket.connect(&relay.addresses().derp.unwrap().into()).unwrap();
    let mut client = Client::over(socket.into(), relay, secret.node_key());
    client.write_all(&[FAST_START, &client_info(secret, relay.key())].concat()).unwrap();
    assert_eq!(client.next().unwrap().0, kind::SERVER_KEY);
    client
}

/// A login whose hook has been asked, and says yes once the semaphore is closed.
fn login_under_way() -> (Relay, Client, Arc<Semaphore>) {
    let (asked, was_asked) = mpsc::channel();
    let gate = Arc::new(Semaphore::new(0));
    let waiting = gate.clone();
    let hook = move |_| {
        let _ = asked.send(());
        let gate = waiting.clone();
        async move {
            let _ = gate.acquire().await;
            Verdict::admit()
        }
    };
    let relay = builder().admission(hook).start().unwrap();
    let client = knock(&relay, &SecretKey::generate(), 1);
    was_asked.recv().unwrap();
    (relay, client, gate)
}

#[test]
fn a_login_that_a_reload_overtakes_is_decided_by_the_new_sources() {
    for (verdict, answer) in [(Verdict::refuse("no"), kind::HEALTH), (Verdict::admit(), kind::SERVER_INFO)] {
        let (relay, mut client, gate) = login_under_way();
        relay.reconfigure(builder().admission(move |_| std::future::ready(verdict.clone()))).unwrap();
        gate.close();
        assert_eq!(client.next().unwrap().0, answer);
    }
}

#[test]
fn disconnect_ends_a_login_that_is_under_way() {
    let (relay, mut client, gate) = login_under_way();
    relay.disconnect(client.key);
    gate.close();
    client.assert_closed();
    wait_until("the count", || relay.stats().closed("disconnected") == 1);
    assert_eq!(relay.stats().derp_logins, 0);
}

#[test]
fn only_the_connections_from_a_refused_address_are_closed() {
    let barring = |host: u8| {
        builder().admission(move |applicant| async move {
            let is_barred = applicant.address.ip() == IpAddr::from([127, 0, 0, host]);
            if is_barred { Verdict::refuse("not from there") } else { Verdict::admit() }
        })
    };
    for barred in [1, 2] {
        let (relay, secret) = (barring(9).start().unwrap(), SecretKey::generate());
        let mut clients = [1, 1, 2, 2].map(|host| {
            let mut client = knock(&relay, &secret, host);
            assert_eq!(client.next().unwrap().0, kind::SERVER_INFO);
            (host, client)
        });
        relay.reconfigure(barring(barred)).unwrap();
        wait_until("the revocations", || relay.stats().closed("revoked") == 2);
        for (_, client) in clients.iter_mut().filter(|(host, _)| *host == barred) {
            client.assert_closed();
        }
        let left: Vec<_> = relay.sessions().clients.iter().map(|client| client.address.ip()).collect();
        assert_eq!(left, [IpAddr::from([127, 0, 0, 3 - barred]); 2]);
    }
}

#[test]
fn a_key_that_loses_its_tenant_leaves_that_tenants_quota_and_is_told() {
    let giving = |verdict: Verdict| -> Builder {
        let limits = Limits::new().tenant("guests", TenantLimits::new().monthly_quota(1000));
        builder().limits(limits).admission(move |_| std::future::ready(verdict.clone()))
    };
    let relay = giving(Verdict::admit_as("guests")).start().unwrap();
    let mut client = Client::log_in(&relay);
    client.send(client.key, &[1; 1000]);
    while client.next().unwrap().0 != kind::HEALTH {}

    relay.reconfigure(giving(Verdict::admit())).unwrap();
    while client.next().unwrap() != (kind::HEALTH, Vec::new()) {}
    assert_eq!(relay.sessions().clients[0].tenant, None);
    let mut other = Client::log_in(&relay);
    wait_until("the next tick", || {
        let dropped = relay.stats().dropped("derp", "over_quota");
        client.send(other.key, b"data");
        client.ping();
        relay.stats().dropped("derp", "over_quota") == dropped
    });
    assert_eq!(other.receive(), (client.key, b"data".to_vec()));
}
