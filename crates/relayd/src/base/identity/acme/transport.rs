//! HTTPS to the authority. Requests are rare, so each has a connection of its own.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::RETRY_AFTER;
use hyper::{Request, Uri};
use instant_acme::{BodyWrapper, BytesResponse};
use relayd_common::limits::certificate::{ACME_REPLY_BYTES, ACME_REQUEST};
use relayd_dial::ServerUrl;
use relayd_dial::http_client::{HttpClient, HttpError, Options, Proxies, Route};
use rustls::ClientConfig;
use serde_json::Value;

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub(super) struct Transport(pub Arc<ClientConfig>);

/// The server of an `https://` URL.
pub(super) fn server_of(url: &Uri) -> Option<ServerUrl> {
    let authority = url.authority().filter(|_| url.scheme_str() == Some("https"))?;
    format!("https://{authority}").parse().ok()
}

impl instant_acme::HttpClient for Transport {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let tls = ClientConfig::clone(&self.0);
        Box::pin(async { exchange(tls, request).await.map_err(instant_acme::Error::Other) })
    }
}

async fn exchange(tls: ClientConfig, request: Request<BodyWrapper<Bytes>>) -> Result<BytesResponse, Failure> {
    let server = server_of(request.uri()).ok_or("the authority gave a URL that is not https://")?;
    let client = HttpClient::new(Options {
        // derper's autocert uses Go's default client.
        route: Route::Web { proxies: Proxies::from_environment().into(), https_only: true },
        tls: Some(tls),
        timeout: ACME_REQUEST,
        reply_bytes: ACME_REPLY_BYTES,
        pool: None,
    })?;
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let request = client.request(head.method, head.uri.to_string()).headers(head.headers).body(body);
    let reply = client.fetch(request).await.map_err(|error| match error {
        HttpError::Untrusted(cause) => {
            format!("TLS with {server} failed: {cause}; if its root is a private one, give it as acme-ca")
        }
        other => other.to_string(),
    })?;
    let (mut parts, body) = reply.into_parts();
    if parts.status.is_server_error() {
        return Err(format!("{server} answered {}", parts.status).into());
    }

    // instant-acme panics on a huge Retry-After, and on a nonce URL that does not parse.
    let wait = parts.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u16>().ok());
    if wait.is_none() {
        parts.headers.remove(RETRY_AFTER);
    }
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    if json.is_array() || json["newNonce"].as_str().is_some_and(|url| url.parse::<Uri>().is_err()) {
        return Err(format!("the reply of {server} is malformed").into());
    }
    Ok(BytesResponse { parts, body: Box::new(body) })
}
