//! What the DERP listener serves besides DERP.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use relayd_common::limits::derp::REQUEST_HEAD_BYTES;
use relayd_runtime::HandshakeStream;

type Page = Response<Full<Bytes>>;

const CHALLENGE_BYTES: usize = 64;
const HOME: &str = "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><title>DERP relay</title>\n\
    <h1>DERP relay</h1>\n<p>This is relayd. It passes end-to-end encrypted packets between machines that \
    cannot reach each other directly.</p></html>\n";
const NO_UPGRADE: &str = "DERP needs the request header \"Upgrade: DERP\". If a proxy stands in front of this \
    relay, make it pass the Upgrade and Connection headers over HTTP/1.1.\n";

/// Answers one request, and says whether it was well formed. A second could be an upgrade, which hyper must
/// not see, so the connection then closes.
pub(super) async fn serve(stream: HandshakeStream) -> bool {
    let service =
        hyper::service::service_fn(async |request: Request<Incoming>| Ok::<_, Infallible>(answer(&request)));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(REQUEST_HEAD_BYTES);
    !http.serve_connection(TokioIo::new(stream), service).await.is_err_and(|error| error.is_parse())
}

fn answer<B>(request: &Request<B>) -> Page {
    match request.uri().path() {
        "/derp" => with(text(StatusCode::UPGRADE_REQUIRED, NO_UPGRADE), header::UPGRADE, "DERP"),
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            with(text(StatusCode::METHOD_NOT_ALLOWED, "Use GET or HEAD.\n"), header::ALLOW, "GET, HEAD")
        }
        "/derp/probe" | "/derp/latency-check" => {
            with(Page::default(), header::ACCESS_CONTROL_ALLOW_ORIGIN, "*")
        }
        "/generate_204" => no_content(request.headers()),
        "/robots.txt" => text(StatusCode::OK, "User-agent: *\nDisallow: /\n"),
        "/" => {
            let page = with(text(StatusCode::OK, HOME), header::CONTENT_TYPE, "text/html; charset=utf-8");
            with(page, header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'")
        }
        _ => text(StatusCode::NOT_FOUND, "Not found.\n"),
    }
}

/// Clients detect a captive portal by whether their challenge comes back.
fn no_content(request: &HeaderMap) -> Page {
    let mut page = with(
        Page::default(),
        header::CACHE_CONTROL,
        "no-cache, no-store, must-revalidate, no-transform, max-age=0",
    );
    *page.status_mut() = StatusCode::NO_CONTENT;
    let challenge = request.get("X-Tailscale-Challenge").map_or(&[][..], HeaderValue::as_bytes);
    if (1..=CHALLENGE_BYTES).contains(&challenge.len())
        && challenge.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_:".contains(byte))
        && let Ok(response) = HeaderValue::from_bytes(&[b"response ", challenge].concat())
    {
        page.headers_mut().insert("X-Tailscale-Response", response);
    }
    page
}

fn text(status: StatusCode, body: &'static str) -> Page {
    let mut page = with(Page::new(body.into()), header::CONTENT_TYPE, "text/plain; charset=utf-8");
    *page.status_mut() = status;
    with(page, header::X_CONTENT_TYPE_OPTIONS, "nosniff")
}

fn with(mut page: Page, name: header::HeaderName, value: &'static str) -> Page {
    page.headers_mut().insert(name, HeaderValue::from_static(value));
    page
}
