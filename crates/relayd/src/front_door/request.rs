//! Tells a DERP upgrade from every other request. hyper cannot leave out the 101 for a fast start, so
//! upgrades never reach it.

use relayd_common::limits::derp::{REQUEST_HEAD_BYTES, REQUEST_HEADERS};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Request {
    Upgrade(Upgrade),
    /// Anything else, including what is not HTTP: hyper words the answer.
    Page,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Upgrade {
    pub head_len: usize,
    /// The client wants no 101 and has not waited for one.
    pub fast_start: bool,
}

impl Request {
    /// `None` until the head is whole.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; REQUEST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let head_len = match request.parse(&bytes[..bytes.len().min(REQUEST_HEAD_BYTES)]) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if bytes.len() < REQUEST_HEAD_BYTES => return None,
            _ => return Some(Self::Page),
        };
        let has = |name: &str, value: &str| {
            request.headers.iter().any(|header| {
                header.name.eq_ignore_ascii_case(name) && header.value.eq_ignore_ascii_case(value.as_bytes())
            })
        };
        let path = request.path.and_then(|target| target.split('?').next());
        // Some clients say "websocket" to get through a proxy, and then speak raw DERP.
        if path == Some("/derp") && (has("Upgrade", "derp") || has("Upgrade", "websocket")) {
            Some(Self::Upgrade(Upgrade { head_len, fast_start: has("Derp-Fast-Start", "1") }))
        } else {
            Some(Self::Page)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_ends_where_its_early_data_begins() {
        let head = b"GET /derp?x HTTP/1.1\r\nupgrade: Derp\r\nDERP-FAST-START: 1\r\n\r\n";
        let upgrade = Request::Upgrade(Upgrade { head_len: head.len(), fast_start: true });
        assert_eq!(Request::parse(&[head, &[2, 0, 0][..]].concat()), Some(upgrade));
        assert!((0..head.len()).all(|cut| Request::parse(&head[..cut]).is_none()));
    }

    #[test]
    fn everything_else_is_a_page() {
        let endless = [b"GET /derp HTTP/1.1\r\nX: ".as_slice(), &[b'a'; REQUEST_HEAD_BYTES]].concat();
        for bytes in [
            b"GET /derp HTTP/1.1\r\n\r\n",
            &b"GET / HTTP/1.1\r\nUpgrade: DERP\r\n\r\n"[..],
            b"\0\0",
            &endless,
        ] {
            assert_eq!(Request::parse(bytes), Some(Request::Page));
        }
    }
}
