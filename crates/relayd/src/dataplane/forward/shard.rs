//! A forwarded port on one shard. The kernel sends a client's datagrams to the same shard every time, so its
//! session, and the socket through which it reaches the target, belong to that shard alone.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use relayd_common::limits::udp::{RECEIVE_MESSAGES, TRAIN_BYTES};
use relayd_common::limits::wireguard::{SWEEP, UPSTREAM_SOCKET_BYTES};
use relayd_common::{Moment, UdpPath};
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::{BatchSocket, Receiver, Sender, SocketOptions, Train, bind_group};
use relayd_sessions::{Account, Activity, Flow, FlowKind, Leg, Match, OpenFlow};
use relayd_wire::wireguard::Message;
use relayd_wireguard::{Clients, ForwardDrop};
use tokio::sync::Notify;

use super::target::Target;
use crate::dataplane::udp::{Batch, Counters, Handler, ShardSocket, UdpPort, datagrams};

/// The sides of a forward's flow.
const CLIENT: usize = 0;
const TARGET: usize = 1;

/// What the shards of one forwarded port share.
pub(super) struct Shared {
    pub port: UdpPort<ForwardDrop>,
    pub listen: SocketAddr,
    pub target: Target,
    pub any_udp: bool,
    /// How many each shard has.
    pub clients: Box<[AtomicUsize]>,
}

impl Shared {
    /// Handshakes stay outside a flow, since they show whether the target lives.
    pub fn matches(&self) -> Match {
        if self.any_udp { Match::Any } else { Match::WireGuardData }
    }
}

struct Forwarder {
    shared: Arc<Shared>,
    listener: ShardSocket,
    target: Cell<Option<SocketAddr>>,
    clients: RefCell<Clients<SessionGuard>>,
    first_client: Notify,
    /// What every session's answers pass through, one batch at a time.
    answers: RefCell<(Receiver, Sender)>,
}

struct Session {
    client: UdpPath,
    /// Not connected, so that the target can move without the session changing its port.
    upstream: BatchSocket,
    upstream_port: u16,
    /// The relay never learns a forwarded client's key, so its session stands for one in the rates.
    payer: Arc<Account>,
    activity: Arc<Activity>,
    /// From the target's first answer on.
    flow: RefCell<Option<OpenFlow>>,
    ended: Notify,
}

/// Ends its session when it is dropped.
struct SessionGuard(Rc<Session>);

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.0.flow.take();
        self.0.ended.notify_one();
    }
}

pub(super) fn serve(shared: Arc<Shared>, shard: usize) -> io::Result<()> {
    let Some((listener, requests)) = ShardSocket::take(&shared.port, shard)? else { return Ok(()) };
    let env = &shared.port.env;
    let forwarder = Rc::new(Forwarder {
        listener,
        target: Cell::new(shared.target.address()),
        clients: RefCell::new(Clients::new(env.forward_clients)),
        first_client: Notify::new(),
        answers: RefCell::new((Receiver::new(env.core.driver, TRAIN_BYTES)?, Sender::default())),
        shared,
    });
    spawn_vital(move || async move {
        let handler = Requests { forwarder: &forwarder, sessions: Vec::new() };
        let serving = forwarder.listener.serve(&forwarder.shared.port, requests, handler);
        let timers = forwarder.clone();
        spawn_vital(move || async move {
            tokio::join!(timers.expire_clients(), timers.follow_target());
        });
        serving.await;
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
        let session = session.ok().filter(|session| batch.charge(&session.payer, bytes, segment));
        if let Some(session) = &session {
            session.activity.record(CLIENT, datagrams(bytes, segment), bytes.len() as u64, batch.now);
        }
        self.sessions.push(session);
        train.bytes = &[];
    }

    /// Each session has a socket of its own, so its datagrams are gathered into one send.
    #[inline]
    fn end_batch(&mut self, received: &Receiver, sender: &mut Sender, _: Moment) {
        let counters = self.forwarder.counters();
        let mut trains = [None; RECEIVE_MESSAGES];
        trains.iter_mut().zip(received.trains()).for_each(|(place, train)| *place = Some(train));
        for first in 0..self.sessions.len() {
            let Some((session, target)) = self.sessions[first].clone().zip(self.forwarder.target.get())
            else {
                continue;
            };
            let mut sending = sender.begin(&session.upstream, &counters.forwarded, &counters.io_drops);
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

    #[inline]
    fn session_of(self: &Rc<Self>, train: &Train<'_>, now: Moment) -> Result<Rc<Session>, ForwardDrop> {
        self.target.get().ok_or(ForwardDrop::TargetUnresolved)?;
        let message = train.bytes.chunks(train.segment).next().and_then(Message::parse);
        let expects_answer = self.shared.any_udp || matches!(message, Some(Message::Initiation { .. }));
        let mut clients = self.clients.borrow_mut();
        loop {
            if let Some((guard, is_overdue)) = clients.hear(&train.from.remote, expects_answer, now) {
                if is_overdue {
                    self.shared.target.note_answer(guard.0.activity.last_seen(TARGET));
                    self.shared.target.doubt();
                }
                return Ok(guard.0.clone());
            }
            if message.is_none() && !self.shared.any_udp {
                return Err(ForwardDrop::Malformed);
            }
            clients.admit(train.from.remote, now, || self.open(train.from).ok())?;
            self.shared.clients[self.listener.shard].store(clients.count(), Relaxed);
            self.first_client.notify_one();
        }
    }

    #[cold]
    fn open(self: &Rc<Self>, client: UdpPath) -> io::Result<SessionGuard> {
        let buffer_bytes = self.shared.port.env.buffer_bytes.min(UPSTREAM_SOCKET_BYTES);
        let (bound, sockets) =
            bind_group((Ipv6Addr::UNSPECIFIED, 0).into(), 1, SocketOptions { buffer_bytes, trains: true })?;
        let session = Rc::new(Session {
            client,
            upstream: BatchSocket::new(sockets.into_iter().next().ok_or(io::ErrorKind::NotFound)?)?,
            upstream_port: bound.port(),
            payer: Account::keyless(),
            activity: Arc::default(),
            flow: RefCell::default(),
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
                    Ok(()) = session.upstream.readable() => {}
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
        let has_more = receiver.receive_now(&session.upstream, &counters.io_drops);
        let env = &self.shared.port.env;
        let now = env.core.clock.now();
        let mut answered_by = None;
        let mut sending = sender.begin(&self.listener.socket, &counters.forwarded, &counters.io_drops);
        for Train { from, bytes, segment } in receiver.trains() {
            if Some(from.remote) != self.target.get() {
                counters.drops.add(ForwardDrop::WrongSource, datagrams(bytes, segment));
                continue;
            }
            answered_by = Some(from);
            if counters.charge(env.metering.limiter.if_on(), &session.payer, bytes, segment, now) {
                session.activity.record(TARGET, datagrams(bytes, segment), bytes.len() as u64, now);
                sending.push(&session.client, bytes, segment);
            }
        }
        sending.finish();
        if let Some(target) = answered_by {
            self.clients.borrow_mut().note_answer(&session.client.remote, now);
            self.shared.target.note_answer(now);
            if session.flow.borrow().is_none() {
                self.open_flow(session, target);
            }
        }
        has_more
    }

    #[cold]
    fn open_flow(&self, session: &Session, target: UdpPath) {
        let matches = self.shared.matches();
        let leg = |path, port| Leg { path, port, matches, payer: session.payer.clone() };
        let legs = [leg(session.client, self.shared.listen.port()), leg(target, session.upstream_port)];
        let flow = Flow::new(FlowKind::Forward, legs, session.activity.clone());
        session.flow.replace(Some(self.shared.port.env.core.table.flows.open(flow)));
    }

    /// A flow is proven for one address of the target, so each opens anew when the next one answers.
    async fn follow_target(&self) {
        let mut addresses = self.shared.target.subscribe();
        addresses.mark_changed();
        while addresses.changed().await.is_ok() {
            let address = *addresses.borrow();
            if self.target.replace(address) != address {
                self.clients.borrow().sessions().for_each(|guard| drop(guard.0.flow.take()));
            }
        }
    }

    async fn expire_clients(&self) {
        loop {
            while self.clients.borrow().count() == 0 {
                self.first_client.notified().await;
            }
            tokio::time::sleep(SWEEP).await;
            let mut clients = self.clients.borrow_mut();
            // Answers that the kernel forwarded show only in the sessions' counts.
            let answers = clients.sessions().map(|guard| guard.0.activity.last_seen(TARGET));
            answers.max().into_iter().for_each(|latest| self.shared.target.note_answer(latest));
            let last_seen = |guard: &SessionGuard| {
                guard.0.activity.last_seen(CLIENT).max(guard.0.activity.last_seen(TARGET))
            };
            clients.expire(self.shared.port.env.core.clock.now(), last_seen);
            self.shared.clients[self.listener.shard].store(clients.count(), Relaxed);
        }
    }
}
