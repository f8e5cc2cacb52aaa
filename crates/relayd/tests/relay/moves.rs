//! Connections that move between shards.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use relayd::{NodeKey, Relay};

use crate::support::derp::{Client, builder, every_kind_of_relay};
use crate::support::udp::wait_until;

fn shard_of(relay: &Relay, key: NodeKey) -> usize {
    relay.sessions().clients.iter().find(|client| client.key == key).unwrap().shard
}

fn packet(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(1 + number as usize % 700)
}

/// Each sends numbered packets to the next while it reads those of the one before, until `stop` is set.
fn circulate(ring: &mut [Client], stop: &AtomicBool) {
    const AHEAD: u32 = 20;
    let mut number = 0;
    let keys: Vec<_> = ring.iter().map(|client| client.key).collect();
    while !stop.load(Relaxed) {
        for (client, next) in ring.iter_mut().zip(keys.iter().cycle().skip(1)) {
            (number..number + AHEAD).for_each(|number| client.send(*next, &packet(number)));
        }
        for client in ring.iter_mut() {
            (number..number + AHEAD)
                .for_each(|number| assert!(client.receive().1 == packet(number), "{number}"));
        }
        number += AHEAD;
    }
}

#[test]
fn clients_that_talk_meet_on_one_shard_and_lose_nothing_on_the_way() {
    for relay in every_kind_of_relay() {
        let mut pair = [(); 2].map(|()| Client::log_in(&relay));
        let [a, b] = pair.each_ref().map(|client| client.key);
        assert_ne!(shard_of(&relay, a), shard_of(&relay, b));
        let stop = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| circulate(&mut pair, &stop));
            wait_until("the move", || shard_of(&relay, a) == shard_of(&relay, b));
            let moved_at = relay.stats().derp_sent.packets;
            wait_until("more packets", || relay.stats().derp_sent.packets > moved_at + 500);
            stop.store(true, Relaxed);
        });
        assert_eq!(relay.stats().derp_moves, 1);
        for mut client in pair {
            assert!(relay.disconnect(client.key));
            wait_until("the close", || relay.sessions().clients.iter().all(|other| other.key != client.key));
            let _ = std::io::Read::read_to_end(&mut client.socket, &mut Vec::new());
        }
        wait_until("the counts", || relay.stats().closed("disconnected") == 2);
    }
}

#[test]
fn packets_from_and_to_a_third_shard_keep_their_order_over_moves() {
    let relay = builder().shards(4).start().unwrap();
    let mut rings = [(); 3].map(|()| [(); 4].map(|()| Client::log_in(&relay)));
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for ring in &mut rings {
            scope.spawn(|| circulate(ring, &stop));
        }
        wait_until("several moves", || relay.stats().derp_moves >= 3);
        stop.store(true, Relaxed);
    });
    assert!(relay.stats().drops.iter().all(|row| row.packets == 0));
}

#[test]
fn a_ping_pong_never_waits_and_the_delay_has_a_bound() {
    let relay = builder().shards(1).start().unwrap();
    let [mut a, mut b] = [(); 2].map(|()| Client::log_in(&relay));
    for _ in 0..1000 {
        a.pass(&mut b, b"ping");
        b.pass(&mut a, b"pong");
    }
    assert_eq!(relay.stats().derp_batch_pauses, 0);
    let error = builder().batch_delay(Duration::from_millis(2)).check().unwrap_err();
    assert!(error.to_string().contains("at most 1ms"), "{error}");
}
