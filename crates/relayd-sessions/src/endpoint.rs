//! One peer-relay endpoint: two keys, and the paths that they have bound.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_common::sync::{AtomicU64, Mutex};
use relayd_common::{Counter, Moment, UdpPath, Volume};
use relayd_steering::Way;
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey, SharedKey};

use crate::{Account, Activity, Flow, FlowKind, Flows, Journal, Leg, Match, OpenFlow, Protocol};

relayd_common::reasons! {
    /// Why an endpoint ended.
    pub enum EndpointEnd {
        NeverBound = "never_bound",
        Idle = "idle",
        Disconnected = "disconnected",
        Revoked = "revoked",
    }
}

/// What the shards have seen of one side's WireGuard messages while they looked at each.
#[derive(Debug, Default)]
pub struct Heard {
    /// Those that it has sent, by their counters, and those that came.
    pub numbered: Counter,
    pub came: Counter,
    /// Those as short as an acknowledgement.
    pub acknowledgements: Counter,
}

/// What the endpoints of one peer relay have in common.
#[derive(Clone)]
pub(crate) struct Service {
    pub flows: Flows,
    pub journal: Journal,
    pub socket: SocketAddr,
}

impl Default for Service {
    fn default() -> Self {
        Self { flows: Flows::default(), journal: Journal::default(), socket: ([0; 4], 0).into() }
    }
}

/// The counterpart of udprelay's `serverEndpoint`. Every array holds the two sides, 0 and 1, in ascending order of their keys.
pub struct Endpoint {
    pub vni: u32,
    pub lamport_id: u64,
    pub keys: [DiscoKey; 2],
    /// Its `ServerDisco`, which is that of the process that made it.
    pub server: Arc<SecretKey>,
    shared: [OnceLock<SharedKey>; 2],
    /// Who asked for it.
    pub owner: Option<Arc<Account>>,
    /// Charged for a side that has no account of its own: the owner, or else a keyless account.
    payer: Arc<Account>,
    side_accounts: [OnceLock<Arc<Account>>; 2],
    pub since: Moment,
    service: Service,
    /// Changes, under the lock, whenever its [`Bindings`] do.
    generation: AtomicU64,
    state: Mutex<State>,
    activity: Arc<Activity>,
    pub heard: [Heard; 2],
    /// Set while the bridge has it in view.
    pub is_steered: AtomicBool,
}

#[derive(Default)]
struct State {
    /// When a client was last told that it has the bind lifetime.
    offered: Moment,
    sides: [Side; 2],
    ways: [Way; 2],
    parties: Vec<NodeKey>,
    accounts: Vec<Arc<Account>>,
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
    challenged: Option<Moment>,
    /// From the last challenge to its answer.
    round_trip: Option<Duration>,
}

/// What a shard needs in order to forward, good for as long as [`Endpoint::is_current`] says so.
#[derive(Clone, Copy, Debug)]
pub struct Bindings {
    generation: u64,
    pub paths: [Option<UdpPath>; 2],
    pub ended: bool,
    /// By the sending side.
    pub ways: [Way; 2],
    /// Whether both sides are proven to be keys of this relay's table, so that it may be bridged.
    pub is_tied: bool,
}

/// All that another process needs to carry an endpoint on.
#[derive(Clone)]
pub struct EndpointImage {
    pub vni: u32,
    pub lamport_id: u64,
    pub keys: [DiscoKey; 2],
    pub server: Arc<SecretKey>,
    pub owner: Option<Arc<Account>>,
    pub parties: Vec<NodeKey>,
    pub since: Moment,
    pub offered: Moment,
    pub sides: [SideImage; 2],
}

#[derive(Clone, Copy, Default)]
pub struct SideImage {
    pub path: Option<UdpPath>,
    pub binds: u64,
    pub last_seen: Moment,
    /// Packets and bytes.
    pub received: (u64, u64),
}

impl Endpoint {
    /// If both sides have a path, its flow opens.
    pub(crate) fn new(image: EndpointImage, shared: [Option<SharedKey>; 2], service: Service) -> Self {
        let EndpointImage { vni, lamport_id, keys, server, owner, parties, since, offered, sides } = image;
        let activity = Arc::new(Activity::default());
        for (number, SideImage { last_seen, received: (packets, bytes), .. }) in sides.into_iter().enumerate()
        {
            activity.record(number, packets, bytes, last_seen);
        }
        let sides = sides.map(|SideImage { path, binds, .. }| Side { path, binds, ..Side::default() });
        let endpoint = Self {
            vni,
            lamport_id,
            keys,
            server,
            shared: shared.map(|shared| shared.map_or_else(OnceLock::new, OnceLock::from)),
            payer: owner.clone().unwrap_or_else(|| Account::keyless(&service.journal)),
            side_accounts: Default::default(),
            owner,
            since,
            service,
            generation: AtomicU64::new(0),
            state: Mutex::new(State { offered, parties, sides, ..State::default() }),
            activity,
            heard: Default::default(),
            is_steered: AtomicBool::new(false),
        };
        endpoint.publish(&mut endpoint.state.lock());
        endpoint
    }

    pub fn image(&self) -> EndpointImage {
        let state = self.state.lock();
        let side = |side: usize| SideImage {
            path: state.sides[side].path,
            binds: state.sides[side].binds,
            last_seen: self.last_seen(side),
            received: (self.received(side).packets.get(), self.received(side).bytes.get()),
        };
        EndpointImage {
            vni: self.vni,
            lamport_id: self.lamport_id,
            keys: self.keys,
            server: self.server.clone(),
            owner: self.owner.clone(),
            parties: state.parties.clone(),
            since: self.since,
            offered: self.offered(&state),
            sides: [side(0), side(1)],
        }
    }

    /// The key between a side and the server. A restored endpoint leaves that arithmetic to its next handshake.
    pub fn shared(&self, side: usize) -> &SharedKey {
        self.shared[side].get_or_init(|| self.server.shared_with(self.keys[side].as_bytes()))
    }

    /// Notes that a bound side now sends to another address of the relay's, from which it must be answered.
    #[cold]
    pub fn set_local(&self, side: usize, local: Option<IpAddr>) {
        let mut state = self.state.lock();
        if let Some(path) = &mut state.sides[side].path {
            path.local = local;
        }
        self.generation.fetch_add(1, Release);
        self.publish(&mut state);
    }

    pub fn snapshot(&self) -> Bindings {
        let state = self.state.lock();
        Bindings {
            generation: self.generation.load(Relaxed),
            paths: state.sides.map(|side| side.path),
            ended: state.ended,
            ways: state.ways,
            is_tied: [0, 1].into_iter().all(|side| self.account(side).is_some_and(|it| it.is_in_table())),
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

    /// Starts the clock on a side's round trip, which its answer stops.
    pub fn note_challenge(&self, side: usize, now: Moment) {
        self.state.lock().sides[side].challenged = Some(now);
    }

    pub fn round_trip(&self, side: usize) -> Option<Duration> {
        self.state.lock().sides[side].round_trip
    }

    /// Takes its flow out of the kernel, unless both are [`Way::Udp`].
    pub fn set_ways(&self, ways: [Way; 2]) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.ways, ways) != ways {
            self.generation.fetch_add(1, Release);
            self.publish(&mut state);
        }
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
        let Side { handshake: under_way, binds, challenged, .. } = state.sides[side];
        let accepted = under_way == Some(handshake) && verify(binds);
        if accepted {
            let round_trip = challenged.map(|at| now.since(at));
            state.sides[side] = Side { path: Some(path), binds: binds + 1, round_trip, ..Side::default() };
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
        let legs = [(first, 0), (second, 1)].map(|(path, side)| Leg {
            path,
            socket: self.service.socket,
            matches: Match::Geneve(self.vni),
            payer: self.payer(side).clone(),
        });
        let keys = state.parties.clone();
        let needs_shard = state.ways != [Way::Udp; 2];
        let flow = Flow { keys, needs_shard, ..Flow::new(FlowKind::PeerRelay, legs, self.activity.clone()) };
        match &mut state.flow {
            Some(open) => open.change(|current| *current = flow),
            None => state.flow = Some(self.service.flows.open(flow)),
        }
    }

    /// Counts what a side sent, for the endpoint and its payer. That also keeps it alive.
    #[inline]
    pub fn record(&self, side: usize, packets: u64, bytes: u64, now: Moment) {
        self.activity.record(side, packets, bytes, now);
        self.payer(side).count_relayed(Protocol::PeerRelay, packets, bytes);
    }

    /// Who is charged for what a side sends.
    #[inline]
    pub fn payer(&self, side: usize) -> &Arc<Account> {
        self.account(side).unwrap_or(&self.payer)
    }

    #[inline]
    pub fn account(&self, side: usize) -> Option<&Arc<Account>> {
        self.side_accounts[side].get()
    }

    /// Says whose a side's disco key is, which takes proof. The first call for a side stands.
    pub fn set_account(&self, side: usize, account: Arc<Account>) {
        if self.side_accounts[side].set(account).is_ok() {
            let mut state = self.state.lock();
            self.generation.fetch_add(1, Release);
            self.publish(&mut state);
        }
    }

    pub fn last_seen(&self, side: usize) -> Moment {
        self.activity.last_seen(side)
    }

    pub fn received(&self, side: usize) -> &Volume {
        self.activity.received(side)
    }

    /// Keeps its parties' accounts, and so their passes, for as long as it lasts. Only a key with a pass is checked again.
    pub fn keep_alive(&self, accounts: Vec<Arc<Account>>) {
        let _earlier = std::mem::replace(&mut self.state.lock().accounts, accounts);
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

    pub(crate) fn deadline(&self) -> (Moment, EndpointEnd) {
        let state = self.state.lock();
        deadline(
            [0, 1].map(|side| state.sides[side].path.map(|_| self.last_seen(side))),
            self.offered(&state),
        )
    }

    /// When its bind lifetime began. What the half bridge carries begins it anew.
    fn offered(&self, state: &State) -> Moment {
        let senders = (0..2).filter(|&side| self.received(side).packets.get() > 0);
        senders.map(|side| self.last_seen(side)).fold(state.offered, Moment::max)
    }

    pub(crate) fn end(&self) {
        let mut state = self.state.lock();
        state.ended = true;
        self.generation.fetch_add(1, Release);
        state.flow = None;
    }
}

/// When an endpoint ends if nothing more happens, and why. `seen` is when each side was, if it is bound. Follows
/// udprelay's `isExpiredLocked`.
pub(crate) fn deadline(seen: [Option<Moment>; 2], offered: Moment) -> (Moment, EndpointEnd) {
    match seen {
        [Some(first), Some(second)] => (first.min(second) + STEADY_STATE_LIFETIME, EndpointEnd::Idle),
        _ => (offered + BIND_LIFETIME, EndpointEnd::NeverBound),
    }
}
