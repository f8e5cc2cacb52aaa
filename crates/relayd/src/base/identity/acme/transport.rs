//! HTTPS to the authority. Requests are rare, so each has a connection of its own.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::RETRY_AFTER;
use hyper::{Request, Uri};
use instant_acme::{BodyWrapper, BytesResponse};
use parking_lot::Mutex;
use relayd_dial::ServerUrl;
use relayd_dial::http_client::{HttpClient, HttpError, Options, Proxies, Via};
use rustls::ClientConfig;
use serde_json::Value;

/// One request to the authority, from the name lookup to the end of the reply.
const ACME_REQUEST: Duration = Duration::from_secs(30);
/// The body of the authority's reply.
const ACME_REPLY_BYTES: usize = 256 << 10;
/// The longest `Retry-After` of an authority that is honoured.
const ACME_RETRY_AFTER_MAX: Duration = Duration::from_secs(8 * 24 * 60 * 60);

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub(super) struct Transport {
    pub tls: Arc<ClientConfig>,
    /// The `Retry-After` of the last refusal that had one, until it is taken.
    pub retry_after: Arc<Mutex<Option<Duration>>>,
}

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
        let transport = self.clone();
        Box::pin(async { exchange(transport, request).await.map_err(instant_acme::Error::Other) })
    }
}

async fn exchange(
    transport: Transport,
    request: Request<BodyWrapper<Bytes>>,
) -> Result<BytesResponse, Failure> {
    let server = server_of(request.uri()).ok_or("the authority gave a URL that is not https://")?;
    let client = HttpClient::new(Options {
        // derper's autocert uses Go's default client.
        via: Via::Web { proxies: Proxies::from_environment().into(), https_only: true },
        tls: Some(ClientConfig::clone(&transport.tls)),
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
    if matches!(parts.status.as_u16(), 429 | 503) {
        *transport.retry_after.lock() =
            parts.headers.get(RETRY_AFTER).and_then(|value| wait_of(value.to_str().ok()?));
    }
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

/// Seconds, or a date.
fn wait_of(retry_after: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(retry_after).ok()?.duration_since(SystemTime::now()).ok();
    let wait = retry_after.parse().ok().map(Duration::from_secs).or_else(until_date)?;
    Some(wait.clamp(Duration::from_secs(1), ACME_RETRY_AFTER_MAX))
}
