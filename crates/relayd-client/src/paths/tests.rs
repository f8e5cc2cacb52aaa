use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::world::{Server, World};
use super::*;
use crate::Path::{Derp, Udp};

const SECOND: Duration = Duration::from_secs(1);
const BOTH: &[usize] = &[0, 1];
const OPEN: [usize; 2] = [usize::MAX; 2];

fn on_udp(homes: [usize; 2]) -> World {
    let mut world = World::new(homes);
    world.run(SECOND, BOTH);
    assert_udp_works(&mut world);
    world
}

#[track_caller]
fn assert_udp_works(world: &mut World) {
    assert_eq!([0, 1].map(|side| world.pass(side, b"check")), [Some(Udp); 2]);
}

#[test]
fn a_pair_moves_to_udp_on_one_endpoint_and_stays_there() {
    for homes in [[0, 0], [0, 1]] {
        let mut world = on_udp(homes);
        world.hosts.iter_mut().for_each(|host| host.received.clear());
        world.run(20 * SECOND, BOTH);
        assert!(world.hosts.iter().all(|host| host.received == vec![(Udp, b"talk".to_vec()); 400]));
        assert_eq!(world.servers.iter().map(|server| server.endpoints.count()).sum::<usize>(), 1);
    }
}

#[test]
fn one_side_that_may_allocate_is_enough() {
    for (homes, denied) in [([0, 0], 0), ([0, 0], 1), ([0, 1], 0), ([0, 1], 1)] {
        let mut world = World::new(homes);
        world.hosts[denied].may_allocate = false;
        world.run(2 * SECOND, BOTH);
        assert_udp_works(&mut world);
    }
}

#[test]
fn a_peer_that_was_never_sent_to_gets_only_an_endpoint_of_the_own_server() {
    let mut world = World::new([0, 0]);
    world.run(2 * SECOND, &[0]);
    assert_eq!(world.pass(0, b"one way"), Some(Udp));

    let mut world = World::new([0, 1]);
    world.run(5 * SECOND, &[0]);
    assert_eq!((world.paths(), world.servers[1].endpoints.count()), ([Derp; 2], 0));
    assert!(world.servers[0].endpoints.all()[0].snapshot().paths.contains(&None));
    world.hosts[1].may_allocate = false;
    world.run(SECOND, BOTH);
    assert_udp_works(&mut world);
}

#[test]
fn a_block_in_either_direction_is_left_within_three_seconds_and_udp_returns() {
    for (phase, block) in (0..10).zip([[0, 0], [0, usize::MAX], [usize::MAX, 0]].into_iter().cycle()) {
        let mut world = on_udp([0, 0]);
        world.run(phase * SECOND / 10, BOTH);
        world.hosts[0].largest = block;
        world.run(SECOND * 5 / 2, BOTH);
        assert_eq!([0, 1].map(|side| world.pass(side, b"blocked")), [Some(Derp); 2]);
        world.hosts[0].largest = OPEN;
        world.run(2 * SECOND, BOTH);
        assert_udp_works(&mut world);
    }
}

#[test]
fn udp_is_found_after_a_block_that_outlasts_every_lifetime() {
    for mut world in [World::new([0, 0]), on_udp([0, 1])] {
        world.hosts[0].largest = [0, 0];
        world.run(400 * SECOND, BOTH);
        world.hosts[0].largest = OPEN;
        world.run(5 * SECOND, BOTH);
        assert_udp_works(&mut world);
    }
}

#[test]
fn a_new_address_is_bound_without_derp() {
    let mut world = on_udp([0, 0]);
    world.hosts.iter_mut().for_each(|host| host.paths.logged_out(0));
    world.hosts[0].address.set_port(2);
    world.run(SECOND * 5 / 2, BOTH);
    assert_udp_works(&mut world);
}

#[test]
fn udp_returns_after_the_relay_or_the_peer_restarts() {
    let mut world = on_udp([0, 0]);
    world.servers[0] = Server::new(1);
    (0..2).for_each(|side| world.log_in(side));
    world.run(4 * SECOND, BOTH);
    assert_udp_works(&mut world);

    world.hosts[1].paths = Paths::new(world.hosts[1].secret.clone(), Transport::Steered, 1);
    world.log_in(1);
    world.run(5 * SECOND, &[0]);
    assert_udp_works(&mut world);
}

#[test]
fn keepalives_cost_no_probes_and_traffic_brings_udp_back() {
    let mut world = on_udp([0, 0]);
    world.run(30 * SECOND, &[]);
    world.packets = 0;
    for _ in 0..20 {
        // As many as a keepalive each way and a handshake.
        for side in [0, 1, 0, 1, 0] {
            assert_eq!(world.pass(side, b"keepalive"), Some(Derp));
        }
        world.run(25 * SECOND, &[]);
    }
    assert_eq!(world.packets, 100);
    world.run(SECOND, BOTH);
    assert_udp_works(&mut world);
}

#[test]
fn a_host_that_knows_of_its_move_loses_nothing_to_the_old_path() {
    let mut world = on_udp([0, 0]);
    world.hosts[0].address.set_port(2);
    world.hosts[0].paths.moved(world.now);
    assert_eq!(world.pass(0, b"moved"), Some(Derp));
    world.run(SECOND / 10, BOTH);
    assert_udp_works(&mut world);
}

#[test]
fn a_slow_path_does_not_flap() {
    let mut world = World::new([0, 0]);
    world.delay = SECOND * 3 / 10;
    world.run(6 * SECOND, BOTH);
    for _ in 0..200 {
        world.run(SECOND / 20, BOTH);
        assert_eq!(world.paths(), [Udp; 2]);
    }
}

#[test]
fn a_large_payload_takes_udp_only_while_probes_of_its_size_do() {
    let mut world = on_udp([0, 0]);
    assert_eq!([1200, 1464, 1465].map(|size| world.pass(0, &vec![1; size])), [Udp, Derp, Derp].map(Some));
    world.run(SECOND, BOTH);
    assert_eq!([1300, 1464, 1465].map(|size| world.pass(0, &vec![1; size])), [Udp, Udp, Derp].map(Some));
    world.hosts[1].largest = [usize::MAX, 1471];
    world.run(SECOND * 5 / 2, BOTH);
    assert_eq!([1200, 1464].map(|size| world.pass(0, &vec![1; size])), [Udp, Derp].map(Some));
}

#[test]
fn a_client_without_udp_hides_the_notes_and_keeps_nothing() {
    let mut world = World::new([0, 0]);
    world.hosts[1].paths = Paths::new(world.hosts[1].secret.clone(), Transport::Derp, 1);
    world.log_in(1);
    world.run(10 * SECOND, BOTH);
    assert!(world.hosts.iter().all(|host| host.received == vec![(Derp, b"talk".to_vec()); 200]));
    assert!(world.hosts[1].paths.peers.is_empty());
}

#[test]
fn a_plain_peer_gets_few_notes_and_may_echo_them() {
    let mut world = World::new([0, 0]);
    let (plain, paths, mut notes) = (world.key(1), &mut world.hosts[0].paths, 0);
    for now in (0..300).map(|seconds| Moment::START + seconds * SECOND) {
        assert_eq!([(); 2].map(|()| paths.route(plain, 1, now).udp), [None; 2]);
        paths.tick(now);
        for output in paths.take_output() {
            let Output::Derp(_, _, mut note) = output else { panic!("{output:?}") };
            assert!(disco::looks_like_disco(&note) && !paths.on_derp(0, plain, &note, now));
            note[disco::MAGIC.len()..][..32].copy_from_slice(plain.as_bytes());
            assert!(!paths.on_derp(0, plain, &note, now) && paths.take_output().is_empty());
            notes += 1;
        }
    }
    assert_eq!(notes, 10);
}

#[test]
fn strangers_give_way_to_chosen_peers_and_the_idle_are_forgotten() {
    let mut world = on_udp([0, 0]);
    let (own, now, paths) = (world.key(0), world.now + 10 * SECOND, &mut world.hosts[0].paths);
    for stranger in (0..PEERS + 5).map(|_| SecretKey::generate()) {
        let hello = Message::Hello { disco: stranger.disco_key(), wants_reply: false };
        let packet = hello.seal(&stranger.node_key(), &stranger.shared_with(own.as_bytes()), 0);
        assert!(!paths.on_derp(0, stranger.node_key(), &packet, now));
    }
    let friend = SecretKey::generate().node_key();
    paths.route(friend, 1, now);
    assert_eq!((paths.peers.len(), paths.peers.values().filter(|peer| peer.chosen).count()), (PEERS, 2));
    paths.tick(now + PEER_IDLE);
    assert!(paths.peers.is_empty() && paths.senders.is_empty());
}

#[test]
fn a_pong_proves_nothing_beyond_the_time_of_its_ping() {
    let mut world = on_udp([0, 0]);
    let (now, [a, b]) = (world.now + SECOND, &mut world.hosts);
    a.paths.tick(now);
    let Some(Output::Udp(relay, ping)) = a.paths.take_output().pop() else { panic!("no ping") };
    b.paths.on_udp(relay, &ping, now);
    let Some(Output::Udp(_, pong)) = b.paths.take_output().into_iter().next() else { panic!("no pong") };
    for (seconds, path) in [(0, Udp), (2, Udp), (3, Derp)] {
        a.paths.on_udp(relay, &pong, now + seconds * SECOND);
        assert_eq!(a.paths.status(&b.secret.node_key(), now + seconds * SECOND).path, path);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

    #[test]
    fn any_payload_passes_unchanged_on_both_paths(tail in prop::collection::vec(any::<u8>(), 0..120)) {
        let mut world = World::new([0, 0]);
        let like_a_note = |side| [&disco::MAGIC[..], world.key(side).as_bytes(), &tail].concat();
        let payloads = [like_a_note(0), like_a_note(1), tail.clone(), Vec::new()];
        for path in [Derp, Udp] {
            world.hosts[0].largest = if path == Udp { OPEN } else { [0, 0] };
            world.run(2 * SECOND, BOTH);
            for payload in &payloads {
                prop_assert_eq!(world.pass(0, payload), Some(path));
            }
        }
    }

    #[test]
    fn no_note_of_a_peer_causes_a_panic(kind in 0..6u8, body in prop::collection::vec(any::<u8>(), 0..200)) {
        let (own, peer) = (SecretKey::generate(), SecretKey::generate());
        let (mut paths, mut packet) = (Paths::new(own.clone(), Transport::Steered, 1), Vec::new());
        paths.route(peer.node_key(), 1, Moment::START);
        let message = [&b"relayd-client"[..], peer.node_key().as_bytes(), &[kind, 9, 0], &body].concat();
        disco::seal(&peer.disco_key(), &peer.shared_with(own.node_key().as_bytes()), &message, &mut packet);
        prop_assert!(!paths.on_derp(0, peer.node_key(), &packet, Moment::START));
        prop_assert_eq!(paths.on_udp(([192, 0, 2, 1], 1).into(), &body, Moment::START), None);
    }

    #[test]
    fn udp_returns_after_any_run_of_faults(
        home in 0..2usize,
        faults in prop::collection::vec((0..5u8, 0..2usize, 0..8000u64), 0..6),
    ) {
        let mut world = World::new([0, home]);
        for (number, (fault, side, millis)) in (2..).zip(faults) {
            match fault {
                0 => world.hosts[side].largest[0] = 0,
                1 => world.hosts[side].largest[1] = 0,
                2 => world.hosts[side].address.set_port(number),
                3 => world.hosts[side].paths = Paths::new(world.hosts[side].secret.clone(), Transport::Steered, 1),
                _ => world.servers[side] = Server::new(side as u16 + 1),
            }
            (0..2).filter(|_| fault > 2).for_each(|side| world.log_in(side));
            world.run(Duration::from_millis(millis), BOTH);
        }
        world.hosts.iter_mut().for_each(|host| host.largest = OPEN);
        world.run(6 * SECOND, BOTH);
        assert_udp_works(&mut world);
    }
}
