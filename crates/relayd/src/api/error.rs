use std::fmt;
use std::panic::AssertUnwindSafe;

/// Why a relay did not start, or refused a request. Its text names the cause and the fix.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Wrapped, so that an error can still cross `catch_unwind`.
    source: AssertUnwindSafe<Option<Box<dyn std::error::Error + Send + Sync>>>,
}

/// The broad class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is wrong, or two contradict each other.
    Invalid,
    /// A listener could not be bound.
    Bind,
    /// A key, a certificate or the state directory cannot be read or written.
    Storage,
    /// The system refused something else, such as a thread or io_uring.
    System,
    /// The service is switched off or full.
    Unavailable,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: AssertUnwindSafe(None) }
    }

    pub(crate) fn because(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: AssertUnwindSafe(Some(source.into())), ..self }
    }

    /// The broad class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    /// The system's own error, such as an [`std::io::Error`], where there is one. The text already includes it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub(crate) fn storage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Storage, message)
}
