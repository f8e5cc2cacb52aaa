use std::fmt;

/// Why a client did not start, connect or send. Its text names the cause and the fix.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The broad class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is wrong.
    Invalid,
    /// The server or the peer was not reached, was not trusted, or closed the connection without a reason.
    Connect,
    /// The server said that it does not admit this key, or the peer that it does not allow it.
    Refused,
    /// The client was closed, or the tokio runtime on which it was started has shut down.
    Stopped,
    /// The path is busy, and [`try_send`](crate::Client::try_send) sent nothing.
    WouldBlock,
}

impl Error {
    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self { kind: ErrorKind::Invalid, message: message.to_string() }
    }

    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message }
    }

    pub(crate) fn of_dial(error: &relayd_dial::Error) -> Self {
        let refused = matches!(error, relayd_dial::Error::Refused(_));
        Self {
            kind: if refused { ErrorKind::Refused } else { ErrorKind::Connect },
            message: error.to_string(),
        }
    }

    pub(crate) fn stopped() -> Self {
        Self {
            kind: ErrorKind::Stopped,
            message: "the client's runtime has shut down; start a new client".into(),
        }
    }

    pub(crate) fn closed() -> Self {
        Self { kind: ErrorKind::Stopped, message: "the client was closed; start a new client".into() }
    }

    pub(crate) fn would_block() -> Self {
        Self { kind: ErrorKind::WouldBlock, message: "the path is busy; try again, or wait with send".into() }
    }

    /// What kind of fault it was.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}
