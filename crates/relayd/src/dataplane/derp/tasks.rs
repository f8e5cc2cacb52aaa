//! A shard's tasks: one for each of its mailboxes, its timer, its moderator, and one for each connection.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use relayd_common::Moment;
use relayd_common::limits::shard::{DRAIN, INBOX_MESSAGES};
use relayd_derp::login::health;
use relayd_derp::{Close, Parcel};
use relayd_runtime::{Stream, spawn_vital};
use relayd_sessions::{Connection, ConnectionFlags, Route};
use tokio::sync::{mpsc, oneshot};

use super::conn::Conn;
use super::local::Local;
use super::mailbox::{Arrival, Mailbox, Message, Migrant, Signal, UplinkOwner};
use super::migrate::Departure;
use super::pressure::Transit;
use super::server::Derp;
use super::shard::Shard;
use super::{moderate, sweep};

/// Serves this shard's connections until the relay has stopped and they are closed.
pub(crate) async fn serve_shard(derp: Arc<Derp>, index: usize, mailbox: Mailbox) {
    let shard = Rc::new(Shard::new(Local::new(derp, index)));
    let [receiver, listener, sweeper] = [(); 3].map(|()| shard.clone());
    spawn_vital(|| receiver.receive_messages(mailbox.inbox));
    spawn_vital(|| listener.receive_signals(mailbox.signals));
    spawn_vital(|| sweep::run(sweeper));
    if !shard.derp.batch_delay.is_zero() {
        let moderator = shard.clone();
        spawn_vital(|| moderate::run(moderator));
    }

    shard.derp.core.stopping.cancelled().await;
    shard.draining.set(true);
    shard.conns.borrow().iter().for_each(|(_, conn)| conn.wake());
    if tokio::time::timeout(DRAIN, shard.emptied()).await.is_err() {
        shard.conns.borrow().iter().for_each(|(_, conn)| conn.close(Close::Shutdown));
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
                    Message::Parcel(parcel) => {
                        self.has_crossed.set(true);
                        self.note_packets(parcel.load.packets, false);
                        self.enqueue(parcel, now);
                    }
                    Message::Batch(parcels, _place) => {
                        parcels.into_iter().for_each(|parcel| self.enqueue(parcel, now));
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
        let Migrant { connection, stream, websocket, mut sender, mut queue, affinity, seat, claim, _turn } =
            migrant;
        let slot = self.conns.borrow().vacant_key();
        let Some(stream) = Stream::arrive(stream, &self.buffers).ok().filter(|_| slot + 1 < Route::SLOTS)
        else {
            queue.abandon(&mut self.memory.borrow_mut(), &self.counters().discards);
            sender.leave(&self.derp.core.table, &mut self.outbox.borrow_mut());
            self.counters().homes_lost.add(connection.is_home().into());
            self.count_close(connection.flags, Close::OutOfResources);
            self.derp.log_out(&connection, Close::OutOfResources);
            let mut transit = Transit::default();
            self.dispatch(&mut transit, now);
            let shard = self.clone();
            return spawn_vital(move || async move { shard.forward(&mut transit).await });
        };
        queue.shrink(&mut self.memory.borrow_mut());
        let conn = Rc::new(Conn::new(connection, stream, websocket, seat));
        conn.sender.replace(sender);
        conn.queue.replace(queue);
        conn.affinity.replace(affinity);
        self.conns.borrow_mut().insert(conn.clone());
        self.conns_changed.notify_waiters();
        if let Some(claim) = claim {
            conn.claim.get_or_init(|| claim).settle(self.index, slot);
        }
        self.serve(conn, Vec::new(), None);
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
                let departure = match conn.run(&shard, std::mem::take(&mut early_data), &mut transit).await {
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
        self.release_senders(conn);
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

impl Conn {
    /// Serves the connection until it ends, or should move. `transit` holds its parcels for shards that are behind.
    async fn run(
        &self,
        shard: &Shard,
        early_data: Vec<u8>,
        transit: &mut Transit,
    ) -> Result<Departure, Close> {
        poll_fn(|cx| Poll::Ready(self.waker.replace(cx.waker().clone()))).await;
        let mut writing = pin!(self.write(shard));
        let mut reading = pin!(self.read(shard, early_data, transit));
        let outcome = poll_fn(|cx| {
            if let Some(reason) = self.connection.close_request() {
                return Poll::Ready(Err(reason));
            }
            match writing.as_mut().poll(cx) {
                Poll::Pending => reading.as_mut().poll(cx),
                Poll::Ready(Err(reason)) => Poll::Ready(Err(reason)),
            }
        })
        .await;
        if shard.draining.get() { Err(Close::Shutdown) } else { outcome }
    }
}
