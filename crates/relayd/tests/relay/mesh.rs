//! Regions of several relays.

use relayd::{Builder, Io, Relay, Tls, Verdict};
use relayd_wire::derp::{MAX_PACKET_LEN, kind};
use relayd_wire::key::SecretKey;

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

pub fn member(key_digit: &str) -> Builder {
    builder().mesh_key(key_digit.repeat(64))
}

pub fn entry(relay: &Relay) -> String {
    let address = relay.addresses().derp.unwrap();
    match relay.derp_map().unwrap().pin() {
        Some(pin) => format!("{address}#{pin}"),
        None => format!("http://{address}"),
    }
}

fn await_states(relay: &Relay, expected: &[&str]) {
    wait_until(&format!("links that are {expected:?}"), || {
        let mut states: Vec<_> = relay.sessions().mesh.iter().map(|link| link.state).collect();
        states.sort();
        states == expected
    });
}

/// Sends until the relay knows the way, and leaves no packet behind.
pub fn await_route(relay: &Relay, from: &mut Client, to: &mut Client) {
    let before = relay.stats().mesh_packets_sent;
    wait_until("the route", || {
        from.send(to.key, b"there?");
        from.ping();
        relay.stats().mesh_packets_sent > before
    });
    assert_eq!(to.receive(), (from.key, b"there?".to_vec()));
}

#[test]
fn packets_cross_in_order_to_clients_that_came_before_and_after_the_link() {
    for (io, tls) in [(Io::Uring, Tls::SelfSigned), (Io::Epoll, Tls::SelfSigned), (Io::Uring, Tls::Off)] {
        let far = member("a").io(io).tls(tls).start().unwrap();
        let mut early = Client::log_in(&far);
        let near = member("a").io(io).mesh_with(entry(&far)).start().unwrap();
        await_states(&near, &["up"]);
        let (mut sender, mut late) = (Client::log_in(&near), Client::log_in(&far));
        for receiver in [&mut early, &mut late] {
            await_route(&near, &mut sender, receiver);
            let packets = [0, 1400, MAX_PACKET_LEN, 7].map(|length| vec![length as u8; length]);
            packets.iter().for_each(|packet| sender.send(receiver.key, packet));
            assert!(packets.into_iter().all(|packet| receiver.receive() == (sender.key, packet)));
        }
        assert_eq!(far.stats().mesh_packets_received, 10);
    }
}

#[test]
fn a_region_finds_itself_reports_leavers_and_recovers_from_a_lost_node() {
    let far = member("a").tls(Tls::Off).start().unwrap();
    let (far_address, far_entry) = (far.addresses().derp.unwrap(), entry(&far));
    let near = member("a").tls(Tls::Off).mesh_with(&far_entry).start().unwrap();
    let (mut here, secret) = (Client::log_in(&near), SecretKey::generate());
    await_route(&near, &mut here, &mut Client::log_in_as(&far, &secret));
    far.shutdown();
    await_states(&near, &["down"]);

    let far = member("a")
        .tls(Tls::Off)
        .derp(far_address)
        .mesh_with(far_entry)
        .mesh_with(entry(&near))
        .start()
        .unwrap();
    await_states(&far, &["self", "up"]);
    let mut there = Client::log_in_as(&far, &secret);
    await_route(&near, &mut here, &mut there);
    await_route(&far, &mut there, &mut here);
    drop(there);
    assert_eq!(here.next().unwrap(), (kind::PEER_GONE, [secret.node_key().as_bytes(), &[0][..]].concat()));
}

#[test]
fn the_mesh_key_passes_admission_and_a_wrong_one_is_named() {
    let private = member("a").admission(|_| async { Verdict::refuse("members only") }).start().unwrap();
    await_states(&member("a").mesh_with(entry(&private)).start().unwrap(), &["up"]);

    let open = member("a").start().unwrap();
    let stranger = member("b").mesh_with(entry(&open)).start().unwrap();
    let problem = || stranger.sessions().mesh.pop().and_then(|link| link.problem);
    wait_until("the problem", || problem().is_some_and(|problem| problem.contains("same mesh key")));
    assert!(open.stats().closed("not_mesh_peer") > 0);
}
