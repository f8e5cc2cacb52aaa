//! One HTTP/1.1 connection to a verifier.

use std::error::Error;
use std::iter;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper::http::request::Builder;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use relayd_common::limits::admission::REPLY_BYTES;
use relayd_common::shortage::is_shortage;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use super::ledger::Fault;

pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    _task: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Self, Fault> {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(transport)?;
        Ok(Self { sender, _task: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    pub async fn exchange(&mut self, head: Builder, body: String) -> Result<Response<Bytes>, Fault> {
        let request = head.body(Full::from(body)).map_err(|cause| Fault::Reply(cause.to_string()))?;
        self.sender.ready().await.map_err(transport)?;
        let (head, body) = self.sender.send_request(request).await.map_err(transport)?.into_parts();
        let body = Limited::new(body, REPLY_BYTES).collect().await;
        let body = body.map_err(|cause| Fault::Reply(format!("its reply cannot be read: {cause}")))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

/// The fault that an error on the way to a reply stands for.
pub(super) fn transport(cause: impl Error + 'static) -> Fault {
    let mut chain = iter::successors(Some(&cause as &dyn Error), |&error| error.source());
    let is_local = chain.any(|error| {
        error.downcast_ref().is_some_and(is_shortage)
            || matches!(error.downcast_ref(), Some(relayd_dial::Error::Shortage { .. }))
    });
    if is_local { Fault::Shortage(cause.to_string()) } else { Fault::Transport(cause.to_string()) }
}

/// The object in a reply with status 200. A fault quotes none of the body, which may echo the request.
pub(super) fn json_object(reply: &Response<Bytes>) -> Result<serde_json::Map<String, Value>, Fault> {
    let (status, body) = (reply.status(), reply.body());
    if status != StatusCode::OK {
        let fix = if status.is_redirection() { "; give the URL that it leads to" } else { "" };
        return Err(Fault::Reply(format!("status {status}{fix}")));
    }
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
        .map_err(|_| Fault::Reply("its reply is not a JSON object; check the path".into()))
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn the_errno_tells_a_shortage_from_an_outage() {
        let is_local = |error| matches!(transport(error), Fault::Shortage(_));
        for errno in [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::ENOBUFS] {
            assert!(is_local(io::Error::from_raw_os_error(errno)), "{errno}");
        }
        for errno in [libc::ECONNREFUSED, libc::ECONNRESET, libc::ETIMEDOUT, libc::EHOSTUNREACH] {
            assert!(!is_local(io::Error::from_raw_os_error(errno)), "{errno}");
        }
        assert!(!is_local(io::Error::other("Too many open files (os error 24)")));
    }
}
