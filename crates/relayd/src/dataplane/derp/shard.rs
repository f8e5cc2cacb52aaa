//! One shard's DERP connections, and the delivery of parcels to them.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::ops::Deref;
use std::rc::Rc;

use relayd_common::Moment;
use relayd_common::limits::shard::INBOX_MESSAGES;
use relayd_derp::{Discard, Parcel};
use relayd_sessions::Route;
use slab::Slab;
use tokio::sync::Notify;
use tokio::sync::mpsc::error::TrySendError;

use super::conn::Conn;
use super::local::Local;
use super::mailbox::{Message, Signal};
use super::pressure::Transit;

pub(super) struct Shard {
    local: Local,
    pub conns: RefCell<Slab<Rc<Conn>>>,
    /// Notified when a connection comes or goes.
    pub conns_changed: Notify,
}

impl Deref for Shard {
    type Target = Local;

    #[inline]
    fn deref(&self) -> &Local {
        &self.local
    }
}

impl Shard {
    pub fn new(local: Local) -> Self {
        Self { local, conns: RefCell::default(), conns_changed: Notify::new() }
    }

    #[inline]
    fn conn(&self, route: Route) -> Option<Rc<Conn>> {
        let slot = self.derp.places.of(route).slot;
        self.conns.borrow().get(slot).filter(|conn| conn.connection.route == route).cloned()
    }

    pub fn signal(&self, route: Route, signal: Signal) {
        if self.derp.places.of(route).shard != self.index {
            self.derp.signal(route, signal);
        } else if let Some(conn) = self.conn(route) {
            conn.signal(signal);
        }
    }

    /// Delivers the outbox. Parcels for a shard that is behind, or for a connection that is moving, join
    /// `transit`, to be [forwarded](Self::forward).
    #[inline]
    pub fn dispatch(&self, transit: &mut Transit, now: Moment) {
        let mut outbox = self.outbox.borrow_mut();
        // One read for many receivers would fill an inbox with single parcels, so those go in batches.
        let is_batched = outbox.parcels.len() > INBOX_MESSAGES / 4;
        // Once one waits for a move, a later one must not find the move over and overtake it.
        let mut must_wait = !transit.is_empty();
        for parcel in outbox.parcels.drain(..) {
            let Some(shard) = self.derp.places.shard_of(parcel.to).filter(|_| !must_wait) else {
                must_wait = true;
                transit.push(parcel.compacted(&mut self.memory.borrow_mut().pool), &self.pressure);
                continue;
            };
            if shard == self.index {
                self.enqueue(parcel, now);
            } else if is_batched || !transit.is_empty() || parcel.is_large() {
                transit.push(parcel.compacted(&mut self.memory.borrow_mut().pool), &self.pressure);
            } else if let Err(TrySendError::Full(refused) | TrySendError::Closed(refused)) =
                self.derp.shards[shard].inbox.try_send(Message::Parcel(parcel))
                && let Message::Parcel(parcel) = refused
            {
                transit.push(parcel.compacted(&mut self.memory.borrow_mut().pool), &self.pressure);
            }
        }
    }

    /// If this is cancelled, `transit` still holds every parcel that has not gone.
    pub async fn forward(&self, transit: &mut Transit) {
        let places = &self.derp.places;
        while let Some(next) = transit.front() {
            let Some(shard) = places.shard_of(next.to) else {
                places.settled(next.to).await;
                continue;
            };
            if shard == self.index {
                let now = self.derp.core.clock.now();
                transit
                    .pop_batch(shard, places, &self.pressure)
                    .into_iter()
                    .for_each(|parcel| self.enqueue(parcel, now));
                continue;
            }
            let other = &self.derp.shards[shard];
            let large = match next.is_large() {
                true => other.large_parcels.clone().acquire_owned().await.ok(),
                false => None,
            };
            let permit = other.inbox.reserve().await;
            let batch = transit.pop_batch(shard, places, &self.pressure);
            match permit {
                Ok(permit) => permit.send(Message::Batch(batch, large)),
                Err(_) => batch.into_iter().for_each(|parcel| self.lose(parcel)),
            }
        }
    }

    #[inline]
    pub fn enqueue(&self, parcel: Parcel, now: Moment) {
        let (from, Some(conn)) = (parcel.from, self.conn(parcel.to)) else { return self.lose(parcel) };
        if let Some(signal) = conn.enqueue(parcel, self, now)
            && !from.leads_nowhere()
        {
            self.signal(from, signal);
        }
        self.relieve(now);
    }

    /// Brings the shard back within its budget. Call it after its queues or its pinned bytes have grown.
    #[inline]
    pub fn relieve(&self, now: Moment) {
        if self.memory.borrow().is_overdrawn() {
            self.shed(now);
        }
        if let Some(excess) = self.pressure.excess() {
            self.evict(excess, now);
        }
    }

    #[cold]
    fn shed(&self, now: Moment) {
        let conns = self.conns.borrow();
        let mut queues: Vec<_> =
            conns.iter().map(|(_, conn)| conn.queue()).filter(|queue| queue.bytes() > 0).collect();
        self.memory.borrow_mut().shed(&mut queues, &self.counters().discards, now);
    }

    /// Closes those that have pinned the most for the longest, strangers first.
    #[cold]
    fn evict(&self, mut excess: usize, now: Moment) {
        let conns = self.conns.borrow();
        let mut holders: Vec<_> =
            conns.iter().map(|(_, conn)| conn).filter(|conn| conn.pinned() > 0).collect();
        holders.sort_by_cached_key(|conn| (conn.rank(), Reverse(conn.burden(now))));
        for conn in holders {
            conn.evict();
            self.pressure.note_evicting();
            excess = excess.saturating_sub(conn.pinned());
            if excess == 0 {
                return;
            }
        }
    }

    /// Lets the senders that wait for `conn` go, if its queue has become short enough.
    #[inline]
    pub fn release_senders(&self, conn: &Conn) {
        while let Some(sender) = conn.next_released() {
            self.signal(sender, Signal::Release);
        }
    }

    #[cold]
    fn lose(&self, parcel: Parcel) {
        self.counters().discards.add_of_kind(
            Discard::ReceiverGone,
            parcel.load.packets.into(),
            parcel.lane == relayd_derp::Lane::Disco,
        );
        self.memory.borrow_mut().pool.give(parcel.frames);
    }
}
