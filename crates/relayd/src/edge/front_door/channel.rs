//! What a login runs over: the connection itself, or a WebSocket inside it.

use relayd_common::Pool;
use relayd_derp::{Close, WebSocket};
use relayd_runtime::{Handover, HandshakeStream};
use relayd_wire::derp::PROTOCOL_VERSION;
use relayd_wire::key::NodeKey;
use tokio::io::AsyncWriteExt;

use super::outcome::close_reason;
use super::request::{Switch, Upgrade};
use crate::base::ktls::Offload;

pub(super) struct Channel {
    stream: HandshakeStream,
    /// With the DERP bytes that it has carried and that are not yet consumed.
    websocket: Option<(WebSocket, Vec<u8>)>,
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
        let mut channel = Self { stream, websocket: None };
        let answer = match upgrade.switch {
            Switch::FastStart => Vec::new(),
            Switch::Derp => format!(
                "HTTP/1.1 101 Switching Protocols\r\nUpgrade: DERP\r\nConnection: Upgrade\r\n\
                 Derp-Version: {PROTOCOL_VERSION}\r\nDerp-Public-Key: {}\r\n\r\n",
                hex::encode(server.as_bytes())
            )
            .into_bytes(),
            Switch::WebSocket(Ok(answer)) => {
                channel.websocket = Some(Default::default());
                answer
            }
            Switch::WebSocket(Err(refusal)) => {
                let _ = channel.stream.write_all(&refusal).await;
                let _ = channel.stream.shutdown().await;
                return Err(Close::BadWebSocket);
            }
        };
        let opening = [answer, channel.frame(greeting)].concat();
        channel.write(opening).await?;
        channel.decode()?;
        Ok(channel)
    }

    pub async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Close> {
        let framed = self.frame(bytes);
        self.write(framed).await
    }

    fn frame(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        let Some((websocket, _)) = &mut self.websocket else { return bytes };
        let mut batch = vec![bytes];
        websocket.encode(&mut batch, &mut Pool::default());
        batch.concat()
    }

    async fn write(&mut self, bytes: Vec<u8>) -> Result<(), Close> {
        self.stream.write_all(&bytes).await.map_err(close_reason)?;
        self.stream.flush().await.map_err(close_reason)
    }

    /// Reads once more, which may add to [`Self::buffered`].
    pub async fn fill(&mut self) -> Result<(), Close> {
        if self.websocket.as_ref().is_some_and(|(websocket, _)| websocket.owes_pong()) {
            self.send(Vec::new()).await?;
        }
        self.stream.fill().await.map_err(close_reason)?;
        self.decode()
    }

    fn decode(&mut self) -> Result<(), Close> {
        let Some((websocket, received)) = &mut self.websocket else { return Ok(()) };
        match websocket.decode(self.stream.buffered(), |bytes| received.extend_from_slice(bytes)) {
            Err(Close::ClientClosed) => return Err(Close::ClosedBeforeLogin),
            outcome => outcome?,
        }
        self.stream.consume(usize::MAX);
        self.stream.charge_buffers(received.capacity()).map_err(close_reason)
    }

    pub fn buffered(&self) -> &[u8] {
        self.websocket.as_ref().map_or(self.stream.buffered(), |(_, received)| received)
    }

    pub fn consume(&mut self, bytes: usize) {
        match &mut self.websocket {
            None => self.stream.consume(bytes),
            Some((_, received)) => drop(received.drain(..bytes.min(received.len()))),
        }
    }

    /// `welcome` is what the shard will write first.
    pub async fn hand_over(
        self,
        offload: Option<&Offload>,
        welcome: &mut Vec<u8>,
    ) -> Result<(Handover, Option<WebSocket>), Close> {
        let Self { stream, websocket } = self;
        // Kernel TLS takes over in mid-frame, which a WebSocket's shard could not continue.
        let kernel = offload.filter(|_| websocket.is_none()).and_then(|offload| offload.kernel_for(&stream));
        let mut handover = match kernel {
            // Boxed, so that other logins do not pay for its size.
            Some(kernel) => Box::pin(stream.hand_over_to_kernel(kernel, welcome)).await,
            None => stream.hand_over().await,
        }
        .map_err(close_reason)?;
        let websocket = websocket.map(|(websocket, received)| {
            handover.early_data = received;
            websocket
        });
        Ok((handover, websocket))
    }
}
