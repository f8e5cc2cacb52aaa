use std::fmt::Display;

use relayd_common::limits::dial::{REPLY_HEAD_BYTES, REPLY_HEADERS};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::frames::send;
use crate::{Error, ServerUrl, Step};

/// Asks for DERP over HTTP/1.1, and returns the bytes that were read beyond the reply.
pub async fn upgrade<S>(stream: &mut S, url: &ServerUrl) -> Result<Vec<u8>, Error>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let host = url.authority();
    let request =
        format!("GET /derp HTTP/1.1\r\nHost: {host}\r\nUpgrade: DERP\r\nConnection: Upgrade\r\n\r\n");
    let exchange = async {
        send(stream, request.as_bytes()).await.map_err(not_derp)?;
        let mut reply = Vec::with_capacity(REPLY_HEAD_BYTES);
        while reply.len() < REPLY_HEAD_BYTES {
            if stream.read_buf(&mut reply).await.map_err(not_derp)? == 0 {
                return Err(not_derp("the server closed the connection"));
            }
            if let Some(length) = head_length(&reply)? {
                return Ok(reply.split_off(length));
            }
        }
        Err(not_derp(format_args!("the head of the reply is over {REPLY_HEAD_BYTES} bytes")))
    };
    Step::Upgrade.bounded(exchange).await
}

/// `None` asks for more.
fn head_length(reply: &[u8]) -> Result<Option<usize>, Error> {
    let mut headers = [httparse::EMPTY_HEADER; REPLY_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    match (head.parse(reply), head.code) {
        (Err(error), _) => Err(not_derp(format_args!("the reply is not HTTP ({error})"))),
        (Ok(httparse::Status::Complete(length)), Some(101)) => Ok(Some(length)),
        (Ok(_), None | Some(101)) => Ok(None),
        (Ok(_), Some(code)) => Err(Step::Upgrade.failed(
            format_args!("the server answered with status {code}"),
            "Check the URL and its scheme, and that any proxy passes the Upgrade and Connection headers on.",
        )),
    }
}

fn not_derp(cause: impl Display) -> Error {
    Step::Upgrade.failed(cause, "Check that this port serves DERP; if it speaks TLS, use https://.")
}
