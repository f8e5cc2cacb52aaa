//! One HTTP/2 connection to the control server, inside Noise.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, UPGRADE};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use relayd_common::limits::tailnet::{PIPE_BYTES, REPLY_BYTES, REQUEST, WATCHDOG};
use relayd_dial::{Dialer, ServerUrl, connect_tcp};
use relayd_wire::key::{NodeKey, SecretKey};
use serde_json::Value;
use tokio::task::JoinSet;

use crate::fault::Fault;
use crate::noise::{self, Handshake};
use crate::{CAPABILITY_VERSION, retry_after};

pub struct Server {
    pub url: ServerUrl,
    pub dialer: Dialer,
}

pub struct Control {
    pub requests: Requests,
    /// Dropping these closes the connection.
    _tasks: JoinSet<()>,
}

/// Sends on a connection for as long as that lasts.
#[derive(Clone)]
pub struct Requests {
    sender: http2::SendRequest<Full<Bytes>>,
    authority: String,
}

impl Server {
    pub async fn connect(&self, machine: &SecretKey) -> Result<Control, Fault> {
        let mut tasks = JoinSet::new();
        let (handshake, first) = Handshake::start(machine, self.public_key(&mut tasks).await?)?;
        let upgrade = Request::post("/ts2021")
            .header(UPGRADE, "tailscale-control-protocol")
            .header(CONNECTION, "upgrade")
            .header("X-Tailscale-Handshake", BASE64_STANDARD.encode(first));
        let reply = self.ask(upgrade, &mut tasks).await?;
        if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
            let wait = retry_after::of(reply.status(), reply.headers());
            let why = refusal(reply).await;
            let cause = format!("/ts2021 gave no upgrade (a proxy must pass it on): {why}");
            return Err(Fault::unreachable(cause).retry_after(wait));
        }
        let mut network = TokioIo::new(hyper::upgrade::on(reply).await?);
        let keys = handshake.finish(&mut network).await?;
        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        tasks.spawn(async move {
            if let Err(error) = noise::carry(network, keys, theirs).await {
                tracing::debug!(kind = %error.kind(), "the control connection ended");
            }
        });
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(WATCHDOG)
            .keep_alive_timeout(REQUEST)
            .handshake(TokioIo::new(ours))
            .await?;
        // A connection's error reaches its requests too.
        tasks.spawn(async move { drop(connection.await) });
        Ok(Control { requests: Requests { sender, authority: self.url.authority() }, _tasks: tasks })
    }

    async fn public_key(&self, tasks: &mut JoinSet<()>) -> Result<[u8; 32], Fault> {
        let reply = self.ask(Request::get(format!("/key?v={CAPABILITY_VERSION}")), tasks).await?;
        let keys: Value =
            serde_json::from_slice(&read_body(success(reply).await?).await?).unwrap_or_default();
        let digits = keys.get("publicKey").and_then(Value::as_str).and_then(|key| key.strip_prefix("mkey:"));
        let mut key = [0; 32];
        match digits.map(|digits| hex::decode_to_slice(digits, &mut key)) {
            Some(Ok(())) => Ok(key),
            _ => Err(Fault::unreachable("/key holds no key, so this is not a control server")),
        }
    }

    async fn ask(
        &self,
        request: http::request::Builder,
        tasks: &mut JoinSet<()>,
    ) -> Result<Response<Incoming>, Fault> {
        let request = request.header(HOST, self.url.authority()).body(Full::<Bytes>::default());
        let tcp = connect_tcp(&self.url.host, self.url.port).await.map_err(Fault::unreachable)?;
        let stream = self.dialer.secure(tcp).await.map_err(Fault::of_tls)?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tasks.spawn(async move { drop(connection.with_upgrades().await) });
        Ok(sender.send_request(request.map_err(Fault::unreachable)?).await?)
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
        let wait = retry_after::of(reply.status(), reply.headers());
        Err(Fault::unreachable(refusal(reply).await).retry_after(wait))
    }
}

/// The status and the server's words.
pub async fn refusal(reply: Response<Incoming>) -> String {
    let status = reply.status();
    let body = read_body(reply.into_body()).await.unwrap_or_default();
    format!("status {status}: {}", String::from_utf8_lossy(&body).trim())
}

pub async fn read_body(body: Incoming) -> Result<Bytes, Fault> {
    Ok(Limited::new(body, REPLY_BYTES).collect().await.map_err(Fault::unreachable)?.to_bytes())
}
