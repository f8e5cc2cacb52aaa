use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crossbeam_utils::atomic::AtomicCell;
use relayd_common::{Moment, Reason, TcpInfo, TlsMode, Volume};

/// What a login showed about a client.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectionFlags {
    /// It showed the mesh key.
    pub mesh_peer: bool,
    pub prober: bool,
    /// A task of the relay's own. It is routable, but is never listed, counted, charged or announced as a client.
    pub internal: bool,
    /// It comes from this process, as such a task and the relay's tailnet nodes do, and its address means nothing.
    pub own: bool,
    pub tls: TlsMode,
    /// It came here because it could not reach the first node of the region.
    pub not_ideal: bool,
    /// The rotation of the certificate whose new entry it was seen to have.
    pub rotation: Option<u32>,
}

impl ConnectionFlags {
    /// The last byte of a peer-present frame, as derpserver's `presentFlags` makes it.
    pub fn presence_flags(self) -> u8 {
        (u8::from(self.mesh_peer) << 1 | u8::from(self.prober) << 2 | u8::from(self.not_ideal) << 3).max(1)
    }
}

/// What other threads may know of one DERP connection. It keeps its account `A` alive and never looks into it.
#[derive(Debug)]
pub struct ConnectionOf<A> {
    pub account: Arc<A>,
    pub route: Route,
    pub address: SocketAddr,
    pub since: Moment,
    pub flags: ConnectionFlags,
    pub received: Volume,
    pub sent: Volume,
    /// Its shard reads it once a second while it writes.
    pub tcp: AtomicCell<TcpInfo>,
    /// Whether it has been told that another client uses its key.
    pub told_of_duplicate: AtomicBool,
    home: AtomicBool,
    last_peer: AtomicU64,
    close_request: AtomicUsize,
}

impl<A> ConnectionOf<A> {
    const OPEN: usize = usize::MAX;

    pub fn new(account: Arc<A>, route: Route, address: SocketAddr, since: Moment) -> Arc<Self> {
        Self::with(ConnectionFlags::default(), account, route, address, since)
    }

    pub fn with(
        flags: ConnectionFlags,
        account: Arc<A>,
        route: Route,
        address: SocketAddr,
        since: Moment,
    ) -> Arc<Self> {
        Arc::new(Self {
            account,
            route,
            address,
            since,
            flags,
            received: Volume::default(),
            sent: Volume::default(),
            tcp: AtomicCell::default(),
            told_of_duplicate: AtomicBool::new(false),
            home: AtomicBool::new(false),
            last_peer: AtomicU64::new(Route::pack(None)),
            close_request: AtomicUsize::new(Self::OPEN),
        })
    }

    /// Whether another server of the region is at the other end, whichever of the two dialled.
    #[inline]
    pub fn is_mesh(&self) -> bool {
        self.flags.mesh_peer || self.route.is_uplink()
    }

    /// Whom it last sent a packet.
    pub fn last_peer(&self) -> Option<Route> {
        Route::unpack(self.last_peer.load(Relaxed))
    }

    #[inline]
    pub fn set_last_peer(&self, peer: Route) {
        self.last_peer.store(Route::pack(Some(peer)), Relaxed);
    }

    pub fn is_home(&self) -> bool {
        self.home.load(Relaxed)
    }

    /// Returns the value before.
    pub fn set_home(&self, home: bool) -> bool {
        self.home.swap(home, Relaxed)
    }

    /// Marks it for its shard to close. The first reason stands.
    pub fn request_close(&self, reason: impl Reason) {
        let _ = self.close_request.compare_exchange(Self::OPEN, reason.index(), Relaxed, Relaxed);
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.close_request.load(Relaxed) != Self::OPEN
    }

    #[inline]
    pub fn close_request<R: Reason>(&self) -> Option<R> {
        R::ALL.get(self.close_request.load(Relaxed)).copied()
    }
}

/// Where a DERP connection lives: a shard, a slot there, and a generation that tells it from the slot's
/// earlier holders. It fits one atomic word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route(NonZeroU64);

impl Route {
    /// Slots on one shard.
    pub const SLOTS: usize = 1 << 22;
    const UPLINK: u64 = 1 << 62;
    const NOWHERE: usize = Self::SLOTS - 1;
    const PRESENT: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();

    pub fn new(shard: u8, slot: usize, generation: u32) -> Self {
        let place = ((slot % Self::SLOTS) as u64) << 8 | u64::from(shard);
        Self(Self::PRESENT | place << 32 | u64::from(generation))
    }

    /// The same place, holding a connection to another server of the region.
    pub fn as_uplink(self) -> Self {
        Self(self.0 | Self::UPLINK)
    }

    #[inline]
    pub fn is_uplink(self) -> bool {
        self.0.get() & Self::UPLINK != 0
    }

    /// A pseudo-route for a sender on another server, by which queues tell such senders apart. It names no
    /// connection, so backpressure on one of them never pauses the mesh connection that they share.
    #[inline]
    pub fn of_remote(hash: u32) -> Self {
        Self::new(0, Self::NOWHERE, hash)
    }

    #[inline]
    pub fn leads_nowhere(self) -> bool {
        self.slot() == Self::NOWHERE
    }

    #[inline]
    pub fn shard(self) -> usize {
        usize::from((self.0.get() >> 32) as u8)
    }

    #[inline]
    pub fn slot(self) -> usize {
        (self.0.get() >> 40) as usize % Self::SLOTS
    }

    #[inline]
    pub fn generation(self) -> u32 {
        self.0.get() as u32
    }

    pub(crate) fn pack(route: Option<Self>) -> u64 {
        route.map_or(0, |route| route.0.get())
    }

    #[inline]
    pub(crate) fn unpack(word: u64) -> Option<Self> {
        NonZeroU64::new(word).map(Self)
    }
}
