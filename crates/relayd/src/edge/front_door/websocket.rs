//! The handshake of DERP inside a WebSocket.

use tungstenite::handshake::server::{create_response, write_response};
use tungstenite::{Error, http};

pub(super) const SUBPROTOCOL: &str = "derp";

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
