//! HTTPS to the authority. Requests are rare, so each has a connection of its own.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{HOST, RETRY_AFTER};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use instant_acme::{BodyWrapper, BytesResponse, HttpClient};
use relayd_common::limits::certificate::{ACME_REPLY_BYTES, ACME_REQUEST};
use relayd_dial::{ServerUrl, connect_tcp};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub(super) struct Transport(pub Arc<ClientConfig>);

/// The server of an `https://` URL.
pub(super) fn server_of(url: &Uri) -> Option<ServerUrl> {
    let authority = url.authority().filter(|_| url.scheme_str() == Some("https"))?;
    format!("https://{authority}").parse().ok()
}

impl HttpClient for Transport {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let exchange = timeout(ACME_REQUEST, exchange(self.0.clone().into(), request));
        Box::pin(async {
            let outcome = exchange.await.unwrap_or_else(|_| Err("no answer came in time".into()));
            outcome.map_err(instant_acme::Error::Other)
        })
    }
}

async fn exchange(
    tls: TlsConnector,
    mut request: Request<BodyWrapper<Bytes>>,
) -> Result<BytesResponse, Failure> {
    let server = server_of(request.uri()).ok_or("the authority gave a URL that is not https://")?;
    *request.uri_mut() = request.uri().path_and_query().map_or("/", |path| path.as_str()).parse()?;
    request.headers_mut().insert(HOST, server.authority().parse()?);

    let socket = connect_tcp(&server.host, server.port).await?;
    let stream = tls.connect(ServerName::try_from(server.host.clone())?, socket).await.map_err(|cause| {
        format!("TLS with {server} failed: {cause}; if its root is a private one, give it as acme-ca")
    })?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let reply = async move {
        let (parts, body) = sender.send_request(request).await?.into_parts();
        Ok::<_, Failure>((parts, Limited::new(body, ACME_REPLY_BYTES).collect().await?.to_bytes()))
    };
    let (mut parts, body) = tokio::join!(reply, connection).0?;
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
