//! One thread's DERP connections: how they come and go, and how parcels get from one to another.
//!
//! A parcel for this shard joins its receiver's queue at once. One for another goes through that shard's inbox, and if that
//! is full it waits with its sender, which then reads no more. So a shard that is behind slows senders and drops nothing.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::derp::KEEP_ALIVE;
use relayd_common::limits::shard::DRAIN;
use relayd_derp::login::health;
use relayd_derp::{Close, Discard, Move, Parcel};
use relayd_runtime::{Stream, spawn_vital};
use relayd_sessions::{Connection, ConnectionFlags, Route};
use relayd_wire::derp::{HEADER_LEN, kind, put_frame};
use slab::Slab;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc, oneshot};

use super::connection::{Conn, Departure, Neighbours};
use super::local::{Local, Transit};
use super::mailbox::{Arrival, INBOX_MESSAGES, Mailbox, Message, Migrant, Signal, UplinkOwner};
use super::server::Derp;

/// Between a shard's checks for keep-alives, stale packets and stalled writes, while it has clients.
const SWEEP: Duration = Duration::from_secs(1);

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

impl Neighbours for Shard {
    fn signal(&self, route: Route, signal: Signal) {
        if self.derp.places.of(route).shard != self.index {
            self.derp.signal(route, signal);
        } else if let Some(conn) = self.conn(route) {
            conn.signal(signal);
        }
    }

    #[inline]
    fn dispatch(&self, transit: &mut Transit, now: Moment) {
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

    async fn forward(&self, transit: &mut Transit) {
        let places = &self.derp.places;
        while let Some(next) = transit.front() {
            let Some(shard) = places.shard_of(next.to) else {
                places.settled(next.to).await;
                continue;
            };
            if shard == self.index {
                let now = self.derp.core.clock.now();
                for parcel in transit.pop_batch(shard, places, &self.pressure) {
                    self.enqueue(parcel, now);
                }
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
                Err(_) => {
                    for parcel in batch {
                        self.lose(parcel);
                    }
                }
            }
        }
    }

    #[inline]
    fn relieve(&self, now: Moment) {
        if self.memory.borrow().is_overdrawn() {
            self.shed(now);
        }
        if let Some(excess) = self.pressure.excess() {
            self.evict(excess, now);
        }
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

    #[cold]
    fn lose(&self, parcel: Parcel) {
        self.counters().discards.add(
            Discard::ReceiverGone,
            parcel.load,
            parcel.lane == relayd_derp::Lane::Disco,
        );
        self.memory.borrow_mut().pool.give(parcel.frames);
    }
}

// A shard's tasks: one for each of its mailboxes, its timer, its alarm, and one for each connection.

/// Serves this shard's connections until the relay has stopped and they are closed.
pub(crate) async fn serve_shard(derp: Arc<Derp>, index: usize, mailbox: Mailbox) {
    let shard = Rc::new(Shard::new(Local::new(derp, index)));
    let [receiver, listener, sweeper] = [(); 3].map(|()| shard.clone());
    spawn_vital(|| receiver.receive_messages(mailbox.inbox));
    spawn_vital(|| listener.receive_signals(mailbox.signals));
    spawn_vital(|| sweep(sweeper));
    let ringer = shard.clone();
    spawn_vital(|| async move {
        if let Some(alarm) = &ringer.alarm {
            alarm.keep_ringing().await;
        }
    });

    shard.derp.core.stopping.cancelled().await;
    shard.draining.set(true);
    for (_, conn) in shard.conns.borrow().iter() {
        conn.wake();
    }
    if tokio::time::timeout(DRAIN, shard.emptied()).await.is_err() {
        for (_, conn) in shard.conns.borrow().iter() {
            conn.close(Close::Shutdown);
        }
        shard.emptied().await;
    }
}

impl Shard {
    async fn emptied(&self) {
        while !self.conns.borrow().is_empty() {
            self.conns_changed.notified().await;
        }
    }

    async fn receive_messages(self: Rc<Self>, mut inbox: mpsc::Receiver<Message>) {
        let mut messages = Vec::with_capacity(INBOX_MESSAGES);
        while inbox.recv_many(&mut messages, INBOX_MESSAGES).await > 0 {
            let mut now = self.derp.core.clock.now();
            for message in messages.drain(..) {
                match message {
                    Message::Parcel(parcel) => self.enqueue(parcel, now),
                    Message::Batch(parcels, _place) => {
                        for parcel in parcels {
                            self.enqueue(parcel, now);
                        }
                        if self.pressure.are_writers_due() {
                            self.derp.core.driver.end_turn().await;
                            now = self.derp.core.clock.now();
                        }
                    }
                    Message::Arrival(arrival) => self.adopt(*arrival, now),
                    Message::Migrant(migrant) => self.take_in(*migrant, now),
                    Message::Ping(pong) => drop(pong.send(())),
                }
            }
            if !inbox.is_empty() || self.derp.core.driver.is_ring_due() {
                self.derp.core.driver.end_turn().await;
            }
        }
    }

    async fn receive_signals(self: Rc<Self>, mut signals: mpsc::Receiver<(Route, Signal)>) {
        while let Some((route, signal)) = signals.recv().await {
            self.signal(route, signal);
        }
    }

    fn adopt(self: &Rc<Self>, arrival: Arrival, now: Moment) {
        let Arrival { mut handover, account, ticket, address, welcome, flags, uplink, websocket, seat } =
            arrival;
        let derp = &self.derp;
        let early_data = std::mem::take(&mut handover.early_data);
        let flags = ConnectionFlags { tls: handover.tls_mode(), ..flags };
        let slot = self.conns.borrow().vacant_key();
        let stream = match Stream::adopt(handover, &self.buffers, derp.shares.tcp.as_ref()) {
            _ if self.draining.get() => Err(Close::Shutdown),
            Ok(stream) if slot + 1 < Route::SLOTS => Ok(stream),
            _ => Err(Close::OutOfResources),
        };
        let stream = match stream {
            Ok(stream) => stream,
            Err(reason) => return self.count_close(flags, reason),
        };

        let route = Route::new(self.index as u8, slot, derp.next_generation.fetch_add(1, Relaxed));
        let route = if uplink.is_some() { route.as_uplink() } else { route };
        let connection = Connection::with(flags, account, route, address, now);
        if let Some(Err(reason)) = ticket.map(|ticket| ticket.redeem(&connection)) {
            return self.count_close(flags, reason);
        }
        let conn = Rc::new(Conn::new(connection.clone(), stream, websocket, seat));
        self.conns.borrow_mut().insert(conn.clone());
        self.conns_changed.notify_waiters();
        self.enqueue(Parcel::control(route, welcome), now);
        let ended = uplink.map(|UplinkOwner { adopted, ended }| {
            // An owner that has gone no longer wants it.
            if adopted.send(connection.clone()).is_err() {
                conn.close(Close::Disconnected);
            }
            ended
        });
        if ended.is_none() {
            derp.log_in(&connection);
        }
        if let Some(text) = derp.quota_notice(&connection) {
            self.enqueue(Parcel::control(route, health(text)), now);
        }

        self.serve(conn, early_data, ended);
    }

    fn take_in(self: &Rc<Self>, migrant: Migrant, now: Moment) {
        let slot = Some(self.conns.borrow().vacant_key()).filter(|slot| slot + 1 < Route::SLOTS);
        match Conn::arrive(migrant, slot, self).map(Rc::new) {
            Ok(conn) => {
                self.conns.borrow_mut().insert(conn.clone());
                self.conns_changed.notify_waiters();
                self.serve(conn, Vec::new(), None);
            }
            Err(connection) => {
                self.counters().homes_lost.add(connection.is_home().into());
                self.count_close(connection.flags, Close::OutOfResources);
                self.derp.log_out(&connection, Close::OutOfResources);
                let mut transit = Transit::default();
                self.dispatch(&mut transit, now);
                let shard = self.clone();
                spawn_vital(move || async move { shard.forward(&mut transit).await });
            }
        }
    }

    /// Starts a connection's task. `ended` is an uplink's owner.
    fn serve(
        self: &Rc<Self>,
        mut conn: Rc<Conn>,
        mut early_data: Vec<u8>,
        ended: Option<oneshot::Sender<Close>>,
    ) {
        let shard = self.clone();
        spawn_vital(move || async move {
            let mut transit = Transit::default();
            let reason = loop {
                let departure = match conn.run(&*shard, std::mem::take(&mut early_data), &mut transit).await {
                    Ok(departure) => departure,
                    Err(reason) => break reason,
                };
                let Some(stays) = Box::pin(shard.send_away(conn, departure)).await else { return };
                conn = stays;
            };
            conn.leave(&shard);
            shard.dispatch(&mut transit, shard.derp.core.clock.now());
            shard.retire(&conn, reason);
            match ended {
                Some(ended) => drop(ended.send(reason)),
                None => shard.derp.log_out(&conn.connection, reason),
            }
            Box::pin(shard.forward(&mut transit)).await;
            if conn.owes_close_frame(reason) {
                Box::pin(conn.send_close_frame(&shard, reason)).await;
            }
        });
    }

    fn retire(&self, conn: &Conn, reason: Close) {
        self.conns.borrow_mut().try_remove(self.derp.places.of(conn.connection.route).slot);
        conn.abandon(self);
        conn.release_senders(self);
        self.counters().homes_lost.add(conn.connection.is_home().into());
        self.count_close(conn.connection.flags, reason);
        self.conns_changed.notify_waiters();
        self.relieve(self.derp.core.clock.now());
    }

    fn count_close(&self, flags: ConnectionFlags, reason: Close) {
        if !flags.internal {
            self.handle().assigned.fetch_sub(1, Relaxed);
            self.derp.closes.add(reason, 1);
        }
    }
}

// Moves a live connection to another shard, without losing or reordering a byte.
//
// 1. Its task stops between two reads, with no write under way and none of its parcels waiting.
// 2. Its place is marked, so parcels for it now wait with their senders, as for a full inbox.
// 3. Every other shard takes a turn, and then this one works off its inbox. All older parcels are now in its queue.
// 4. It travels through the new shard's inbox, behind the parcels that it sent there.
// 5. That shard publishes the new place, and the senders go on.

impl Shard {
    /// Returns the connection if it stays after all.
    async fn send_away(&self, conn: Rc<Conn>, departure: Departure) -> Option<Rc<Conn>> {
        let Departure { plan: Move { to, load }, socket, turn } = departure;
        let derp = &self.derp;
        let slot = derp.places.of(conn.connection.route).slot;
        conn.begin_move();
        for other in (0..derp.shards.len()).filter(|&other| other != self.index).chain([self.index]) {
            derp.shards[other].ping().await;
        }
        let permit = derp.shards[to].inbox.reserve().await.ok();
        // A shard that has stopped would drop it uncounted.
        let Some(permit) = permit.filter(|_| !derp.core.stopping.is_cancelled() && !conn.is_closing()) else {
            conn.settle(self, slot);
            return Some(conn);
        };
        self.conns.borrow_mut().remove(slot);
        self.conns_changed.notify_waiters();
        // Nothing else holds it across an await.
        let migrant = Rc::into_inner(conn)?.depart(socket, self, turn);
        permit.send(Message::Migrant(Box::new(migrant)));

        let [from, to] = [self.handle(), &derp.shards[to]];
        from.assigned.fetch_sub(1, Relaxed);
        to.assigned.fetch_add(1, Relaxed);
        from.load.store(from.load.load(Relaxed).saturating_sub(load), Relaxed);
        to.load.fetch_add(load, Relaxed);
        self.counters().moves.add(1);
        None
    }
}

// A shard's one timer: keep-alives, stale packets, stalled writes, and memory that is no longer in use.

const SWEEPS_PER_KEEP_ALIVE: u32 = (KEEP_ALIVE.as_millis() / SWEEP.as_millis()) as u32;

async fn sweep(shard: Rc<Shard>) {
    let mut packets_before = 0;
    for phase in (0..SWEEPS_PER_KEEP_ALIVE).cycle() {
        while shard.conns.borrow().iter().all(|(_, conn)| conn.connection.flags.internal) {
            shard.release_buffers();
            shard.handle().load.store(0, Relaxed);
            shard.conns_changed.notified().await;
        }
        tokio::time::sleep(SWEEP).await;
        let now = shard.derp.core.clock.now();
        let counters = shard.counters();
        let volumes =
            [&counters.received, &counters.sent, &counters.received_in_mesh, &counters.sent_in_mesh];
        let total: u64 = volumes.iter().map(|volume| volume.packets.get()).sum();
        let packets = total - std::mem::replace(&mut packets_before, total);
        shard.handle().load.store(packets / SWEEP.as_secs(), Relaxed);
        for (slot, conn) in shard.conns.borrow().iter() {
            conn.sweep(&shard, now);
            // The slot is the jitter: it spreads keep-alives evenly over the minute.
            if slot as u32 % SWEEPS_PER_KEEP_ALIVE != phase {
                continue;
            }
            if conn.is_closing() {
                conn.wake();
            } else if now.since(conn.connection.since) >= KEEP_ALIVE / 2 {
                conn.shrink(&shard);
                let mut frame = shard.memory.borrow_mut().pool.take(HEADER_LEN);
                put_frame(&mut frame, kind::KEEP_ALIVE, []);
                shard.enqueue(Parcel::control(conn.connection.route, frame), now);
            }
        }
        if packets == 0 {
            shard.release_buffers();
        }
        shard.publish_memory();
    }
}
