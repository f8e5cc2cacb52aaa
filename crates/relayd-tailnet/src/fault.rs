//! Why an attempt to follow the control server ended.

use std::fmt::Display;

use relayd_common::limits::tailnet::CAUSE_CHARS;

#[derive(Debug)]
pub struct Fault {
    /// What `Status::state` becomes.
    pub state: &'static str,
    /// May hold the server's words: show it only through `describe`.
    cause: String,
    fix: &'static str,
}

impl Fault {
    pub fn unreachable(cause: impl Display) -> Self {
        let fix = "Check the control URL and that the server is up. relayd keeps trying, and the last netmap \
                   stays in force.";
        Self { state: "unreachable", cause: format!("cannot follow the control server: {cause}"), fix }
    }

    /// The dialer's own advice speaks of pins, which a control server cannot have.
    pub fn of_tls(error: relayd_dial::Error) -> Self {
        match error {
            relayd_dial::Error::Failed { cause, .. } if cause.contains("UnknownIssuer") => Self {
                fix: "If a private CA signed its certificate, give that CA's file as control-ca.",
                ..Self::unreachable(cause)
            },
            other => Self::unreachable(other),
        }
    }

    pub fn rejected(cause: impl Display, fix: &'static str) -> Self {
        Self { state: "rejected", cause: cause.to_string(), fix }
    }

    /// The same for every repeat of a fault, whatever its wording.
    pub fn kind(&self) -> &'static str {
        self.fix
    }

    /// One line of bounded length. A server may echo the auth key, so that is cut out.
    pub fn describe(&self, auth_key: Option<&str>) -> String {
        let cause = auth_key.map_or_else(|| self.cause.clone(), |key| self.cause.replace(key, "[auth key]"));
        let cause: String = cause.trim().trim_end_matches('.').chars().take(CAUSE_CHARS).collect();
        format!("{}. {}", relayd_common::text::printable(&cause), self.fix)
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::unreachable(error)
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

pub async fn within<T>(
    limit: std::time::Duration,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let late = |_| Fault::unreachable(format_args!("no answer in {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}
