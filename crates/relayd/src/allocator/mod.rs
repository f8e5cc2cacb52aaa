//! Gives peer-relay endpoints to users of the client library, who ask over DERP at the server's own key.

mod conversation;
mod desk;
mod petition;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Tally;
use relayd_common::limits::allocator::{ENDED_KEPT, REATTACH};
use relayd_sessions::{Endpoints, Traits};
use relayd_wire::key::SecretKey;

pub(crate) use self::conversation::answer_packets;
use self::desk::{Desk, Refusal};
pub(crate) use self::petition::Petition;
use crate::builder::Settings;
use crate::context::Context;
use crate::{Builder, DiscoKey, NodeKey, Stats};

impl Builder {
    /// Lets clients whom no source of admission knows ask for peer-relay endpoints, as `relayd-client` does.
    ///
    /// A key that a tailnet admitted still needs that tailnet's grant, and one that got in only because its
    /// verify URL was unreachable gets no endpoint.
    pub fn allocate_for_anyone(mut self, allocate: bool) -> Self {
        self.0.allocate_for_anyone = allocate;
        self
    }
}

pub(crate) struct Allocator {
    /// Requests are sealed to it. None unless both DERP and the peer relay are on.
    secret: Option<SecretKey>,
    for_anyone: AtomicBool,
    /// By VNI, who asked for an endpoint and whom they named as its other side.
    sides: Mutex<BTreeMap<u32, [NodeKey; 2]>>,
    refusals: Tally<Refusal>,
}

impl Allocator {
    pub fn new(settings: &Settings) -> Self {
        Self {
            secret: settings.derp.and(settings.peer_relay).map(|_| SecretKey::generate()),
            for_anyone: AtomicBool::new(settings.allocate_for_anyone),
            sides: Mutex::default(),
            refusals: Tally::default(),
        }
    }

    pub fn reload(&self, settings: &Settings) {
        self.for_anyone.store(settings.allocate_for_anyone, Relaxed);
    }

    /// What the server-info announces.
    pub fn key(&self) -> Option<DiscoKey> {
        self.secret.as_ref().map(SecretKey::disco_key)
    }

    /// The VNIs of the endpoints that `key` is a side of. Some may have ended.
    pub fn endpoints_of(&self, key: &NodeKey) -> Vec<u32> {
        self.sides.lock().iter().filter(|(_, sides)| sides.contains(key)).map(|(&vni, _)| vni).collect()
    }

    pub fn sides_of(&self, vni: u32) -> impl Iterator<Item = NodeKey> + use<> {
        self.sides.lock().get(&vni).copied().into_iter().flatten()
    }

    /// The first request counts, so that neither side can take its own name off.
    fn note_sides(&self, vni: u32, keys: [NodeKey; 2], endpoints: &Endpoints) {
        let mut sides = self.sides.lock();
        sides.entry(vni).or_insert(keys);
        if sides.len() > 2 * endpoints.count() + ENDED_KEPT {
            sides.retain(|&vni, _| endpoints.get(vni).is_some());
        }
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.add_drops("allocator", &self.refusals);
    }
}

/// Answers requests until the relay stops.
pub(crate) async fn serve(context: Arc<Context>) {
    let Some(secret) = &context.allocator.secret else { return };
    let (mut desk, traits) = (Desk::new(&context, secret), Traits { resident: true, ..Traits::default() });
    while !context.stopping.is_cancelled() {
        let problem = match crate::derp::attach(&context, context.identity.key.node_key(), None, traits).await
        {
            Ok(stream) => {
                let answer = |from, packet: &[u8]| desk.answer(from, packet);
                let Err(problem) =
                    answer_packets(stream, Vec::new(), Vec::new(), Duration::MAX, answer).await;
                problem
            }
            Err(error) => error.to_string(),
        };
        if !context.stopping.is_cancelled() {
            tracing::warn!("clients cannot ask for endpoints just now: {problem}");
        }
        tokio::time::sleep(REATTACH).await;
    }
}
