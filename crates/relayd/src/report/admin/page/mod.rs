//! The status page's files. They hold no data, so they need no token: the page asks for that.

pub(super) const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The type and the text of the file at `path`.
pub(super) fn file(path: &str) -> Option<(&'static str, &'static str)> {
    match path {
        "/" => Some(("text/html; charset=utf-8", include_str!("index.html"))),
        "/status.css" => Some(("text/css; charset=utf-8", include_str!("status.css"))),
        "/status.js" => Some(("text/javascript; charset=utf-8", include_str!("status.js"))),
        _ => None,
    }
}
