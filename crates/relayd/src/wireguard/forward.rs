//! A forwarded port on one shard. The kernel sends a client's datagrams to the same shard every time, so its
//! session, and the socket through which it reaches the target, belong to that shard alone.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use relayd_common::limits::udp::TRAIN_BYTES;
use relayd_common::limits::wireguard::{SWEEP, UPSTREAM_SOCKET_BYTES};
use relayd_common::{Moment, UdpPath};
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::{BatchSocket, Receiver, Sender, SocketOptions, Train, bind_group};
use relayd_sessions::metering::{Meter, Payer};
use relayd_wire::wireguard::Message;
use relayd_wireguard::{Clients, ForwardDrop};
use socket2::Socket;
use tokio::sync::Notify;

use super::settings::ForwardSettings;
use super::target::Target;
use super::{Counters, datagrams};
use crate::Error;
use crate::context::Context;

pub(super) struct Forward {
    pub listen: SocketAddr,
    pub target: Target,
    pub shards: Box<[CachePadded<ShardCounts>]>,
    any_udp: bool,
    upstream: SocketOptions,
}

#[derive(Default)]
pub(super) struct ShardCounts {
    pub counters: Counters<ForwardDrop>,
    pub clients: AtomicUsize,
}

impl Forward {
    pub fn new(
        settings: &ForwardSettings,
        listen: SocketAddr,
        shards: usize,
        buffer_bytes: usize,
    ) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            listen,
            target: Target::new(&settings.target)?,
            shards: (0..shards).map(|_| CachePadded::default()).collect(),
            any_udp: settings.any_udp,
            upstream: SocketOptions { buffer_bytes: buffer_bytes.min(UPSTREAM_SOCKET_BYTES), trains: true },
        }))
    }
}

struct Port {
    context: Arc<Context>,
    forward: Arc<Forward>,
    shard: usize,
    socket: BatchSocket,
    target: Cell<Option<SocketAddr>>,
    clients: RefCell<Clients<Tenure>>,
    first_client: Notify,
    /// What every session's answers pass through, one batch at a time.
    answers: RefCell<(Receiver, Sender)>,
}

struct Session {
    client: UdpPath,
    /// Not connected, so that the target can move without the session changing its port.
    upstream: BatchSocket,
    payer: Arc<Keyless>,
    ended: Notify,
}

/// Ends its session when it is dropped.
struct Tenure(Rc<Session>);

impl Drop for Tenure {
    fn drop(&mut self) {
        self.0.ended.notify_one();
    }
}

/// The relay never learns a forwarded client's key, so its session stands for one in the rates.
#[derive(Default)]
struct Keyless(Meter);

impl Payer for Keyless {
    fn meter(&self) -> &Meter {
        &self.0
    }

    fn tenant(&self) -> Option<Arc<str>> {
        None
    }
}

pub(super) fn serve(
    context: &Arc<Context>,
    forward: &Arc<Forward>,
    shard: usize,
    socket: Socket,
) -> io::Result<()> {
    let watched = forward.shards[shard].counters.overflows.watch(&socket)?;
    let (requests, answers) =
        (Receiver::new(context.driver, TRAIN_BYTES)?, Receiver::new(context.driver, TRAIN_BYTES)?);
    let sockets = context.wireguard.forward_clients;
    let port = Rc::new(Port {
        context: context.clone(),
        forward: forward.clone(),
        shard,
        socket: BatchSocket::new(socket)?,
        target: Cell::new(forward.target.address()),
        clients: RefCell::new(Clients::new(sockets / (context.shards * context.wireguard.forwards.len()))),
        first_client: Notify::new(),
        answers: RefCell::new((answers, Sender::default())),
    });
    let (sweeper, follower) = (port.clone(), port.clone());
    spawn_vital(move || async move {
        port.pass_requests(requests).await;
        drop(watched);
    });
    spawn_vital(move || async move { sweeper.expire_clients().await });
    spawn_vital(move || async move {
        let mut addresses = follower.forward.target.subscribe();
        addresses.mark_changed();
        while addresses.changed().await.is_ok() {
            follower.target.set(*addresses.borrow());
        }
    });
    Ok(())
}

impl Port {
    fn counts(&self) -> &ShardCounts {
        &self.forward.shards[self.shard]
    }

    async fn pass_requests(self: &Rc<Self>, mut receiver: Receiver) {
        let (counters, mut sender, mut sessions) = (&self.counts().counters, Sender::default(), Vec::new());
        while receiver.receive(&self.socket, &counters.io_drops).await.is_ok() {
            let (now, limiter) = (self.context.clock.now(), self.context.metering.limiter.if_on());
            let Some(target) = self.target.get().map(UdpPath::from) else {
                let lost = receiver.trains().map(|train| datagrams(train.bytes, train.segment)).sum();
                counters.drops.add(ForwardDrop::TargetUnresolved, lost);
                continue;
            };
            let mut trains = [None; relayd_common::limits::udp::RECEIVE_MESSAGES];
            for (train, place) in receiver.trains().zip(&mut trains) {
                let session = self
                    .session_of(&train, now)
                    .inspect_err(|&why| counters.drops.add(why, datagrams(train.bytes, train.segment)));
                sessions.push(session.ok().filter(|session| {
                    counters.charge(limiter, &session.payer, train.bytes, train.segment, now)
                }));
                *place = Some(train);
            }
            // Each session has a socket of its own, so its datagrams are gathered into one send.
            for first in 0..sessions.len() {
                let Some(session) = sessions[first].clone() else { continue };
                let mut sending = sender.begin(&session.upstream, &counters.forwarded, &counters.io_drops);
                for (later, train) in sessions.iter_mut().zip(trains.iter().flatten()).skip(first) {
                    if later.take_if(|later| Rc::ptr_eq(later, &session)).is_some() {
                        sending.push(&target, train.bytes, train.segment);
                    }
                }
                sending.finish();
            }
            sessions.clear();
        }
    }

    #[inline]
    fn session_of(self: &Rc<Self>, train: &Train<'_>, now: Moment) -> Result<Rc<Session>, ForwardDrop> {
        let (message, any_udp) =
            (train.bytes.chunks(train.segment).next().and_then(Message::parse), self.forward.any_udp);
        let expects_answer = any_udp || matches!(message, Some(Message::Initiation { .. }));
        let (mut clients, address) = (self.clients.borrow_mut(), train.from.remote);
        loop {
            if let Some((tenure, is_overdue)) = clients.hear(&address, expects_answer, now) {
                if is_overdue {
                    self.forward.target.doubt();
                }
                return Ok(tenure.0.clone());
            }
            if message.is_none() && !any_udp {
                return Err(ForwardDrop::Malformed);
            }
            clients.admit(address, now, || self.open(train.from).ok())?;
            self.counts().clients.store(clients.count(), Relaxed);
            self.first_client.notify_one();
        }
    }

    #[cold]
    fn open(self: &Rc<Self>, client: UdpPath) -> io::Result<Tenure> {
        let (_, sockets) = bind_group((Ipv6Addr::UNSPECIFIED, 0).into(), 1, self.forward.upstream)?;
        let upstream = BatchSocket::new(sockets.into_iter().next().ok_or(io::ErrorKind::NotFound)?)?;
        let session = Rc::new(Session { client, upstream, payer: Arc::default(), ended: Notify::new() });
        let (port, tenure) = (self.clone(), Tenure(session.clone()));
        spawn_vital(move || async move {
            let mut ended = pin!(session.ended.notified());
            loop {
                tokio::select! {
                    biased;
                    () = &mut ended => return,
                    Ok(()) = session.upstream.readable() => {}
                }
                if port.pass_answers(&session) || port.context.driver.is_ring_due() {
                    port.context.driver.end_turn().await;
                }
            }
        });
        Ok(tenure)
    }

    /// Says whether more may be waiting.
    #[inline]
    fn pass_answers(&self, session: &Session) -> bool {
        let ((receiver, sender), counters) = (&mut *self.answers.borrow_mut(), &self.counts().counters);
        let has_more = receiver.receive_now(&session.upstream, &counters.io_drops);
        let (now, limiter, mut answered) =
            (self.context.clock.now(), self.context.metering.limiter.if_on(), false);
        let mut sending = sender.begin(&self.socket, &counters.forwarded, &counters.io_drops);
        for Train { from, bytes, segment } in receiver.trains() {
            if Some(from.remote) != self.target.get() {
                counters.drops.add(ForwardDrop::WrongSource, datagrams(bytes, segment));
                continue;
            }
            answered = true;
            if counters.charge(limiter, &session.payer, bytes, segment, now) {
                sending.push(&session.client, bytes, segment);
            }
        }
        sending.finish();
        if answered {
            self.clients.borrow_mut().note_answer(&session.client.remote, now);
            self.forward.target.note_answer(now);
        }
        has_more
    }

    async fn expire_clients(&self) {
        loop {
            while self.clients.borrow().count() == 0 {
                self.first_client.notified().await;
            }
            tokio::time::sleep(SWEEP).await;
            let mut clients = self.clients.borrow_mut();
            clients.expire(self.context.clock.now());
            self.counts().clients.store(clients.count(), Relaxed);
        }
    }
}
