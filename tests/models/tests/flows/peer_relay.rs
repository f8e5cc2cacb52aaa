use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use relayd_common::Moment;
use relayd_common::limits::udp::{BIND_LIFETIME, MAX_PARTIES, STEADY_STATE_LIFETIME};
use relayd_sessions::{Endpoint, FlowKind, Match, Table};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};

use crate::mirror::{Mirror, RELAY, key, path};

struct Model {
    endpoint: Arc<Endpoint>,
    offered: Moment,
    ports: [Option<u16>; 2],
    last_seen: [Moment; 2],
    bytes: [u64; 2],
    parties: Vec<NodeKey>,
    is_named: bool,
}

impl Model {
    fn is_bound(&self) -> bool {
        !self.ports.contains(&None)
    }

    fn deadline(&self) -> Moment {
        let quietest = self.last_seen[0].min(self.last_seen[1]);
        if self.is_bound() { quietest + STEADY_STATE_LIFETIME } else { self.offered + BIND_LIFETIME }
    }

    fn add(&mut self, keys: [NodeKey; 2], most: usize) {
        for key in keys {
            if self.parties.len() < most && !self.parties.contains(&key) {
                self.parties.push(key);
            }
        }
    }
}

fn bind(endpoint: &Endpoint, side: usize, port: u16, now: Moment) {
    endpoint.begin_handshake(side, 1);
    assert!(endpoint.finish_handshake(side, 1, path(port), now, |_| true));
}

#[test]
fn flows_follow_binds_parties_and_outside_counts() {
    let server = SecretKey::from_bytes([9; 32]);
    for seed in 0..8 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let table = Table::default();
        let endpoints = &table.endpoints;
        endpoints.serve_on(RELAY);
        let mirror = Mirror::of(&table.flows);
        let owner = table.account(key(0), None);
        let mut models = BTreeMap::<u8, Model>::new();
        let mut owner_bytes = 0;
        let mut now = Moment::START;
        for _ in 0..1500 {
            let pair = random.random_range(1..4);
            let side = random.random_range(0..2);
            let keys = [(); 2].map(|()| key(random.random_range(0..16)));
            match (random.random_range(0..100), models.get_mut(&pair)) {
                (0..30, None) => {
                    let owner = (side == 0).then(|| owner.clone());
                    let parties = owner.iter().map(|owner| owner.key).collect();
                    let clients = [pair, 0xff].map(|byte| DiscoKey::from_bytes([byte; 32]));
                    let endpoint = endpoints.allocate(&server, clients, owner, now).unwrap().endpoint;
                    let model = Model {
                        endpoint,
                        offered: now,
                        ports: [None; 2],
                        last_seen: [now; 2],
                        bytes: [0; 2],
                        parties,
                        is_named: false,
                    };
                    models.insert(pair, model);
                }
                (0..25, Some(model)) => {
                    let port = random.random_range(1..5);
                    bind(&model.endpoint, side, port, now);
                    model.ports[side] = Some(port);
                    model.last_seen[side] = now;
                }
                (25..40, Some(model)) => {
                    model.add(keys, MAX_PARTIES);
                    let has_all = keys.iter().all(|key| model.parties.contains(key));
                    assert_eq!(endpoints.add_parties(model.endpoint.vni, &keys), has_all);
                }
                (40..45, Some(model)) => {
                    endpoints.name_parties_once(model.endpoint.vni, keys);
                    if !std::mem::replace(&mut model.is_named, true) {
                        model.add(keys, usize::MAX);
                    }
                }
                (45..85, Some(model)) if model.is_bound() => {
                    let matches = Match::Geneve(model.endpoint.vni);
                    let flow =
                        table.flows.all().into_iter().find(|flow| flow.legs[0].matches == matches).unwrap();
                    let packets = random.random_range(0..3);
                    flow.record(side, packets, 100 * packets, now);
                    if packets > 0 {
                        model.last_seen[side] = now;
                        model.bytes[side] += 100 * packets;
                        owner_bytes += model.endpoint.owner.as_ref().map_or(0, |_| 100 * packets);
                    }
                }
                (85, _) => {
                    let before = models.len();
                    models.retain(|_, model| !model.parties.contains(&keys[0]));
                    assert_eq!(endpoints.end_involving(&keys[0]).len(), before - models.len());
                }
                (86, Some(model)) => {
                    // A shard may be in the middle of a handshake.
                    let ended = endpoints.end(model.endpoint.vni).unwrap();
                    (0..2).for_each(|side| bind(&ended, side, 1, now));
                    models.remove(&pair);
                }
                (90.., _) => {
                    now = now + Duration::from_secs(random.random_range(0..120));
                    while endpoints.expire_one(now).is_some() {}
                    models.retain(|_, model| now < model.deadline());
                }
                _ => {}
            }

            let flows = mirror.check(&table.flows, FlowKind::PeerRelay);
            assert_eq!(flows.len(), models.values().filter(|model| model.is_bound()).count());
            assert_eq!(owner.relayed.bytes.get(), owner_bytes);
            for model in models.values() {
                assert_eq!(endpoints.parties(model.endpoint.vni), model.parties);
            }
            for flow in flows {
                let is_its = |model: &&Model| {
                    flow.legs.iter().all(|leg| leg.matches == Match::Geneve(model.endpoint.vni))
                };
                let model = models.values().find(is_its).unwrap();
                assert_eq!(flow.keys, model.parties);
                for (side, leg) in flow.legs.iter().enumerate() {
                    assert_eq!((Some(leg.path), leg.socket), (model.ports[side].map(path), RELAY));
                    assert_eq!(model.endpoint.received(side).bytes.get(), model.bytes[side]);
                }
            }
        }
        while endpoints.expire_one(now + STEADY_STATE_LIFETIME).is_some() {}
        assert!(mirror.finish().iter().all(|&events| events > 10));
    }
}
