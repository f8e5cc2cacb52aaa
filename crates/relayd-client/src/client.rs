use std::fmt;
use std::sync::Arc;

use relayd_common::limits::client::{CONTROL_QUEUE, RECEIVE_QUEUE, SEND_QUEUE};
use relayd_dial::Dialer;
use relayd_wire::derp::MAX_PACKET_LEN;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;

use crate::derp::{Connection, FirstLogin, packet_frame};
use crate::paths::Paths;
use crate::shared::Shared;
use crate::udp::{self, Sockets};
use crate::{Builder, Error, NodeKey, SecretKey};

/// The way that datagrams for a peer take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// The peer relay, on which the peer has answered a probe within the last 3 seconds.
    Udp,
    /// The DERP connection. That says nothing of whether the peer is there.
    Derp,
    /// None, while the client is trying to log in.
    Disconnected,
}

/// A connection to a relay. Share it in an `Arc`. Dropping it stops it, and what is still queued is lost.
pub struct Client {
    shared: Arc<Shared>,
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: Mutex<mpsc::Receiver<(NodeKey, Vec<u8>)>>,
    _tasks: JoinSet<()>,
}

impl Client {
    /// Begins to describe a client of the server at `https://HOST[:PORT]` or `http://HOST[:PORT]`.
    pub fn builder(url: &str, key: SecretKey) -> Builder {
        Builder::new(url, key)
    }

    pub(crate) fn spawn(
        dialer: Dialer,
        key: relayd_wire::key::SecretKey,
        udp: bool,
        first_login: Option<FirstLogin>,
    ) -> Self {
        let (outgoing, data) = mpsc::channel(SEND_QUEUE);
        let (to_server, control) = mpsc::channel(CONTROL_QUEUE);
        let (inbox, incoming) = mpsc::channel(RECEIVE_QUEUE);
        let sockets = if udp { Sockets::open() } else { Sockets::default() };
        let paths = Paths::new(key.clone(), sockets.each().next().is_some());
        let shared = Arc::new(Shared::new(paths, sockets, to_server));

        let mut tasks = JoinSet::new();
        for socket in shared.sockets.each() {
            tasks.spawn(udp::receive(shared.clone(), socket.clone(), inbox.clone()));
        }
        tasks.spawn(shared.clone().keep_time());
        tasks.spawn(Connection { shared: shared.clone(), data, control, inbox }.keep(
            dialer,
            key,
            first_login,
        ));
        Self { shared, outgoing, incoming: Mutex::new(incoming), _tasks: tasks }
    }

    /// Sends up to 65,536 bytes to a peer. `Ok` does not mean that they arrive.
    ///
    /// It waits while the path is busy, but not for a login: a client that is disconnected holds its last 256
    /// datagrams for 5 seconds. If the future is dropped before it is ready, nothing was sent.
    pub async fn send(&self, to: NodeKey, payload: &[u8]) -> Result<(), Error> {
        if payload.len() > MAX_PACKET_LEN {
            let length = payload.len();
            return Err(Error::invalid(format!(
                "a payload of {length} bytes is over {MAX_PACKET_LEN}; split it"
            )));
        }
        if let Some(lane) = self.shared.with_paths(|paths, now| paths.route(to, payload.len(), now))
            && self.shared.sockets.send(lane.address, &lane.datagram(payload)).await.is_ok()
        {
            return Ok(());
        }
        self.outgoing.send(packet_frame(&to, payload)).await.map_err(|_| Error::stopped())
    }

    /// The next datagram and the key to reply to, which is [no proof](crate#payloads-are-yours-to-encrypt) of
    /// its author. It waits through lost connections. If the future is dropped, no datagram is lost.
    pub async fn recv(&self) -> Result<(NodeKey, Vec<u8>), Error> {
        self.incoming.lock().await.recv().await.ok_or_else(Error::stopped)
    }

    /// The way that a small datagram for `peer` would take now. Sending is what starts the search for UDP.
    pub fn path(&self, peer: NodeKey) -> Path {
        self.shared.with_paths(|paths, now| paths.path(&peer, now))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
