//! The open flows of every UDP service, and the stream of their changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use relayd_common::Reason;
use relayd_common::sync::Mutex;
use relayd_wire::key::NodeKey;

use crate::{Flow, FlowKind};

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
        registry.by_id.values().for_each(|flow| subscriber.on_flow(FlowEvent::Opened(flow)));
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
