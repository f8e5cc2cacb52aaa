//! Where connections are. A route names the place where its connection logged in, and this has those that moved.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use relayd_common::limits::wakeups::MOVED_CONNECTIONS;
use relayd_sessions::Route;
use tokio::sync::Notify;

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
pub(super) struct Claim {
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

    pub fn claim(self: &Arc<Self>, route: Route) -> Option<Claim> {
        let home = Place { shard: route.shard(), slot: route.slot(), is_moving: false };
        self.word(route).compare_exchange(0, pack(route, home), AcqRel, Acquire).ok()?;
        Some(Claim { places: self.clone(), route })
    }
}

impl Claim {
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

impl Drop for Claim {
    fn drop(&mut self) {
        self.store(0);
    }
}
