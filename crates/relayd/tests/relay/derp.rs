//! Packets through DERP, on both drivers, with and without TLS, across two shards.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use relayd::{Io, Relay, Stats};
use relayd_runtime::RING_WRITERS;
use relayd_wire::derp::{MAX_PACKET_LEN, kind};
use relayd_wire::key::SecretKey;

use crate::support::derp::{Client, builder, every_kind_of_relay, frame};
use crate::support::udp::{Peer, wait_until};

fn numbered(number: u32, length: usize) -> Vec<u8> {
    number.to_be_bytes().into_iter().cycle().take(length).collect()
}

fn all_accounted_for(stats: &Stats) -> bool {
    let dropped: u64 = stats.drops.iter().filter(|row| row.service == "derp").map(|row| row.packets).sum();
    stats.derp_received.packets == stats.derp_sent.packets + dropped
}

#[test]
fn every_client_reaches_every_other_in_order() {
    for relay in every_kind_of_relay() {
        let mut clients: Vec<_> = (0..4).map(|_| Client::log_in(&relay)).collect();
        assert_eq!(relay.sessions().clients.iter().filter(|client| client.shard == 1).count(), 2);
        let keys: Vec<_> = clients.iter().map(|client| client.key).collect();
        let sizes = [0, 1, 1400, 1400, 16_347, 16_348, 3, MAX_PACKET_LEN, 1400];
        for sender in 0..4 {
            let packets = sizes.iter().zip(0..).map(|(&size, number)| numbered(number, size));
            let to_all = |payload: Vec<u8>| {
                keys.iter().flat_map(move |to| frame(kind::SEND_PACKET, [to.as_bytes(), &payload]))
            };
            clients[sender].write_all(&packets.clone().flat_map(to_all).collect::<Vec<_>>()).unwrap();
            for receiver in &mut clients {
                assert!(packets.clone().all(|payload| receiver.receive() == (keys[sender], payload)));
            }
        }
        wait_until("the counts", || relay.stats().derp_sent.packets == 16 * sizes.len() as u64);
        assert_eq!(relay.stats().derp_received.bytes, 16 * sizes.iter().sum::<usize>() as u64);
    }
}

#[test]
fn small_writes_to_many_at_once_keep_their_order() {
    for relay in every_kind_of_relay() {
        let mut sender = Client::log_in(&relay);
        // Enough on each of the two shards for the ring to take the writes.
        let mut receivers: Vec<_> = (0..3 * RING_WRITERS).map(|_| Client::log_in(&relay)).collect();
        for number in 0..10 {
            let payload = numbered(number, 40);
            let frames =
                receivers.iter().flat_map(|to| frame(kind::SEND_PACKET, [to.key.as_bytes(), &payload]));
            sender.write_all(&frames.collect::<Vec<_>>()).unwrap();
            assert_eq!(receivers[0].receive(), (sender.key, payload));
        }
        for receiver in &mut receivers[1..] {
            (0..10).for_each(|number| assert_eq!(receiver.receive(), (sender.key, numbered(number, 40))));
        }
    }
}

#[test]
fn packets_sent_with_the_login_arrive() {
    for relay in every_kind_of_relay() {
        let (mut receiver, secret) = (Client::log_in(&relay), SecretKey::generate());
        let packet = frame(kind::SEND_PACKET, [receiver.key.as_bytes(), &numbered(7, 9000)]);
        let (mut sender, _) = Client::apply(&relay, &secret, &[&packet, &packet[..100]].concat());
        sender.write_all(&packet[100..]).unwrap();
        for _ in 0..2 {
            assert_eq!(receiver.receive(), (sender.key, numbered(7, 9000)));
        }
    }
}

#[test]
fn tls_records_cut_anywhere_and_key_updates_leave_the_stream_whole() {
    for io in [Io::Uring, Io::Epoll] {
        let relay = builder().io(io).start().unwrap();
        let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
        for cut in 1..80 {
            let (tls, mut records) = (a.tls.as_mut().unwrap(), Vec::new());
            tls.refresh_traffic_keys().unwrap();
            tls.writer().write_all(&frame(kind::SEND_PACKET, [b.key.as_bytes(), b"cut"])).unwrap();
            while tls.write_tls(&mut records).unwrap() > 0 {}
            a.socket.write_all(&records[..cut]).unwrap();
            b.pass(&mut a, b"written while a record is cut");
            a.socket.write_all(&records[cut..]).unwrap();
            assert_eq!(b.receive(), (a.key, b"cut".to_vec()));
            b.pass(&mut a, b"under the new keys");
        }
    }
}

#[test]
fn a_stalled_receiver_loses_only_its_own_packets_and_its_stream_stays_whole() {
    for relay in every_kind_of_relay() {
        let [mut sender, mut stalled, mut healthy] = [(); 3].map(|()| Client::log_in(&relay));
        let mut number = 0;
        while relay.stats().dropped("derp", "queue_full") + relay.stats().dropped("derp", "stale") == 0 {
            for _ in 0..16 {
                number += 1;
                sender.send(stalled.key, &numbered(number, 15_001));
            }
            sender.pass(&mut healthy, &numbered(number, 1400));
        }
        thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let mut last = 0;
                while let (_, payload) = stalled.receive()
                    && let Some(&first) = payload.first_chunk()
                {
                    let number = u32::from_be_bytes(first);
                    assert!(number > last && payload == numbered(number, 15_001));
                    last = number;
                }
                last
            });
            wait_until("the queue to drain", || all_accounted_for(&relay.stats()));
            let key = relay.sessions().clients.iter().max_by_key(|client| client.sent.bytes).unwrap().key;
            sender.send(key, b"");
            assert!(reader.join().unwrap() > 0);
        });
    }
}

#[test]
fn a_bad_frame_closes_that_connection_alone() {
    for relay in every_kind_of_relay() {
        let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
        for (bad, reason) in [
            (vec![kind::SEND_PACKET, 0, 1, 0, 33], "oversized_frame"),
            (frame(kind::SEND_PACKET, [b"short"]), "malformed_frame"),
            (frame(kind::WATCH_CONNS, []), "not_mesh_peer"),
        ] {
            let mut culprit = Client::log_in(&relay);
            culprit.write_all(&bad).unwrap();
            culprit.assert_closed();
            wait_until(reason, || relay.stats().closed(reason) == 1);
            a.write_all(&frame(0x7f, [&[0; 70_000]])).unwrap();
            a.pass(&mut b, b"after a frame of an unknown kind");
        }
    }
}

#[test]
fn of_duplicates_the_newest_and_then_the_last_to_speak_receives() {
    for relay in every_kind_of_relay() {
        let (secret, mut peer) = (SecretKey::generate(), Client::log_in(&relay));
        let [mut old, mut new] = [(); 2].map(|()| Client::log_in_as(&relay, &secret));
        peer.pass(&mut new, b"newest");
        old.pass(&mut peer, b"speaks");
        for client in [&mut old, &mut new] {
            let (kind, text) = client.next().unwrap();
            assert!(kind == kind::HEALTH && text.starts_with(b"another client is using this node key"));
        }
        peer.pass(&mut old, b"last to speak");
        drop(old);
        wait_until("the close", || relay.stats().derp_clients == 2);
        assert_eq!(new.next().unwrap(), (kind::HEALTH, Vec::new()));
        peer.pass(&mut new, b"remaining");
        peer.ping();
        drop(new);
        assert_eq!(
            peer.next().unwrap(),
            (kind::PEER_GONE, [secret.node_key().as_bytes(), &[0][..]].concat())
        );
    }
}

#[test]
fn an_unfinished_login_is_timed_out() {
    let relay = builder().start().unwrap();
    let key = SecretKey::generate().node_key();
    let (silent, mut slow) = (Client::dial(&relay, key), Client::dial(&relay, key));
    slow.write_all(crate::support::derp::FAST_START).unwrap();
    assert_eq!(slow.next().unwrap().0, kind::SERVER_KEY);
    slow.assert_closed();
    wait_until("both timeouts", || relay.stats().closed("login_timeout") == 2);
    drop(silent);
}

/// Runs `check` while two threads call `flood` as fast as they can.
fn beside_a_flood<F: FnMut() + Send>(floods: [F; 2], check: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(stopped);
        for mut flood in floods {
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    flood();
                }
            });
        }
        check();
    });
}

fn one_shard_with_both(io: Io) -> (Relay, [std::net::SocketAddr; 2]) {
    let relay = builder().shards(1).io(io).peer_relay(([127, 0, 0, 1], 0).into()).start().unwrap();
    let through = [relay.addresses().peer_relay.unwrap(); 2];
    (relay, through)
}

#[test]
fn derp_flows_while_udp_saturates_its_shard() {
    for io in [Io::Uring, Io::Epoll] {
        let (relay, through) = one_shard_with_both(io);
        let floods = [(); 2].map(|()| {
            let peers = Peer::pair(&relay, through);
            let datagram = peers[0].data_datagram(&[0; 1200]);
            move || drop(peers[0].socket.send(&datagram))
        });
        beside_a_flood(floods, || {
            wait_until("the flood", || relay.stats().peer_relay_forwarded.packets > 5000);
            let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
            (0..100).for_each(|number| a.pass(&mut b, &numbered(number, 1400)));
        });
    }
}

#[test]
fn udp_flows_while_derp_saturates_its_shard() {
    for io in [Io::Uring, Io::Epoll] {
        let (relay, through) = one_shard_with_both(io);
        let floods = [(); 2].map(|()| {
            let mut client = Client::log_in(&relay);
            let frames = frame(kind::SEND_PACKET, [client.key.as_bytes(), &[0; 8]]).repeat(1000);
            move || client.write_all(&frames).unwrap()
        });
        beside_a_flood(floods, || {
            wait_until("the flood", || relay.stats().derp_received.packets > 20_000);
            let [a, b] = Peer::pair(&relay, through);
            (0..100).for_each(|number| a.pass(&b, &numbered(number, 1200)));
        });
    }
}
