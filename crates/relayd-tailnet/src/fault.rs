//! Why an attempt to follow the control server ended.

use std::fmt::Display;
use std::time::Duration;

use relayd_dial::http_client::HttpError;

/// Characters of a fault's cause that reach the log.
const CAUSE_CHARS: usize = 400;

const REDACTED: &str = "[auth key]";
const REJOIN: &str = "relayd has dropped its netmap and does not join again by itself. To join again, restart \
                      it with a new auth key, or with none for a login link.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unreachable,
    Rejected,
    /// A rejection because the node no longer exists.
    Deleted,
}

#[derive(Debug)]
pub struct Fault {
    pub kind: Kind,
    /// May hold the server's words: show it only through `describe`.
    cause: String,
    fix: &'static str,
    /// The server's `Retry-After`.
    pub wait: Option<Duration>,
}

impl Fault {
    pub fn new(kind: Kind, cause: impl Display, fix: &'static str) -> Self {
        Self { kind, cause: cause.to_string(), fix, wait: None }
    }

    pub fn unreachable(cause: impl Display) -> Self {
        let fix = "Check the control URL and that the server is up. relayd keeps trying, and the last netmap \
                   stays in force.";
        Self::new(Kind::Unreachable, format_args!("cannot follow the control server: {cause}"), fix)
    }

    pub fn rejected(cause: impl Display, fix: &'static str) -> Self {
        Self::new(Kind::Rejected, cause, fix)
    }

    pub fn deleted() -> Self {
        Self::new(Kind::Deleted, "this node was deleted from the tailnet", REJOIN)
    }

    pub fn is_deletion(&self) -> bool {
        self.kind == Kind::Deleted
    }

    pub fn is_rejection(&self) -> bool {
        self.kind != Kind::Unreachable
    }

    /// What `Status::state` becomes.
    pub fn state(&self) -> &'static str {
        if self.is_rejection() { "rejected" } else { "unreachable" }
    }

    pub fn retry_after(self, wait: Option<Duration>) -> Self {
        let Some(time) = wait else { return self };
        let cause = format!("asked to wait {} s: {}", time.as_secs(), self.cause);
        Self { cause, fix: "The server is busy. relayd tries again after that time.", wait, ..self }
    }

    /// Cuts out a secret that the server may have echoed.
    pub fn without(self, secret: &str) -> Self {
        Self { cause: self.cause.replace(secret, REDACTED), ..self }
    }

    /// The advice. It is the same for every repeat of a fault, whatever the server says.
    pub fn fix(&self) -> &'static str {
        self.fix
    }

    pub fn cause(&self, auth_key: Option<&str>) -> String {
        one_line(&self.cause, auth_key)
    }

    pub fn describe(&self, auth_key: Option<&str>) -> String {
        format!("{}. {}", self.cause(auth_key), self.fix)
    }
}

/// A server's words, as one line of bounded length. It may echo the auth key, so that is cut out.
pub fn one_line(text: &str, auth_key: Option<&str>) -> String {
    let text = auth_key.map_or_else(|| text.to_owned(), |key| text.replace(key, REDACTED));
    let text: String = text.trim().trim_end_matches('.').chars().take(CAUSE_CHARS).collect();
    relayd_common::text::printable(&text)
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::unreachable(error)
    }
}

impl From<HttpError> for Fault {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::Untrusted(cause) => Self {
                fix: "If a private CA signed its certificate, give that CA's file as control-ca.",
                ..Self::unreachable(cause)
            },
            other => Self::unreachable(other),
        }
    }
}

impl From<hyper::Error> for Fault {
    fn from(error: hyper::Error) -> Self {
        match std::error::Error::source(&error) {
            Some(source) => Self::unreachable(format_args!("{error}: {source}")),
            None => Self::unreachable(error),
        }
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let late = |_| Fault::unreachable(format_args!("no answer in {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}
