//! What the threads of the DERP server share.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use relayd_common::{Counter, Reason, Reserve, Tally};
use relayd_derp::login::health;
use relayd_derp::{Close, Marked, Parcel, Pong, Watcher};
use relayd_runtime::Handover;
use relayd_sessions::metering::Terms;
use relayd_sessions::{Account, Connection, ConnectionFlags, Route};
use tokio::net::UnixStream;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Semaphore, mpsc};

use super::mailbox::{Arrival, Mailbox, Message, Places, ShardHandle, Signal};
use crate::base::budget::Shares;
use crate::base::core::Core;
use crate::base::metering::Metering;
use crate::config::{DerpOptions, Timeouts};
use crate::{Event, NodeKey, Stats, Traffic};

/// Pongs on their way to the peer relay's socket.
const RETURNING_PONGS: usize = 1024;

pub(crate) struct Derp {
    pub core: Arc<Core>,
    pub shares: Arc<Shares>,
    pub metering: Arc<Metering>,
    pub(super) timeouts: Timeouts,
    pub(super) shards: Vec<ShardHandle>,
    pub(super) batch_delay: Duration,
    pub(super) places: Arc<Places>,
    /// Held by the one connection that is moving.
    pub(super) moving: Arc<Semaphore>,
    pub(super) last_move_micros: AtomicU64,
    pub(super) reserve: Reserve,
    pub(super) next_generation: AtomicU32,
    /// The mesh peers that follow which keys are connected here.
    pub(super) watchers: RwLock<Vec<(Arc<Connection>, Arc<Watcher>)>>,
    pub(super) pongs: mpsc::Sender<Pong>,
    /// For the shard that returns them to take.
    pub returning_pongs: Mutex<Option<mpsc::Receiver<Pong>>>,
    pub congestion: Option<String>,
    logins: Counter,
    logouts: Counter,
    pub closes: Tally<Close>,
}

/// What derper's metrics need beyond [`Stats`]. Its traffic leaves out the mesh.
#[derive(Default)]
pub(crate) struct DerpCounts {
    pub received: Traffic,
    pub sent: Traffic,
    pub pings: u64,
    pub not_here: u64,
    pub watchers: usize,
    pub received_disco: u64,
    pub unknown_frames: u64,
    /// Out, and in.
    pub home_moves: [u64; 2],
    /// Only the drops of these are filled in: with their bytes, and with the packets and the bytes of disco.
    pub dropped_bytes: Stats,
    pub dropped_disco: [Stats; 2],
}

impl Derp {
    pub fn new(
        options: &DerpOptions,
        core: Arc<Core>,
        shares: Arc<Shares>,
        metering: Arc<Metering>,
    ) -> (Arc<Self>, Vec<Mailbox>) {
        let (shards, mailboxes) = (0..core.shards).map(|_| ShardHandle::new()).unzip();
        let (pongs, returning_pongs) = mpsc::channel(RETURNING_PONGS);
        let derp = Self {
            pongs,
            returning_pongs: Mutex::new(Some(returning_pongs)),
            congestion: options.congestion.clone(),
            reserve: Reserve::new(shares.budget.pool_bytes),
            core,
            shares,
            metering,
            timeouts: options.timeouts,
            batch_delay: options.batch_delay,
            places: Places::new(),
            moving: Arc::new(Semaphore::new(1)),
            last_move_micros: AtomicU64::new(0),
            shards,
            next_generation: AtomicU32::default(),
            watchers: RwLock::default(),
            logins: Counter::default(),
            logouts: Counter::default(),
            closes: Tally::default(),
        };
        (Arc::new(derp), mailboxes)
    }

    /// Connects a part of the relay itself under `key`, with no network and no login.
    pub async fn attach(
        &self,
        key: NodeKey,
        tenant: Option<Arc<str>>,
        flags: ConnectionFlags,
    ) -> io::Result<UnixStream> {
        let (handover, stream) = Handover::pair()?;
        let arrival =
            Arrival::own(handover, self.core.table.account(key, tenant), ([127, 0, 0, 1], 0).into());
        let placed = self.place(Arrival { flags: ConnectionFlags { own: true, ..flags }, ..arrival }).await;
        placed.map(|()| stream).map_err(|reason| io::Error::other(reason.label()))
    }

    /// Hands a client to the shard that has the fewest.
    pub async fn place(&self, arrival: Arrival) -> Result<(), Close> {
        let shard =
            self.shards.iter().min_by_key(|shard| shard.assigned.load(Relaxed)).ok_or(Close::Shutdown)?;
        let permit = shard.inbox.reserve().await.map_err(|_| Close::Shutdown)?;
        shard.assigned.fetch_add((!arrival.flags.internal).into(), Relaxed);
        permit.send(Message::Arrival(Box::new(arrival)));
        Ok(())
    }

    /// Ends once every shard has taken a turn, or has stopped.
    pub async fn ping(&self) {
        for shard in &self.shards {
            shard.ping().await;
        }
    }

    /// Makes a client routable.
    pub(super) fn log_in(&self, connection: &Arc<Connection>) {
        if connection.flags.internal {
            return connection.account.set_internal(connection.route);
        }
        let key = connection.account.key;
        let address = connection.address;
        if let Some(crowded_out) = connection.account.join(connection.clone()) {
            self.close(&crowded_out, Close::TooManyDuplicates);
        }
        self.note_presence(key);
        self.logins.add(1);
        let machine = connection.account.machine().map(tracing::field::display);
        tracing::debug!(%key, machine, %address, shard = connection.route.shard(), "client connected");
        self.core.announce(Event::Connected { key, address });
    }

    /// Reports a client that has left the table.
    pub(super) fn log_out(&self, connection: &Connection, reason: Close) {
        if connection.flags.internal {
            return;
        }
        let key = connection.account.key;
        let address = connection.address;
        let reason = reason.label();
        self.note_presence(key);
        self.tell_survivor(&connection.account);
        self.logouts.add(1);
        let seconds = self.core.clock.now().since(connection.since).as_secs();
        let bytes_from = connection.received.bytes.get();
        let bytes_to = connection.sent.bytes.get();
        let machine = connection.account.machine().map(tracing::field::display);
        tracing::info!(%key, machine, %address, reason, seconds, bytes_from, bytes_to, "client left");
        self.core.announce(Event::Disconnected { key, address, reason });
    }

    pub(super) fn signal(&self, route: Route, signal: Signal) {
        // If it is lost, a hold ends by its deadline and the sweep finds a close request.
        let _ = self.shards[self.places.of(route).shard].signals.try_send((route, signal));
    }

    pub fn shard_of(&self, connection: &Connection) -> usize {
        self.places.of(connection.route).shard
    }

    pub fn close(&self, connection: &Connection, reason: Close) {
        connection.request_close(reason);
        self.signal(connection.route, Signal::Wake);
    }

    /// Closes every connection of `key` and ends its logins under way. Says whether it had a connection.
    pub fn close_key(&self, key: &NodeKey, reason: Close) -> bool {
        let connections = self.core.table.find(key).map(|account| account.close(reason)).unwrap_or_default();
        for connection in connections.iter() {
            self.close(connection, reason);
        }
        !connections.is_empty()
    }

    pub fn counts(&self) -> DerpCounts {
        let mut counts = DerpCounts { watchers: self.watchers.read().len(), ..DerpCounts::default() };
        for ShardHandle { counters, .. } in &self.shards {
            counts.received.add(&counters.received);
            counts.sent.add(&counters.sent);
            counts.received_disco += counters.received_disco.get();
            counts.unknown_frames += counters.unknown_frames.get();
            counts.dropped_bytes.add_drops("derp", &counters.discards.bytes);
            for place in 0..2 {
                counts.dropped_disco[place].add_drops("derp", &counters.discards.disco[place]);
                counts.home_moves[place] += counters.home_moves[place].get();
            }
            counts.pings += counters.pings.get();
            counts.not_here += counters.not_here.get();
        }
        counts
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        // What only follows the other is read first, so that a difference is never negative.
        let logouts = self.logouts.get();
        stats.derp_logins = self.logins.get();
        stats.derp_clients = stats.derp_logins.saturating_sub(logouts);
        let homes_lost: u64 = self.shards.iter().map(|shard| shard.counters.homes_lost.get()).sum();
        let homes_gained: u64 = self.shards.iter().map(|shard| shard.counters.homes_gained.get()).sum();
        stats.derp_home_clients = homes_gained.saturating_sub(homes_lost);
        for ShardHandle { counters, .. } in &self.shards {
            stats.derp_received.add(&counters.received);
            stats.derp_received.add(&counters.received_in_mesh);
            stats.derp_sent.add(&counters.sent);
            stats.derp_sent.add(&counters.sent_in_mesh);
            stats.mesh_packets_received += counters.forwarded_in.get();
            stats.mesh_packets_sent += counters.forwarded_out.get();
            stats.derp_moves += counters.moves.get();
            stats.derp_batch_pauses += counters.batch_pauses.get();
            stats.add_drops("derp", &counters.discards.all);
        }
        stats.closes = Close::ALL.iter().map(|&reason| (reason.label(), self.closes.get(reason))).collect();
    }
}

// The mesh peers that follow which keys are connected here.

impl Derp {
    /// Adds a watcher, which has yet to hear of every key.
    pub(super) fn watch(&self, connection: &Arc<Connection>) -> Arc<Watcher> {
        let watcher = Arc::<Watcher>::default();
        // First, so that a key that comes or goes during the scan is not missed.
        self.watchers.write().push((connection.clone(), watcher.clone()));
        for (present, _) in self.core.table.connections() {
            watcher.mark(present.account.key);
        }
        watcher
    }

    pub fn watchers(&self) -> Vec<Arc<Connection>> {
        self.watchers.read().iter().map(|(connection, _)| connection.clone()).collect()
    }

    pub(super) fn unwatch(&self, route: Route) {
        self.watchers.write().retain(|(connection, _)| connection.route != route);
    }

    /// Call it after a connection of `key` has joined or left the table.
    pub(super) fn note_presence(&self, key: NodeKey) {
        for (connection, watcher) in self.watchers.read().iter() {
            match watcher.mark(key) {
                Marked::First => self.signal(connection.route, Signal::Wake),
                Marked::Further => {}
                Marked::Overflow => self.close(connection, Close::WriteStalled),
            }
        }
    }
}

// Tells a logged-in client what is wrong with its connection, without closing it.

const RELAY_OVER_QUOTA: &str = "This relay has used its monthly traffic quota. Until the month ends (UTC) it only helps to find direct paths.";
const TENANT_OVER_QUOTA: &str = "Your network has used its monthly traffic quota on this relay. Until the month ends (UTC) the relay only helps to find direct paths.";
const MACHINE_OVER_QUOTA: &str = "This machine, or its user or tag, has used its monthly traffic quota on this relay. Until the month ends (UTC) the relay only helps to find direct paths.";
const DUPLICATE: &str = "another client is using this node key, and packets go to whichever spoke last. If this \
    machine was cloned, give the copy a key of its own by resetting its state.";

impl Derp {
    /// Sends a Health frame. An empty text says that all is well again. Call it on one of the relay's runtimes.
    fn tell(&self, connection: &Connection, text: &str) {
        let inbox = &self.shards[connection.route.shard()].inbox;
        let message = Message::Parcel(Parcel::control(connection.route, health(text)));
        if let (Err(TrySendError::Full(message)), Ok(runtime)) =
            (inbox.try_send(message), tokio::runtime::Handle::try_current())
        {
            let inbox = inbox.clone();
            runtime.spawn(async move { inbox.send(message).await.is_ok() });
        }
    }

    /// A client that merely reconnects leaves a silent connection behind, so only a contest is reported.
    pub(super) fn tell_duplicates(&self, account: &Account) {
        for connection in account.connections() {
            if !connection.told_of_duplicate.swap(true, Relaxed) {
                self.tell(&connection, DUPLICATE);
            }
        }
    }

    /// A client shows only the last text, so the end of a contest must not hide that it is over quota.
    pub(super) fn tell_survivor(&self, account: &Account) {
        if let [survivor] = &account.connections()[..]
            && survivor.told_of_duplicate.swap(false, Relaxed)
        {
            self.tell(survivor, self.quota_notice(survivor).unwrap_or_default());
        }
    }

    /// The Health text for a connection, if it is over quota.
    pub(super) fn quota_notice(&self, connection: &Connection) -> Option<&'static str> {
        notice(&self.metering.limiter.if_on()?.terms(), connection)
    }

    /// Tells the clients concerned whenever someone goes over a quota, or is under it again.
    pub async fn announce_quotas(self: Arc<Self>) {
        let mut quotas = self.metering.watch_quotas();
        let mut before = quotas.borrow_and_update().clone();
        while quotas.changed().await.is_ok() {
            let after = quotas.borrow_and_update().clone();
            for (connection, _) in self.core.table.connections() {
                let text = notice(&after, &connection);
                if text != notice(&before, &connection) {
                    self.tell(&connection, text.unwrap_or_default());
                }
            }
            before = after;
        }
    }

    /// Runs `change`, which may give the key another tenant, and tells its clients if that changes their quota.
    pub fn follow_tenant<T>(&self, account: &Account, change: impl FnOnce() -> T) -> T {
        let Some(limiter) = self.metering.limiter.if_on() else { return change() };
        let terms = limiter.terms();
        let is_over = || terms.stops(&account.who());
        let was_over = is_over();
        let outcome = change();
        if is_over() != was_over {
            for connection in account.connections() {
                self.tell(&connection, notice(&terms, &connection).unwrap_or_default());
            }
        }
        outcome
    }
}

fn notice(terms: &Terms, connection: &Connection) -> Option<&'static str> {
    let who = connection.account.who();
    (!connection.is_mesh() && terms.stops(&who)).then(|| match who.tenant.as_deref() {
        _ if terms.is_over_quota(None) => RELAY_OVER_QUOTA,
        tenant if terms.is_over_quota(tenant) => TENANT_OVER_QUOTA,
        _ => MACHINE_OVER_QUOTA,
    })
}
