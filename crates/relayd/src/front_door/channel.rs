//! What a login runs over: the connection itself, or a WebSocket inside it.

use relayd_derp::Close;
use relayd_runtime::{Handover, HandshakeStream};
use relayd_wire::derp::PROTOCOL_VERSION;
use relayd_wire::key::NodeKey;
use tokio::io::AsyncWriteExt;

use super::request::{Switch, Upgrade};
use super::websocket::WebSocket;
use super::{FrontDoor, close_reason};
use crate::derp::Bridged;

pub(super) enum Channel {
    Raw(HandshakeStream),
    /// Boxed, so that other logins do not pay for its size.
    WebSocket(Box<WebSocket>),
}

impl Channel {
    /// Answers the upgrade, and sends the first DERP bytes.
    pub async fn open(
        mut stream: HandshakeStream,
        upgrade: Upgrade,
        server: &NodeKey,
        greeting: Vec<u8>,
    ) -> Result<Self, Close> {
        stream.consume(upgrade.head_len);
        let (mut channel, opening) = match upgrade.switch {
            Switch::FastStart => (Self::Raw(stream), greeting),
            Switch::Derp => {
                let public = hex::encode(server.as_bytes());
                let answer = format!(
                    "HTTP/1.1 101 Switching Protocols\r\nUpgrade: DERP\r\nConnection: Upgrade\r\n\
                     Derp-Version: {PROTOCOL_VERSION}\r\nDerp-Public-Key: {public}\r\n\r\n"
                );
                (Self::Raw(stream), [answer.into_bytes(), greeting].concat())
            }
            Switch::WebSocket(Ok(answer)) => {
                stream.write_all(&answer).await.map_err(close_reason)?;
                (Self::WebSocket(Box::new(Box::pin(WebSocket::open(stream)).await)), greeting)
            }
            Switch::WebSocket(Err(refusal)) => {
                let _ = stream.write_all(&refusal).await;
                let _ = stream.shutdown().await;
                return Err(Close::BadWebSocket);
            }
        };
        channel.send(opening).await?;
        Ok(channel)
    }

    pub async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Close> {
        match self {
            Self::Raw(stream) => {
                stream.write_all(&bytes).await.map_err(close_reason)?;
                stream.flush().await.map_err(close_reason)
            }
            Self::WebSocket(socket) => socket.send(bytes).await,
        }
    }

    /// Reads once more, which may add to [`Self::buffered`].
    pub async fn fill(&mut self) -> Result<(), Close> {
        match self {
            Self::Raw(stream) => stream.fill().await.map_err(close_reason),
            Self::WebSocket(socket) => socket.fill().await,
        }
    }

    pub fn buffered(&self) -> &[u8] {
        match self {
            Self::Raw(stream) => stream.buffered(),
            Self::WebSocket(socket) => &socket.received,
        }
    }

    pub fn consume(&mut self, bytes: usize) {
        match self {
            Self::Raw(stream) => stream.consume(bytes),
            Self::WebSocket(socket) => drop(socket.received.drain(..bytes.min(socket.received.len()))),
        }
    }

    /// `welcome` is what the shard will write first.
    pub async fn hand_over(
        self,
        door: &FrontDoor,
        welcome: &mut Vec<u8>,
    ) -> Result<(Handover, Option<Bridged>), Close> {
        let stream = match self {
            Self::Raw(stream) => stream,
            Self::WebSocket(socket) => return socket.bridge(door).map(|(end, bridged)| (end, Some(bridged))),
        };
        let handover = match door.context.ktls.as_ref().and_then(|offload| offload.kernel_for(&stream)) {
            // Boxed, so that other logins do not pay for its size.
            Some(kernel) => Box::pin(stream.hand_over_to_kernel(kernel, welcome)).await,
            None => stream.hand_over().await,
        };
        Ok((handover.map_err(close_reason)?, None))
    }
}
