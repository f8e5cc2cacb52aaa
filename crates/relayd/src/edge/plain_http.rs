//! The plain-HTTP listener: ACME challenges, the captive-portal check, and a redirect to HTTPS. Never DERP.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, LOCATION};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use relayd_common::limits::derp::REQUEST_HEAD_BYTES;
use relayd_derp::Close;
use relayd_runtime::HandshakeStream;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::site::Pages;
use crate::api::Host;
use crate::base::identity::Identity;
use crate::base::listen::accept;
use crate::dataplane::derp::Derp;

/// The life of a plain-HTTP connection, which carries one request.
const HTTP_TIME: Duration = Duration::from_secs(10);

const CHALLENGES: &str = "/.well-known/acme-challenge/";
/// Pages that are the same as on the DERP listener, as they are in derper.
const SHARED_PAGES: [&[u8]; 3] = [b"/generate_204", b"/debug", b"*"];

pub(crate) struct PlainHttp {
    pub connections: usize,
    /// Where HTTPS is, unless that is port 443 or a proxy.
    pub https_port: Option<u16>,
    pub identity: Arc<Identity>,
    pub pages: Arc<Pages>,
    /// Its closes are counted with those of the DERP listener.
    pub derp: Arc<Derp>,
}

pub(crate) async fn serve(service: Arc<PlainHttp>, listener: TcpListener) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let (socket, address) = accept(&listener).await;
        open.retain(|task| !task.is_finished());
        if open.len() >= service.connections
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            // Until then it still has its descriptor.
            let _ = oldest.await;
            service.derp.closes.add(Close::OutOfResources, 1);
        }
        let service = service.clone();
        open.push_back(tokio::spawn(async move {
            let served = timeout(HTTP_TIME, receive(&service, socket, address)).await == Ok(Some(true));
            service.derp.closes.add(if served { Close::PageServed } else { Close::BadRequest }, 1);
        }));
    }
}

/// Answers one request, and says whether it was well formed.
async fn receive(service: &Arc<PlainHttp>, socket: TcpStream, address: SocketAddr) -> Option<bool> {
    let mut stream = HandshakeStream::accept(socket, None, &[]).ok()?;
    while !stream.buffered().contains(&b'\n') && stream.buffered().len() < REQUEST_HEAD_BYTES {
        stream.fill().await.ok()?;
    }
    let target = stream.buffered().split(|&byte| byte == b' ').nth(1).unwrap_or_default();
    if SHARED_PAGES.iter().any(|page| target.starts_with(page)) {
        return Some(service.pages.serve(stream, address).await);
    }
    let answers = hyper::service::service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(answer(service, &request)))
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(REQUEST_HEAD_BYTES);
    Some(http.serve_connection(TokioIo::new(stream), answers).await.is_ok())
}

fn answer(service: &PlainHttp, request: &Request<Incoming>) -> Response<Full<Bytes>> {
    let (status, text, location) = match request.uri().path().strip_prefix(CHALLENGES) {
        Some(token) => match service.identity.http_challenge(token) {
            Some(answer) => (StatusCode::OK, answer, None),
            None => (StatusCode::NOT_FOUND, "No such challenge is under way.\n".into(), None),
        },
        None => {
            let location = over_https(service, request);
            (
                location.as_ref().map_or(StatusCode::BAD_REQUEST, |_| StatusCode::FOUND),
                "Use HTTPS.\n".into(),
                location,
            )
        }
    };
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().extend(location.map(|location| (LOCATION, location)));
    response
}

/// The same page on the DERP listener, or on the proxy in front of a plain one.
fn over_https(service: &PlainHttp, request: &Request<Incoming>) -> Option<HeaderValue> {
    let path = request.uri().path_and_query()?.as_str();
    if !matches!(*request.method(), Method::GET | Method::HEAD) || !path.starts_with('/') {
        return None;
    }
    // A load balancer's check may be HTTP/1.0, with no Host.
    let host = match (request.headers().get(HOST), &service.identity.host) {
        (Some(asked), _) => Authority::try_from(asked.as_bytes()).ok()?.host().to_owned(),
        (None, Some(Host::Ip(IpAddr::V6(ip)))) => format!("[{ip}]"),
        (None, own) => own.as_ref()?.to_string(),
    };
    let port = service.https_port.map(|port| format!(":{port}")).unwrap_or_default();
    format!("https://{host}{port}{path}").try_into().ok()
}
