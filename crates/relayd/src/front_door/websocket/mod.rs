//! DERP inside a WebSocket, for browsers. Binary messages carry the same byte stream, cut anywhere.

mod bridge;

use bytes::Bytes;
use futures_util::{SinkExt, Stream, StreamExt};
use relayd_common::limits::front_door::{WEBSOCKET_MESSAGE_BYTES, WEBSOCKET_READ_BYTES};
use relayd_derp::Close;
use relayd_runtime::HandshakeStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::error::ProtocolError;
use tokio_tungstenite::tungstenite::handshake::server::{create_response, write_response};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message, http};

pub(super) const SUBPROTOCOL: &str = "derp";

/// A WebSocket during its login.
pub(super) struct WebSocket {
    socket: WebSocketStream<HandshakeStream>,
    /// DERP bytes that have arrived and are not yet consumed.
    pub received: Vec<u8>,
}

/// The answer that accepts a handshake, or else the one that says what is wrong with it. Any origin will
/// do, since a client proves its key and no cookie counts.
pub(super) fn answer(request: &httparse::Request) -> Result<Vec<u8>, Vec<u8>> {
    accept(request).map_err(|error| {
        let head = "HTTP/1.1 400 Bad Request\r\nConnection: close\r\nSec-WebSocket-Version: 13\r\n\
                    Content-Type: text/plain";
        format!("{head}\r\n\r\n{error}\n").into_bytes()
    })
}

fn accept(request: &httparse::Request) -> Result<Vec<u8>, Error> {
    let version = if request.version == Some(1) { http::Version::HTTP_11 } else { http::Version::HTTP_10 };
    let start = http::Request::builder().method(request.method.unwrap_or_default()).version(version);
    let request = request.headers.iter().fold(start, |request, line| request.header(line.name, line.value));
    let (mut response, mut bytes) = (create_response(&request.body(())?)?, Vec::new());
    let subprotocol = http::HeaderValue::from_static(SUBPROTOCOL);
    response.headers_mut().insert(http::header::SEC_WEBSOCKET_PROTOCOL, subprotocol);
    write_response(&mut bytes, &response)?;
    Ok(bytes)
}

impl WebSocket {
    /// Takes over a stream whose handshake has been answered.
    pub async fn open(stream: HandshakeStream) -> Self {
        let config = WebSocketConfig::default()
            .read_buffer_size(WEBSOCKET_READ_BYTES)
            .write_buffer_size(0)
            .max_write_buffer_size(WEBSOCKET_MESSAGE_BYTES)
            .max_frame_size(Some(WEBSOCKET_MESSAGE_BYTES))
            .max_message_size(Some(WEBSOCKET_MESSAGE_BYTES));
        let socket = WebSocketStream::from_raw_socket(stream, Role::Server, Some(config)).await;
        Self { socket, received: Vec::new() }
    }

    pub async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Close> {
        self.socket.send(Message::binary(bytes)).await.map_err(|_| Close::ClosedBeforeLogin)
    }

    pub async fn fill(&mut self) -> Result<(), Close> {
        let bytes = next_bytes(&mut self.socket).await.map_err(|reason| match reason {
            Close::ClientClosed | Close::ReadFailed => Close::ClosedBeforeLogin,
            fault => fault,
        })?;
        self.received.extend_from_slice(&bytes);
        Ok(())
    }
}

/// The next binary message. Reading also answers pings.
async fn next_bytes(
    messages: &mut (impl Stream<Item = Result<Message, Error>> + Unpin),
) -> Result<Bytes, Close> {
    loop {
        match messages.next().await.ok_or(Close::ClientClosed)?.map_err(read_failure)? {
            Message::Binary(bytes) => return Ok(bytes),
            Message::Ping(_) | Message::Pong(_) => {}
            Message::Close(_) => return Err(Close::ClientClosed),
            Message::Text(_) | Message::Frame(_) => return Err(Close::BadWebSocket),
        }
    }
}

fn read_failure(error: Error) -> Close {
    match error {
        Error::Protocol(ProtocolError::ResetWithoutClosingHandshake) => Close::ClientClosed,
        Error::Capacity(_) => Close::OversizedFrame,
        Error::Io(error) => match error.kind() {
            std::io::ErrorKind::ConnectionReset => Close::ClientClosed,
            std::io::ErrorKind::InvalidData => Close::TlsFailed,
            _ => Close::ReadFailed,
        },
        _ => Close::BadWebSocket,
    }
}
