//! Who sends how fast. The packet path keeps only totals, so a rate is the difference between two requests' looks.

use std::collections::HashMap;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::operator::{RATE_WINDOW, TOP_TALKERS};
use relayd_wire::status::{Client, Endpoint, Talker};
use tokio::sync::Mutex;

use crate::Sessions;
use crate::report::snapshot::Snapshot;

/// Each list is whole, the busiest first.
pub(super) struct Activity {
    pub clients: Vec<Client>,
    pub endpoints: Vec<Endpoint>,
    pub top_talkers: Vec<Talker>,
}

#[derive(PartialEq, Eq, Hash)]
enum Sender {
    /// By its route's generation.
    Connection(u32),
    Endpoint(u32),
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
    let endpoints = endpoints(&snapshot.sessions, &mut rate_of);
    let clients = clients(&snapshot.sessions, &mut rate_of);

    let mut top_talkers = Vec::new();
    top_talkers.extend(clients.iter().take(TOP_TALKERS).map(|client| Talker {
        name: client.key.to_string(),
        address: Some(client.address),
        tenant: client.tenant.clone(),
        path: if client.path == "mesh" { "mesh" } else { "derp" }.into(),
        bytes_per_second: client.bytes_per_second,
    }));
    top_talkers.extend(endpoints.iter().take(TOP_TALKERS).map(|endpoint| Talker {
        name: format!("endpoint {}", endpoint.vni),
        address: endpoint.addresses.into_iter().flatten().next(),
        tenant: endpoint.tenant.clone(),
        path: "peer_relay".into(),
        bytes_per_second: endpoint.bytes_per_second,
    }));
    top_talkers.extend(snapshot.sessions.hub_members.iter().cloned().enumerate().map(|(place, member)| {
        Talker {
            name: member.public_key,
            address: member.address,
            tenant: Some(member.group),
            path: "wireguard_hub".into(),
            bytes_per_second: rate_of(Sender::Member(place), member.received.bytes),
        }
    }));
    top_talkers.retain(|talker| talker.bytes_per_second > 0.0);
    top_talkers.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
    top_talkers.truncate(TOP_TALKERS);
    (Activity { clients, endpoints, top_talkers }, Look { at: now, totals })
}

fn endpoints(sessions: &Sessions, rate_of: &mut impl FnMut(Sender, u64) -> f64) -> Vec<Endpoint> {
    let mut endpoints = Vec::new();
    for session in &sessions.endpoints {
        let vni = session.vni;
        let bytes = session.sides.iter().map(|side| side.received.bytes).sum();
        endpoints.push(Endpoint {
            vni,
            stage: session.stage().into(),
            tenant: session.tenant.clone(),
            addresses: session.sides.each_ref().map(|side| side.address),
            age_seconds: session.age.as_secs(),
            bytes,
            bytes_per_second: rate_of(Sender::Endpoint(vni), bytes),
        });
    }
    endpoints.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second).then(b.bytes.cmp(&a.bytes)));
    endpoints
}

fn clients(sessions: &Sessions, rate_of: &mut impl FnMut(Sender, u64) -> f64) -> Vec<Client> {
    let mut clients = Vec::new();
    for session in &sessions.clients {
        let path = match (session.is_mesh, session.on_peer_relay) {
            (true, _) => "mesh",
            (false, true) => "peer_relay",
            (false, false) => "derp",
        };
        clients.push(Client {
            key: session.key,
            address: session.address,
            tenant: session.tenant.clone(),
            path: path.into(),
            age_seconds: session.age.as_secs(),
            bytes: session.received.bytes,
            bytes_per_second: rate_of(Sender::Connection(session.generation), session.received.bytes),
        });
    }
    clients.sort_by(|a, b| {
        b.bytes_per_second.total_cmp(&a.bytes_per_second).then((b.bytes, a.key).cmp(&(a.bytes, b.key)))
    });
    clients
}
