//! Answers the control server's checks that this node is alive, as `controlclient.Direct.answerPing` does.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use relayd_dial::http_client::Url;
use tokio::task::JoinSet;
use tracing::{Instrument, debug};

use crate::config::{self, Config, REQUEST};
use crate::control::{Control, Requests};
use crate::fault::{Fault, within};
use crate::message::PingRequest;

/// Pings of the control server that are being answered at once.
const PINGS: usize = 8;
/// The URL and the payload of one of them.
const PING_BYTES: usize = 64 << 10;

/// Each answer has its own task, so that a slow one does not block the netmap stream.
#[derive(Default)]
pub struct Pings {
    last_url: String,
    answers: JoinSet<()>,
}

impl Pings {
    pub fn answer(&mut self, ping: PingRequest, control: &Control, config: &Config) {
        while self.answers.try_join_next().is_some() {}
        if ping.url == self.last_url {
            return;
        }
        if self.answers.len() >= PINGS || ping.url.len() + ping.payload.len() > PING_BYTES {
            return debug!("a ping of the control server is too large, or too many are being answered");
        }
        self.last_url.clone_from(&ping.url);
        let requests = control.requests.clone();
        let config = config.clone();
        let answer = async move {
            if let Err(fault) = within(REQUEST, ping.answer(&requests, &config)).await {
                debug!("a ping got no answer: {}", fault.cause(None));
            }
        };
        self.answers.spawn(answer.in_current_span());
    }
}

impl PingRequest {
    async fn answer(self, requests: &Requests, config: &Config) -> Result<(), Fault> {
        let url = Url::parse(&self.url).map_err(Fault::unreachable)?;
        let path = url.query().map_or_else(|| url.path().into(), |query| format!("{}?{query}", url.path()));
        match &*self.types {
            "c2n" => {
                let request = BASE64_STANDARD.decode(&self.payload).map_err(Fault::unreachable)?;
                let response = serve_c2n(&request).await?;
                requests.send(Request::builder().method(Method::POST), &path, response).await.map(drop)
            }
            "" if self.url_is_noise => {
                requests.send(Request::builder().method(Method::HEAD), &path, Vec::new()).await.map(drop)
            }
            "" => head(url, config).await,
            _ => Err(Fault::unreachable(
                "it asked for a ping of a peer, and relayd carries no WireGuard traffic",
            )),
        }
    }
}

/// Plain HTTP goes only to the control server, which could otherwise reach what listens on this host or its network.
async fn head(url: Url, config: &Config) -> Result<(), Fault> {
    let is_control = Url::parse(&config.control_url).is_ok_and(|control| control.origin() == url.origin());
    if url.scheme() != "https" && !is_control {
        return Err(Fault::unreachable("its ping URL is neither its own nor https"));
    }
    let client = config::client(config, url.scheme() == "https").map_err(Fault::unreachable)?;
    client.send(client.request(Method::HEAD, url)).await.map(drop).map_err(Fault::unreachable)
}

/// The HTTP/1 response to a control-to-node request, as in `c2n.answerC2NPing`.
async fn serve_c2n(request: &[u8]) -> Result<Vec<u8>, Fault> {
    let handler = service_fn(async |request: Request<Incoming>| {
        if request.uri().path() == "/echo" {
            return Ok(Response::new(Full::new(request.into_body().collect().await?.to_bytes())));
        }
        let mut refusal = Response::new(Full::from("unknown c2n path\n"));
        *refusal.status_mut() = StatusCode::BAD_REQUEST;
        Ok::<_, hyper::Error>(refusal)
    });
    let mut response = Vec::new();
    let stream = TokioIo::new(tokio::io::join(request, &mut response));
    http1::Builder::new().half_close(true).keep_alive(false).serve_connection(stream, handler).await?;
    Ok(response)
}
