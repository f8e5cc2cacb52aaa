//! A flow: a proven pair of UDP addresses, whichever service proved it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use relayd_common::sync::AtomicU64;
use relayd_common::{Moment, UdpPath, Volume};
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
    /// Some datagram that matches must also go elsewhere, as when hub indices collide. Only the shard may forward it.
    pub is_ambiguous: bool,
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
            is_ambiguous: false,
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
