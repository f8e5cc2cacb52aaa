//! DERP's bytes in binary WebSocket messages, as Tailscale's browser client sends them.

use std::future::ready;
use std::io;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use relayd_common::limits::dial::STEP;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::client_async_with_config;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Message};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use crate::ServerUrl;

/// A message from the server.
const MESSAGE_BYTES: usize = 1 << 20;

/// `None` if the server does not take it. Each write becomes one message.
pub(crate) async fn upgrade<S>(
    transport: S,
    url: &ServerUrl,
) -> Option<impl AsyncRead + AsyncWrite + Send + Unpin + use<S>>
where
    S: AsyncRead + AsyncWrite + Send + Unpin,
{
    let request = ClientRequestBuilder::new(format!("ws://{}/derp", url.authority()).parse().ok()?)
        .with_sub_protocol("derp");
    let config =
        WebSocketConfig::default().max_message_size(Some(MESSAGE_BYTES)).max_frame_size(Some(MESSAGE_BYTES));
    let (socket, _) = tokio::time::timeout(STEP, client_async_with_config(request, transport, Some(config)))
        .await
        .ok()?
        .ok()?;
    let (sink, messages) = socket.sink_map_err(io::Error::other).map_err(io::Error::other).split();
    let bytes =
        messages.try_filter_map(|message| ready(Ok(message.is_binary().then(|| message.into_data()))));
    let sink = sink.with(|bytes: Bytes| ready(io::Result::Ok(Message::Binary(bytes))));
    Some(tokio::io::join(StreamReader::new(bytes), SinkWriter::new(CopyToBytes::new(sink))))
}
