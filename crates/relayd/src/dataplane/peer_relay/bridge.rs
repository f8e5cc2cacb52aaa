//! Keeps the busy endpoints in view, and sends each direction the way that its [`Steering`] chooses.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use hashlink::LruCache;
use parking_lot::Mutex;
use relayd_common::limits::udp::STEERED_ENDPOINTS;
use relayd_common::{Counter, Moment, Volume};
use relayd_sessions::{Account, Bindings, Connection, Endpoint, Way};
use relayd_steering::{BULK_BYTES, Count, LOOK, Look, Losses, Memory, Reach, Steering, Why};
use tokio::sync::Notify;
use tokio::time::{MissedTickBehavior, interval};

use crate::base::core::Core;
use crate::{Bridging, NodeKey, Stats, Traffic};

/// How long an endpoint stays in view after its last large packets.
const IN_VIEW: Duration = Duration::from_secs(10);
/// How long a machine whose UDP loses too much is kept off the half bridge.
const HALF_BRIDGE_PAUSE: Duration = Duration::from_secs(10 * 60);
/// What one endpoint's looks may take, of the memory for UDP sessions: that of this many endpoints.
const SESSIONS_PER_STEERED: usize = 3;

/// A machine on one network. Many share the address of a CGNAT, and one machine changes networks.
type Whereabouts = (NodeKey, IpAddr);

/// By sender and receiver, since a sender under BBR gains nothing where one under CUBIC does.
type Memories = LruCache<(NodeKey, Whereabouts), Memory>;

pub(crate) struct Bridge {
    core: Arc<Core>,
    pub mode: AtomicCell<Bridging>,
    /// While it is set, the shards see every datagram and drop the pings.
    pub(super) is_draining: AtomicBool,
    room: usize,
    /// From the shards, which must not wait for a round of steering.
    arrivals: Mutex<Vec<Arc<Endpoint>>>,
    arrived: Notify,
    view: Mutex<View>,
    kept_off_half: Mutex<LruCache<Whereabouts, Moment>>,
    pub(super) carried: Volume,
    switches: Counter,
}

struct View {
    by_vni: BTreeMap<u32, Steered>,
    memories: Memories,
}

struct Steered {
    endpoint: Arc<Endpoint>,
    /// By the sending side, as are the next two.
    directions: [Steering; 2],
    whys: [Why; 2],
    bytes: [u64; 2],
    busy_at: Moment,
}

impl Bridge {
    pub fn new(mode: Bridging, udp_sessions: usize, core: Arc<Core>) -> Self {
        let room = (udp_sessions / SESSIONS_PER_STEERED).clamp(1, STEERED_ENDPOINTS);
        Self {
            core,
            mode: AtomicCell::new(mode),
            is_draining: AtomicBool::new(false),
            room,
            arrivals: Mutex::default(),
            arrived: Notify::new(),
            view: Mutex::new(View { by_vni: BTreeMap::new(), memories: LruCache::new(2 * room) }),
            kept_off_half: Mutex::new(LruCache::new(room)),
            carried: Volume::default(),
            switches: Counter::default(),
        }
    }

    pub fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, Relaxed);
    }

    /// Takes endpoints that have turned busy. Each comes once until its `is_steered` is cleared.
    pub(super) fn take(&self, busy: &mut Vec<Arc<Endpoint>>) {
        self.arrivals.lock().append(busy);
        self.arrived.notify_one();
    }

    pub(super) fn allows_half(&self, key: NodeKey, address: IpAddr, now: Moment) -> bool {
        self.kept_off_half.lock().peek(&(key, address)).is_none_or(|&until| until <= now)
    }

    /// Runs for ever, and sets no timer while nothing is busy. `count` fetches the kernel's counts.
    pub async fn keep_steering(&self, count: impl Fn()) {
        loop {
            self.arrived.notified().await;
            let mut looks = interval(LOOK);
            looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                looks.tick().await;
                count();
                if !self.steer_all(self.core.clock.now()) {
                    break;
                }
            }
        }
    }

    /// Says whether any endpoint is still in view.
    fn steer_all(&self, now: Moment) -> bool {
        let View { by_vni, memories } = &mut *self.view.lock();
        let arrivals = std::mem::take(&mut *self.arrivals.lock());
        for endpoint in arrivals {
            if by_vni.len() >= self.room {
                endpoint.is_steered.store(false, Relaxed);
                continue;
            }
            let steered = Steered {
                endpoint,
                directions: Default::default(),
                whys: Default::default(),
                bytes: [0; 2],
                busy_at: now,
            };
            by_vni.insert(steered.endpoint.vni, steered);
        }
        by_vni.retain(|_, steered| self.steer(steered, memories, now));
        !by_vni.is_empty()
    }

    /// Says whether it stays in view.
    fn steer(&self, steered: &mut Steered, memories: &mut Memories, now: Moment) -> bool {
        let endpoint = &steered.endpoint;
        let (bindings, mode) = (endpoint.snapshot(), self.mode.load());
        let (Some(first), Some(second)) = (endpoint.account(0), endpoint.account(1)) else { return false };
        let (accounts, looks) = ([first, second], looks(endpoint, [first, second], now));
        for (bytes, look) in steered.bytes.iter_mut().zip(looks) {
            if look.sent.bytes - std::mem::replace(bytes, look.sent.bytes) >= BULK_BYTES as u64 {
                steered.busy_at = now;
            }
        }
        let stays = !bindings.ended && mode != Bridging::Off && now.since(steered.busy_at) < IN_VIEW;
        let whereabouts = |side: usize| Some((accounts[side].key, bindings.paths[side]?.remote.ip()));
        let mut ways = [Way::Udp; 2];
        for side in (0..2).filter(|_| stays) {
            let (steering, why) = (&mut steered.directions[side], &mut steered.whys[side]);
            match (whereabouts(side), whereabouts(1 - side)) {
                _ if mode == Bridging::Always => (ways[side], *why) = (Way::Bridged, Why::Always),
                (Some((sender, _)), Some(receiver)) => {
                    let mut memory = memories.get(&(sender, receiver)).copied().unwrap_or_default();
                    ways[side] = steering.steer(looks[side], &mut memory);
                    *why = steering.why();
                    memories.insert((sender, receiver), memory);
                }
                (Some(sender), None) => {
                    if let Some(loss) = steering.loses_on_half_bridge(looks[side]) {
                        self.kept_off_half.lock().insert(sender, now + HALF_BRIDGE_PAUSE);
                        *why = Why::UploadLoses(loss);
                    }
                }
                (None, _) => {}
            }
        }
        if self.is_draining.load(Relaxed) && ways == [Way::Udp; 2] {
            ways = [Way::Watched; 2];
        }
        self.switch(steered, &bindings, ways);
        steered.endpoint.is_steered.store(stays, Relaxed);
        stays
    }

    fn switch(&self, Steered { endpoint, whys, .. }: &Steered, bindings: &Bindings, ways: [Way; 2]) {
        for side in
            (0..2).filter(|&side| (ways[side] == Way::Bridged) != (bindings.ways[side] == Way::Bridged))
        {
            self.switches.add(1);
            tracing::debug!(vni = endpoint.vni, side, way = ?ways[side], why = ?whys[side], "direction steered");
        }
        if ways != bindings.ways {
            endpoint.set_ways(ways);
        }
    }

    /// For each sending side of an endpoint.
    pub fn whys(&self, vni: u32) -> [Why; 2] {
        self.view.lock().by_vni.get(&vni).map(|steered| steered.whys).unwrap_or_default()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        let view = self.view.lock();
        let ways = view.by_vni.values().flat_map(|steered| steered.endpoint.snapshot().ways);
        stats.bridged_directions = ways.filter(|&way| way == Way::Bridged).count() as u64;
        stats.bridge_switches = self.switches.get();
        stats.bridged = Traffic::of(&self.carried);
        stats.peer_relay_forwarded.add(&self.carried);
    }
}

/// A look at what each side sends.
fn looks(endpoint: &Endpoint, accounts: [&Arc<Account>; 2], at: Moment) -> [Look; 2] {
    let connections = accounts.map(|account| account.connections().pop());
    // A bind's round trip is the UDP path's own. TCP's ends at any proxy, but a restored endpoint has no other.
    let round_trip = |side: usize| {
        endpoint.round_trip(side).or_else(|| connections[side].as_ref()?.tcp.load().round_trip())
    };
    let round_trip = (0..2).filter_map(round_trip).sum();
    let sent = [0, 1]
        .map(|side| endpoint.received(side))
        .map(|it| Count { packets: it.packets.get(), bytes: it.bytes.get() });
    let gaps = endpoint.heard.each_ref().map(|heard| {
        let sent = heard.numbered.get();
        Losses { sent, lost: sent.saturating_sub(heard.came.get()) }
    });
    [(0, 1), (1, 0)].map(|(from, to)| {
        let (reach, over_tcp) = reach(accounts[to], connections[to].as_deref());
        Look {
            at,
            sent: sent[from],
            returned: sent[to],
            acknowledgements: endpoint.heard[to].acknowledgements.get(),
            round_trip,
            reach,
            // Without TCP's word, what is lost on the way back must stand for the link.
            download: over_tcp.unwrap_or(gaps[to]),
            upload: gaps[from],
            returned_losses: gaps[to],
            is_full: connections[to].as_ref().is_some_and(|connection| connection.tcp.load().is_full()),
        }
    })
}

fn reach(receiver: &Account, connection: Option<&Connection>) -> (Reach, Option<Losses>) {
    match connection.map(|connection| (connection.route.generation(), connection.tcp.load())) {
        Some((_, tcp)) if tcp.is_stalled => (Reach::Nowhere, None),
        Some((generation, tcp)) => (
            Reach::Here(generation),
            Some(Losses { sent: tcp.segments.into(), lost: tcp.retransmitted.into() }),
        ),
        None if receiver.route().is_some() => (Reach::Mesh, None),
        None => (Reach::Nowhere, None),
    }
}
