//! One peer-relay endpoint: two keys, and the paths that they have bound.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_common::sync::{AtomicU64, Mutex};
use relayd_common::{Moment, UdpPath, Volume};
use relayd_wire::key::{DiscoKey, NodeKey, SharedKey};

use crate::{Account, Activity, Flow, FlowKind, Flows, Leg, Match, OpenFlow};

relayd_common::reasons! {
    /// Why an endpoint ended.
    pub enum EndpointEnd {
        NeverBound = "never_bound",
        Idle = "idle",
        Disconnected = "disconnected",
        Revoked = "revoked",
    }
}

/// What the endpoints of one peer relay have in common.
#[derive(Clone, Default)]
pub(crate) struct Service {
    pub flows: Flows,
    pub port: u16,
}

/// The counterpart of udprelay's `serverEndpoint`. Every array holds the two sides, 0 and 1, in ascending order of their keys.
pub struct Endpoint {
    pub vni: u32,
    pub lamport_id: u64,
    pub keys: [DiscoKey; 2],
    /// Between each side and the server's disco key.
    pub shared: [SharedKey; 2],
    /// Who asked for it.
    pub owner: Option<Arc<Account>>,
    /// Charged for its traffic: the owner, or else a keyless account.
    pub payer: Arc<Account>,
    pub since: Moment,
    service: Service,
    /// Changes, under the lock, whenever its [`Bindings`] do.
    generation: AtomicU64,
    state: Mutex<State>,
    activity: Arc<Activity>,
}

#[derive(Default)]
struct State {
    /// When a client was last told that it has the bind lifetime.
    offered: Moment,
    sides: [Side; 2],
    parties: Vec<NodeKey>,
    flow: Option<OpenFlow>,
    ended: bool,
}

#[derive(Clone, Copy, Default)]
struct Side {
    path: Option<UdpPath>,
    /// The client's number for the handshake under way.
    handshake: Option<u32>,
    /// Handshakes completed.
    binds: u64,
}

/// What a shard needs in order to forward, good for as long as [`Endpoint::is_current`] says so.
#[derive(Clone, Copy, Debug)]
pub struct Bindings {
    generation: u64,
    pub paths: [Option<UdpPath>; 2],
    pub ended: bool,
}

impl Endpoint {
    pub(crate) fn new(
        vni: u32,
        lamport_id: u64,
        keys: [DiscoKey; 2],
        shared: [SharedKey; 2],
        owner: Option<Arc<Account>>,
        service: Service,
        now: Moment,
    ) -> Self {
        let parties = owner.iter().map(|owner| owner.key).collect();
        Self {
            vni,
            lamport_id,
            keys,
            shared,
            payer: owner.clone().unwrap_or_else(Account::keyless),
            owner,
            since: now,
            service,
            generation: AtomicU64::new(0),
            state: Mutex::new(State { offered: now, parties, ..State::default() }),
            activity: Arc::default(),
        }
    }

    pub fn snapshot(&self) -> Bindings {
        let state = self.state.lock();
        Bindings {
            generation: self.generation.load(Relaxed),
            paths: state.sides.map(|side| side.path),
            ended: state.ended,
        }
    }

    #[inline]
    pub fn is_current(&self, bindings: &Bindings) -> bool {
        self.generation.load(Acquire) == bindings.generation
    }

    /// Notes that a side has begun a handshake, in place of any other. Returns how many it has completed.
    pub fn begin_handshake(&self, side: usize, handshake: u32) -> u64 {
        let side = &mut self.state.lock().sides[side];
        side.handshake = Some(handshake);
        side.binds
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
        let mut state = self.state.lock();
        let Side { handshake: under_way, binds, .. } = state.sides[side];
        let accepted = under_way == Some(handshake) && verify(binds);
        if accepted {
            state.sides[side] = Side { path: Some(path), handshake: None, binds: binds + 1 };
            self.activity.record(side, 0, 0, now);
            self.generation.fetch_add(1, Release);
            self.publish(&mut state);
        }
        accepted
    }

    /// Opens or updates the flow, if both sides are bound. A handshake can finish after the end, and opens none.
    fn publish(&self, state: &mut State) {
        let [Some(first), Some(second)] = state.sides.map(|side| side.path) else { return };
        if state.ended {
            return;
        }
        let legs = [first, second].map(|path| Leg {
            path,
            port: self.service.port,
            matches: Match::Geneve(self.vni),
            payer: self.payer.clone(),
        });
        let keys = state.parties.clone();
        let flow = Flow { keys, ..Flow::new(FlowKind::PeerRelay, legs, self.activity.clone()) };
        match &mut state.flow {
            Some(open) => open.change(|current| *current = flow),
            None => state.flow = Some(self.service.flows.open(flow)),
        }
    }

    /// Counts what a side sent, for the endpoint and its payer. That also keeps it alive.
    #[inline]
    pub fn record(&self, side: usize, packets: u64, bytes: u64, now: Moment) {
        self.activity.record(side, packets, bytes, now);
        self.payer.count_relayed(packets, bytes);
    }

    pub fn last_seen(&self, side: usize) -> Moment {
        self.activity.last_seen(side)
    }

    pub fn received(&self, side: usize) -> &Volume {
        self.activity.received(side)
    }

    pub(crate) fn parties(&self) -> Vec<NodeKey> {
        self.state.lock().parties.clone()
    }

    /// Adds the keys that are new, while it has fewer than `most`. Says whether all of `keys` are parties now.
    pub(crate) fn add_parties(&self, keys: &[NodeKey], most: usize) -> bool {
        let mut state = self.state.lock();
        let before = state.parties.len();
        for key in keys {
            if state.parties.len() < most && !state.parties.contains(key) {
                state.parties.push(*key);
            }
        }
        if state.parties.len() > before {
            self.publish(&mut state);
        }
        keys.iter().all(|key| state.parties.contains(key))
    }

    pub(crate) fn offer_again(&self, now: Moment) {
        self.state.lock().offered = now;
    }

    /// When it ends if nothing more happens, and why. Follows udprelay's `isExpiredLocked`.
    pub(crate) fn deadline(&self) -> (Moment, EndpointEnd) {
        let state = self.state.lock();
        if state.sides.iter().all(|side| side.path.is_some()) {
            (self.last_seen(0).min(self.last_seen(1)) + STEADY_STATE_LIFETIME, EndpointEnd::Idle)
        } else {
            (state.offered + BIND_LIFETIME, EndpointEnd::NeverBound)
        }
    }

    pub(crate) fn end(&self) {
        let mut state = self.state.lock();
        state.ended = true;
        self.generation.fetch_add(1, Release);
        state.flow = None;
    }
}
