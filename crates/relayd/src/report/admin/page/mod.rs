//! The status page's files. They hold no data, so they need no token: the page asks for that.

pub(super) const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The type and the text of the file at `path`.
pub(super) fn file(path: &str) -> Option<(&'static str, &'static str)> {
    match path {
        "/" => Some(("text/html; charset=utf-8", include_str!("index.html"))),
        "/status.css" => Some(("text/css; charset=utf-8", include_str!("status.css"))),
        "/status.js" => Some((SCRIPT, include_str!("status.js"))),
        "/api.js" => Some((SCRIPT, include_str!("api.js"))),
        "/kick.js" => Some((SCRIPT, include_str!("kick.js"))),
        "/usage.js" => Some((SCRIPT, include_str!("usage.js"))),
        "/dom.js" => Some((SCRIPT, include_str!("dom.js"))),
        "/format.js" => Some((SCRIPT, include_str!("format.js"))),
        "/chart.js" => Some((SCRIPT, include_str!("chart.js"))),
        "/table.js" => Some((SCRIPT, include_str!("table.js"))),
        "/views.js" => Some((SCRIPT, include_str!("views.js"))),
        _ => None,
    }
}
