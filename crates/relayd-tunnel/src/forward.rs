//! TCP connections inside secure ones.
//!
//! Each has a QUIC connection of its own, so none waits for another or finds a stale one. On its first stream the caller sends the port
//! that it wants, and the other side a byte once it has connected. A refusal closes the connection with its reason.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use relayd_client::quinn::{ConnectionError, RecvStream, SendStream};
use relayd_client::{Client, Connection, NodeKey};
use relayd_common::text::printable;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes, join};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long each side waits for the other's opening.
const OPENING: Duration = Duration::from_secs(10);
const COPY_BYTES: usize = 64 << 10;
/// QUIC's code for a refusal, and for a TCP connection that broke.
const FAILED: u8 = 1;

/// Each address, and who may reach it.
pub type Offers = Vec<(SocketAddr, HashSet<NodeKey>)>;

/// A forward whose far end has connected.
pub struct Opened {
    connection: Connection,
    send: SendStream,
    receive: RecvStream,
}

pub fn refuse(connection: &Connection, why: &str) {
    tracing::warn!(peer = %connection.peer(), "refused a TCP connection: {why}");
    connection.close(FAILED.into(), why.as_bytes());
}

/// Connects a peer to the port that it asks for.
pub async fn serve(connection: Connection, offers: Arc<Offers>) {
    let opening = async {
        let (mut send, mut receive) = connection.accept_bi().await.map_err(|error| error.to_string())?;
        let port = receive.read_u16().await.map_err(|error| error.to_string())?;
        let address = choose(&offers, &connection.peer(), port)?;
        let local = TcpStream::connect(address)
            .await
            .map_err(|cause| format!("nothing answers at port {}: {cause}", address.port()))?;
        send.write_u8(0).await.map_err(|error| error.to_string())?;
        tracing::info!(peer = %connection.peer(), %address, "forwarding a TCP connection");
        Ok::<_, String>((send, receive, local))
    };
    match timeout(OPENING, opening).await.unwrap_or_else(|_| Err("its opening took too long".into())) {
        Ok((send, receive, local)) => Opened { connection, send, receive }.carry(local).await,
        Err(why) => refuse(&connection, &printable(&why)),
    }
}

fn choose(offers: &Offers, peer: &NodeKey, port: u16) -> Result<SocketAddr, String> {
    let own: Vec<_> =
        offers.iter().filter(|(_, allowed)| allowed.contains(peer)).map(|&(address, _)| address).collect();
    let chosen = own.iter().find(|address| address.port() == port || (port == 0 && own.len() == 1));
    chosen.copied().ok_or_else(|| {
        let ports: Vec<_> = own.iter().map(SocketAddr::port).collect();
        format!("name a port that is offered to this key, as PEER:PORT; those are {ports:?}")
    })
}

pub async fn open(client: &Client, peer: NodeKey, port: u16) -> Result<Opened, String> {
    let connection = client.connect(peer).await.map_err(|error| {
        let relays = client.relays();
        let problem = relays.iter().find_map(|relay| relay.problem.clone());
        problem.filter(|_| relays.iter().all(|relay| !relay.is_connected)).unwrap_or(error.to_string())
    })?;
    let opening = async {
        let (mut send, mut receive) = connection.open_bi().await.ok()?;
        send.write_u16(port).await.ok()?;
        receive.read_u8().await.ok().map(|_| (send, receive))
    };
    match (timeout(2 * OPENING, opening).await, connection.close_reason()) {
        (Ok(Some((send, receive))), _) => Ok(Opened { connection, send, receive }),
        (_, Some(ConnectionError::ApplicationClosed(close))) => {
            Err(format!("the peer refused: {}", printable(&String::from_utf8_lossy(&close.reason))))
        }
        _ => Err(format!("{peer} took the connection but opened no port; it must run `offer`")),
    }
}

impl Opened {
    /// Until both directions have ended, or either breaks.
    pub async fn carry(mut self, mut local: TcpStream) {
        if splice(&mut local, &mut join(&mut self.receive, &mut self.send)).await {
            // Closing would discard what the peer has not yet acknowledged.
            let _ = self.send.stopped().await;
        } else {
            self.connection.close(FAILED.into(), b"the TCP connection broke");
        }
    }
}

/// A socket is reset when it is dropped unless both ends have come, so that a cut never looks like an end.
pub fn resets(stream: &TcpStream, resets: bool) {
    // This fails only on a connection that is broken already.
    let _ = (stream.set_nodelay(true), SockRef::from(stream).set_linger(resets.then_some(Duration::ZERO)));
}

/// Copies both ways, and passes each end on by itself. Says whether both came.
pub async fn splice(local: &mut TcpStream, other: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> bool {
    resets(local, true);
    let has_ended = copy_bidirectional_with_sizes(local, other, COPY_BYTES, COPY_BYTES).await.is_ok();
    resets(local, !has_ended);
    has_ended
}
