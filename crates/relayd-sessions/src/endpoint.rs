//! One peer-relay endpoint: two keys, and the paths that they have bound.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_common::sync::{AtomicU64, Mutex};
use relayd_common::{Moment, UdpPath, Volume};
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
}

#[derive(Default)]
struct State {
    /// When a client was last told that it has the bind lifetime.
    offered: Moment,
    sides: [Side; 2],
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
}

/// What a shard needs in order to forward, good for as long as [`Endpoint::is_current`] says so.
#[derive(Clone, Copy, Debug)]
pub struct Bindings {
    generation: u64,
    pub paths: [Option<UdpPath>; 2],
    pub ended: bool,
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
        let sides = sides.map(|SideImage { path, binds, .. }| Side { path, binds, handshake: None });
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
            offered: state.offered,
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
        let legs = [(first, 0), (second, 1)].map(|(path, side)| Leg {
            path,
            socket: self.service.socket,
            matches: Match::Geneve(self.vni),
            payer: self.payer(side).clone(),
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
            self.publish(&mut self.state.lock());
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
        deadline([0, 1].map(|side| state.sides[side].path.map(|_| self.last_seen(side))), state.offered)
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
