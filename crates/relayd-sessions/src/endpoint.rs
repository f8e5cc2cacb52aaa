//! One peer-relay endpoint: two keys, and the paths that they have bound.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;
use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_common::sync::{AtomicU64, Mutex};
use relayd_common::{Moment, UdpPath, Volume};
use relayd_wire::key::{DiscoKey, SharedKey};

use crate::Account;
use crate::metering::{Meter, Payer};

relayd_common::reasons! {
    /// Why an endpoint ended.
    pub enum EndpointEnd {
        NeverBound = "never_bound",
        Idle = "idle",
        Disconnected = "disconnected",
        Revoked = "revoked",
    }
}

/// Every array holds the two sides, 0 and 1, in ascending order of their keys.
pub struct Endpoint {
    pub vni: u32,
    pub lamport_id: u64,
    pub keys: [DiscoKey; 2],
    /// Between each side and the server's disco key.
    pub shared: [SharedKey; 2],
    /// Who asked for it, and is charged for its traffic.
    pub owner: Option<Arc<Account>>,
    pub since: Moment,
    /// Charged if there is no owner.
    meter: Meter,
    /// Changes, under the lock, whenever a [`Snapshot`] would.
    generation: AtomicU64,
    state: Mutex<State>,
    /// The sides usually arrive on different shards, so each writes a cache line of its own.
    activity: [CachePadded<Activity>; 2],
}

#[derive(Default)]
struct State {
    /// When a client was last told that it has the bind lifetime.
    offered: Moment,
    legs: [Leg; 2],
    ended: bool,
}

#[derive(Clone, Copy, Default)]
struct Leg {
    path: Option<UdpPath>,
    /// The client's number for the handshake under way.
    handshake: Option<u32>,
    /// Handshakes completed.
    binds: u64,
}

#[derive(Default)]
struct Activity {
    last_seen_micros: AtomicU64,
    received: Volume,
}

/// What a shard needs in order to forward, good for as long as [`Endpoint::is_current`] says so.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot {
    generation: u64,
    pub paths: [Option<UdpPath>; 2],
    pub ended: bool,
}

impl Payer for Endpoint {
    #[inline]
    fn meter(&self) -> &Meter {
        &self.meter
    }

    fn tenant(&self) -> Option<Arc<str>> {
        None
    }
}

impl Endpoint {
    pub(crate) fn new(
        vni: u32,
        lamport_id: u64,
        keys: [DiscoKey; 2],
        shared: [SharedKey; 2],
        owner: Option<Arc<Account>>,
        now: Moment,
    ) -> Self {
        let state = Mutex::new(State { offered: now, ..State::default() });
        let (meter, generation, activity) = Default::default();
        Self { vni, lamport_id, keys, shared, owner, since: now, meter, generation, state, activity }
    }

    pub fn snapshot(&self) -> Snapshot {
        let state = self.state.lock();
        Snapshot {
            generation: self.generation.load(Relaxed),
            paths: state.legs.map(|leg| leg.path),
            ended: state.ended,
        }
    }

    #[inline]
    pub fn is_current(&self, snapshot: &Snapshot) -> bool {
        self.generation.load(Acquire) == snapshot.generation
    }

    /// Notes that a side has begun a handshake, in place of any other. Returns how many it has completed.
    pub fn begin_handshake(&self, side: usize, handshake: u32) -> u64 {
        let leg = &mut self.state.lock().legs[side];
        leg.handshake = Some(handshake);
        leg.binds
    }

    /// Binds a side to `path`, if this handshake is the one under way and `verify` accepts it. `verify` is
    /// given what [`Self::begin_handshake`] returned.
    pub fn finish_handshake(
        &self,
        side: usize,
        handshake: u32,
        path: UdpPath,
        now: Moment,
        verify: impl FnOnce(u64) -> bool,
    ) -> bool {
        let leg = &mut self.state.lock().legs[side];
        let accepted = leg.handshake == Some(handshake) && verify(leg.binds);
        if accepted {
            *leg = Leg { path: Some(path), handshake: None, binds: leg.binds + 1 };
            self.record(side, 0, 0, now);
            self.generation.fetch_add(1, Release);
        }
        accepted
    }

    /// Counts what a side sent, which also keeps it alive.
    #[inline]
    pub fn record(&self, side: usize, packets: u64, bytes: u64, now: Moment) {
        self.activity[side].last_seen_micros.store(now.as_micros(), Relaxed);
        self.activity[side].received.add(packets, bytes);
    }

    pub fn last_seen(&self, side: usize) -> Moment {
        Moment::from_micros(self.activity[side].last_seen_micros.load(Relaxed))
    }

    pub fn received(&self, side: usize) -> &Volume {
        &self.activity[side].received
    }

    pub(crate) fn offer_again(&self, now: Moment) {
        self.state.lock().offered = now;
    }

    /// When it ends if nothing more happens, and why.
    pub(crate) fn deadline(&self) -> (Moment, EndpointEnd) {
        let state = self.state.lock();
        if state.legs.iter().all(|leg| leg.path.is_some()) {
            (self.last_seen(0).min(self.last_seen(1)) + STEADY_STATE_LIFETIME, EndpointEnd::Idle)
        } else {
            (state.offered + BIND_LIFETIME, EndpointEnd::NeverBound)
        }
    }

    pub(crate) fn end(&self) {
        let mut state = self.state.lock();
        state.ended = true;
        self.generation.fetch_add(1, Release);
    }
}
