//! Secure connections: QUIC between two node keys, over the client's datagrams.
//!
//! The [`socket`] gives quinn a made-up address for each key, so a connection sees no change of path or relay. That key is only
//! the relay's word. The handshake proves it, by the [`voucher`].

mod socket;
mod voucher;

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quinn::{
    ConnectionError, Endpoint, EndpointConfig, Incoming, TokioRuntime, TransportConfig, TransportErrorCode,
    VarInt,
};
use relayd_wire::key::{NodeKey, SecretKey};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::socket::Socket;
use self::voucher::Identity;
use crate::losses::Loss;
use crate::shared::Shared;
use crate::{Error, ErrorKind};

/// How long a handshake may take.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Handshakes that peers have begun, and connections that wait for `accept`. A further one is refused.
const BACKLOG: usize = 128;
/// What may wait for one of those.
const EARLY_BYTES: u64 = 16 << 10;
/// A connection outlives a silence of this many milliseconds, as while a relay restarts or a laptop changes networks.
const IDLE_MILLIS: u32 = 120_000;
const KEEP_ALIVE: Duration = Duration::from_secs(20);
/// What the peer may have sent and the caller not yet read: on one stream, and on a whole connection.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;
/// How long closing waits for the peers to hear of it.
const FAREWELL: Duration = Duration::from_secs(1);

/// A QUIC connection with a peer that has proved its key. It has all the methods of a [`quinn::Connection`]:
/// `open_bi` and `accept_bi` for streams, `send_datagram` and `read_datagram`, and `close`.
#[derive(Clone, Debug)]
pub struct Connection {
    peer: NodeKey,
    quic: quinn::Connection,
}

impl Connection {
    /// Who is at the other end.
    pub fn peer(&self) -> NodeKey {
        self.peer
    }
}

impl Deref for Connection {
    type Target = quinn::Connection;

    fn deref(&self) -> &quinn::Connection {
        &self.quic
    }
}

pub(crate) enum Allowed {
    Listed(HashSet<NodeKey>),
    Anyone,
}

#[derive(Clone)]
pub(crate) struct Streams(Arc<State>);

struct State {
    endpoint: Endpoint,
    socket: Arc<Socket>,
    identity: Identity,
    allowed: Mutex<Allowed>,
    accepted: tokio::sync::Mutex<mpsc::Receiver<Connection>>,
}

impl Streams {
    pub fn start(shared: Arc<Shared>, key: SecretKey) -> Result<Self, String> {
        let mut transport = TransportConfig::default();
        transport
            .max_idle_timeout(Some(VarInt::from_u32(IDLE_MILLIS).into()))
            .keep_alive_interval(Some(KEEP_ALIVE))
            .stream_receive_window(STREAM_WINDOW.into())
            .receive_window(CONNECTION_WINDOW.into());
        let identity = Identity::new(key, transport)?;
        // This only lets first packets in. Each handshake then gets the configuration for its peer.
        let mut door = identity.server_for(identity.key())?;
        door.max_incoming(BACKLOG).incoming_buffer_size(EARLY_BYTES);
        let socket = Arc::new(Socket::new(shared));
        let endpoint = Endpoint::new_with_abstract_socket(
            EndpointConfig::default(),
            Some(door),
            socket.clone(),
            Arc::new(TokioRuntime),
        )
        .map_err(|error| error.to_string())?;
        let (ready, accepted) = mpsc::channel(BACKLOG);
        let allowed = Mutex::new(Allowed::Listed(HashSet::new()));
        let streams =
            Self(Arc::new(State { endpoint, socket, identity, allowed, accepted: accepted.into() }));
        tokio::spawn(streams.clone().answer(ready));
        Ok(streams)
    }

    pub fn allow(&self, allowed: Allowed) {
        *self.0.allowed.lock() = allowed;
    }

    fn allows(&self, peer: &NodeKey) -> bool {
        match &*self.0.allowed.lock() {
            Allowed::Listed(peers) => peers.contains(peer),
            Allowed::Anyone => true,
        }
    }

    pub async fn connect(&self, peer: NodeKey) -> Result<Connection, Error> {
        let State { endpoint, socket, identity, .. } = &*self.0;
        if peer == identity.key() {
            return Err(Error::invalid("that is this client's own key; give the peer's"));
        }
        let config = identity.client_for(peer).map_err(Error::invalid)?;
        let connecting =
            endpoint.connect_with(config, socket.address_of(peer), "peer").map_err(Error::invalid)?;
        let (kind, problem) = match timeout(HANDSHAKE, connecting).await {
            Ok(Ok(quic)) => return Ok(Connection { peer, quic }),
            Ok(Err(ConnectionError::ConnectionClosed(close)))
                if close.error_code == TransportErrorCode::CONNECTION_REFUSED =>
            {
                (
                    ErrorKind::Refused,
                    format!("{peer} refused the connection; it must allow {}", identity.key()),
                )
            }
            Ok(Err(ConnectionError::LocallyClosed)) => return Err(Error::closed()),
            // Its words may be the peer's or the relay's, so they are escaped.
            Ok(Err(error)) => {
                let cause = error.to_string();
                (
                    ErrorKind::Connect,
                    format!("{peer} did not prove its key, or its packets were changed: {cause:?}"),
                )
            }
            Err(_) => (
                ErrorKind::Connect,
                format!("{peer} did not answer in {HANDSHAKE:?}; check that both are connected to one relay"),
            ),
        };
        Err(Error::new(kind, problem))
    }

    pub async fn accept(&self) -> Option<Connection> {
        let mut accepted = self.0.accepted.lock().await;
        loop {
            // The list may have changed since its handshake began.
            let connection = accepted.recv().await?;
            if self.allows(&connection.peer) {
                return Some(connection);
            }
        }
    }

    /// Runs the handshakes that peers begin, until the endpoint closes.
    async fn answer(self, ready: mpsc::Sender<Connection>) {
        let mut handshakes = JoinSet::new();
        while let Some(incoming) = self.0.endpoint.accept().await {
            while handshakes.try_join_next().is_some() {}
            let Some(peer) = self.0.socket.key_at(incoming.remote_address()).filter(|peer| self.allows(peer))
            else {
                self.0.socket.count(Loss::NotAllowed);
                incoming.refuse();
                continue;
            };
            let Ok(place) = ready.clone().try_reserve_owned() else {
                self.0.socket.count(Loss::ReceiveQueueFull);
                incoming.refuse();
                continue;
            };
            let streams = self.clone();
            handshakes.spawn(async move {
                match streams.shake_hands(peer, incoming).await {
                    Ok(quic) => drop(place.send(Connection { peer, quic })),
                    Err(cause) => {
                        streams.0.socket.count(Loss::HandshakeFailed);
                        tracing::debug!(%peer, ?cause, "a handshake failed");
                    }
                }
            });
        }
    }

    async fn shake_hands(&self, peer: NodeKey, incoming: Incoming) -> Result<quinn::Connection, String> {
        let config = Arc::new(self.0.identity.server_for(peer)?);
        let connecting = incoming.accept_with(config).map_err(|error| error.to_string())?;
        timeout(HANDSHAKE, connecting)
            .await
            .map_err(|late| late.to_string())?
            .map_err(|error| error.to_string())
    }

    pub fn stop(&self) {
        self.0.endpoint.close(0u8.into(), b"the client has closed");
    }

    pub async fn close(&self) {
        self.stop();
        let _ = timeout(FAREWELL, self.0.endpoint.wait_idle()).await;
    }
}
