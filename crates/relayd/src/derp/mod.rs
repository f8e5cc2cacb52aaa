//! Logged-in DERP connections: what every thread shares here, and one shard's part in [`shard`].

mod health;
mod link;
mod metered;
mod pressure;
mod shard;
mod sweep;
mod watchers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use relayd_common::limits::shard::{INBOX_LARGE_PARCELS, INBOX_MESSAGES, SIGNALS};
use relayd_common::{Counter, Moment, Reason, Reserve, Tally};
use relayd_derp::{Close, Counters, Parcel, WebSocket};
use relayd_runtime::Handover;
use relayd_sessions::{Account, Connection, Route, Ticket, Traits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

pub(crate) use self::shard::serve_shard;
use crate::budget::Seat;
use crate::context::Context;
use crate::{Event, NodeKey, Stats};

/// A client that has logged in, on its way to a shard.
pub(crate) struct Arrival {
    pub handover: Handover,
    pub account: Arc<Account>,
    /// None for the relay's own connections.
    pub ticket: Option<Ticket>,
    pub address: SocketAddr,
    /// The first frame to write, once the key is routable.
    pub welcome: Vec<u8>,
    pub traits: Traits,
    /// Set if this relay dialled it: then it is no client, and `account` is the other server's.
    pub uplink: Option<Tether>,
    pub websocket: Option<WebSocket>,
    /// `None` for the relay's own connections.
    pub seat: Option<Seat>,
}

/// How the owner of an uplink hears of it.
pub(crate) struct Tether {
    pub adopted: oneshot::Sender<Arc<Connection>>,
    pub ended: oneshot::Sender<Close>,
}

/// What a shard receives in order. Whoever finds the inbox full waits.
enum Message {
    Parcel(Parcel),
    /// Many small parcels, or a large one with its place among the few that an inbox takes.
    Batch(Vec<Parcel>, Option<OwnedSemaphorePermit>),
    Arrival(Box<Arrival>),
    Ping(oneshot::Sender<()>),
}

/// A nudge for one connection, which must not wait behind parcels.
#[derive(Clone, Copy)]
enum Signal {
    /// Do not read before this time.
    Hold(Moment),
    Release,
    /// Its packets are being read only to be dropped.
    Overflowing,
    /// Look at the connection's close request and its watcher.
    Wake,
}

/// The receiving ends of one shard's [`Port`].
pub(crate) struct Mailbox {
    inbox: mpsc::Receiver<Message>,
    signals: mpsc::Receiver<(Route, Signal)>,
}

/// How other threads reach one shard.
struct Port {
    inbox: mpsc::Sender<Message>,
    signals: mpsc::Sender<(Route, Signal)>,
    large_parcels: Arc<Semaphore>,
    /// Connections there or on their way.
    assigned: AtomicUsize,
    counters: CachePadded<Counters>,
}

pub(crate) struct Derp {
    ports: Vec<Port>,
    reserve: Reserve,
    next_generation: AtomicU32,
    watchers: watchers::Watchers,
    logins: Counter,
    logouts: Counter,
    pub closes: Tally<Close>,
}

impl Derp {
    pub fn new(shards: usize, pool_bytes: usize) -> (Self, Vec<Mailbox>) {
        let open_port = |_| {
            let (inbox, messages) = mpsc::channel(INBOX_MESSAGES);
            let (signals, nudges) = mpsc::channel(SIGNALS);
            let large_parcels = Arc::new(Semaphore::new(INBOX_LARGE_PARCELS));
            let port = Port {
                inbox,
                signals,
                large_parcels,
                assigned: AtomicUsize::new(0),
                counters: CachePadded::default(),
            };
            (port, Mailbox { inbox: messages, signals: nudges })
        };
        let (ports, mailboxes) = (0..shards).map(open_port).unzip();
        let derp = Self {
            ports,
            reserve: Reserve::new(pool_bytes),
            next_generation: AtomicU32::default(),
            watchers: watchers::Watchers::default(),
            logins: Counter::default(),
            logouts: Counter::default(),
            closes: Tally::default(),
        };
        (derp, mailboxes)
    }

    /// Hands a client to the shard that has the fewest.
    pub async fn place(&self, arrival: Arrival) -> Result<(), Close> {
        let port = self.ports.iter().min_by_key(|port| port.assigned.load(Relaxed)).ok_or(Close::Shutdown)?;
        let permit = port.inbox.reserve().await.map_err(|_| Close::Shutdown)?;
        port.assigned.fetch_add((!arrival.traits.resident).into(), Relaxed);
        permit.send(Message::Arrival(Box::new(arrival)));
        Ok(())
    }

    /// Ends once every shard has taken a turn, or has stopped.
    pub async fn ping(&self) {
        for port in &self.ports {
            let (ping, pong) = oneshot::channel();
            let _ = port.inbox.send(Message::Ping(ping)).await;
            let _ = pong.await;
        }
    }

    /// Makes a client routable.
    fn log_in(&self, context: &Context, connection: &Arc<Connection>) {
        if connection.traits.resident {
            return connection.account.set_resident(connection.route);
        }
        let (key, address) = (connection.account.key, connection.address);
        if let Some(crowded_out) = connection.account.join(connection.clone()) {
            self.close(&crowded_out, Close::TooManyDuplicates);
        }
        self.note_presence(key);
        self.logins.add(1);
        tracing::debug!(%key, %address, shard = connection.route.shard(), "client connected");
        context.announce(Event::Connected { key, address });
    }

    /// Reports a client that has left the table.
    fn log_out(&self, context: &Context, connection: &Connection, reason: Close) {
        if connection.traits.resident {
            return;
        }
        let (key, address, reason) = (connection.account.key, connection.address, reason.label());
        self.note_presence(key);
        self.tell_survivor(&context.metering, &connection.account);
        self.logouts.add(1);
        let seconds = context.clock.now().since(connection.since).as_secs();
        let (bytes_from, bytes_to) = (connection.received.bytes.get(), connection.sent.bytes.get());
        tracing::info!(%key, %address, reason, seconds, bytes_from, bytes_to, "client left");
        context.announce(Event::Disconnected { key, address, reason });
    }

    fn signal(&self, route: Route, signal: Signal) {
        // If it is lost, a hold ends by its deadline and the sweep finds a close request.
        let _ = self.ports[route.shard()].signals.try_send((route, signal));
    }

    pub fn close(&self, connection: &Connection, reason: Close) {
        connection.request_close(reason);
        self.signal(connection.route, Signal::Wake);
    }

    /// One count, over every shard.
    pub fn sum(&self, read: fn(&Counters) -> u64) -> u64 {
        self.ports.iter().map(|port| read(&port.counters)).sum()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        // What only follows the other is read first, so that a difference is never negative.
        let logouts = self.logouts.get();
        stats.derp_logins = self.logins.get();
        stats.derp_clients = stats.derp_logins.saturating_sub(logouts);
        for Port { counters, .. } in &self.ports {
            let homes_lost = counters.homes_lost.get();
            stats.derp_home_clients += counters.homes_gained.get().saturating_sub(homes_lost);
            stats.derp_received.add(&counters.received);
            stats.derp_received.add(&counters.received_in_mesh);
            stats.derp_sent.add(&counters.sent);
            stats.derp_sent.add(&counters.sent_in_mesh);
            stats.mesh_packets_received += counters.forwarded_in.get();
            stats.mesh_packets_sent += counters.forwarded_out.get();
            stats.add_drops("derp", &counters.discards);
        }
        stats.closes = Close::ALL.iter().map(|&reason| (reason.label(), self.closes.get(reason))).collect();
    }
}

/// Closes every connection of `key` and ends its logins under way. Says whether it had a connection.
pub(crate) fn close_key(context: &Context, key: &NodeKey, reason: Close) -> bool {
    let connections = context.table.find(key).map(|account| account.close(reason)).unwrap_or_default();
    connections.iter().for_each(|connection| context.derp.close(connection, reason));
    !connections.is_empty()
}

/// Connects a part of the relay itself to DERP under `key`, with no network and no login.
pub(crate) async fn attach(
    context: &Context,
    key: NodeKey,
    tenant: Option<Arc<str>>,
    traits: Traits,
) -> std::io::Result<tokio::net::UnixStream> {
    let (handover, stream) = Handover::pair()?;
    let (account, address) = (context.table.account(key, tenant), ([127, 0, 0, 1], 0).into());
    let placed = context
        .derp
        .place(Arrival {
            handover,
            account,
            ticket: None,
            address,
            welcome: Vec::new(),
            traits,
            uplink: None,
            websocket: None,
            seat: None,
        })
        .await;
    placed.map(|()| stream).map_err(|reason| std::io::Error::other(reason.label()))
}
