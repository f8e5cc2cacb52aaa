//! One HTTP/2 connection to the control server, inside Noise.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, UPGRADE};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use relayd_dial::ServerUrl;
use relayd_dial::http_client::HttpClient;
use relayd_wire::key::{NodeKey, SecretKey};
use serde_json::Value;
use tokio::task::JoinSet;

use crate::config::REQUEST;
use crate::fault::Fault;
use crate::noise::{self, CAPABILITY_VERSION, Handshake, REPLY_BYTES};

/// Bytes that wait between Noise and HTTP/2, each way.
const PIPE_BYTES: usize = 64 << 10;
/// The wait for a whole frame. Control servers send a keep-alive about once a minute.
pub(crate) const WATCHDOG: Duration = Duration::from_secs(120);
/// The longest `Retry-After` that is obeyed. A longer one is cut to this.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(60 * 60);
/// The longest wait after a 429 that names no time.
const RETRY_AFTER_DEFAULT: Duration = Duration::from_secs(10);

pub struct Server {
    pub url: ServerUrl,
    pub client: HttpClient,
}

pub struct Control {
    pub requests: Requests,
    /// Dropping these closes the connection.
    _tasks: JoinSet<()>,
}

/// A handle for sending requests. It does not keep the connection open.
#[derive(Clone)]
pub struct Requests {
    sender: http2::SendRequest<Full<Bytes>>,
    authority: String,
}

impl Server {
    /// Follows `controlhttp.Dialer.Dial`.
    pub async fn connect(&self, machine: &SecretKey) -> Result<Control, Fault> {
        let mut tasks = JoinSet::new();
        let (handshake, first) = Handshake::start(machine, self.public_key().await?)?;
        let upgrade = self
            .client
            .request(Method::POST, format!("{}/ts2021", self.url))
            .header(UPGRADE, "tailscale-control-protocol")
            .header(CONNECTION, "upgrade")
            .header("X-Tailscale-Handshake", BASE64_STANDARD.encode(first));
        let reply = self.client.send(upgrade).await?;
        if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
            let wait = of(reply.status(), reply.headers());
            let status = reply.status();
            let body = self.client.read(reply).await.unwrap_or_default().into_body();
            let why = status_text(status, &body);
            let cause = format!("/ts2021 gave no upgrade (a proxy must pass it on): {why}");
            return Err(Fault::unreachable(cause).retry_after(wait));
        }
        let mut network = reply.upgrade().await.map_err(Fault::unreachable)?;
        let keys = handshake.finish(&mut network).await?;
        let (http_end, noise_end) = tokio::io::duplex(PIPE_BYTES);
        tasks.spawn(async move {
            if let Err(error) = noise::copy_records(network, keys, noise_end).await {
                tracing::debug!(kind = %error.kind(), "the control connection ended");
            }
        });
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(WATCHDOG)
            .keep_alive_timeout(REQUEST)
            .handshake(TokioIo::new(http_end))
            .await?;
        // The requests report the connection's error.
        tasks.spawn(async move { drop(connection.await) });
        Ok(Control { requests: Requests { sender, authority: self.url.authority() }, _tasks: tasks })
    }

    /// Follows `controlclient.loadServerPubKeys`.
    async fn public_key(&self) -> Result<[u8; 32], Fault> {
        let request = self.client.request(Method::GET, format!("{}/key?v={CAPABILITY_VERSION}", self.url));
        let reply = self.client.fetch(request).await?;
        if !reply.status().is_success() {
            let wait = of(reply.status(), reply.headers());
            return Err(Fault::unreachable(status_text(reply.status(), reply.body())).retry_after(wait));
        }
        let keys: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let digits = keys.get("publicKey").and_then(Value::as_str).and_then(|key| key.strip_prefix("mkey:"));
        let mut key = [0; 32];
        match digits.map(|digits| hex::decode_to_slice(digits, &mut key)) {
            Some(Ok(())) => Ok(key),
            _ => Err(Fault::unreachable("/key holds no key, so this is not a control server")),
        }
    }
}

impl Control {
    pub async fn post(&self, path: &str, node: NodeKey, body: &Value) -> Result<Response<Incoming>, Fault> {
        let request = Request::post(path)
            .header(CONTENT_TYPE, "application/json")
            // Tailscale's load balancers route by this.
            .header("Ts-Lb", node.to_string());
        self.requests.send(request, path, body.to_string().into()).await
    }
}

impl Requests {
    pub async fn send(
        &self,
        request: http::request::Builder,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>, Fault> {
        let request = request.uri(format!("https://{}{path}", self.authority)).body(Full::from(body));
        Ok(self.sender.clone().send_request(request.map_err(Fault::unreachable)?).await?)
    }
}

pub async fn success(reply: Response<Incoming>) -> Result<Incoming, Fault> {
    if reply.status().is_success() {
        Ok(reply.into_body())
    } else {
        let wait = of(reply.status(), reply.headers());
        Err(Fault::unreachable(refusal(reply).await).retry_after(wait))
    }
}

/// The status and the body, as text.
pub async fn refusal(reply: Response<Incoming>) -> String {
    let status = reply.status();
    let body = read_body(reply.into_body()).await.unwrap_or_default();
    status_text(status, &body)
}

pub fn status_text(status: StatusCode, body: &[u8]) -> String {
    format!("status {status}: {}", String::from_utf8_lossy(body).trim())
}

pub async fn read_body(body: Incoming) -> Result<Bytes, Fault> {
    Ok(Limited::new(body, REPLY_BYTES).collect().await.map_err(Fault::unreachable)?.to_bytes())
}

// The `Retry-After` of a busy server.

/// Follows `controlclient.parseRateLimitError`. `None` leaves the wait to the usual back-off.
pub fn of(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    let asked = text.and_then(|text| parse(text, SystemTime::now()));
    match status {
        StatusCode::TOO_MANY_REQUESTS => {
            asked.or_else(|| Some(RETRY_AFTER_DEFAULT.mul_f32(rand::random_range(0.5..1.0))))
        }
        StatusCode::SERVICE_UNAVAILABLE => asked,
        _ => None,
    }
}

fn parse(text: &str, now: SystemTime) -> Option<Duration> {
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).ok()?,
    };
    (!wait.is_zero()).then(|| wait.min(RETRY_AFTER_MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_seconds_or_a_date_and_is_bounded() {
        for (text, seconds) in [
            ("7", Some(7)),
            ("Thu, 01 Jan 1970 00:02:00 GMT", Some(60)),
            ("18446744073709551615", Some(3600)),
            ("Thu, 01 Jan 1970 00:00:30 GMT", None),
            ("0", None),
            ("-1", None),
            ("soon", None),
        ] {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
            assert_eq!(parse(text, now), seconds.map(Duration::from_secs), "{text}");
        }
    }
}
