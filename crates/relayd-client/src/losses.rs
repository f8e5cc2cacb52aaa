//! Counts what the client drops.

use hashlink::LruCache;
use parking_lot::Mutex;
use relayd_common::limits::client::PEERS;
use relayd_common::{Reason, Tally, reasons};
use relayd_wire::key::NodeKey;

reasons! {
    /// Why the client dropped a datagram.
    pub(crate) enum Loss {
        Disconnected = "disconnected",
        Stale = "stale",
        SendQueueFull = "send_queue_full",
        ReceiveQueueFull = "receive_queue_full",
        ControlQueueFull = "control_queue_full",
        TooLarge = "too_large",
        NotAllowed = "not_allowed",
        HandshakeFailed = "handshake_failed",
    }
}

pub(crate) struct Losses {
    by_reason: Tally<Loss>,
    by_peer: Mutex<LruCache<NodeKey, u64>>,
}

impl Default for Losses {
    fn default() -> Self {
        Self { by_reason: Tally::default(), by_peer: Mutex::new(LruCache::new(PEERS)) }
    }
}

impl Losses {
    /// `peer` is whom they were for or from.
    pub fn add(&self, loss: Loss, peer: Option<NodeKey>, count: u64) {
        self.by_reason.add(loss, count);
        if let Some(peer) = peer.filter(|_| count > 0) {
            let mut by_peer = self.by_peer.lock();
            let before = by_peer.get(&peer).copied().unwrap_or(0);
            by_peer.insert(peer, before + count);
        }
    }

    pub fn of(&self, peer: &NodeKey) -> u64 {
        self.by_peer.lock().peek(peer).copied().unwrap_or(0)
    }

    pub fn by_reason(&self) -> Vec<(&'static str, u64)> {
        Loss::ALL.iter().map(|&loss| (loss.label(), self.by_reason.get(loss))).collect()
    }
}
