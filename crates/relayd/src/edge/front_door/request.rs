//! Tells a DERP upgrade from every other request. hyper cannot leave out the 101 for a fast start, so
//! upgrades never reach it.

use relayd_common::limits::derp::REQUEST_HEAD_BYTES;
use tungstenite::handshake::server::{create_response, write_response};
use tungstenite::{Error, http};

/// Header lines in an HTTP request.
const REQUEST_HEADERS: usize = 100;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Request {
    Upgrade(Upgrade),
    /// For DERP's path, but with no upgrade. It is answered as a page.
    MissingUpgrade,
    /// A probe with no body, whose connection stays open: a browser times its second one. It has the head's length.
    Probe(usize),
    /// Anything else, including what is not HTTP: hyper words the answer.
    Page,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Upgrade {
    pub head_len: usize,
    pub switch: Switch,
    /// The region's first node, if the client could not reach that.
    pub ideal_node: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Switch {
    Derp,
    /// The client wants no 101 and has not waited for one.
    FastStart,
    /// With the answer that accepts or refuses it.
    WebSocket(Result<Vec<u8>, Vec<u8>>),
}

impl Request {
    /// `None` until the head is whole. Then `on_headers` sees its headers, if it is well formed.
    pub fn parse(bytes: &[u8], on_headers: impl FnOnce(&[httparse::Header])) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; REQUEST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let head_len = match request.parse(&bytes[..bytes.len().min(REQUEST_HEAD_BYTES)]) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if bytes.len() < REQUEST_HEAD_BYTES => return None,
            _ => return Some(Self::Page),
        };
        on_headers(request.headers);
        let lines = |name: &'static str| {
            request.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name))
        };
        let has = |name, value: &str| {
            let mut items = lines(name).flat_map(|header| header.value.split(|&byte| byte == b','));
            items.any(|item| item.trim_ascii().eq_ignore_ascii_case(value.as_bytes()))
        };
        let may_stay = || {
            let has_body = lines("Content-Length").chain(lines("Transfer-Encoding")).next().is_some();
            request.version == Some(1) && !has_body && !has("Connection", "close")
        };
        match request.path.and_then(|target| target.split('?').next()) {
            Some("/derp") => {}
            Some("/derp/probe" | "/derp/latency-check") if may_stay() => return Some(Self::Probe(head_len)),
            _ => return Some(Self::Page),
        }
        let says_websocket = has("Upgrade", "websocket");
        // Without the subprotocol, a client says "websocket" to get through a proxy and then speaks raw DERP.
        let switch = if says_websocket && has("Sec-WebSocket-Protocol", SUBPROTOCOL) {
            Switch::WebSocket(answer(&request))
        } else if !says_websocket && !has("Upgrade", "derp") {
            return Some(Self::MissingUpgrade);
        } else if has("Derp-Fast-Start", "1") {
            Switch::FastStart
        } else {
            Switch::Derp
        };
        let ideal_node =
            lines("Ideal-Node").next().map(|header| String::from_utf8_lossy(header.value).into_owned());
        Some(Self::Upgrade(Upgrade { head_len, switch, ideal_node }))
    }
}

// The handshake of DERP inside a WebSocket.

pub(super) const SUBPROTOCOL: &str = "derp";

/// The answer that accepts a handshake, or else the one that says what is wrong with it. Any origin will
/// do, since a client proves its key and no cookie counts.
pub(super) fn answer(request: &httparse::Request) -> Result<Vec<u8>, Vec<u8>> {
    accept(request).map_err(|error| {
        let head = "HTTP/1.1 400 Bad Request\r\nConnection: close\r\nSec-WebSocket-Version: 13\r\n\
                    Content-Type: text/plain";
        format!("{head}\r\n\r\n{error}\n").into_bytes()
    })
}

fn accept(request: &httparse::Request) -> Result<Vec<u8>, Error> {
    let version = if request.version == Some(1) { http::Version::HTTP_11 } else { http::Version::HTTP_10 };
    let start = http::Request::builder().method(request.method.unwrap_or_default()).version(version);
    let request = request.headers.iter().fold(start, |request, line| request.header(line.name, line.value));
    let (mut response, mut bytes) = (create_response(&request.body(())?)?, Vec::new());
    let subprotocol = http::HeaderValue::from_static(SUBPROTOCOL);
    response.headers_mut().insert(http::header::SEC_WEBSOCKET_PROTOCOL, subprotocol);
    write_response(&mut bytes, &response)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(bytes: &[u8]) -> Option<Request> {
        Request::parse(bytes, |_| {})
    }

    #[test]
    fn an_upgrade_ends_where_its_early_data_begins() {
        let head = b"GET /derp?x HTTP/1.1\r\nupgrade: Derp\r\nDERP-FAST-START: 1\r\n\r\n";
        let upgrade =
            Request::Upgrade(Upgrade { head_len: head.len(), switch: Switch::FastStart, ideal_node: None });
        assert_eq!(parse(&[head, &[2, 0, 0][..]].concat()), Some(upgrade));
        assert!((0..head.len()).all(|cut| parse(&head[..cut]).is_none()));
    }

    #[test]
    fn a_websocket_without_the_subprotocol_is_raw_derp() {
        let head = b"GET /derp HTTP/1.1\r\nUpgrade: WebSocket\r\n\r\n";
        assert_eq!(
            parse(head),
            Some(Request::Upgrade(Upgrade { head_len: head.len(), switch: Switch::Derp, ideal_node: None }))
        );
    }

    #[test]
    fn only_a_probe_whose_end_is_plain_keeps_its_connection() {
        assert_eq!(parse(b"HEAD /derp/probe HTTP/1.1\r\n\r\nnext"), Some(Request::Probe(29)));
        for rest in
            ["0", "1\r\nConnection: Close", "1\r\nContent-Length: 1", "1\r\nTransfer-Encoding: chunked"]
        {
            assert_eq!(
                parse(format!("GET /derp/probe HTTP/1.{rest}\r\n\r\n").as_bytes()),
                Some(Request::Page)
            );
        }
    }

    #[test]
    fn everything_else_is_a_page() {
        let endless = [b"GET /derp HTTP/1.1\r\nX: ".as_slice(), &[b'a'; REQUEST_HEAD_BYTES]].concat();
        for bytes in [&b"GET / HTTP/1.1\r\nUpgrade: DERP\r\n\r\n"[..], b"\0\0", &endless] {
            assert_eq!(parse(bytes), Some(Request::Page));
        }
        assert_eq!(parse(b"GET /derp HTTP/1.1\r\n\r\n"), Some(Request::MissingUpgrade));
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;
    use crate::config::ProxyOptions;
    use crate::edge::front_door::proxy::Proxies;
    use crate::{ProxyHeader, Relay};

    #[test]
    fn preambles_and_heads() {
        let headers = [
            ProxyHeader::ProxyProtocol,
            ProxyHeader::XForwardedFor,
            ProxyHeader::XRealIp,
            ProxyHeader::Forwarded,
        ];
        let all = headers.map(|header| {
            Proxies::new(
                ProxyOptions::parse(&Relay::builder().trusted_proxy("10.0.0.0/8").proxy_header(header).0)
                    .unwrap(),
            )
        });
        let [proxy, stranger] = ["10.0.0.1:1", "192.0.2.1:1"].map(|address| address.parse().unwrap());
        let seeds: [&[u8]; _] = [
        b"GET /derp?a HTTP/1.1\r\nUpgrade: DERP\r\nDerp-Fast-Start: 1\r\nX-Forwarded-For: ::1, 10.0.0.2:3\r\nX-Real-IP: 1.1.1.1\r\n\r\n",
        b"GET /derp HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: derp\r\nSec-WebSocket-Version: 13\r\n\
          Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nForwarded: by=a;for=\"[::2]:_x\", for=10.0.0.3\r\n\r\n",
        b"PROXY TCP4 203.0.113.7 10.0.0.2 258 443\r\n",
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xcb\0\x71\x07\x0a\0\0\x02\x01\x02\x01\xbb",
    ];
        relayd_fuzz::bytes(&seeds, |bytes| {
            assert!(
                all[0]
                    .read_preamble(proxy, bytes)
                    .ok()
                    .flatten()
                    .is_none_or(|(_, length)| length <= bytes.len())
            );
            assert!(
                all[0]
                    .read_preamble(stranger, bytes)
                    .ok()
                    .flatten()
                    .is_none_or(|found| found == (stranger, 0))
            );
            let request = Request::parse(bytes, |headers| {
                for proxies in &all {
                    let client = proxies.client_of(proxy, headers);
                    assert_eq!(
                        (client.ip().to_canonical(), proxies.client_of(stranger, headers)),
                        (client.ip(), stranger)
                    );
                }
            });
            assert!(!matches!(request, Some(Request::Upgrade(upgrade)) if upgrade.head_len > bytes.len()));
        });
    }
}
