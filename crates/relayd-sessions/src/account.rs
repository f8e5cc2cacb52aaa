use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use relayd_common::limits::derp::CONNECTIONS_PER_KEY;
use relayd_common::sync::{AtomicU64, Mutex, RwLock};
use relayd_common::{Charge, Moment, Reason, Volume};
use relayd_wire::key::{KEY_LEN, NodeKey};
use relayd_wire::machine::Machine;

use crate::ledger::Counting;
use crate::logins::Logins;
use crate::metering::Meter;
use crate::recipients::Recipients;
use crate::{ConnectionOf, Journal, Pass, Protocol, Route, Who};

/// Addresses of one key that one recheck asks about: those of all its connections, and as many that join meanwhile.
const RECHECKED_ADDRESSES: usize = 128;
/// A key's entry in the session table, which its peers may keep after it has left.
const ACCOUNT_BYTES: usize = 512;

/// Pings of one key that the half bridge has carried and that wait for their pongs. The oldest makes room.
const AWAITED_PONGS: usize = 64;
/// The same for a key that is on no half bridge.
const AWAITED_OVER_DERP: usize = 4;
/// How long a stock client waits for a pong.
const PONG_TIME: Duration = Duration::from_secs(5);

/// One DERP connection of a key.
pub type Connection = ConnectionOf<Account>;

/// One lock's part of the table. Strangers choose keys, so the map keeps the standard library's secretly seeded
/// hash. An account takes this lock when it is dropped: never drop one while holding it.
pub(crate) type Stripe = RwLock<HashMap<NodeKey, Weak<Account>>>;

/// Everything that the relay holds for one key, on every protocol. It lasts while anything refers to it.
pub struct Account {
    pub key: NodeKey,
    /// What the UDP flows that it pays for carried. Zero for a keyless account.
    pub relayed: Volume,
    pub(crate) meter: Meter,
    /// The bytes that it has sent and that are not in the journal yet, by protocol.
    uncollected: [std::sync::atomic::AtomicU64; Protocol::ALL.len()],
    journal: Journal,
    is_keyless: bool,
    tenant_id: std::sync::atomic::AtomicU32,
    /// Written only under the lock on `state`, and read without it for every packet.
    route: AtomicU64,
    state: Mutex<State>,
    stripe: Weak<Stripe>,
}

#[derive(Default)]
struct State {
    logins: Logins<Account>,
    /// A task of the relay's own. It takes precedence over the connections.
    internal: Option<Route>,
    /// The last one receives.
    connections: Vec<Arc<Connection>>,
    /// The links to other servers that have this key, for when no connection here does.
    uplinks: Vec<Route>,
    recipients: Recipients,
    /// Whom it has pinged through the half bridge, by which VNI, and when.
    awaited_pongs: Vec<(NodeKey, Option<u32>, Moment)>,
    /// As admission knows it, and as the options do.
    machine: Option<Machine>,
    default_machine: Option<Machine>,
    /// The account's own memory, charged while it has no route and only its peers' caches keep it alive.
    departed: Option<Charge>,
    /// Follows from the rest. It is replaced only when it changes, so its address tells whether it has.
    who: Arc<Who>,
}

impl State {
    fn close(&mut self, reason: impl Reason) -> Vec<Arc<Connection>> {
        self.logins.end_all(reason);
        for connection in &self.connections {
            connection.request_close(reason);
        }
        self.connections.clone()
    }
}

impl Account {
    pub(crate) fn new(
        key: NodeKey,
        stripe: Weak<Stripe>,
        departed: Option<Charge>,
        journal: &Journal,
    ) -> Self {
        Self {
            key,
            relayed: Volume::default(),
            meter: Meter::default(),
            uncollected: Default::default(),
            journal: journal.clone(),
            is_keyless: false,
            tenant_id: Default::default(),
            route: AtomicU64::new(0),
            state: Mutex::new(State {
                departed,
                who: Arc::new(Who { key: Some(key), ..Who::default() }),
                ..State::default()
            }),
            stripe,
        }
    }

    /// One that the table does not hold, so that it is charged apart from the key's own.
    pub fn detached(key: NodeKey, tenant: Arc<str>, journal: &Journal) -> Arc<Self> {
        let account = Self::new(key, Weak::new(), None, journal);
        account.set_tenant(tenant);
        Arc::new(account)
    }

    /// A payer for traffic whose key the relay never learns. It has no tenant, and its `key` is all zeros.
    pub fn keyless(journal: &Journal) -> Arc<Self> {
        let mut account = Self::new(NodeKey::from_bytes([0; KEY_LEN]), Weak::new(), None, journal);
        account.is_keyless = true;
        account.identify();
        Arc::new(account)
    }

    /// Counts what it has sent towards its month's usage.
    #[inline]
    pub fn count(self: &Arc<Self>, protocol: Protocol, bytes: u64) {
        if bytes > 0 && self.uncollected[protocol.index()].fetch_add(bytes, Ordering::Relaxed) == 0 {
            self.journal.note_active(Arc::<Self>::downgrade(self));
        }
    }

    /// The same for a UDP flow, which also adds to `relayed`. No report has that of a keyless account.
    #[inline]
    pub fn count_relayed(self: &Arc<Self>, protocol: Protocol, packets: u64, bytes: u64) {
        self.count(protocol, bytes);
        if !self.is_keyless {
            self.relayed.add(packets, bytes);
        }
    }

    fn enter_counts_as(&self, who: &Arc<Who>) {
        let bytes = self.uncollected.each_ref().map(|bytes| bytes.swap(0, Ordering::Relaxed));
        if bytes.iter().any(|&bytes| bytes > 0) {
            self.journal.enter(who.clone(), bytes);
        }
    }

    /// Every change that can make it someone else goes through here, so that what it has sent stays with who sent it.
    fn change<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        let outcome = act(state);
        let who = self.journal.identify(Who {
            key: (!self.is_keyless).then_some(self.key),
            tenant: state.logins.tenant.clone(),
            // After a revocation its last bytes are still those of its address.
            ip: state.logins.unchecked(&[]).map(|(address, _)| address.ip().to_canonical()).or(state.who.ip),
            machine: state.machine.clone().or_else(|| state.default_machine.clone()),
            former_names: Vec::new(),
        });
        if who != *state.who {
            let hash = |name| BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as u32 | 1;
            self.tenant_id.store(who.tenant.as_ref().map_or(0, hash), Ordering::Relaxed);
            let is_in_use = !state.connections.is_empty() || self.relayed.packets.get() > 0;
            self.enter_counts_as(&std::mem::replace(&mut state.who, Arc::new(who)));
            if is_in_use {
                self.journal.note_rename();
            }
        }
        outcome
    }

    /// Call it when the names that rules go by have changed.
    pub fn identify(&self) {
        self.change(|_| {});
    }

    pub fn who(&self) -> Arc<Who> {
        self.state.lock().who.clone()
    }

    pub fn machine(&self) -> Option<Machine> {
        self.who().machine.clone()
    }

    pub fn set_machine(&self, machine: Option<Machine>) {
        self.change(|state| state.machine = machine);
    }

    /// The name that it has whenever admission knows none.
    pub fn set_default_machine(&self, machine: Option<Machine>) {
        self.change(|state| state.default_machine = machine);
    }

    /// Stands for its tenant on the packet path. Zero if it has none.
    #[inline]
    pub fn tenant_id(&self) -> u32 {
        self.tenant_id.load(Ordering::Relaxed)
    }

    /// Where packets for this key go now.
    #[inline]
    pub fn route(&self) -> Option<Route> {
        Route::unpack(self.route.load(Ordering::Acquire))
    }

    pub fn tenant(&self) -> Option<Arc<str>> {
        self.state.lock().logins.tenant.clone()
    }

    pub(crate) fn set_tenant(&self, tenant: Arc<str>) {
        self.change(|state| state.logins.tenant = Some(tenant));
    }

    /// The tenant that it has whenever admission names none.
    pub fn set_default_tenant(&self, tenant: Arc<str>) {
        self.change(|State { logins, .. }| {
            logins.tenant.get_or_insert_with(|| tenant.clone());
            logins.default_tenant = Some(tenant);
        });
    }

    /// How its latest login got in. None if admission never saw it, as with a mesh peer, or has revoked it.
    pub fn pass(&self) -> Option<Pass> {
        self.state.lock().logins.pass().cloned()
    }

    /// The address from which it got that pass.
    pub fn admitted_at(&self) -> Option<SocketAddr> {
        self.state.lock().logins.unchecked(&[]).map(|(address, _)| address)
    }

    pub(crate) fn with_logins<T>(&self, act: impl FnOnce(&mut Logins<Self>) -> T) -> T {
        self.change(|state| act(&mut state.logins))
    }

    /// Ends its logins, those under way too. Returns the connections, whose shards must be woken.
    pub fn close(&self, reason: impl Reason) -> Vec<Arc<Connection>> {
        self.state.lock().close(reason)
    }

    /// The same, and it may ask for no endpoint until it has logged in again.
    pub fn expel(&self, reason: impl Reason) -> Vec<Arc<Connection>> {
        let mut state = self.state.lock();
        state.logins.drop_passes();
        state.close(reason)
    }

    /// Whether it has a route that is not about to be closed.
    pub fn is_present(&self) -> bool {
        let state = self.state.lock();
        let is_connected = state.connections.iter().any(|connection| !connection.is_closing());
        is_connected || state.internal.is_some() || !state.uplinks.is_empty()
    }

    pub fn connections(&self) -> Vec<Arc<Connection>> {
        self.state.lock().connections.clone()
    }

    /// Makes `connection` the one that receives. Returns the one that must go to make room, if any.
    pub fn join(&self, connection: Arc<Connection>) -> Option<Arc<Connection>> {
        let mut state = self.state.lock();
        let crowded_out =
            (state.connections.len() >= CONNECTIONS_PER_KEY).then(|| state.connections.remove(0));
        state.connections.push(connection);
        self.publish(&mut state);
        crowded_out
    }

    /// Of duplicate connections the last to send receives, as in derpserver's `noteClientActivity`. Says whether
    /// the receiver changed.
    #[inline]
    pub fn note_speaker(&self, speaker: Route) -> bool {
        self.route() != Some(speaker) && self.promote(speaker)
    }

    #[cold]
    fn promote(&self, speaker: Route) -> bool {
        let mut state = self.state.lock();
        let place = state.connections.iter().position(|connection| connection.route == speaker);
        if let Some(place) = place {
            state.connections[place..].rotate_left(1);
            self.publish(&mut state);
        }
        place.is_some()
    }

    pub fn set_internal(&self, route: Route) {
        let mut state = self.state.lock();
        state.internal = Some(route);
        self.publish(&mut state);
    }

    pub fn add_uplink(&self, uplink: Route) {
        let mut state = self.state.lock();
        state.uplinks.retain(|&known| known != uplink);
        state.uplinks.push(uplink);
        self.publish(&mut state);
    }

    /// Removes that very connection or uplink, so a late close cannot evict a newer one. If the key is now gone
    /// from the region, returns the keys that had received from it.
    pub fn leave(&self, route: Route) -> Vec<NodeKey> {
        self.change(|state| {
            state.logins.leave(route);
            state.connections.retain(|connection| connection.route != route);
            state.uplinks.retain(|&uplink| uplink != route);
            state.internal.take_if(|internal| *internal == route);
            self.publish(state);
            if self.route().is_none() {
                std::mem::take(&mut state.recipients).into_keys()
            } else {
                Vec::new()
            }
        })
    }

    /// Whether this is the key's own account, and no detached or keyless one.
    pub fn is_in_table(&self) -> bool {
        self.stripe.strong_count() > 0
    }

    /// Notes that its ping has gone on to `peer` over DERP. It came by the endpoint `vni`, or else over DERP too.
    ///
    /// Pongs are sealed, so with pings of both kinds under way all return over DERP. A client that got the pong for a DERP ping by
    /// UDP would take DERP's made-up address for a UDP path, in `handlePongConnLocked`, and send its data there.
    pub fn await_pong(&self, peer: NodeKey, vni: Option<u32>, now: Moment) {
        let awaited = &mut self.state.lock().awaited_pongs;
        awaited.retain(|&(.., at)| now.since(at) < PONG_TIME);
        if awaited.len()
            >= if awaited.iter().any(|(_, vni, _)| vni.is_some()) { AWAITED_PONGS } else { AWAITED_OVER_DERP }
        {
            awaited.remove(0);
        }
        awaited.push((peer, vni, now));
        if awaited.iter().any(|&(key, other, _)| key == peer && other != vni) {
            for (_, vni, _) in awaited.iter_mut().filter(|(key, ..)| *key == peer) {
                *vni = None;
            }
        }
    }

    /// The VNI by which a pong from `peer` must return, if it must.
    pub fn take_awaited_pong(&self, peer: &NodeKey, now: Moment) -> Option<u32> {
        let awaited = &mut self.state.lock().awaited_pongs;
        awaited.retain(|&(.., at)| now.since(at) < PONG_TIME);
        let place = awaited.iter().position(|(key, ..)| key == peer)?;
        awaited.remove(place).1
    }

    pub(crate) fn with_recipients(&self, act: impl FnOnce(&mut Recipients)) {
        act(&mut self.state.lock().recipients);
    }

    fn publish(&self, state: &mut State) {
        let connected = state.connections.last().map(|connection| connection.route);
        let route = state.internal.or(connected).or(state.uplinks.last().copied());
        self.route.store(Route::pack(route), Ordering::Release);
        if let Some(charge) = &mut state.departed {
            charge.resize(route.map_or(ACCOUNT_BYTES, |_| 0));
        }
    }
}

impl Counting for Account {
    fn enter_counts(&self) {
        self.enter_counts_as(&self.state.lock().who);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.enter_counts();
        let Some(stripe) = self.stripe.upgrade() else { return };
        let mut accounts = stripe.write();
        // The key may have a new account already.
        if accounts.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            accounts.remove(&self.key);
            let room = 4 * accounts.len();
            accounts.shrink_to(room);
        }
    }
}

impl std::fmt::Debug for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Account").field("key", &self.key).finish_non_exhaustive()
    }
}

/// A login that has not reached its shard. Take it before asking admission, so that no removal can miss it.
pub struct Ticket {
    account: Arc<Account>,
    id: u32,
}

impl Ticket {
    pub fn new(account: Arc<Account>, address: SocketAddr) -> Self {
        let id = account.with_logins(|logins| logins.begin(address));
        Self { account, id }
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Records that admission allowed it. Without a pass the login is exempt, and is never checked again.
    ///
    /// False if something changed while admission was being asked: then ask it again.
    #[must_use]
    pub fn grant(&self, pass: Option<Pass>) -> bool {
        self.account.with_logins(|logins| logins.grant(self.id, pass))
    }

    /// Ties the login to its connection, until that leaves the account. Fails if the key was removed meanwhile.
    pub fn redeem<R: Reason>(self, connection: &Arc<Connection>) -> Result<(), R> {
        self.account.with_logins(|logins| logins.arrive(self.id, connection))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.account.with_logins(|logins| logins.give_up(self.id));
    }
}

/// One recheck of a key, address by address. Whoever makes it stale must schedule another.
pub struct Review {
    account: Arc<Account>,
    epoch: u32,
    checked: Vec<IpAddr>,
}

/// What the caller must still do after admission refused a key.
pub struct Revocation {
    /// They are marked for closing, and their shards must be woken.
    pub connections: Vec<Arc<Connection>>,
    /// Whether the key has no pass left, so that its endpoints must end.
    pub is_total: bool,
}

impl Review {
    /// Voids any earlier one, and the answers that the key's logins are waiting for.
    pub fn begin(account: Arc<Account>) -> Self {
        let epoch = account.with_logins(|logins| {
            logins.void_answers();
            logins.epoch
        });
        Self { account, epoch, checked: Vec::new() }
    }

    /// The next address to ask about, and the pass that it has. Logins from one IP address share an answer.
    pub fn next_address(&mut self) -> Option<(SocketAddr, Pass)> {
        let next = self.unless_void(|logins| logins.unchecked(&self.checked))??;
        self.checked.push(next.0.ip());
        (self.checked.len() <= RECHECKED_ADDRESSES).then_some(next)
    }

    pub fn renew(&self, address: SocketAddr, pass: &Pass) {
        self.unless_void(|logins| logins.renew(address.ip(), pass));
    }

    /// None if this review is void.
    pub fn revoke(&self, address: SocketAddr, reason: impl Reason) -> Option<Revocation> {
        self.unless_void(|logins| {
            let connections = logins.revoke(address.ip(), reason);
            Revocation { connections, is_total: logins.pass().is_none() }
        })
    }

    fn unless_void<T>(&self, act: impl FnOnce(&mut Logins<Account>) -> T) -> Option<T> {
        self.account.with_logins(|logins| (logins.epoch == self.epoch).then(|| act(logins)))
    }
}
