use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use relayd_common::Moment;
use relayd_common::limits::wireguard::{LINK_LIFETIME, OFFER_LIFETIME};
use relayd_sessions::{Flow, FlowKind, Match, Table};
use relayd_wireguard::{Hub, Mac1, Router};

use crate::mirror::{Mirror, RELAY, key, path};

/// As many addresses as members, and so few indices that they often collide.
const MEMBERS: u8 = 3;
const INDICES: u32 = 4;

/// One direction of a session.
#[derive(Clone, Copy)]
struct Half {
    from: u16,
    index: u32,
    to: u16,
    members: [u8; 2],
    expires: Moment,
    /// The initiator's index, until the half is confirmed.
    pending: Option<u32>,
    /// The session's number, and this half's side in it.
    session: Option<(usize, usize)>,
    bytes: u64,
}

#[derive(Default)]
struct Model {
    halves: Vec<Half>,
    sessions: usize,
}

/// Each side's port, index, member and bytes, then the end and the ambiguity.
type Summary = ([(u16, u32, u8, u64); 2], Option<Moment>, bool);

impl Model {
    fn insert(&mut self, new: Half) {
        self.halves.retain(|old| (old.from, old.index, old.to) != (new.from, new.index, new.to));
        self.halves.push(new);
    }

    fn data(&mut self, from: u16, index: u32, bytes: u64, now: Moment) {
        let mut ways_back = Vec::new();
        for half in self.halves.iter_mut().filter(|half| (half.from, half.index) == (from, index)) {
            half.bytes += bytes;
            let Some(index) = half.pending.take() else { continue };
            self.sessions += 1;
            half.session = Some((self.sessions, 0));
            half.expires = now + LINK_LIFETIME;
            let members = [half.members[1], half.members[0]];
            let session = Some((self.sessions, 1));
            ways_back.push(Half { from: half.to, index, to: from, members, session, bytes: 0, ..*half });
        }
        ways_back.into_iter().for_each(|back| self.insert(back));
    }

    fn flows(&self) -> Vec<Summary> {
        let is_shared = |half: &Half| {
            self.halves.iter().filter(|other| (other.from, other.index) == (half.from, half.index)).count()
                > 1
        };
        let flow = |number| {
            let [out, back] =
                [0, 1].map(|side| self.halves.iter().find(|half| half.session == Some((number, side))));
            let halves = [out?, back?];
            let sides = halves.map(|half| (half.from, half.index, half.members[0], half.bytes));
            Some((sides, Some(halves[0].expires), halves.into_iter().any(is_shared)))
        };
        (1..=self.sessions).filter_map(flow).collect()
    }
}

fn summary(flow: &Flow) -> Summary {
    let sides = [0, 1].map(|side| {
        let leg = &flow.legs[side];
        let Match::WireGuardIndex(index) = leg.matches else { panic!("{leg:?}") };
        assert_eq!((leg.socket, leg.payer.key), (RELAY, flow.keys[side]));
        (leg.path.remote.port(), index, leg.payer.key.as_bytes()[0], flow.activity.received(side).bytes.get())
    });
    (sides, flow.expires, flow.needs_shard)
}

/// Each address always calls the same member, so the model knows whom a response is from.
fn callee(port: u16) -> u8 {
    (port as u8 + 1) % MEMBERS
}

#[test]
fn flows_follow_confirmations_collisions_and_a_fixed_end() {
    for seed in 0..8 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let table = Table::default();
        let mirror = Mirror::of(&table.flows);
        let accounts: Vec<_> = (0..MEMBERS).map(|member| table.account(key(member), None)).collect();
        let hub = Hub::new((0..MEMBERS).map(|member| ([member; 32], 0))).with_flows(
            table.flows.clone(),
            RELAY,
            accounts.clone(),
        );
        let mut shards = [Router::new(&hub), Router::new(&hub)];
        let mut model = Model::default();
        let mut relayed = [0; MEMBERS as usize];
        let mut now = Moment::START;
        for _ in 0..1500 {
            let from = random.random_range(0..MEMBERS.into());
            let member = random.random_range(0..MEMBERS);
            let [index, other_index] = [(); 2].map(|()| random.random_range(0..INDICES));
            let shard = &mut shards[random.random_range(0..2)];
            let mut send = |member: u8, words: &[u32], length: usize| {
                let datagram = Mac1::of(&[member; 32]).imitate(words, length);
                let (_, verdict) = shard.judge(&path(from), &mut &datagram[..], length, now);
                let Ok(delivery) = verdict else { return Vec::new() };
                delivery.record(1, length as u64, now);
                delivery.sender.into_iter().for_each(|sender| relayed[sender] += length as u64);
                delivery.to.iter().map(|to| to.remote.port()).collect()
            };
            match random.random_range(0..100) {
                0..20 => drop(send(callee(from), &[1, index], 148)),
                20..45 => {
                    for initiator in send(member, &[2, index, other_index], 92) {
                        model.insert(Half {
                            from: initiator,
                            index,
                            to: from,
                            members: [member, callee(initiator)],
                            expires: now + OFFER_LIFETIME,
                            pending: Some(other_index),
                            session: None,
                            bytes: 0,
                        });
                    }
                }
                45..80 => {
                    send(0, &[4, index], 80);
                    model.data(from, index, 80, now);
                }
                80..90 => {
                    let Some(flow) = table.flows.all().into_iter().find(|flow| !flow.needs_shard) else {
                        continue;
                    };
                    let side = random.random_range(0..2);
                    let (from, index, payer, _) = summary(&flow).0[side];
                    flow.record(side, 2, 300, now);
                    model.data(from, index, 300, now);
                    relayed[usize::from(payer)] += 300;
                }
                90 => {
                    hub.disconnect(member.into());
                    model.halves.retain(|half| !half.members.contains(&member));
                }
                _ => {
                    now = now + Duration::from_secs(random.random_range(0..8u64).pow(2));
                    hub.expire(now);
                    model.halves.retain(|half| now < half.expires);
                }
            }
            let flows = mirror.check(&table.flows, FlowKind::Hub);
            assert_eq!(flows.iter().map(|flow| summary(flow)).collect::<Vec<_>>(), model.flows());
            assert!(accounts.iter().map(|account| account.relayed.bytes.get()).eq(relayed));
        }
        hub.expire(now + LINK_LIFETIME);
        assert!(mirror.finish().iter().all(|&events| events > 5));
    }
}
