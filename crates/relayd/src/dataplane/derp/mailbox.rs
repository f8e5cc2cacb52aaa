//! How other threads reach a shard.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;
use relayd_common::Moment;
use relayd_derp::{Affinity, Close, Counters, Parcel, SendQueue, Sender, WebSocket};
use relayd_runtime::{Handover, Moving};
use relayd_sessions::{Account, Connection, ConnectionFlags, Route, Ticket};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::base::budget::Seat;

/// Messages waiting for one shard. A sender that finds it full stops reading its client.
pub(super) const INBOX_MESSAGES: usize = 128;
/// Of those, parcels that are larger than a TLS record.
const INBOX_LARGE_PARCELS: usize = 8;
/// Bridged packets waiting for one shard. UDP has no backpressure, so further ones are dropped.
const INBOX_BRIDGED_BYTES: usize = 2 << 20;
/// Holds, releases and closes waiting for one shard. Each also takes effect by a timer if it is lost.
const SIGNALS: usize = 16_384;
/// Connections that may be away from the shard where they logged in.
const MOVED_CONNECTIONS: usize = 4096;

/// A client that has logged in, on its way to a shard.
pub(crate) struct Arrival {
    pub handover: Handover,
    pub account: Arc<Account>,
    /// None for the relay's own connections.
    pub ticket: Option<Ticket>,
    pub address: SocketAddr,
    /// The first frame to write, once the key is routable.
    pub welcome: Vec<u8>,
    pub flags: ConnectionFlags,
    /// Set if this relay dialled it: then it is no client, and `account` is the other server's.
    pub uplink: Option<UplinkOwner>,
    pub websocket: Option<WebSocket>,
    /// `None` for the relay's own connections.
    pub seat: Option<Seat>,
}

impl Arrival {
    /// A connection of the relay's own, which needs no login.
    pub fn own(handover: Handover, account: Arc<Account>, address: SocketAddr) -> Self {
        let flags = ConnectionFlags::default();
        Self {
            handover,
            account,
            ticket: None,
            address,
            welcome: Vec::new(),
            flags,
            uplink: None,
            websocket: None,
            seat: None,
        }
    }
}

/// A connection on its way from one shard to another.
pub(super) struct Migrant {
    pub connection: Arc<Connection>,
    pub stream: Moving,
    pub websocket: Option<WebSocket>,
    pub sender: Sender,
    pub queue: SendQueue,
    pub affinity: Affinity,
    pub seat: Option<Seat>,
    pub placement: Option<Placement>,
    /// No other connection moves until this one has arrived.
    pub _turn: OwnedSemaphorePermit,
}

/// How the owner of an uplink hears of it.
pub(crate) struct UplinkOwner {
    pub adopted: oneshot::Sender<Arc<Connection>>,
    pub ended: oneshot::Sender<Close>,
}

/// What a shard receives in order. Whoever finds the inbox full waits.
pub(super) enum Message {
    Parcel(Parcel),
    /// Many small parcels, or a large one or bridged ones with their share of the inbox.
    Batch(Vec<Parcel>, Option<OwnedSemaphorePermit>),
    Arrival(Box<Arrival>),
    Migrant(Box<Migrant>),
    Ping(oneshot::Sender<()>),
}

/// A nudge for one connection, which must not wait behind parcels.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// Do not read before this time.
    Hold(Moment),
    Release,
    /// Its packets are being read only to be dropped.
    Overflowing,
    /// Look at the connection's close request and its watcher.
    Wake,
}

/// The receiving ends of a [`ShardHandle`].
pub(crate) struct Mailbox {
    pub(super) inbox: mpsc::Receiver<Message>,
    pub(super) signals: mpsc::Receiver<(Route, Signal)>,
}

pub(super) struct ShardHandle {
    pub inbox: mpsc::Sender<Message>,
    pub signals: mpsc::Sender<(Route, Signal)>,
    pub large_parcels: Arc<Semaphore>,
    pub bridged_bytes: Arc<Semaphore>,
    /// Connections there or on their way.
    pub assigned: AtomicUsize,
    /// Packets a second, in and out.
    pub load: AtomicU64,
    pub counters: CachePadded<Counters>,
}

impl ShardHandle {
    pub fn new() -> (Self, Mailbox) {
        let (inbox, messages) = mpsc::channel(INBOX_MESSAGES);
        let (signals, received_signals) = mpsc::channel(SIGNALS);
        let large_parcels = Arc::new(Semaphore::new(INBOX_LARGE_PARCELS));
        let handle = Self {
            inbox,
            signals,
            large_parcels,
            bridged_bytes: Arc::new(Semaphore::new(INBOX_BRIDGED_BYTES)),
            assigned: AtomicUsize::new(0),
            load: AtomicU64::new(0),
            counters: CachePadded::default(),
        };
        (handle, Mailbox { inbox: messages, signals: received_signals })
    }

    /// Ends once the shard has handled all that was in its inbox, or has stopped.
    pub async fn ping(&self) {
        let (ping, pong) = oneshot::channel();
        let _ = self.inbox.send(Message::Ping(ping)).await;
        let _ = pong.await;
    }
}

// Where connections are. A route names the place where its connection logged in, and this has those that moved.

/// In a word: the generation, the shard from bit 32, the slot from bit 40, and these.
const TAKEN: u64 = 1 << 63;
const MOVING: u64 = 1 << 62;

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub shard: usize,
    pub slot: usize,
    /// It is about to leave this place, so parcels for it must wait with their senders.
    pub is_moving: bool,
}

/// A direct-mapped table. A connection whose word another has taken cannot move.
pub(super) struct Places {
    words: Box<[AtomicU64]>,
    settled: Notify,
}

/// One connection's hold on its word. Dropping it makes the route name its first place again, where nobody is.
pub(super) struct Placement {
    places: Arc<Places>,
    route: Route,
}

fn pack(route: Route, Place { shard, slot, is_moving }: Place) -> u64 {
    let state = if is_moving { TAKEN | MOVING } else { TAKEN };
    state | (slot as u64) << 40 | (shard as u64) << 32 | u64::from(route.generation())
}

impl Places {
    pub fn new() -> Arc<Self> {
        let words = (0..MOVED_CONNECTIONS).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self { words, settled: Notify::new() })
    }

    #[inline]
    fn word(&self, route: Route) -> &AtomicU64 {
        &self.words[route.generation() as usize % MOVED_CONNECTIONS]
    }

    #[inline]
    pub fn of(&self, route: Route) -> Place {
        let word = self.word(route).load(Acquire);
        if word & TAKEN == 0 || word as u32 != route.generation() {
            return Place { shard: route.shard(), slot: route.slot(), is_moving: false };
        }
        let slot = (word >> 40) as usize % Route::SLOTS;
        Place { shard: usize::from((word >> 32) as u8), slot, is_moving: word & MOVING != 0 }
    }

    /// The shard that parcels for `route` may be sent to now.
    #[inline]
    pub fn shard_of(&self, route: Route) -> Option<usize> {
        let place = self.of(route);
        (!place.is_moving).then_some(place.shard)
    }

    pub async fn settled(&self, route: Route) {
        let settled = self.settled.notified();
        if self.of(route).is_moving {
            settled.await;
        }
    }

    pub fn take_word(self: &Arc<Self>, route: Route) -> Option<Placement> {
        let home = Place { shard: route.shard(), slot: route.slot(), is_moving: false };
        self.word(route).compare_exchange(0, pack(route, home), AcqRel, Acquire).ok()?;
        Some(Placement { places: self.clone(), route })
    }
}

impl Placement {
    pub fn set_moving(&self) {
        self.places.word(self.route).fetch_or(MOVING, AcqRel);
    }

    pub fn settle(&self, shard: usize, slot: usize) {
        self.store(pack(self.route, Place { shard, slot, is_moving: false }));
    }

    fn store(&self, word: u64) {
        self.places.word(self.route).store(word, Release);
        self.places.settled.notify_waiters();
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        self.store(0);
    }
}
