use std::net::SocketAddr;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_common::Moment;
use relayd_common::limits::wireguard::LINK_LIFETIME;

use super::state::CALLERS;
use super::*;
use crate::Mac1;

const A: u8 = 0;
const B: u8 = 1;
const C: u8 = 2;
/// The only member of another group.
const OUTSIDER: u8 = 3;

fn hub() -> Hub {
    Hub::new([A, B, C, OUTSIDER].into_iter().map(|member| ([member; 32], usize::from(member == OUTSIDER))))
}

/// Addresses are ports of one IP address, as behind one NAT. Each goes to one of two shards.
struct Rig<'a> {
    shards: [Router<'a>; 2],
    now: Moment,
}

type Sent = Result<Vec<u16>, HubDrop>;

impl<'a> Rig<'a> {
    fn new(hub: &'a Hub) -> Self {
        Self { shards: [Router::new(hub), Router::new(hub)], now: Moment::START }
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
    }

    fn send(&mut self, from: u16, datagram: &[u8]) -> Sent {
        let path = SocketAddr::from(([192, 0, 2, 1], from)).into();
        let (_, verdict) =
            self.shards[usize::from(from % 2)].judge(&path, &mut &*datagram, datagram.len(), self.now);
        let mut ports: Vec<_> = verdict?.to.iter().map(|path| path.remote.port()).collect();
        ports.sort();
        Ok(ports)
    }

    fn initiate(&mut self, from: u16, responder: u8, index: u32) -> Sent {
        self.send(from, &Mac1::of(&[responder; 32]).imitate(&[1, index], 148))
    }

    fn respond(&mut self, from: u16, initiator: u8, [theirs, own]: [u32; 2]) -> Sent {
        self.send(from, &Mac1::of(&[initiator; 32]).imitate(&[2, own, theirs], 92))
    }

    fn data(&mut self, from: u16, index: u32) -> Sent {
        self.send(from, &Mac1::of(&[0; 32]).imitate(&[4, index], 80))
    }

    fn cookie(&mut self, from: u16, index: u32) -> Sent {
        self.send(from, &Mac1::of(&[0; 32]).imitate(&[3, index], 64))
    }

    /// Both call, the second's initiation is answered, and data passes both ways.
    fn connect(&mut self, (a, at_a): (u8, u16), (b, at_b): (u8, u16), indices: [u32; 2]) {
        let _ = self.initiate(at_b, a, 999);
        assert!(self.initiate(at_a, b, indices[0]).unwrap().contains(&at_b));
        assert!(self.respond(at_b, a, indices).unwrap().contains(&at_a));
        assert!(self.data(at_a, indices[1]).unwrap().contains(&at_b));
        assert!(self.data(at_b, indices[0]).unwrap().contains(&at_a));
    }
}

#[test]
fn an_idle_member_that_moves_gets_the_next_call_and_an_impostor_moves_nothing() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    rig.connect((A, 1), (B, 2), [100, 200]);
    rig.wait(40);
    // A's keep-alive from its new port, and a stranger's copy of it.
    assert_eq!(
        [3, 4].map(|port| rig.data(port, 200)),
        [Err(HubDrop::UnknownIndex), Err(HubDrop::UnknownIndex)]
    );
    assert_eq!(rig.data(2, 100), Ok(vec![1]));

    assert_eq!(rig.initiate(2, A, 201), Ok(vec![1, 3, 4]));
    assert_eq!(rig.respond(4, B, [201, 666]), Ok(vec![2]));
    assert_eq!(rig.respond(3, B, [201, 101]), Ok(vec![2]));
    assert_eq!(rig.data(2, 101), Ok(vec![3]));
    rig.wait(40);
    assert_eq!(rig.initiate(2, A, 202), Ok(vec![3]));
}

#[test]
fn reserved_bytes_pass_with_a_mac_that_leaves_them_out() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    rig.connect((A, 1), (B, 2), [100, 200]);
    for (words, length) in [([1, 7], 148), ([4, 200], 80)] {
        let mut datagram = Mac1::of(&[B; 32]).imitate(&words, length);
        datagram[1..4].copy_from_slice(&[0x11, 0x22, 0x33]);
        assert_eq!(rig.send(1, &datagram), Ok(vec![2]));
    }
}

#[test]
fn strangers_meet_and_data_then_goes_only_between_the_linked_addresses_until_the_session_is_old() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    assert_eq!(rig.initiate(11, A, 1), Err(HubDrop::MemberAbsent));
    assert_eq!(rig.initiate(12, 77, 1), Err(HubDrop::BadMac));
    assert_eq!(rig.initiate(13, OUTSIDER, 1), Err(HubDrop::MemberAbsent));
    assert_eq!(rig.initiate(10, B, 100), Ok(vec![11]));
    assert_eq!(rig.respond(13, A, [100, 200]), Err(HubDrop::UnknownIndex));
    assert_eq!(rig.respond(11, OUTSIDER, [100, 200]), Err(HubDrop::BadMac));
    assert_eq!(rig.respond(11, A, [100, 200]), Ok(vec![10]));
    assert_eq!([rig.data(10, 200), rig.data(11, 100)], [Ok(vec![11]), Ok(vec![10])]);
    assert_eq!(
        [rig.data(12, 200), rig.data(10, 100)],
        [Err(HubDrop::UnknownIndex), Err(HubDrop::UnknownIndex)]
    );
    assert_eq!(hub.sessions(rig.now), 1);

    rig.wait(120);
    let _ = rig.initiate(14, C, 5);
    assert_eq!(rig.initiate(10, B, 101), Ok(vec![11]), "a rekey goes to the confirmed address alone");
    rig.wait(LINK_LIFETIME.as_secs() - 120);
    assert_eq!((rig.data(10, 200), hub.sessions(rig.now)), (Err(HubDrop::UnknownIndex), 0));
}

#[test]
fn both_peers_may_move_at_once() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    rig.connect((A, 10), (B, 11), [100, 200]);
    rig.wait(60);
    assert_eq!([rig.initiate(20, B, 101), rig.initiate(21, A, 201)], [Ok(vec![11]), Ok(vec![10])]);
    rig.wait(5);
    assert_eq!(rig.initiate(20, B, 102), Ok(vec![11, 21]));
    assert_eq!(
        [rig.respond(21, A, [102, 202]), rig.data(20, 202), rig.data(21, 102)],
        [20, 21, 20].map(|to| Ok(vec![to]))
    );
    assert_eq!(hub.addresses()[..2], [20, 21].map(|port| Some(([192, 0, 2, 1], port).into())));
}

#[test]
fn an_impostor_who_confirms_itself_or_answers_first_shuts_nobody_out() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    rig.connect((A, 66), (B, 67), [1, 2]);
    let _ = rig.initiate(11, A, 3);
    assert_eq!(rig.initiate(10, B, 100), Ok(vec![67]));
    assert_eq!(rig.initiate(10, B, 101), Ok(vec![11, 66, 67]));
    (0..100).for_each(|index| drop(rig.respond(67, A, [101, index])));
    assert_eq!(rig.respond(11, A, [101, 200]), Ok(vec![10]));
    assert_eq!(rig.data(67, 101), Err(HubDrop::UnknownIndex));
    assert_eq!([rig.data(10, 200), rig.data(11, 101)], [Ok(vec![11]), Ok(vec![10])]);
}

#[test]
fn sessions_whose_indices_collide_all_carry_data() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    rig.connect((A, 10), (B, 11), [100, 200]);
    rig.connect((A, 10), (C, 12), [101, 200]);
    assert_eq!(rig.data(10, 200), Ok(vec![11, 12]));

    rig.wait(60);
    assert_eq!([rig.initiate(11, A, 7), rig.initiate(12, A, 7)], [Ok(vec![10]), Ok(vec![10])]);
    assert_eq!(
        [rig.respond(10, B, [7, 8]), rig.respond(10, C, [7, 9])],
        [Ok(vec![11, 12]), Ok(vec![11, 12])]
    );
    assert_eq!(
        [rig.data(11, 8), rig.data(12, 9), rig.data(10, 7)],
        [Ok(vec![10]), Ok(vec![10]), Ok(vec![11, 12])]
    );
}

#[test]
fn cookie_replies_pass_both_ways_and_a_disconnect_reaches_every_shard() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    let _ = rig.initiate(11, A, 1);
    assert_eq!([rig.initiate(10, B, 100), rig.cookie(11, 100)], [Ok(vec![11]), Ok(vec![10])]);
    assert_eq!([rig.respond(11, A, [100, 200]), rig.cookie(10, 200)], [Ok(vec![10]), Ok(vec![11])]);
    assert_eq!((rig.cookie(12, 100), hub.addresses()[0]), (Err(HubDrop::UnknownIndex), None));
    rig.connect((A, 10), (B, 11), [101, 201]);
    assert!(hub.disconnect(B.into()) && !hub.disconnect(C.into()));
    assert_eq!(
        [rig.data(10, 201), rig.data(11, 101)],
        [Err(HubDrop::UnknownIndex), Err(HubDrop::UnknownIndex)]
    );
}

#[test]
fn junk_from_one_address_is_soon_refused_before_it_costs_anything() {
    let hub = hub();
    let mut rig = Rig::new(&hub);
    assert_eq!((0..1000).filter(|_| rig.initiate(10, 77, 1) == Err(HubDrop::BadMac)).count(), 10);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

    #[test]
    fn after_any_history_two_members_can_still_meet(steps in prop::collection::vec((0..5, 0..8u16, 0..5u8, 0..4u32, 0..4u32), 0..150)) {
        let hub = hub();
        let mut rig = Rig::new(&hub);
        for (action, from, member, one, other) in steps {
            let sent = match action {
                0 => rig.initiate(from, member, one),
                1 => rig.respond(from, member, [one, other]),
                2 => rig.data(from, one),
                3 => rig.cookie(from, one),
                _ => {
                    rig.wait(u64::from(one * other));
                    continue;
                }
            };
            prop_assert!(sent.is_err() || sent.is_ok_and(|to| (1..=CALLERS + 1).contains(&to.len())));
        }
        rig.wait(5);
        let _ = rig.initiate(10, B, 99);
        rig.connect((A, 10), (B, 11), [100, 200]);
    }
}
