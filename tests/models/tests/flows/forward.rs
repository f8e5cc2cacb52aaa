use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use relayd_common::Moment;
use relayd_common::limits::wireguard::{CLIENT_IDLE, UNANSWERED_IDLE};
use relayd_sessions::{Account, Activity, Flow, FlowKind, Flows, Leg, Match, OpenFlow};
use relayd_wireguard::Clients;

use crate::mirror::{Mirror, RELAY, path};

#[derive(Default)]
struct Session {
    activity: Arc<Activity>,
    flow: OnceCell<OpenFlow>,
}

fn last_seen(session: &Session) -> Moment {
    session.activity.last_seen(0).max(session.activity.last_seen(1))
}

#[test]
fn a_flow_lasts_from_the_first_answer_until_no_path_has_seen_traffic() {
    for seed in 0..8 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let flows = Flows::default();
        let mirror = Mirror::of(&flows);
        let mut clients = Clients::<Session>::new(usize::MAX);
        // By port: when the client was last seen, and whether it has been answered.
        let mut model = BTreeMap::<u16, (Moment, bool)>::new();
        let mut now = Moment::START;
        for _ in 0..1000 {
            let port = random.random_range(1..5);
            let address = path(port).remote;
            match random.random_range(0..5) {
                0 => {
                    if clients.hear(&address, false, now).is_none() {
                        clients.admit(address, now, || Some(Session::default())).unwrap();
                    }
                    model.entry(port).or_default().0 = now;
                }
                1 => {
                    let is_first = clients.note_answer(&address, now);
                    assert_eq!(is_first, model.get(&port).is_some_and(|(_, answered)| !answered));
                    model.entry(port).and_modify(|client| *client = (now, true));
                    if is_first {
                        let (session, _) = clients.hear(&address, false, now).unwrap();
                        let payer = Account::keyless(&Default::default());
                        let legs = [port, 51820].map(|remote| Leg {
                            path: path(remote),
                            socket: RELAY,
                            matches: Match::Any,
                            payer: payer.clone(),
                        });
                        let flow = flows.open(Flow::new(FlowKind::Forward, legs, session.activity.clone()));
                        assert!(session.flow.set(flow).is_ok());
                    }
                }
                2 | 3 => {
                    if let Some(flow) = flows.all().iter().find(|flow| flow.legs[0].path == path(port)) {
                        flow.record(random.random_range(0..2), 1, 100, now);
                        model.insert(port, (now, true));
                    }
                }
                _ => {
                    now = now + CLIENT_IDLE / random.random_range(2..20);
                    clients.expire(now, last_seen);
                    model.retain(|_, (seen, answered)| {
                        now.since(*seen) < if *answered { CLIENT_IDLE } else { UNANSWERED_IDLE }
                    });
                }
            }
            let open = mirror.check(&flows, FlowKind::Forward);
            let mut ports: Vec<_> = open.iter().map(|flow| flow.legs[0].path.remote.port()).collect();
            ports.sort();
            assert!(model.iter().filter(|(_, (_, answered))| *answered).map(|(port, _)| port).eq(&ports));
            assert_eq!(clients.sessions().count(), model.len());
        }
        clients.expire(now + CLIENT_IDLE, last_seen);
        let [changes, closes] = mirror.finish();
        assert!(changes == 0 && closes > 3);
    }
}
