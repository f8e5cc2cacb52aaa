//! Who sends how fast. The packet path keeps only totals, so a rate is the difference between two requests' looks.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::operator::{RATE_WINDOW, TOP_TALKERS};
use relayd_wire::status::{Client, Endpoint, Talker};
use tokio::sync::Mutex;

use crate::NodeKey;
use crate::context::Context;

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
    pub async fn measure(&self, context: &Context) -> Activity {
        let (mut kept, [shortest, longest]) = (self.0.lock().await, RATE_WINDOW);
        let age = |look: &Look| context.clock.now().since(look.at);
        let (before, newer) = match kept.take() {
            Some([older, newer]) if age(&newer) < shortest => (older, Some(newer)),
            Some([_, newer]) if age(&newer) < longest => (newer, None),
            _ => {
                let (_, first) = look(context, &Look::default());
                tokio::time::sleep(shortest).await;
                (first, None)
            }
        };
        let (activity, latest) = look(context, &before);
        *kept = Some([before, newer.unwrap_or(latest)]);
        activity
    }
}

/// In whole tenths.
pub(super) fn rate(before: u64, after: u64, elapsed: Duration) -> f64 {
    (after.saturating_sub(before) as f64 / elapsed.as_secs_f64().max(1e-3) * 10.0).round() / 10.0
}

fn look(context: &Context, before: &Look) -> (Activity, Look) {
    let (now, mut totals) = (context.clock.now(), HashMap::new());
    let mut rate_of = |sender, bytes| {
        let earlier = before.totals.get(&sender).copied().unwrap_or(0);
        totals.insert(sender, bytes);
        rate(earlier, bytes, now.since(before.at))
    };
    let (endpoints, on_udp) = endpoints(context, now, &mut rate_of);
    let clients = clients(context, now, &on_udp, &mut rate_of);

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
    top_talkers.extend(context.wireguard.hub_members().into_iter().enumerate().map(|(place, member)| {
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

/// Also the keys that are known to be a side of one that is relaying.
fn endpoints(
    context: &Context,
    now: Moment,
    rate_of: &mut impl FnMut(Sender, u64) -> f64,
) -> (Vec<Endpoint>, HashSet<NodeKey>) {
    let (mut endpoints, mut on_udp) = (Vec::new(), HashSet::new());
    for session in context.udp.sessions(&context.table, now) {
        let (vni, stage) = (session.vni, session.stage());
        if stage == "relaying" {
            on_udp.extend(context.allocator.sides_of(vni).chain(context.tailnets.sides_of(vni)));
        }
        let bytes = session.sides.iter().map(|side| side.received.bytes).sum();
        endpoints.push(Endpoint {
            vni,
            stage: stage.into(),
            tenant: session.tenant,
            addresses: session.sides.map(|side| side.address),
            age_seconds: session.age.as_secs(),
            bytes,
            bytes_per_second: rate_of(Sender::Endpoint(vni), bytes),
        });
    }
    endpoints.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second).then(b.bytes.cmp(&a.bytes)));
    (endpoints, on_udp)
}

fn clients(
    context: &Context,
    now: Moment,
    on_udp: &HashSet<NodeKey>,
    rate_of: &mut impl FnMut(Sender, u64) -> f64,
) -> Vec<Client> {
    let mut clients = Vec::new();
    for (connection, _) in context.table.connections() {
        let (key, bytes) = (connection.account.key, connection.received.bytes.get());
        let path = match (connection.is_mesh(), on_udp.contains(&key)) {
            (true, _) => "mesh",
            (false, true) => "peer_relay",
            (false, false) => "derp",
        };
        clients.push(Client {
            key,
            address: connection.address,
            tenant: connection.account.tenant().as_deref().map(str::to_owned),
            path: path.into(),
            age_seconds: now.since(connection.since).as_secs(),
            bytes,
            bytes_per_second: rate_of(Sender::Connection(connection.route.generation()), bytes),
        });
    }
    clients.sort_by(|a, b| {
        b.bytes_per_second.total_cmp(&a.bytes_per_second).then((b.bytes, a.key).cmp(&(a.bytes, b.key)))
    });
    clients
}
