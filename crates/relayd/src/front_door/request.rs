//! Tells a DERP upgrade from every other request. hyper cannot leave out the 101 for a fast start, so
//! upgrades never reach it.

use relayd_common::limits::derp::{REQUEST_HEAD_BYTES, REQUEST_HEADERS};

use super::websocket;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Request {
    Upgrade(Upgrade),
    /// For DERP's path, but with no upgrade. It is answered as a page.
    MissingUpgrade,
    /// Anything else, including what is not HTTP: hyper words the answer.
    Page,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Upgrade {
    pub head_len: usize,
    pub switch: Switch,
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
        if request.path.and_then(|target| target.split('?').next()) != Some("/derp") {
            return Some(Self::Page);
        }
        let has = |name: &str, value: &str| {
            let lines = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            let mut items = lines.flat_map(|header| header.value.split(|&byte| byte == b','));
            items.any(|item| item.trim_ascii().eq_ignore_ascii_case(value.as_bytes()))
        };
        let says_websocket = has("Upgrade", "websocket");
        // Without the subprotocol, a client says "websocket" to get through a proxy and then speaks raw DERP.
        let switch = if says_websocket && has("Sec-WebSocket-Protocol", websocket::SUBPROTOCOL) {
            Switch::WebSocket(websocket::answer(&request))
        } else if !says_websocket && !has("Upgrade", "derp") {
            return Some(Self::MissingUpgrade);
        } else if has("Derp-Fast-Start", "1") {
            Switch::FastStart
        } else {
            Switch::Derp
        };
        Some(Self::Upgrade(Upgrade { head_len, switch }))
    }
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
        let upgrade = Request::Upgrade(Upgrade { head_len: head.len(), switch: Switch::FastStart });
        assert_eq!(parse(&[head, &[2, 0, 0][..]].concat()), Some(upgrade));
        assert!((0..head.len()).all(|cut| parse(&head[..cut]).is_none()));
    }

    #[test]
    fn a_websocket_without_the_subprotocol_is_raw_derp() {
        let head = b"GET /derp HTTP/1.1\r\nUpgrade: WebSocket\r\n\r\n";
        assert_eq!(
            parse(head),
            Some(Request::Upgrade(Upgrade { head_len: head.len(), switch: Switch::Derp }))
        );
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
