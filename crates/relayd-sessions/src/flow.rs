//! A flow: a proven pair of UDP addresses, whichever service proved it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use relayd_common::sync::{AtomicU64, Mutex};
use relayd_common::{Moment, Reason, UdpPath, Volume};
use relayd_wire::key::NodeKey;

use crate::{Account, Protocol};

relayd_common::reasons! {
    /// The service that a flow belongs to.
    pub enum FlowKind {
        PeerRelay = "peer_relay",
        Hub = "wireguard_hub",
        Forward = "wireguard_forward",
    }
}

/// Which of the datagrams from one address belong to a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Match {
    /// Geneve data with this VNI.
    Geneve(u32),
    /// WireGuard transport data for this receiver index.
    WireGuardIndex(u32),
    /// Any WireGuard transport data.
    WireGuardData,
    Any,
}

/// One side of a flow.
#[derive(Clone, Debug)]
pub struct Leg {
    pub path: UdpPath,
    /// What the relay's socket for this side is bound to.
    pub socket: SocketAddr,
    /// Which datagrams from this side belong to the flow.
    pub matches: Match,
    /// Charged for what this side sends.
    pub payer: Arc<Account>,
}

impl Leg {
    /// The address that this side sends to. Only a socket for all addresses reports it in the path.
    pub fn local(&self) -> SocketAddr {
        SocketAddr::new(self.path.local.unwrap_or(self.socket.ip().to_canonical()), self.socket.port())
    }
}

/// What each side has sent, and when. The sides usually arrive on different shards, so each has its own cache line.
#[derive(Debug, Default)]
pub struct Activity([CachePadded<SideActivity>; 2]);

#[derive(Debug, Default)]
struct SideActivity {
    last_seen_micros: AtomicU64,
    received: Volume,
}

impl Activity {
    /// Counts what a side sent, and marks it as seen even if that is nothing.
    #[inline]
    pub fn record(&self, side: usize, packets: u64, bytes: u64, now: Moment) {
        self.0[side].last_seen_micros.store(now.as_micros(), Relaxed);
        self.0[side].received.add(packets, bytes);
    }

    pub fn last_seen(&self, side: usize) -> Moment {
        Moment::from_micros(self.0[side].last_seen_micros.load(Relaxed))
    }

    pub fn received(&self, side: usize) -> &Volume {
        &self.0[side].received
    }
}

/// One version of a flow. A change makes a new one with the same `id` and `activity`.
#[derive(Clone, Debug)]
pub struct Flow {
    /// Unique within the process, and zero until the flow is opened.
    pub id: u64,
    pub kind: FlowKind,
    pub legs: [Leg; 2],
    /// The node or WireGuard keys that are known to be its parties.
    pub keys: Vec<NodeKey>,
    /// A fixed end that traffic does not move. Only the hub has one.
    pub expires: Option<Moment>,
    /// Only the shard may forward it: some datagrams must go elsewhere, as when it is bridged or hub indices collide.
    pub needs_shard: bool,
    /// The address of the forwarded port that it belongs to.
    pub listen: Option<SocketAddr>,
    pub activity: Arc<Activity>,
}

impl Flow {
    pub fn new(kind: FlowKind, legs: [Leg; 2], activity: Arc<Activity>) -> Self {
        Self {
            id: 0,
            kind,
            legs,
            keys: Vec::new(),
            expires: None,
            needs_shard: false,
            listen: None,
            activity,
        }
    }

    /// Counts traffic from `side` as if a shard had forwarded it. It charges no rate or quota. A report of
    /// nothing changes nothing, so polling a counter does not keep a flow alive.
    #[inline]
    pub fn record(&self, side: usize, packets: u64, bytes: u64, now: Moment) {
        if packets > 0 || bytes > 0 {
            self.activity.record(side, packets, bytes, now);
            let protocol = match self.kind {
                FlowKind::PeerRelay => Protocol::PeerRelay,
                FlowKind::Hub => Protocol::Hub,
                FlowKind::Forward => Protocol::Forward,
            };
            self.legs[side].payer.count_relayed(protocol, packets, bytes);
        }
    }
}

// The open flows of every UDP service, and the stream of their changes.

#[derive(Clone, Copy, Debug)]
pub enum FlowEvent<'a> {
    Opened(&'a Arc<Flow>),
    Changed { before: &'a Arc<Flow>, after: &'a Arc<Flow> },
    Closed(&'a Arc<Flow>),
}

pub trait FlowListener: Send + Sync {
    /// Called in order, under the locks of the flow's store and of [`Flows`]. So neither this nor the listener's
    /// `Drop` may call into those, and it should be quick.
    fn on_flow(&self, event: FlowEvent<'_>);
}

/// A handle to the registry. Forwarding never takes its lock, and the stores' own limits bound its size.
#[derive(Clone, Default)]
pub struct Flows(Arc<Mutex<Registry>>);

#[derive(Default)]
struct Registry {
    by_id: BTreeMap<u64, Arc<Flow>>,
    by_key: BTreeSet<(NodeKey, u64)>,
    counts: [usize; FlowKind::ALL.len()],
    listeners: Vec<Weak<dyn FlowListener>>,
    last_id: u64,
}

impl Flows {
    /// Gives the flow its ID and publishes it. It stays open until the result is dropped.
    #[must_use]
    pub fn open(&self, mut flow: Flow) -> OpenFlow {
        let mut registry = self.0.lock();
        registry.last_id += 1;
        flow.id = registry.last_id;
        let flow = Arc::new(flow);
        registry.insert(&flow);
        registry.publish(FlowEvent::Opened(&flow));
        OpenFlow { flows: self.clone(), flow }
    }

    pub fn get(&self, id: u64) -> Option<Arc<Flow>> {
        self.0.lock().by_id.get(&id).cloned()
    }

    /// The oldest first.
    pub fn all(&self) -> Vec<Arc<Flow>> {
        self.0.lock().by_id.values().cloned().collect()
    }

    /// The flows that `key` is a party to, the oldest first.
    pub fn of_key(&self, key: &NodeKey) -> Vec<Arc<Flow>> {
        let registry = self.0.lock();
        let entries = registry.by_key.range((*key, 0)..=(*key, u64::MAX));
        entries.filter_map(|(_, id)| registry.by_id.get(id).cloned()).collect()
    }

    pub fn count(&self, kind: FlowKind) -> usize {
        self.0.lock().counts[kind.index()]
    }

    /// Replays the open flows as [`FlowEvent::Opened`], and then reports every event while the listener lives.
    pub fn subscribe(&self, listener: Weak<dyn FlowListener>) {
        let Some(subscriber) = listener.upgrade() else { return };
        let mut registry = self.0.lock();
        for flow in registry.by_id.values() {
            subscriber.on_flow(FlowEvent::Opened(flow));
        }
        registry.listeners.push(listener);
    }
}

impl Registry {
    fn insert(&mut self, flow: &Arc<Flow>) {
        self.by_id.insert(flow.id, flow.clone());
        self.by_key.extend(flow.keys.iter().map(|key| (*key, flow.id)));
        self.counts[flow.kind.index()] += 1;
    }

    fn remove(&mut self, flow: &Flow) {
        self.by_id.remove(&flow.id);
        for key in &flow.keys {
            self.by_key.remove(&(*key, flow.id));
        }
        self.counts[flow.kind.index()] -= 1;
    }

    fn publish(&mut self, event: FlowEvent<'_>) {
        self.listeners.retain(|listener| listener.upgrade().map(|alive| alive.on_flow(event)).is_some());
    }
}

/// A store's hold on an open flow. Dropping it closes the flow.
pub struct OpenFlow {
    flows: Flows,
    flow: Arc<Flow>,
}

impl OpenFlow {
    pub fn flow(&self) -> Arc<Flow> {
        self.flow.clone()
    }

    /// Publishes an edited copy under the same ID.
    pub fn change(&mut self, edit: impl FnOnce(&mut Flow)) {
        let mut edited = Flow::clone(&self.flow);
        edit(&mut edited);
        edited.id = self.flow.id;
        let before = std::mem::replace(&mut self.flow, Arc::new(edited));
        let mut registry = self.flows.0.lock();
        registry.remove(&before);
        registry.insert(&self.flow);
        registry.publish(FlowEvent::Changed { before: &before, after: &self.flow });
    }
}

impl Drop for OpenFlow {
    fn drop(&mut self) {
        let mut registry = self.flows.0.lock();
        registry.remove(&self.flow);
        registry.publish(FlowEvent::Closed(&self.flow));
    }
}
