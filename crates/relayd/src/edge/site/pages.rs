//! What the DERP listener serves besides DERP.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use relayd_common::limits::derp::REQUEST_HEAD_BYTES;
use relayd_runtime::HandshakeStream;
use tokio::io::{AsyncRead, AsyncWrite};

use super::access::Access;
use super::bootstrap::Bootstrap;
use crate::config::SiteOptions;
use crate::control::mesh::introduction;

/// The challenge of a captive-portal check.
const CHALLENGE_BYTES: usize = 64;

type Introduce = dyn Fn(&str) -> Option<String> + Send + Sync;
type Page = Response<Full<Bytes>>;

const HOME: &str = "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><title>DERP relay</title>\n\
    <h1>DERP relay</h1>\n<p>This is relayd. It passes end-to-end encrypted packets between machines that \
    cannot reach each other directly.</p></html>\n";
const NO_UPGRADE: &str = "DERP needs the request header \"Upgrade: DERP\". If a proxy stands in front of this \
    relay, make it pass the Upgrade and Connection headers over HTTP/1.1.\n";

pub(crate) struct Pages {
    pub options: SiteOptions,
    pub bootstrap: Arc<Bootstrap>,
    /// Makes the text of `/debug/varz`, which the reports know and this layer does not. It may block.
    pub render_varz: Box<dyn Fn() -> String + Send + Sync>,
    /// The page for the servers of the region, from their challenge.
    pub introduce: Box<Introduce>,
}

impl Pages {
    /// Answers one request, and says whether it was well formed. A second could be an upgrade, which hyper must
    /// not see, so the connection then closes.
    pub async fn serve(self: &Arc<Self>, stream: HandshakeStream, client: SocketAddr) -> bool {
        self.exchange(stream, client, false).await
    }

    /// The answer to a request that is only this head, for a connection that goes on.
    pub async fn answer_head(self: &Arc<Self>, head: &[u8], client: SocketAddr) -> Option<Vec<u8>> {
        let mut answer = Vec::new();
        self.exchange(tokio::io::join(head, &mut answer), client, true).await.then_some(answer)
    }

    async fn exchange(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        client: SocketAddr,
        keep_alive: bool,
    ) -> bool {
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let page = answer(self.clone(), request.into_parts().0, client.ip());
            async { Ok::<_, Infallible>(page.await) }
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.keep_alive(keep_alive).half_close(true).max_buf_size(REQUEST_HEAD_BYTES);
        !http.serve_connection(TokioIo::new(stream), service).await.is_err_and(|error| error.is_parse())
    }
}

async fn answer(pages: Arc<Pages>, request: Parts, client: IpAddr) -> Page {
    match request.uri.path() {
        "/derp" if pages.options.retired => text(StatusCode::NOT_FOUND, "DERP is switched off here.\n"),
        "/derp" => with(text(StatusCode::UPGRADE_REQUIRED, NO_UPGRADE), header::UPGRADE, "DERP"),
        // Other pages take any method, as derper's do: HAProxy checks with OPTIONS.
        "/derp/probe" | "/derp/latency-check" if !matches!(request.method, Method::GET | Method::HEAD) => {
            with(text(StatusCode::METHOD_NOT_ALLOWED, "Use GET or HEAD.\n"), header::ALLOW, "GET, HEAD")
        }
        "/derp/probe" | "/derp/latency-check" => {
            with(Page::default(), header::ACCESS_CONTROL_ALLOW_ORIGIN, "*")
        }
        introduction::PATH if let Some(page) = (pages.introduce)(request.uri.query().unwrap_or_default()) => {
            text(StatusCode::OK, page)
        }
        "/generate_204" => no_content(&request.headers),
        "/robots.txt" => text(StatusCode::OK, "User-agent: *\nDisallow: /\n"),
        "/bootstrap-dns" => {
            let names = pages.bootstrap.answer(&request.uri, client);
            with(text(StatusCode::OK, names), header::CONTENT_TYPE, "application/json")
        }
        path if path.starts_with("/debug/") && pages.options.varz.is_some() => {
            let page = tokio::task::spawn_blocking(move || varz(&pages, &request, client)).await;
            page.unwrap_or_else(|_| text(StatusCode::SERVICE_UNAVAILABLE, "The relay is stopping.\n"))
        }
        "*" if request.method == Method::OPTIONS => Page::default(),
        path if path == "/" || pages.options.home_on_every_path => home(&pages),
        _ => text(StatusCode::NOT_FOUND, "Not found.\n"),
    }
}

fn home(pages: &Pages) -> Page {
    let html = if pages.options.shows_home_page { HOME } else { "" };
    let mut page = with(text(StatusCode::OK, html), header::CONTENT_TYPE, "text/html; charset=utf-8");
    if let Some(location) = &pages.options.location {
        *page.status_mut() = StatusCode::FOUND;
        page.headers_mut().insert(header::LOCATION, location.clone());
    }
    with(page, header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'")
}

fn varz(pages: &Pages, request: &Parts, client: IpAddr) -> Page {
    if !pages.options.varz.clone().is_some_and(|options| Access(options).allows(request, client)) {
        return text(StatusCode::FORBIDDEN, "debug access denied\n");
    }
    match request.uri.path() {
        "/debug/varz" => {}
        "/debug/" => return text(StatusCode::OK, "The metrics are at /debug/varz.\n"),
        _ => return text(StatusCode::NOT_FOUND, "Not found.\n"),
    }
    let page = text(StatusCode::OK, (pages.render_varz)());
    with(page, header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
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

fn text(status: StatusCode, body: impl Into<Bytes>) -> Page {
    let mut page = with(Page::new(Full::new(body.into())), header::CONTENT_TYPE, "text/plain; charset=utf-8");
    *page.status_mut() = status;
    with(page, header::X_CONTENT_TYPE_OPTIONS, "nosniff")
}

fn with(mut page: Page, name: header::HeaderName, value: &'static str) -> Page {
    page.headers_mut().insert(name, HeaderValue::from_static(value));
    page
}
