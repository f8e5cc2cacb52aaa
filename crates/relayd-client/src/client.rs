use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use relayd_common::limits::client::SEND_QUEUE;
use relayd_common::offload::TRAIN_BYTES;
use relayd_dial::Dialer;
use relayd_wire::derp::MAX_PACKET_LEN;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::derp::{Connection, FirstLogin, Queued};
use crate::paths::{Path, Paths};
use crate::shared::{Loss, Shared, Sockets, packet_frame};
use crate::{Error, NodeKey};

/// The client's own messages that wait for the DERP connection.
const CONTROL_QUEUE: usize = 1024;
/// Datagrams that wait for the DERP connection where their age is the bound that counts.
const TIMED_QUEUE: usize = 4096;
/// Datagrams that wait for the caller.
const RECEIVE_QUEUE: usize = 512;
/// How long `close` waits for queued datagrams to leave and for the server to hang up.
const CLOSE_WAIT: Duration = Duration::from_secs(5);
/// The pause after a failed read from a UDP socket.
const READ_ERROR_PAUSE: Duration = Duration::from_millis(10);

/// A connection to a relay. Share it in an `Arc`. Dropping it stops it, and what is still queued is lost:
/// [`close`](Self::close) sends that first.
pub struct Client {
    /// `None` once it is closed.
    open: Mutex<Option<Arc<Open>>>,
    incoming: Inbox<(NodeKey, Vec<u8>)>,
    tasks: tokio::sync::Mutex<JoinSet<()>>,
}

/// Dropping this closes the send queue, which tells the connection's task to finish.
struct Open {
    shared: Arc<Shared>,
    outgoing: mpsc::Sender<Queued>,
}

impl Client {
    pub(crate) fn spawn(
        dialer: Dialer,
        key: relayd_wire::key::SecretKey,
        udp: bool,
        drop_stale: bool,
        first_login: Option<FirstLogin>,
    ) -> Self {
        let (outgoing, data) = mpsc::channel(if drop_stale { TIMED_QUEUE } else { SEND_QUEUE });
        let (to_server, control) = mpsc::channel(CONTROL_QUEUE);
        let (inbox, incoming) = mpsc::channel(RECEIVE_QUEUE);
        let sockets = if udp { Sockets::open() } else { Sockets::default() };
        let paths = Paths::new(key.clone(), sockets.each().next().is_some());
        let shared = Arc::new(Shared::new(paths, sockets, to_server));

        let mut tasks = JoinSet::new();
        for socket in shared.sockets.each() {
            tasks.spawn(receive(shared.clone(), socket.clone(), inbox.clone()));
        }
        tasks.spawn(shared.clone().run_timers());
        let connection = Connection { shared: shared.clone(), data, control, inbox, drop_stale };
        tasks.spawn(connection.run(dialer, key, first_login));
        Self {
            open: Mutex::new(Some(Arc::new(Open { shared, outgoing }))),
            incoming: Inbox::new(incoming),
            tasks: tokio::sync::Mutex::new(tasks),
        }
    }

    /// Sends up to 65,536 bytes to a peer. `Ok` does not mean that they arrive.
    ///
    /// It waits while the path is busy, but not for a login: a client that is disconnected holds its last 256
    /// datagrams for 5 seconds. If the future is dropped before it is ready, nothing was sent.
    pub async fn send(&self, to: NodeKey, payload: &[u8]) -> Result<(), Error> {
        let open = self.ready_for(payload)?;
        if let Some(addr) = open.shared.with_paths(|paths, now| paths.route(to, payload.len(), now))
            && open.shared.sockets.send(addr.address, &addr.datagram(payload)).await.is_ok()
        {
            return Ok(());
        }
        open.outgoing
            .send((open.shared.now(), packet_frame(&to, payload)))
            .await
            .map_err(|_| Error::stopped())
    }

    /// As [`send`](Self::send), but where that would wait this sends nothing and fails with
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock). Any thread may call it, outside the runtime too.
    pub fn try_send(&self, to: NodeKey, payload: &[u8]) -> Result<(), Error> {
        let open = self.ready_for(payload)?;
        if let Some(addr) = open.shared.with_paths(|paths, now| paths.route(to, payload.len(), now)) {
            match open.shared.sockets.try_send(addr.address, &addr.datagram(payload)) {
                Ok(_) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(Error::would_block()),
                Err(_) => {}
            }
        }
        let slot = open.outgoing.try_reserve().map_err(|error| match error {
            TrySendError::Full(()) => Error::would_block(),
            TrySendError::Closed(()) => Error::stopped(),
        })?;
        slot.send((open.shared.now(), packet_frame(&to, payload)));
        Ok(())
    }

    /// The next datagram and the key to reply to, which is [no proof](crate#payloads-are-yours-to-encrypt) of
    /// its author. It waits through lost connections. If the future is dropped, no datagram is lost.
    pub async fn recv(&self) -> Result<(NodeKey, Vec<u8>), Error> {
        self.incoming.recv().await.ok_or_else(|| self.why_stopped())
    }

    /// As [`recv`](Self::recv), for code that polls. Of several tasks that poll, only the last is woken. Calls
    /// of `recv` may wait beside it, and each datagram goes to one caller.
    pub fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Result<(NodeKey, Vec<u8>), Error>> {
        self.incoming.poll_recv(cx).map(|datagram| datagram.ok_or_else(|| self.why_stopped()))
    }

    /// Sends what is queued, ends the connection and closes the sockets. It gives up on the queue after 5
    /// seconds, or when the future is dropped.
    ///
    /// From then on sending fails with [`Stopped`](crate::ErrorKind::Stopped), and so does receiving once the
    /// datagrams that had arrived are taken. Closing again does nothing.
    pub async fn close(&self) {
        self.open.lock().take();
        // A concurrent call waits for the lock. The tasks are moved out, so that dropping the future ends them.
        let mut guard = self.tasks.lock().await;
        let mut tasks = std::mem::take(&mut *guard);
        // Only the connection's task ends by itself.
        if timeout(CLOSE_WAIT, tasks.join_next()).await.is_err() {
            tracing::warn!("closing without the relay's answer; the last datagrams may be lost");
        }
        tasks.shutdown().await;
    }

    /// The way that a small datagram for `peer` would take now. Sending is what starts the search for UDP.
    pub fn path(&self, peer: NodeKey) -> Path {
        let open = self.open.lock().clone();
        open.map_or(Path::Disconnected, |open| open.shared.with_paths(|paths, now| paths.path(&peer, now)))
    }

    fn ready_for(&self, payload: &[u8]) -> Result<Arc<Open>, Error> {
        if payload.len() > MAX_PACKET_LEN {
            let length = payload.len();
            return Err(Error::invalid(format!(
                "a payload of {length} bytes is over {MAX_PACKET_LEN}; split it"
            )));
        }
        self.open.lock().clone().ok_or_else(Error::closed)
    }

    fn why_stopped(&self) -> Error {
        if self.open.lock().is_some() { Error::stopped() } else { Error::closed() }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

// Reads a UDP socket.

/// It never waits for the caller, because probes come on the same socket.
pub(crate) async fn receive(
    shared: Arc<Shared>,
    socket: Arc<UdpSocket>,
    inbox: mpsc::Sender<(NodeKey, Vec<u8>)>,
) {
    let mut buffer = vec![0; TRAIN_BYTES];
    loop {
        // Some systems report an ICMP error for an earlier datagram here.
        let Ok((length, source)) = socket.recv_from(&mut buffer).await else {
            tokio::time::sleep(READ_ERROR_PAUSE).await;
            continue;
        };
        let source = SocketAddr::new(source.ip().to_canonical(), source.port());
        if let Some((from, payload)) =
            shared.with_paths(|paths, now| paths.on_udp(source, &buffer[..length], now))
            && inbox.try_send((from, payload.to_vec())).is_err()
        {
            shared.count(Loss::ReceiveQueueFull);
        }
    }
}

// The datagrams that wait for the caller.

/// A channel wakes only its last poller. This lets `recv` and `poll_recv` wait at once.
pub(crate) struct Inbox<T> {
    channel: Mutex<mpsc::Receiver<T>>,
    /// Makes concurrent calls of `recv` take turns.
    turn: tokio::sync::Mutex<()>,
    waiters: Arc<Waiters>,
}

#[derive(Default)]
struct Waiters(Mutex<[Option<Waker>; 2]>);

#[derive(Clone, Copy)]
enum Caller {
    Recv,
    PollRecv,
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *self.0.lock());
        for waker in wakers.into_iter().flatten() {
            waker.wake();
        }
    }
}

impl<T> Inbox<T> {
    pub fn new(channel: mpsc::Receiver<T>) -> Self {
        Self { channel: Mutex::new(channel), turn: tokio::sync::Mutex::new(()), waiters: Arc::default() }
    }

    pub async fn recv(&self) -> Option<T> {
        let _turn = self.turn.lock().await;
        poll_fn(|cx| self.poll(Caller::Recv, cx)).await
    }

    pub fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.poll(Caller::PollRecv, cx)
    }

    fn poll(&self, caller: Caller, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.waiters.0.lock()[caller as usize] = Some(cx.waker().clone());
        self.channel.lock().poll_recv(&mut Context::from_waker(&self.waiters.clone().into()))
    }
}
