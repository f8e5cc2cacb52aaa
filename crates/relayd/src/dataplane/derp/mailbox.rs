//! How other threads reach a shard.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;
use relayd_common::Moment;
use relayd_common::limits::shard::{INBOX_LARGE_PARCELS, INBOX_MESSAGES, SIGNALS};
use relayd_derp::{Affinity, Close, Counters, Parcel, SendQueue, Sender, WebSocket};
use relayd_runtime::{Handover, Moving};
use relayd_sessions::{Account, Connection, ConnectionFlags, Route, Ticket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::places::Claim;
use crate::base::budget::Seat;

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
    pub claim: Option<Claim>,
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
    /// Many small parcels, or a large one with its place among the few that an inbox takes.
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
