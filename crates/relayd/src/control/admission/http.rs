//! What the two kinds of verifier share: the HTTP client's settings, and how to read its results.

use bytes::Bytes;
use hyper::{Response, StatusCode};
use relayd_common::limits::admission::{CHECK, IDLE_CONNECTION, REPLY_BYTES, RUNNING_CHECKS};
use relayd_dial::http_client::{HttpClient, HttpError, Options, Route};
use rustls::ClientConfig;
use serde_json::Value;

use super::ledger::Fault;

pub(super) fn client(route: Route, tls: Option<ClientConfig>) -> Result<HttpClient, HttpError> {
    let pool = Some((RUNNING_CHECKS, IDLE_CONNECTION));
    HttpClient::new(Options { route, tls, timeout: CHECK, reply_bytes: REPLY_BYTES, pool })
}

impl From<HttpError> for Fault {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::Shortage(cause) => Self::Shortage(cause),
            HttpError::Unreachable(cause) => Self::Transport(cause),
            HttpError::Untrusted(_) => {
                Self::Transport(format!("{error}. Give its CA's file as SSL_CERT_FILE."))
            }
            HttpError::Body(_) => Self::Reply(error.to_string()),
        }
    }
}

/// The object in a reply with status 200. A fault quotes none of the body, which may echo the request.
pub(super) fn json_object(reply: &Response<Bytes>) -> Result<serde_json::Map<String, Value>, Fault> {
    let status = reply.status();
    if status != StatusCode::OK {
        return Err(Fault::Reply(format!("status {status}")));
    }
    let body = reply.body();
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
        .map_err(|_| Fault::Reply("its reply is not a JSON object; check the path".into()))
}
