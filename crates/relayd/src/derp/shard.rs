//! One shard's DERP connections, and the delivery of parcels to them.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::limits::shard::{DRAIN, INBOX_MESSAGES};
use relayd_common::{Charge, Moment, Pool};
use relayd_derp::login::health;
use relayd_derp::{Close, Counters, Discard, Outbox, Parcel, QueueMemory};
use relayd_runtime::{Buffers, Stream, spawn_vital};
use relayd_sessions::{Connection, Route, Traits};
use slab::Slab;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc};

use super::link::Link;
use super::pressure::{Pressure, Transit};
use super::{Arrival, Mailbox, Message, Port, Signal, Tether, sweep};
use crate::context::Context;

pub(super) struct Shard {
    pub context: Arc<Context>,
    index: usize,
    pub links: RefCell<Slab<Rc<Link>>>,
    /// Notified when a link comes or goes.
    pub links_changed: Notify,
    pub memory: RefCell<QueueMemory>,
    pub outbox: RefCell<Outbox>,
    /// How many parcels the latest read made.
    pub last_parcels: Cell<usize>,
    pub buffers: Buffers,
    pub pressure: Pressure,
    /// What the queues and the rest held at the last sweep.
    published: RefCell<Charge>,
    /// Set at shutdown: each link writes what it has and then ends.
    pub draining: Cell<bool>,
}

/// Serves this shard's connections until the relay has stopped and they are closed.
pub(crate) async fn serve_shard(context: Arc<Context>, index: usize, mailbox: Mailbox) {
    // Half is for packets that can be dropped, and half for bytes that only a close frees.
    let half = context.shares.queues.limit() / context.shards / 2;
    let memory = QueueMemory::new(Pool::new(context.derp.reserve.clone()), half);
    let shard = Rc::new(Shard {
        buffers: Buffers::new(context.driver, context.shares.budget.pool_bytes),
        published: RefCell::new(context.shares.queues.force(0)),
        context,
        index,
        links: RefCell::default(),
        links_changed: Notify::new(),
        memory: RefCell::new(memory),
        outbox: RefCell::default(),
        last_parcels: Cell::new(0),
        pressure: Pressure::new(half, half),
        draining: Cell::new(false),
    });
    let (receiver, listener, sweeper) = (shard.clone(), shard.clone(), shard.clone());
    spawn_vital(|| receiver.receive_messages(mailbox.inbox));
    spawn_vital(|| listener.receive_signals(mailbox.signals));
    spawn_vital(|| sweep::run(sweeper));

    shard.context.stopping.cancelled().await;
    shard.draining.set(true);
    shard.links.borrow().iter().for_each(|(_, link)| link.wake());
    if tokio::time::timeout(DRAIN, shard.emptied()).await.is_err() {
        shard.links.borrow().iter().for_each(|(_, link)| link.close(Close::Shutdown));
        shard.emptied().await;
    }
}

impl Shard {
    fn port(&self) -> &Port {
        &self.context.derp.ports[self.index]
    }

    pub fn counters(&self) -> &Counters {
        &self.port().counters
    }

    async fn emptied(&self) {
        while !self.links.borrow().is_empty() {
            self.links_changed.notified().await;
        }
    }

    async fn receive_messages(self: Rc<Self>, mut inbox: mpsc::Receiver<Message>) {
        let mut messages = Vec::with_capacity(INBOX_MESSAGES);
        while inbox.recv_many(&mut messages, INBOX_MESSAGES).await > 0 {
            let mut now = self.context.clock.now();
            for message in messages.drain(..) {
                match message {
                    Message::Parcel(parcel) => self.enqueue(parcel, now),
                    Message::Batch(parcels, _place) => {
                        parcels.into_iter().for_each(|parcel| self.enqueue(parcel, now));
                        if self.pressure.are_writers_due() {
                            self.context.driver.end_turn().await;
                            now = self.context.clock.now();
                        }
                    }
                    Message::Arrival(arrival) => self.adopt(*arrival, now),
                    Message::Ping(pong) => drop(pong.send(())),
                }
            }
            self.context.driver.end_turn().await;
        }
    }

    async fn receive_signals(self: Rc<Self>, mut signals: mpsc::Receiver<(Route, Signal)>) {
        while let Some((route, signal)) = signals.recv().await {
            self.signal(route, signal);
        }
    }

    #[inline]
    fn link(&self, route: Route) -> Option<Rc<Link>> {
        self.links.borrow().get(route.slot()).filter(|link| link.connection.route == route).cloned()
    }

    pub fn signal(&self, route: Route, signal: Signal) {
        if route.shard() != self.index {
            self.context.derp.signal(route, signal);
        } else if let Some(link) = self.link(route) {
            link.signal(signal);
        }
    }

    /// Delivers the outbox. Parcels for a shard that is behind join `transit`, to be [forwarded](Self::forward).
    #[inline]
    pub fn dispatch(&self, transit: &mut Transit, now: Moment) {
        let mut outbox = self.outbox.borrow_mut();
        // One read for many receivers would fill an inbox with single parcels, so those go in batches.
        let is_batched = outbox.parcels.len() > INBOX_MESSAGES / 4;
        for parcel in outbox.parcels.drain(..) {
            let shard = parcel.to.shard();
            if shard == self.index {
                self.enqueue(parcel, now);
            } else if is_batched || !transit.is_empty() || parcel.is_large() {
                transit.push(parcel.compacted(&mut self.memory.borrow_mut().pool), &self.pressure);
            } else if let Err(TrySendError::Full(refused) | TrySendError::Closed(refused)) =
                self.context.derp.ports[shard].inbox.try_send(Message::Parcel(parcel))
                && let Message::Parcel(parcel) = refused
            {
                transit.push(parcel.compacted(&mut self.memory.borrow_mut().pool), &self.pressure);
            }
        }
    }

    /// If this is cancelled, `transit` still holds every parcel that has not gone.
    pub async fn forward(&self, transit: &mut Transit) {
        while let Some(next) = transit.front() {
            let port = &self.context.derp.ports[next.to.shard()];
            let large = match next.is_large() {
                true => port.large_parcels.clone().acquire_owned().await.ok(),
                false => None,
            };
            let permit = port.inbox.reserve().await;
            let batch = transit.pop_batch(&self.pressure);
            match permit {
                Ok(permit) => permit.send(Message::Batch(batch, large)),
                Err(_) => batch.into_iter().for_each(|parcel| self.lose(parcel)),
            }
        }
    }

    #[inline]
    pub fn enqueue(&self, parcel: Parcel, now: Moment) {
        let (from, Some(link)) = (parcel.from, self.link(parcel.to)) else { return self.lose(parcel) };
        if let Some(signal) = link.enqueue(parcel, self, now)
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
        let links = self.links.borrow();
        let mut queues: Vec<_> =
            links.iter().map(|(_, link)| link.queue()).filter(|queue| queue.bytes() > 0).collect();
        self.memory.borrow_mut().shed(&mut queues, &self.counters().discards, now);
    }

    /// Closes those that have pinned the most for the longest, strangers first.
    #[cold]
    fn evict(&self, mut excess: usize, now: Moment) {
        let links = self.links.borrow();
        let mut holders: Vec<_> =
            links.iter().map(|(_, link)| link).filter(|link| link.pinned() > 0).collect();
        holders.sort_by_cached_key(|link| (link.rank(), Reverse(link.burden(now))));
        for link in holders {
            link.evict();
            self.pressure.note_evicting();
            excess = excess.saturating_sub(link.pinned());
            if excess == 0 {
                return;
            }
        }
    }

    /// Frees what is only kept for reuse.
    pub fn release_buffers(&self) {
        self.memory.borrow_mut().release();
        self.buffers.release();
        self.outbox.take();
        self.publish_memory();
    }

    pub fn publish_memory(&self) {
        self.published.borrow_mut().resize(self.memory.borrow().used() + self.pressure.bytes());
    }

    #[cold]
    fn lose(&self, parcel: Parcel) {
        self.counters().discards.add(Discard::ReceiverGone, parcel.load.packets.into());
        self.memory.borrow_mut().pool.give(parcel.frames);
    }

    fn adopt(self: &Rc<Self>, arrival: Arrival, now: Moment) {
        let Arrival { mut handover, account, ticket, address, welcome, traits, uplink, websocket, seat } =
            arrival;
        let (context, early_data) = (&self.context, std::mem::take(&mut handover.early_data));
        let traits = Traits { tls: handover.tls_mode(), ..traits };
        let slot = self.links.borrow().vacant_key();
        let stream = match Stream::adopt(handover, &self.buffers, context.shares.tcp.as_ref()) {
            _ if self.draining.get() => Err(Close::Shutdown),
            Ok(stream) if slot + 1 < Route::SLOTS => Ok(stream),
            _ => Err(Close::OutOfResources),
        };
        let stream = match stream {
            Ok(stream) => stream,
            Err(reason) => return self.count_close(traits, reason),
        };

        let route = Route::new(self.index as u8, slot, context.derp.next_generation.fetch_add(1, Relaxed));
        let route = if uplink.is_some() { route.as_uplink() } else { route };
        let connection = Connection::with(traits, account, route, address, now);
        if let Some(Err(reason)) = ticket.map(|ticket| ticket.redeem(&connection)) {
            return self.count_close(traits, reason);
        }
        let link = Rc::new(Link::new(connection.clone(), stream, websocket, seat));
        self.links.borrow_mut().insert(link.clone());
        self.links_changed.notify_waiters();
        self.enqueue(Parcel::control(route, welcome), now);
        let ended = uplink.map(|Tether { adopted, ended }| {
            // An owner that has gone no longer wants the link.
            if adopted.send(connection.clone()).is_err() {
                link.close(Close::Disconnected);
            }
            ended
        });
        if ended.is_none() {
            context.derp.log_in(context, &connection);
        }
        if let Some(text) = context.metering.notice(&connection) {
            self.enqueue(Parcel::control(route, health(text)), now);
        }

        let shard = self.clone();
        spawn_vital(move || async move {
            let mut transit = Transit::default();
            let reason = link.run(&shard, early_data, &mut transit).await;
            link.leave(&shard);
            shard.dispatch(&mut transit, shard.context.clock.now());
            shard.retire(&link, reason);
            match ended {
                Some(ended) => drop(ended.send(reason)),
                None => shard.context.derp.log_out(&shard.context, &link.connection, reason),
            }
            Box::pin(shard.forward(&mut transit)).await;
            if link.owes_close_frame(reason) {
                Box::pin(link.send_close_frame(&shard, reason)).await;
            }
        });
    }

    fn retire(&self, link: &Link, reason: Close) {
        self.links.borrow_mut().try_remove(link.connection.route.slot());
        link.abandon(self);
        self.counters().homes_lost.add(link.connection.is_home().into());
        self.count_close(link.connection.traits, reason);
        self.links_changed.notify_waiters();
        self.relieve(self.context.clock.now());
    }

    fn count_close(&self, traits: Traits, reason: Close) {
        if !traits.resident {
            self.port().assigned.fetch_sub(1, Relaxed);
            self.context.derp.closes.add(reason, 1);
        }
    }
}
