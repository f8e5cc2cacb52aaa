use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use relayd_dial::Dialer;
use relayd_wire::derp::MAX_PACKET_LEN;
use relayd_wire::key::SecretKey;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::task::coop::consume_budget;
use tokio::time::timeout;

use crate::derp::{Derp, FirstLogin};
use crate::inbox::{Batch, Inbox};
use crate::losses::Loss;
use crate::outbox::Overflow;
use crate::paths::{Paths, Transport};
use crate::queue::Queue;
use crate::shared::{Shared, open_sockets};
use crate::status::{Path, PeerStatus, RelayStatus};
use crate::streams::{Allowed, Connection, Streams};
use crate::{Error, NodeKey};

/// How long `close` waits for queued datagrams to leave and for the servers to hang up.
const CLOSE_WAIT: Duration = Duration::from_secs(5);

/// A connection to a relay. Share it in an `Arc`. Dropping it stops it, and what is still queued is lost:
/// [`close`](Self::close) sends that first.
pub struct Client {
    /// `None` once it is closed.
    open: Mutex<Option<Arc<Open>>>,
    inbox: Arc<Inbox>,
    tasks: tokio::sync::Mutex<Tasks>,
}

struct Open {
    shared: Arc<Shared>,
    key: SecretKey,
    runtime: Handle,
    streams: OnceLock<Result<Streams, String>>,
}

#[derive(Default)]
struct Tasks {
    /// These end by themselves once the client is closed.
    connections: JoinSet<()>,
    others: JoinSet<()>,
}

/// Held by a task, so that callers learn when the runtime shuts down.
struct Running(Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.inbox.close();
        for link in &self.0.links {
            link.outbox.close();
        }
    }
}

impl Client {
    pub(crate) fn spawn(
        dialers: Vec<Dialer>,
        key: SecretKey,
        mut transport: Transport,
        first_login: Option<FirstLogin>,
    ) -> Self {
        let sockets = if transport == Transport::Derp { Default::default() } else { open_sockets() };
        if sockets.iter().all(Option::is_none) {
            transport = Transport::Derp;
        }
        let paths = Paths::new(key.clone(), transport, dialers.len());
        let shared =
            Arc::new(Shared::new(paths, sockets, dialers.iter().map(|dialer| dialer.url().to_string())));

        let mut tasks = Tasks::default();
        for family in 0..shared.sockets.len() {
            tasks.others.spawn(shared.clone().receive(family));
        }
        let running = Running(shared.clone());
        tasks.others.spawn(async move { running.0.run_timers().await });
        for (relay, dialer) in dialers.into_iter().enumerate() {
            let derp = Derp { shared: shared.clone(), relay };
            tasks.connections.spawn(derp.run(dialer, key.clone(), first_login.clone()));
        }
        let inbox = shared.inbox.clone();
        let open = Open { shared, key, runtime: Handle::current(), streams: OnceLock::new() };
        Self { open: Mutex::new(Some(Arc::new(open))), inbox, tasks: tokio::sync::Mutex::new(tasks) }
    }

    /// Opens a secure connection to a peer that [allows](Self::allow) this client. It gives up after 10 seconds.
    pub async fn connect(&self, peer: NodeKey) -> Result<Connection, Error> {
        self.streams()?.connect(peer).await
    }

    /// The next secure connection from a peer that is [allowed](Self::allow), and has proved its key.
    pub async fn accept(&self) -> Result<Connection, Error> {
        self.streams()?.accept().await.ok_or_else(|| self.why_stopped())
    }

    /// Lets these peers connect, and no others. At first nobody may. Connections that are open stay so.
    pub fn allow(&self, peers: impl IntoIterator<Item = NodeKey>) -> Result<(), Error> {
        self.streams().map(|streams| streams.allow(Allowed::Listed(peers.into_iter().collect())))
    }

    /// Lets anyone connect whom the relay admits. [`Connection::peer`] says who did.
    pub fn allow_anyone(&self) -> Result<(), Error> {
        self.streams().map(|streams| streams.allow(Allowed::Anyone))
    }

    /// Sends up to 65,536 bytes to a peer, [unprotected](crate#payloads-are-yours-to-encrypt). `Ok` does not mean that they arrive.
    ///
    /// It waits while the path is busy, but not for a login: a client that is disconnected holds its last 256
    /// datagrams for 5 seconds. If the future is dropped before it is ready, nothing was sent.
    pub async fn send(&self, to: NodeKey, payload: &[u8]) -> Result<(), Error> {
        consume_budget().await;
        self.ready_for(payload)?.shared.send(to, payload).await;
        Ok(())
    }

    /// As [`send`](Self::send), but where that would wait this sends nothing and fails with
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock). Any thread may call it, outside the runtime too.
    pub fn try_send(&self, to: NodeKey, payload: &[u8]) -> Result<(), Error> {
        match self.ready_for(payload)?.shared.try_send_all(to, [payload].into_iter(), Overflow::Waits) {
            0 => Ok(()),
            _ => Err(Error::would_block()),
        }
    }

    /// Sends many payloads in few system calls, as a router would: it never waits, and what finds no room is dropped and
    /// [counted](Self::drops).
    pub fn send_batch<'a>(
        &self,
        to: NodeKey,
        payloads: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<(), Error> {
        let shared = &self.open()?.shared;
        shared.losses.add(
            Loss::SendQueueFull,
            Some(to),
            shared.try_send_all(to, payloads.into_iter(), Overflow::Drops),
        );
        Ok(())
    }

    /// The next datagram and the key to reply to, which is [no proof](crate#payloads-are-yours-to-encrypt) of
    /// its author. It waits through lost connections. If the future is dropped, no datagram is lost.
    pub async fn recv(&self) -> Result<(NodeKey, Vec<u8>), Error> {
        self.inbox.take(first).await.ok_or_else(|| self.why_stopped())
    }

    /// As [`recv`](Self::recv), for code that polls. Of several tasks that poll, only the last is woken. Calls
    /// of `recv` may wait beside it, and each datagram goes to one caller.
    pub fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Result<(NodeKey, Vec<u8>), Error>> {
        self.inbox
            .poll_take(Some(cx.waker()), first)
            .map(|datagram| datagram.ok_or_else(|| self.why_stopped()))
    }

    /// As [`recv`](Self::recv), but replaces what `batch` holds by all the datagrams that wait.
    pub async fn recv_batch(&self, batch: &mut Batch) -> Result<(), Error> {
        batch.0.clear();
        let all = |queue: &mut Queue<NodeKey>| {
            std::mem::swap(queue, &mut batch.0);
            Some(())
        };
        self.inbox.take(all).await.ok_or_else(|| self.why_stopped())
    }

    /// Closes the secure connections, sends what is queued, ends the connection to each relay and closes the sockets. It gives up
    /// after 5 seconds, or when the future is dropped.
    ///
    /// From then on sending fails with [`Stopped`](crate::ErrorKind::Stopped), and so does receiving once the
    /// datagrams that had arrived are taken. Closing again does nothing.
    pub async fn close(&self) {
        // A concurrent call waits for the lock. The tasks are moved out, so that dropping the future ends them.
        let mut guard = self.tasks.lock().await;
        let mut tasks = std::mem::take(&mut *guard);
        let Some(open) = self.open.lock().take() else { return };
        let finish = async {
            if let Some(Ok(streams)) = open.streams.get() {
                streams.close().await;
            }
            for link in &open.shared.links {
                link.outbox.close();
            }
            while tasks.connections.join_next().await.is_some() {}
        };
        if timeout(CLOSE_WAIT, finish).await.is_err() {
            tracing::warn!("closing without the relay's answer; the last datagrams may be lost");
        }
        tasks.connections.shutdown().await;
        tasks.others.shutdown().await;
    }

    /// The way that a small datagram for `peer` would take now. Sending is what starts the search for UDP.
    pub fn path(&self, peer: NodeKey) -> Path {
        self.peer_status(peer).map_or(Path::Disconnected, |status| status.path)
    }

    /// More of how `peer` is reached.
    pub fn peer_status(&self, peer: NodeKey) -> Result<PeerStatus, Error> {
        let shared = &self.open()?.shared;
        let status = shared.with_paths(|paths, now| paths.status(&peer, now));
        Ok(PeerStatus { dropped: shared.losses.of(&peer), ..status })
    }

    /// Each relay, in the order in which they were given. Empty once the client is closed.
    pub fn relays(&self) -> Vec<RelayStatus> {
        self.open()
            .iter()
            .flat_map(|open| &open.shared.links)
            .map(|link| link.status.lock().clone())
            .collect()
    }

    /// How many datagrams the client has dropped, for each reason. Empty once it is closed.
    pub fn drops(&self) -> Vec<(&'static str, u64)> {
        self.open().map(|open| open.shared.losses.by_reason()).unwrap_or_default()
    }

    fn open(&self) -> Result<Arc<Open>, Error> {
        let open = self.open.lock().clone().ok_or_else(Error::closed)?;
        if self.inbox.is_closed() { Err(Error::stopped()) } else { Ok(open) }
    }

    fn streams(&self) -> Result<Streams, Error> {
        let open = self.open()?;
        let _entered = open.runtime.enter();
        let start = || Streams::start(open.shared.clone(), open.key.clone());
        open.streams.get_or_init(start).clone().map_err(Error::invalid)
    }

    fn ready_for(&self, payload: &[u8]) -> Result<Arc<Open>, Error> {
        if payload.len() > MAX_PACKET_LEN {
            let length = payload.len();
            return Err(Error::invalid(format!(
                "a payload of {length} bytes is over {MAX_PACKET_LEN}; split it"
            )));
        }
        self.open()
    }

    fn why_stopped(&self) -> Error {
        if self.open.lock().is_some() { Error::stopped() } else { Error::closed() }
    }
}

fn first(queue: &mut Queue<NodeKey>) -> Option<(NodeKey, Vec<u8>)> {
    queue.pop().map(|(from, payload)| (from, payload.to_vec()))
}

impl Drop for Open {
    fn drop(&mut self) {
        if let Some(Ok(streams)) = self.streams.get() {
            streams.stop();
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
