//! A forwarded port on one shard. The kernel sends a client's datagrams to the same shard every time, so its
//! session, and the socket through which it reaches the target, belong to that shard alone.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::offload::{RECEIVE_MESSAGES, TRAIN_BYTES};
use relayd_common::{Moment, UdpPath};
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::{BatchSocket, Receiver, Sender, Train};
use relayd_sessions::{Flow, FlowKind, Leg};
use relayd_wire::wireguard::Message;
use relayd_wireguard::{Clients, ForwardDrop, SWEEP};
use tokio::sync::Notify;

use super::session::{CLIENT, Restored, Session, SessionGuard, Shared, TARGET, Upstream};
use super::target::{Caller, RIVAL_LEAD};
use crate::dataplane::udp::{Batch, Counters, Handler, ShardSocket, datagrams};

struct Forwarder {
    shared: Arc<Shared>,
    listener: ShardSocket,
    target: Cell<Option<SocketAddr>>,
    epoch: Cell<u32>,
    clients: RefCell<Clients<SessionGuard>>,
    first_client: Notify,
    /// What every session's answers pass through, one batch at a time.
    answers: RefCell<(Receiver, Sender)>,
}

pub(super) fn serve(shared: Arc<Shared>, shard: usize) -> io::Result<()> {
    let Some((listener, requests)) = ShardSocket::take(&shared.port, shard)? else { return Ok(()) };
    let env = &shared.port.env;
    let forwarder = Rc::new(Forwarder {
        listener,
        target: Cell::new(shared.target.destination().address),
        epoch: Cell::new(shared.target.destination().epoch),
        clients: RefCell::new(Clients::new(env.forward_sockets.limit())),
        first_client: Notify::new(),
        answers: RefCell::new((Receiver::new(env.core.driver, TRAIN_BYTES)?, Sender::default())),
        shared,
    });
    for session in std::mem::take(&mut *forwarder.shared.restored.lock()) {
        forwarder.restore(session);
    }
    let [timers, server] = [forwarder.clone(), forwarder];
    spawn_vital(move || async move {
        let work =
            async { tokio::join!(timers.expire_clients(), timers.follow_target(), timers.release_claimed()) };
        timers.shared.removed.run_until_cancelled(work).await;
    });
    spawn_vital(move || async move {
        let handler = Requests { forwarder: &server, sessions: Vec::new() };
        server
            .shared
            .removed
            .run_until_cancelled(server.listener.serve(&server.shared.port, requests, handler))
            .await;
        server.clients.borrow_mut().clear();
        server.publish_count();
    });
    Ok(())
}

/// Passes clients' datagrams to the target.
struct Requests<'f> {
    forwarder: &'f Rc<Forwarder>,
    /// For each train of the batch, the session that it leaves by.
    sessions: Vec<Option<Rc<Session>>>,
}

impl Handler for Requests<'_> {
    type Drop = ForwardDrop;

    #[inline]
    fn judge<'a>(&mut self, train: &mut Train<'a>, batch: &mut Batch<'a, ForwardDrop>) {
        let Train { bytes, segment, .. } = *train;
        let session = self
            .forwarder
            .session_of(train, batch.now)
            .inspect_err(|&why| batch.discard(why, bytes, segment));
        let session = session.ok().filter(|session| batch.charge(&session.upstream.payer, bytes, segment));
        if let Some(session) = &session {
            session.upstream.record(CLIENT, bytes, segment, batch.now);
        }
        self.sessions.push(session);
        train.bytes = &[];
    }

    /// Each session has a socket of its own, so its datagrams are gathered into one send.
    #[inline]
    fn end_batch(&mut self, received: &Receiver, sender: &mut Sender, _: Moment) {
        let counters = self.forwarder.counters();
        let mut trains = [None; RECEIVE_MESSAGES];
        for (place, train) in trains.iter_mut().zip(received.trains()) {
            *place = Some(train);
        }
        for first in 0..self.sessions.len() {
            let Some((session, target)) = self.sessions[first].clone().zip(self.forwarder.target.get())
            else {
                continue;
            };
            let mut sending = sender.begin(&session.socket, &counters.forwarded, &counters.io_drops);
            for (later, train) in self.sessions.iter_mut().zip(trains.iter().flatten()).skip(first) {
                if later.take_if(|later| Rc::ptr_eq(later, &session)).is_some() {
                    sending.push(&target.into(), train.bytes, train.segment);
                }
            }
            sending.finish();
        }
        self.sessions.clear();
    }
}

impl Forwarder {
    fn counters(&self) -> &Counters<ForwardDrop> {
        &self.shared.port.counters[self.listener.shard]
    }

    fn publish_count(&self) {
        self.shared.clients[self.listener.shard].store(self.clients.borrow().count(), Relaxed);
    }

    #[inline]
    fn session_of(self: &Rc<Self>, train: &Train<'_>, now: Moment) -> Result<Rc<Session>, ForwardDrop> {
        self.target.get().ok_or(ForwardDrop::TargetUnresolved)?;
        let message = train.bytes.chunks(train.segment).next().and_then(Message::parse);
        let is_any_udp = self.shared.is_any_udp();
        let expects_answer = is_any_udp || matches!(message, Some(Message::Initiation { .. }));
        loop {
            if let Some((SessionGuard(session), is_overdue)) =
                self.clients.borrow_mut().hear(&train.from.remote, expects_answer, now)
            {
                if session.client.replace(train.from) != train.from
                    && let Some(open) = &mut *session.upstream.flow.lock()
                {
                    open.change(|flow| flow.legs[CLIENT].path = train.from);
                }
                if is_overdue || (expects_answer && !self.shared.target.has_answered()) {
                    self.try_other_addresses(session, train, is_overdue, now);
                }
                return Ok(session.clone());
            }
            if message.is_none() && !is_any_udp {
                return Err(ForwardDrop::Malformed);
            }
            self.admit(train.from, now)?;
        }
    }

    #[cold]
    fn try_other_addresses(&self, session: &Session, train: &Train<'_>, is_overdue: bool, now: Moment) {
        let target = &self.shared.target;
        let caller = if session.upstream.is_answered() { Caller::Known } else { Caller::Unknown };
        if session.target.get().is_some() {
            target.note_answer(session.upstream.activity.last_seen(TARGET));
        }
        let (_, sender) = &mut *self.answers.borrow_mut();
        let mut sending = sender.begin(&session.socket, &self.counters().replies, &self.counters().io_drops);
        // Only the first datagram, so that a flood is not multiplied.
        let request = train.bytes.chunks(train.segment).next().unwrap_or_default();
        if session.next_probe.get() <= now {
            session.next_probe.set(now + RIVAL_LEAD / 2);
            for address in target.doubt(is_overdue.then_some(caller), now) {
                sending.push(&address.into(), request, train.segment);
            }
        }
        sending.finish();
    }

    #[cold]
    fn admit(self: &Rc<Self>, client: UdpPath, now: Moment) -> Result<(), ForwardDrop> {
        // A newcomer must not reach the target that a reload has just replaced.
        self.catch_up();
        let mut clients = self.clients.borrow_mut();
        let claimed = self.shared.claim(client.remote);
        if !claimed
            .is_some_and(|upstream| clients.adopt(client.remote, now, || self.open(client, upstream).ok()))
        {
            let open = || {
                Upstream::bind(0, self.shared.listen.port(), &self.shared.port.env)
                    .and_then(|upstream| self.open(client, upstream))
            };
            clients.admit(client.remote, now, || open().ok())?;
        }
        drop(clients);
        self.publish_count();
        self.first_client.notify_one();
        Ok(())
    }

    fn restore(self: &Rc<Self>, Restored { client, target, upstream }: Restored) {
        let last_seen = upstream.activity.last_seen(CLIENT);
        let open = || self.open(client, upstream).ok().inspect(|guard| self.open_flow(&guard.0, target));
        self.clients.borrow_mut().adopt(client.remote, last_seen, open);
        self.publish_count();
    }

    /// On the shard that restored the sessions: lets go of those whose client has turned up on another.
    async fn release_claimed(&self) {
        if self.listener.shard != 0 {
            return;
        }
        loop {
            self.shared.has_claimed.notified().await;
            let claimed = std::mem::take(&mut *self.shared.claimed.lock());
            for client in &claimed {
                self.clients.borrow_mut().remove(client);
            }
            self.publish_count();
        }
    }

    #[cold]
    fn open(self: &Rc<Self>, client: UdpPath, upstream: Arc<Upstream>) -> io::Result<SessionGuard> {
        let paths = upstream.flow.lock().as_ref().map(|open| open.flow().legs.each_ref().map(|leg| leg.path));
        let session = Rc::new(Session {
            client: Cell::new(paths.map_or(client, |paths| paths[CLIENT])),
            socket: BatchSocket::shared(upstream.socket.clone())?
                .within(self.shared.port.env.core.offloads.clone()),
            upstream,
            target: Cell::new(paths.map(|paths| paths[TARGET])),
            next_probe: Cell::default(),
            ended: Notify::new(),
        });
        let guard = SessionGuard(session.clone());
        let forwarder = self.clone();
        spawn_vital(move || async move {
            let driver = forwarder.shared.port.env.core.driver;
            let mut ended = pin!(session.ended.notified());
            loop {
                tokio::select! {
                    biased;
                    () = &mut ended => return,
                    Ok(()) = session.socket.readable() => {}
                }
                if forwarder.pass_answers(&session) || driver.is_ring_due() {
                    driver.end_turn().await;
                }
            }
        });
        Ok(guard)
    }

    /// Says whether more may be waiting.
    #[inline]
    fn pass_answers(&self, session: &Session) -> bool {
        let (receiver, sender) = &mut *self.answers.borrow_mut();
        let counters = self.counters();
        let has_more = receiver.receive_now(&session.socket, &counters.io_drops);
        let env = &self.shared.port.env;
        let now = env.core.clock.now();
        let mut answered_by = None;
        let mut sending = sender.begin(&self.listener.socket, &counters.forwarded, &counters.io_drops);
        for Train { from, bytes, segment } in receiver.trains() {
            if Some(from.remote) != self.target.get() && !self.turn_to(from.remote, now) {
                counters.drops.add(ForwardDrop::WrongSource, datagrams(bytes, segment));
                continue;
            }
            answered_by = Some(from);
            if counters.charge(env.metering.limiter.if_on(), &session.upstream.payer, bytes, segment, now) {
                session.upstream.record(TARGET, bytes, segment, now);
                sending.push(&session.client.get(), bytes, segment);
            }
        }
        sending.finish();
        if let Some(target) = answered_by {
            self.clients.borrow_mut().note_answer(&session.client.get().remote, now);
            self.shared.target.note_answer(now);
            // The target answers to the source that the routes gave the requests, which a failover changes.
            if session.target.get() != Some(target) {
                self.open_flow(session, target);
            }
        }
        has_more
    }

    /// Says whether an answer from another address has made that the target's.
    #[cold]
    fn turn_to(&self, address: SocketAddr, now: Moment) -> bool {
        let is_target = self.shared.target.hear_rival(address, now);
        if is_target {
            self.set_target(Some(address));
        }
        is_target
    }

    /// A flow is proven for one address of the target, so each opens anew when the next one answers.
    fn set_target(&self, address: Option<SocketAddr>) {
        if self.target.replace(address) != address {
            for guard in self.clients.borrow().sessions() {
                guard.0.close_flow();
            }
        }
    }

    #[cold]
    fn open_flow(&self, session: &Session, target: UdpPath) {
        let matches = self.shared.matches();
        let leg = |path, socket| Leg { path, socket, matches, payer: session.upstream.payer.clone() };
        let legs = [leg(session.client.get(), self.shared.listen), leg(target, session.upstream.address)];
        let activity = session.upstream.activity.clone();
        let flow = Flow { listen: Some(self.shared.listen), ..Flow::new(FlowKind::Forward, legs, activity) };
        session.upstream.note_answer();
        session.close_flow();
        session.target.set(Some(target));
        *session.upstream.flow.lock() = Some(self.shared.port.env.core.table.flows.open(flow));
    }

    async fn follow_target(&self) {
        let mut destinations = self.shared.target.subscribe();
        destinations.mark_changed();
        while destinations.changed().await.is_ok() {
            self.catch_up();
        }
    }

    fn catch_up(&self) {
        let destination = self.shared.target.destination();
        if self.epoch.replace(destination.epoch) != destination.epoch {
            self.clients.borrow_mut().clear();
            self.publish_count();
        }
        self.set_target(destination.address);
    }

    async fn expire_clients(&self) {
        loop {
            while self.clients.borrow().count() == 0 {
                self.first_client.notified().await;
            }
            tokio::time::sleep(SWEEP).await;
            let mut clients = self.clients.borrow_mut();
            // Answers that the kernel forwarded show only in the sessions' counts.
            let with_flows = clients.sessions().filter(|guard| guard.0.target.get().is_some());
            let answers = with_flows.map(|guard| guard.0.upstream.activity.last_seen(TARGET));
            if let Some(latest) = answers.max() {
                self.shared.target.note_answer(latest);
            }
            let last_seen = |guard: &SessionGuard| {
                guard.0.upstream.activity.last_seen(CLIENT).max(guard.0.upstream.activity.last_seen(TARGET))
            };
            clients.expire(self.shared.port.env.core.clock.now(), last_seen);
            drop(clients);
            self.publish_count();
        }
    }
}
