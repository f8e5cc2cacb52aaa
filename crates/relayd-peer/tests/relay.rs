//! The peer relay on a virtual clock.
#![cfg(test)]

use std::net::SocketAddr;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_common::limits::udp::MAX_ENDPOINTS_PER_OWNER;
use relayd_common::{Moment, UdpPath};
use relayd_peer::{Binder, Forwarder, PeerDrop, Verdict};
use relayd_sessions::{AllocateError, Endpoint, EndpointEnd, Table};
use relayd_wire::disco::{Handshake, Step};
use relayd_wire::geneve::{Header, PROTOCOL_WIREGUARD};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};

const OWNER: NodeKey = NodeKey::from_bytes([7; 32]);

fn at(seconds: u64) -> Moment {
    Moment::from_micros(seconds * 1_000_000)
}

fn path(port: u16) -> UdpPath {
    SocketAddr::from(([192, 0, 2, 1], port)).into()
}

/// One endpoint, seen through one shard.
struct World<'a> {
    table: &'a Table,
    binder: &'a Binder,
    shard: Forwarder<'a>,
    endpoint: Arc<Endpoint>,
    now: Moment,
}

fn world(test: impl FnOnce(&mut World)) {
    let table = Table::default();
    let binder = Binder::generate();
    let keys = [1, 2].map(|n| SecretKey::from_bytes([n; 32]).disco_key());
    let allocation = table.endpoints.allocate(binder.key(), keys, Some(table.account(OWNER, None)), at(0));
    let shard = Forwarder::new(&table.endpoints, &binder);
    let endpoint = allocation.unwrap().endpoint;
    test(&mut World { table: &table, binder: &binder, shard, endpoint, now: at(0) });
}

impl World<'_> {
    fn deliver(&mut self, port: u16, datagram: &[u8]) -> Verdict {
        let (_, verdict) = self.shard.judge(&path(port), &mut &datagram[..], datagram.len(), self.now);
        self.shard.settle(self.now);
        verdict
    }

    fn seal(&self, side: usize, message: Handshake) -> Vec<u8> {
        message.to_datagram(&self.endpoint.keys[side], self.endpoint.shared(side))
    }

    fn bind_message(&self, side: usize, generation: u32) -> Handshake {
        let vni = self.endpoint.vni;
        let remote = self.endpoint.keys[1 - side];
        Handshake { step: Step::Bind, vni, generation, remote, challenge: [0; 32] }
    }

    /// Sends a bind, and returns the answer to its challenge.
    fn answer(&mut self, side: usize, port: u16, generation: u32) -> Vec<u8> {
        let bind = self.seal(side, self.bind_message(side, generation));
        let Verdict::Reply(reply) = self.deliver(port, &bind) else { panic!("no challenge") };
        assert_eq!(reply.len(), bind.len(), "a challenge must not amplify");
        let challenge = Handshake::from_datagram(&reply, self.endpoint.shared(side)).unwrap();
        self.seal(side, Handshake { step: Step::Answer, ..challenge })
    }

    fn bind(&mut self, side: usize, port: u16) {
        let answer = self.answer(side, port, 1);
        assert_eq!(self.deliver(port, &answer), Verdict::Bound { vni: self.endpoint.vni, side });
    }

    fn data(&mut self, port: u16) -> Verdict {
        self.deliver(
            port,
            &Header { control: false, protocol: PROTOCOL_WIREGUARD, vni: self.endpoint.vni }.to_bytes(),
        )
    }

    fn expire(&self, seconds: u64) -> Option<EndpointEnd> {
        self.table.endpoints.expire_one(at(seconds)).map(|(_, why)| why)
    }
}

#[test]
fn a_challenge_outlives_one_rotation_but_not_two() {
    for (asked, answered, good) in
        [(0, 119, true), (119, 120, true), (0, 239, true), (119, 240, false), (0, 9999, false)]
    {
        for busy in [false, true] {
            world(|world| {
                world.now = at(asked);
                let answer = world.answer(0, 10, 1);
                for second in (asked..answered).step_by(60).filter(|_| busy).take(5) {
                    world.now = at(second);
                    world.answer(1, 20, 1);
                }
                world.now = at(answered);
                assert_eq!(
                    world.deliver(10, &answer) != Verdict::Drop(PeerDrop::BadAnswer),
                    good,
                    "{asked} {answered}"
                );
            });
        }
    }
}

#[test]
fn an_answer_counts_once_even_after_its_bind_is_replayed() {
    world(|world| {
        world.bind(1, 20);
        let answer = world.answer(0, 10, 1);
        assert!(matches!(world.deliver(10, &answer), Verdict::Bound { .. }));
        assert_eq!(world.deliver(10, &answer), Verdict::Drop(PeerDrop::BadAnswer));
        world.bind(0, 11);
        world.answer(0, 10, 1);
        assert_eq!(world.deliver(10, &answer), Verdict::Drop(PeerDrop::BadAnswer));
        assert_eq!(world.data(20), Verdict::Forward(path(11)));
    });
}

#[test]
fn an_answer_must_come_from_the_address_of_the_latest_bind() {
    world(|world| {
        let superseded = world.answer(0, 10, 1);
        let answer = world.answer(0, 10, 2);
        assert_eq!(world.deliver(10, &superseded), Verdict::Drop(PeerDrop::BadAnswer));
        assert_eq!(world.deliver(11, &answer), Verdict::Drop(PeerDrop::BadAnswer));
        assert!(matches!(world.deliver(10, &answer), Verdict::Bound { .. }));
    });
}

#[test]
fn a_wrong_bind_draws_no_challenge() {
    world(|world| {
        let good = world.bind_message(0, 1);
        let own_key = world.endpoint.keys[0];
        for wrong in [
            Handshake { generation: 0, ..good },
            Handshake { remote: own_key, ..good },
            Handshake { step: Step::Challenge, ..good },
        ] {
            assert_eq!(world.deliver(10, &world.seal(0, wrong)), Verdict::Drop(PeerDrop::BadHandshake));
        }
        let mut other_vni = world.seal(0, Handshake { vni: 99, ..good });
        assert_eq!(world.deliver(10, &other_vni), Verdict::Drop(PeerDrop::UnknownVni));
        other_vni[6] = world.endpoint.vni as u8;
        assert_eq!(world.deliver(10, &other_vni), Verdict::Drop(PeerDrop::BadHandshake));
        let stranger = SecretKey::generate();
        let shared = stranger.shared_with(world.binder.key().disco_key().as_bytes());
        for claimed in [stranger.disco_key(), own_key] {
            assert_eq!(
                world.deliver(10, &good.to_datagram(&claimed, &shared)),
                Verdict::Drop(PeerDrop::Unauthenticated)
            );
        }
        let whole = world.seal(0, good);
        assert!((0..whole.len()).all(|cut| matches!(world.deliver(10, &whole[..cut]), Verdict::Drop(_))));
    });
}

#[test]
fn a_half_bound_endpoint_lasts_thirty_seconds_from_its_last_request() {
    world(|world| {
        world.bind(0, 10);
        let [a, b] = world.endpoint.keys;
        let again = world.table.endpoints.allocate(world.binder.key(), [b, a], None, at(20)).unwrap();
        assert!(!again.is_new && Arc::ptr_eq(&again.endpoint, &world.endpoint));
        assert_eq!(
            [world.expire(30), world.expire(49), world.expire(50)],
            [None, None, Some(EndpointEnd::NeverBound)]
        );
        let next = world.table.endpoints.allocate(world.binder.key(), [a, b], None, at(51)).unwrap().endpoint;
        assert!(next.vni != world.endpoint.vni && next.lamport_id > world.endpoint.lamport_id);
    });
}

#[test]
fn a_bound_endpoint_lasts_until_either_side_is_silent_for_five_minutes() {
    world(|world| {
        world.bind(0, 10);
        world.bind(1, 20);
        for (second, port) in [(100, 20), (200, 10), (399, 10)] {
            world.now = at(second);
            assert!(matches!(world.data(port), Verdict::Forward(_)));
            assert_eq!(world.expire(second), None);
        }
        assert_eq!(world.expire(400), Some(EndpointEnd::Idle));
        assert_eq!(world.data(10), Verdict::Drop(PeerDrop::UnknownVni));
        assert_eq!((world.table.endpoints.next_check(), Arc::strong_count(&world.endpoint)), (None, 1));
    });
}

#[test]
fn an_owner_pays_for_its_endpoints_and_loses_them_at_once() {
    world(|world| {
        world.bind(0, 10);
        world.bind(1, 20);
        assert_eq!([world.data(10), world.data(20)], [20, 10].map(|port| Verdict::Forward(path(port))));
        assert_eq!(world.table.account(OWNER, None).relayed.bytes.get(), 16);
        assert!(world.table.endpoints.end_involving(&NodeKey::from_bytes([8; 32])).is_empty());
        assert_eq!(world.table.endpoints.end_involving(&OWNER).len(), 1);
        assert_eq!(world.data(10), Verdict::Drop(PeerDrop::UnknownVni));
    });
}

#[test]
fn refuses_useless_keys_and_a_greedy_owner() {
    world(|world| {
        let server = world.binder.key();
        let known = world.endpoint.keys[0];
        let allocate =
            |other, owner| world.table.endpoints.allocate(server, [known, other], owner, at(0)).err();
        for useless in [known, server.disco_key(), DiscoKey::from_bytes([0; 32])] {
            assert_eq!(allocate(useless, None), Some(AllocateError::UnusableKeys));
        }
        let fresh = || DiscoKey::from_bytes(rand::random());
        assert!(
            (1..MAX_ENDPOINTS_PER_OWNER).all(|_| allocate(fresh(), world.endpoint.owner.clone()).is_none())
        );
        assert_eq!(allocate(fresh(), world.endpoint.owner.clone()), Some(AllocateError::OwnerFull));
        assert_eq!(allocate(fresh(), None), None);
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    /// Handshakes and data arrive on either of two shards.
    #[test]
    fn data_follows_the_latest_completed_binds(steps in vec((0..4u8, 0..2usize, 0..3u16, any::<bool>()), 1..40)) {
        world(|world| {
            let mut other_shard = Forwarder::new(&world.table.endpoints, world.binder);
            let mut bound = [None; 2];
            for (action, side, port, switch) in steps {
                let port = port + 10 * side as u16;
                if switch {
                    std::mem::swap(&mut world.shard, &mut other_shard);
                }
                match action {
                    0 => {
                        world.bind(side, port);
                        bound[side] = Some(port);
                    }
                    1 => drop(world.answer(side, port, 2)),
                    _ => assert_eq!(world.data(port), match bound[1 - side] {
                        _ if bound[side] != Some(port) => Verdict::Drop(PeerDrop::UnboundSource),
                        None => Verdict::Drop(PeerDrop::PeerUnbound),
                        Some(other) => Verdict::Forward(path(other)),
                    }),
                }
            }
        });
    }

    #[test]
    fn a_train_fares_as_its_datagrams_would_singly(headers in vec((any::<bool>(), 1..3u32), 1..20), cut in 0..12usize) {
        world(|world| {
            world.bind(0, 10);
            world.bind(1, 20);
            let datagram = |&(control, vni): &(bool, u32)| [&Header { control, protocol: PROTOCOL_WIREGUARD, vni }.to_bytes()[..], b"data"].concat();
            let train: Vec<u8> = headers.iter().flat_map(datagram).collect();
            let mut rest = &train[..train.len() - cut];
            while !rest.is_empty() {
                let (run, verdict) = world.shard.judge(&path(10), &mut rest, 12, at(0));
                assert!(!run.is_empty() && run.chunks(12).all(|single| world.deliver(10, single) == verdict));
            }
        });
    }
}
