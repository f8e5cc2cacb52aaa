//! One shard's DERP connections, and the delivery of parcels to them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::limits::shard::{DRAIN, INBOX_MESSAGES};
use relayd_common::{Moment, Pool};
use relayd_derp::login::health;
use relayd_derp::{Close, Counters, Discard, Outbox, Parcel, QueueMemory, Sender};
use relayd_runtime::{Buffers, Stream, spawn_vital};
use relayd_sessions::{Connection, Route, Traits};
use slab::Slab;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc};

use super::link::Link;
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
    pub buffers: Buffers,
    /// Links that have been given something to write, and have not had their turn.
    pub woken_writers: Cell<usize>,
    /// Set at shutdown: each link writes what it has and then ends.
    pub draining: Cell<bool>,
}

/// Serves this shard's connections until the relay has stopped and they are closed.
pub(crate) async fn serve_shard(context: Arc<Context>, index: usize, mailbox: Mailbox) {
    let memory = QueueMemory::new(Pool::new(context.derp.reserve.clone()), context.derp.queue_budget);
    let shard = Rc::new(Shard {
        buffers: Buffers::new(context.driver),
        context,
        index,
        links: RefCell::default(),
        links_changed: Notify::new(),
        memory: RefCell::new(memory),
        outbox: RefCell::default(),
        woken_writers: Cell::new(0),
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
            let now = self.context.clock.now();
            for message in messages.drain(..) {
                match message {
                    Message::Parcel(parcel) => self.enqueue(parcel, now),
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

    /// Delivers the outbox. Parcels for a shard that is behind join `waiting`, to be [forwarded](Self::forward).
    #[inline]
    pub fn dispatch(&self, waiting: &mut VecDeque<Parcel>, now: Moment) {
        for parcel in self.outbox.borrow_mut().parcels.drain(..) {
            let shard = parcel.to.shard();
            if shard == self.index {
                self.enqueue(parcel, now);
            } else if !waiting.is_empty() {
                waiting.push_back(parcel.compacted(&mut self.memory.borrow_mut().pool));
            } else if let Err(TrySendError::Full(refused) | TrySendError::Closed(refused)) =
                self.context.derp.ports[shard].inbox.try_send(Message::Parcel(parcel))
                && let Message::Parcel(parcel) = refused
            {
                waiting.push_back(parcel.compacted(&mut self.memory.borrow_mut().pool));
            }
        }
    }

    /// If this is cancelled, `waiting` still holds every parcel that has not gone.
    pub async fn forward(&self, waiting: &mut VecDeque<Parcel>) {
        while let Some(next) = waiting.front() {
            let permit = self.context.derp.ports[next.to.shard()].inbox.reserve().await;
            let Some(parcel) = waiting.pop_front() else { return };
            match permit {
                Ok(permit) => permit.send(Message::Parcel(parcel)),
                Err(_) => self.lose(parcel),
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
    }

    #[cold]
    fn lose(&self, parcel: Parcel) {
        self.counters().discards.add(Discard::ReceiverGone, parcel.load.packets.into());
        self.memory.borrow_mut().pool.give(parcel.frames);
    }

    fn adopt(self: &Rc<Self>, arrival: Arrival, now: Moment) {
        let Arrival { mut handover, account, ticket, address, welcome, traits, uplink, bridged } = arrival;
        let (context, early_data) = (&self.context, std::mem::take(&mut handover.early_data));
        let tls = bridged.as_ref().map_or(handover.tls_mode(), |bridged| bridged.tls);
        let traits = Traits { tls, ..traits };
        let slot = self.links.borrow().vacant_key();
        let stream = match Stream::adopt(handover, &self.buffers) {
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
        let link = Rc::new(Link::new(connection.clone(), stream));
        self.links.borrow_mut().insert(link.clone());
        self.links_changed.notify_waiters();
        self.enqueue(Parcel::control(route, welcome), now);
        if let Some(bridged) = bridged {
            let _ = bridged.adopted.send(connection.clone());
        }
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
            let (mut sender, mut waiting) = (Sender::new(connection), VecDeque::new());
            let reason = link.run(&shard, &mut sender, early_data, &mut waiting).await;
            sender.leave(&shard.context.table, &mut shard.outbox.borrow_mut());
            shard.dispatch(&mut waiting, shard.context.clock.now());
            shard.retire(&link, reason);
            match ended {
                Some(ended) => drop(ended.send(reason)),
                None => shard.context.derp.log_out(&shard.context, &link.connection, reason),
            }
            drop(link);
            shard.forward(&mut waiting).await;
        });
    }

    fn retire(&self, link: &Link, reason: Close) {
        self.links.borrow_mut().try_remove(link.connection.route.slot());
        link.abandon(self);
        self.counters().homes_lost.add(link.connection.is_home().into());
        self.count_close(link.connection.traits, reason);
        self.links_changed.notify_waiters();
    }

    fn count_close(&self, traits: Traits, reason: Close) {
        if !traits.resident {
            self.port().assigned.fetch_sub(1, Relaxed);
            self.context.derp.closes.add(reason, 1);
        }
    }
}
