//! Who sends how fast. The packet path keeps only totals, so a rate is the difference between two requests' looks.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::operator::TOP_TALKERS;
use relayd_wire::status::{Client, Endpoint, FlowRate, Pair, Sample, Talker};
use tokio::sync::Mutex;

use crate::report::reporter::{PATH_IN_USE, is_in_use};
use crate::report::snapshot::Snapshot;
use crate::{ClientSession, EndpointSide, Machine, Sessions, Stats};

/// Between two points of the status page's charts.
pub(super) const SAMPLE: Duration = Duration::from_secs(5);
/// Points that the status page's charts keep.
const SAMPLES: usize = 720;
/// The shortest and the longest time over which a client's rate is measured.
const RATE_WINDOW: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];

/// Each list is whole, the busiest first.
pub(super) struct Activity {
    pub clients: Vec<Client>,
    pub endpoints: Vec<Endpoint>,
    pub flows: Vec<FlowRate>,
    pub pairs: Vec<Pair>,
    pub top_talkers: Vec<Talker>,
}

#[derive(PartialEq, Eq, Hash)]
enum Sender {
    /// By its route's generation.
    Connection(u32),
    /// By its VNI and its side.
    Endpoint(u32, usize),
    Flow(u64),
    /// By its place in the hub's list.
    Member(usize),
}

/// The bytes that each sender had sent at one time.
#[derive(Default)]
struct Look {
    at: Moment,
    totals: HashMap<Sender, u64>,
}

/// The last two looks that are far enough apart, the older first.
#[derive(Default)]
pub(super) struct Rates(Mutex<Option<[Look; 2]>>);

impl Rates {
    /// Returns the snapshot that the rates end at. `take` gives one with every detail.
    pub async fn measure(&self, take: impl Fn() -> Snapshot) -> (Snapshot, Activity) {
        let [shortest, longest] = RATE_WINDOW;
        let mut kept = self.0.lock().await;
        let mut snapshot = take();
        let (before, newer) = match kept.take() {
            Some([older, newer]) if snapshot.at.since(newer.at) < shortest => (older, Some(newer)),
            Some([_, newer]) if snapshot.at.since(newer.at) < longest => (newer, None),
            _ => {
                let (_, first) = look(&snapshot, &Look::default());
                drop(snapshot);
                tokio::time::sleep(shortest).await;
                snapshot = take();
                (first, None)
            }
        };
        let (activity, latest) = look(&snapshot, &before);
        *kept = Some([before, newer.unwrap_or(latest)]);
        (snapshot, activity)
    }
}

/// In whole tenths.
pub(super) fn rate(before: u64, after: u64, elapsed: Duration) -> f64 {
    (after.saturating_sub(before) as f64 / elapsed.as_secs_f64().max(1e-3) * 10.0).round() / 10.0
}

fn look(snapshot: &Snapshot, before: &Look) -> (Activity, Look) {
    let now = snapshot.at;
    let mut totals = HashMap::new();
    let mut rate_of = |sender, bytes| {
        let earlier = before.totals.get(&sender).copied().unwrap_or(0);
        totals.insert(sender, bytes);
        rate(earlier, bytes, now.since(before.at))
    };
    let mut pairs = Pairs::default();
    let mut top_talkers = Vec::new();
    let endpoints = endpoints(&snapshot.sessions, &mut rate_of, &mut pairs, &mut top_talkers);
    let clients = clients(&snapshot.sessions, &mut rate_of, &mut pairs);
    let flows = flows(&snapshot.sessions, &mut rate_of, &mut pairs);

    top_talkers.extend(clients.iter().take(TOP_TALKERS).map(|client| Talker {
        name: client.key.to_string(),
        key: Some(client.key.to_string()),
        machine: client.machine.clone(),
        address: Some(client.address),
        tenant: client.tenant.clone(),
        path: if client.path == "mesh" { "mesh" } else { "derp" }.into(),
        bytes_per_second: client.bytes_per_second,
    }));
    let forwarded = flows.iter().filter(|flow| flow.path == "wireguard_forward");
    top_talkers.extend(forwarded.take(TOP_TALKERS).map(|flow| Talker {
        name: flow.names[0].clone(),
        key: None,
        machine: None,
        address: Some(flow.addresses[0]),
        tenant: None,
        path: flow.path.clone(),
        bytes_per_second: flow.bytes_per_second,
    }));
    top_talkers.extend(snapshot.sessions.hub_members.iter().cloned().enumerate().map(|(place, member)| {
        Talker {
            name: member.public_key.clone(),
            key: Some(member.public_key),
            machine: member.machine,
            address: member.address,
            tenant: Some(member.group),
            path: "wireguard_hub".into(),
            bytes_per_second: rate_of(Sender::Member(place), member.received.bytes),
        }
    }));
    top_talkers.retain(|talker| talker.bytes_per_second > 0.0);
    top_talkers.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
    top_talkers.truncate(TOP_TALKERS);
    (Activity { clients, endpoints, flows, pairs: pairs.finish(), top_talkers }, Look { at: now, totals })
}

fn endpoints(
    sessions: &Sessions,
    rate_of: &mut impl FnMut(Sender, u64) -> f64,
    pairs: &mut Pairs,
    talkers: &mut Vec<Talker>,
) -> Vec<Endpoint> {
    let name = |side: &EndpointSide| match (&side.machine, side.node_key, side.address) {
        (Some(machine), ..) => machine.name().to_owned(),
        (None, Some(key), _) => key.to_string(),
        (None, None, address) => address.map(|address| address.to_string()).unwrap_or_default(),
    };
    let mut endpoints = Vec::new();
    for session in &sessions.endpoints {
        let vni = session.vni;
        let rates =
            [0, 1].map(|side| rate_of(Sender::Endpoint(vni, side), session.sides[side].received.bytes));
        let bytes_per_second = rates[0] + rates[1];
        if is_in_use(session) {
            pairs.add(session.sides.each_ref().map(name), "peer_relay", bytes_per_second);
        }
        let busier = &session.sides[usize::from(rates[1] > rates[0])];
        talkers.extend((bytes_per_second > 0.0).then(|| Talker {
            name: format!("endpoint {vni}"),
            key: busier.node_key.map(|key| key.to_string()),
            machine: busier.machine.clone(),
            address: busier.address,
            tenant: session.tenant.clone(),
            path: "peer_relay".into(),
            bytes_per_second,
        }));
        endpoints.push(Endpoint {
            vni,
            stage: session.stage().into(),
            tenant: session.tenant.clone(),
            addresses: session.sides.each_ref().map(|side| side.address),
            machines: session.sides.each_ref().map(|side| side.machine.clone()),
            age_seconds: session.age.as_secs(),
            bytes: session.sides.iter().map(|side| side.received.bytes).sum(),
            bytes_per_second,
        });
    }
    endpoints.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second).then(b.bytes.cmp(&a.bytes)));
    endpoints
}

fn flows(
    sessions: &Sessions,
    rate_of: &mut impl FnMut(Sender, u64) -> f64,
    pairs: &mut Pairs,
) -> Vec<FlowRate> {
    let mut flows = Vec::new();
    for session in &sessions.flows {
        let bytes = session.received[0].bytes + session.received[1].bytes;
        let bytes_per_second = rate_of(Sender::Flow(session.id), bytes);
        if session.idle < PATH_IN_USE {
            pairs.add(session.names.clone(), session.service, bytes_per_second);
        }
        flows.push(FlowRate {
            path: session.service.into(),
            names: session.names.clone(),
            addresses: session.addresses,
            tenant: session.tenant.clone(),
            idle_seconds: session.idle.as_secs(),
            bytes,
            bytes_per_second,
        });
    }
    flows.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second).then(b.bytes.cmp(&a.bytes)));
    flows
}

fn clients(
    sessions: &Sessions,
    rate_of: &mut impl FnMut(Sender, u64) -> f64,
    pairs: &mut Pairs,
) -> Vec<Client> {
    let name = |it: &ClientSession| {
        it.machine.as_ref().map(Machine::name).map_or_else(|| it.key.to_string(), String::from)
    };
    let by_generation: HashMap<_, _> =
        sessions.clients.iter().map(|client| (client.generation, client)).collect();
    let mut clients = Vec::new();
    for session in &sessions.clients {
        let path = match (session.is_mesh, session.on_peer_relay) {
            (true, _) => "mesh",
            (false, true) => "peer_relay",
            (false, false) => "derp",
        };
        let bytes_per_second = rate_of(Sender::Connection(session.generation), session.received.bytes);
        let peer = session.last_peer.and_then(|generation| by_generation.get(&generation));
        if let Some(peer) = peer.filter(|peer| bytes_per_second > 0.0 && !peer.is_mesh && !session.is_mesh) {
            pairs.add([name(session), name(peer)], "derp", bytes_per_second);
        }
        clients.push(Client {
            key: session.key,
            machine: session.machine.clone(),
            address: session.address,
            tenant: session.tenant.clone(),
            path: path.into(),
            age_seconds: session.age.as_secs(),
            bytes: session.received.bytes,
            bytes_per_second,
        });
    }
    clients.sort_by(|a, b| {
        b.bytes_per_second.total_cmp(&a.bytes_per_second).then((b.bytes, a.key).cmp(&(a.bytes, b.key)))
    });
    clients
}

// Who is talking to whom, and on which path.

/// For each two names, the rate on each path.
#[derive(Default)]
pub(super) struct Pairs(BTreeMap<[String; 2], BTreeMap<&'static str, f64>>);

impl Pairs {
    pub fn add(&mut self, mut names: [String; 2], path: &'static str, bytes_per_second: f64) {
        names.sort();
        *self.0.entry(names).or_default().entry(path).or_default() += bytes_per_second;
    }

    /// The busiest first. Clients probe one path while they use another, so each has the path that carries most.
    pub fn finish(self) -> Vec<Pair> {
        let pair = |(names, paths): (_, BTreeMap<&str, f64>)| {
            let (path, _) = paths.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
            Some(Pair { names, path: (*path).to_owned(), bytes_per_second: paths.values().sum() })
        };
        let mut pairs: Vec<_> = self.0.into_iter().filter_map(pair).collect();
        pairs.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
        pairs
    }
}

// Throughput and drops over the last hour.

/// Totals since the start, each with its time: the bytes of DERP, the peer relay and WireGuard, and drops.
#[derive(Default)]
pub(super) struct Timeline(VecDeque<(Moment, [u64; 4])>);

impl Timeline {
    pub fn note(&mut self, stats: &Stats, now: Moment) {
        if self.0.len() > SAMPLES {
            self.0.pop_front();
        }
        let wireguard = stats.wireguard_forwarded.bytes + stats.wireguard_hub_forwarded.bytes;
        let drops = stats.drops.iter().map(|row| row.packets).sum();
        // What is bridged is the peer relay's, and must show only once.
        let derp = stats.derp_sent.bytes.saturating_sub(stats.bridged.bytes);
        self.0.push_back((now, [derp, stats.peer_relay_forwarded.bytes, wireguard, drops]));
    }

    pub fn samples(&self, now: Moment) -> Vec<Sample> {
        let steps = self.0.iter().zip(self.0.iter().skip(1));
        steps
            .map(|((start, before), (end, after))| {
                let rate = |at: usize| super::talkers::rate(before[at], after[at], end.since(*start));
                Sample {
                    age_seconds: now.since(*end).as_secs(),
                    derp_bytes_per_second: rate(0),
                    peer_relay_bytes_per_second: rate(1),
                    wireguard_bytes_per_second: rate(2),
                    drops_per_second: rate(3),
                }
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn totals_become_rates_and_only_the_last_hour_is_kept() {
        let (mut timeline, mut stats, mut now) = (Timeline::default(), Stats::default(), Moment::START);
        for _ in 0..2 * SAMPLES {
            now = now + SAMPLE;
            stats.derp_sent.bytes += 5000;
            stats.add_drop("derp", "stale", 10);
            timeline.note(&stats, now);
        }
        let samples = timeline.samples(now);
        let newest = Sample { derp_bytes_per_second: 1000.0, drops_per_second: 2.0, ..Sample::default() };
        assert_eq!((samples.len(), samples[0].age_seconds, samples[SAMPLES - 1]), (SAMPLES, 3595, newest));
    }
}
