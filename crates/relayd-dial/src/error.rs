use std::fmt::{self, Display};

use relayd_common::limits::dial::STEP;

/// The steps of a dial, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Url,
    Trust,
    Resolve,
    Connect,
    Proxy,
    Tls,
    Upgrade,
    Login,
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Url => "reading the URL",
            Self::Trust => "loading what to trust",
            Self::Resolve => "the name lookup",
            Self::Connect => "the TCP connection",
            Self::Proxy => "using the HTTP proxy",
            Self::Tls => "the TLS handshake",
            Self::Upgrade => "the upgrade to DERP",
            Self::Login => "the DERP login",
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{step} failed: {cause}. {fix}")]
    Failed { step: Step, cause: String, fix: &'static str },
    /// This host lacked resources, so the server may be up.
    #[error("{step} failed: {cause}. This host is short of descriptors, memory or local ports.")]
    Shortage { step: Step, cause: String },
    /// The server closed the connection after it got the client's key.
    #[error("{step} failed: {0}. The server may not admit this key: its log says why.", step = Step::Login)]
    HungUp(String),
    /// The server's own words, which are printed escaped.
    #[error("the server refused the login: {0:?}. Ask its operator to admit this key.")]
    Refused(String),
}

impl Error {
    /// Whether the server closed the connection after it got the key, which is how derper refuses one.
    pub fn is_hang_up(&self) -> bool {
        matches!(self, Self::HungUp(_))
    }
}

impl Step {
    pub(crate) fn failed(self, cause: impl Display, fix: &'static str) -> Error {
        Error::Failed { step: self, cause: cause.to_string(), fix }
    }

    pub(crate) fn shortage(self, cause: impl Display) -> Error {
        Error::Shortage { step: self, cause: cause.to_string() }
    }

    pub(crate) async fn bounded<T>(self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::time::timeout(STEP, work).await.unwrap_or_else(|_| {
            let fix = "Check that the server is up and that no firewall drops the traffic.";
            Err(self.failed(format_args!("no answer in {STEP:?}"), fix))
        })
    }
}
