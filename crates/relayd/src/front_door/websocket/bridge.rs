//! Copies between a logged-in WebSocket and a shard, which sees an ordinary connection. The shard counts the
//! close, so the bridge only tells it the reason.

use std::future::pending;
use std::io::ErrorKind;
use std::sync::Arc;

use futures_util::{Sink, SinkExt, Stream, StreamExt};
use relayd_common::limits::derp::WRITE_STALL;
use relayd_common::limits::front_door::{WEBSOCKET_CHUNK_BYTES, WEBSOCKET_CLOSE};
use relayd_derp::Close;
use relayd_runtime::{Handover, HandshakeStream};
use relayd_sessions::Connection;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::{WebSocket, next_bytes};
use crate::context::Context;
use crate::derp::Bridged;
use crate::front_door::FrontDoor;

type Socket = WebSocketStream<HandshakeStream>;

impl WebSocket {
    /// Starts the bridge, and returns its other end.
    pub(in crate::front_door) fn bridge(self, door: &FrontDoor) -> Result<(Handover, Bridged), Close> {
        let (mut handover, pipe) = Handover::pair().map_err(|_| Close::OutOfResources)?;
        handover.early_data = self.received;
        let (tls, (adopted, adoption)) = (self.socket.get_ref().tls_mode(), oneshot::channel());
        door.bridges.spawn(run(door.context.clone(), self.socket, pipe, adoption));
        Ok((handover, Bridged { tls, adopted }))
    }
}

async fn run(
    context: Arc<Context>,
    mut socket: Socket,
    mut pipe: UnixStream,
    adoption: oneshot::Receiver<Arc<Connection>>,
) {
    let Ok(connection) = adoption.await else { return };
    let ((sink, messages), (from_shard, to_shard)) = ((&mut socket).split(), pipe.split());
    let reason = tokio::select! {
        reason = copy_to_shard(messages, to_shard) => Some(reason),
        outcome = copy_to_client(from_shard, sink) => outcome.err(),
    };
    // A client that only left has its last packets delivered: the shard reads on to the end of the pipe.
    let fault = reason.filter(|&reason| reason != Close::ClientClosed);
    if let Some(fault) = fault {
        context.derp.close(&connection, fault);
    }
    let code = match fault {
        Some(Close::OversizedFrame) => CloseCode::Size,
        Some(_) => CloseCode::Protocol,
        None if context.stopping.is_cancelled() => CloseCode::Away,
        None => CloseCode::Normal,
    };
    let parting = async { tokio::join!(hang_up(&mut pipe), say_goodbye(&mut socket, code)) };
    let _ = timeout(WEBSOCKET_CLOSE, parting).await;
}

async fn copy_to_shard(
    mut messages: impl Stream<Item = Result<Message, Error>> + Unpin,
    mut shard: WriteHalf<'_>,
) -> Close {
    loop {
        match next_bytes(&mut messages).await {
            Ok(bytes) if shard.write_all(&bytes).await.is_ok() => {}
            // The other direction ends the bridge, once it has passed on the shard's last bytes.
            Ok(_) => return pending().await,
            Err(reason) => return reason,
        }
    }
}

/// Succeeds when the shard has closed its end.
async fn copy_to_client(shard: ReadHalf<'_>, mut client: impl Sink<Message> + Unpin) -> Result<(), Close> {
    // It waits first, so that an idle client holds no buffer.
    while shard.readable().await.is_ok() {
        let mut chunk = Vec::with_capacity(WEBSOCKET_CHUNK_BYTES);
        match shard.try_read_buf(&mut chunk) {
            Ok(1..) => timeout(WRITE_STALL, client.send(Message::binary(chunk)))
                .await
                .map_err(|_| Close::WriteStalled)?
                .map_err(|_| Close::WriteFailed)?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => break,
        }
    }
    Ok(())
}

async fn say_goodbye(socket: &mut Socket, code: CloseCode) {
    // If the client closed first this is refused, and the flush sends the reply that is waiting.
    let _ = socket.send(Message::Close(Some(CloseFrame { code, reason: "".into() }))).await;
    let _ = socket.flush().await;
    hang_up(socket.get_mut()).await;
}

/// Closing with bytes unread would reset the connection, and lose what was written last.
async fn hang_up(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    let _ = stream.shutdown().await;
    let _ = tokio::io::copy(stream, &mut tokio::io::sink()).await;
}
