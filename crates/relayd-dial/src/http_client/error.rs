use std::error::Error as StdError;
use std::{io, iter};

use relayd_common::shortage::is_shortage;
use rustls::CertificateError::{BadSignature, Other, UnknownIssuer};

use crate::{Error, explain_tls, plain_io};

/// Why a request failed. The text holds no user, path or query of a URL, since those may be secret.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    /// This host lacked descriptors, memory or ports, so the server may be up.
    #[error("{0}")]
    Shortage(String),
    /// No root vouches for the server's certificate. The caller knows which option adds one.
    #[error("the TLS handshake failed: {0}")]
    Untrusted(String),
    /// No reply came, or none in time.
    #[error("{0}")]
    Unreachable(String),
    /// The body is too long, or cut short.
    #[error("its reply cannot be read: {0}")]
    Body(String),
}

impl HttpError {
    pub(super) fn of(error: &(dyn StdError + 'static)) -> Self {
        if let Some(error) = chain(error).find_map(|cause| cause.downcast_ref::<Error>()) {
            return match error {
                Error::Shortage { .. } => Self::Shortage(error.to_string()),
                _ => Self::Unreachable(error.to_string()),
            };
        }
        if io_errors(error).any(is_shortage) {
            return Self::Shortage(root_cause(error));
        }
        let tls = io_errors(error).find_map(|io| Some((io, io.get_ref()?.downcast_ref::<rustls::Error>()?)));
        match tls {
            Some((io, rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature | Other(_)))) => {
                Self::Untrusted(plain_io(io))
            }
            Some((io, _)) => Self::Unreachable(explain_tls(io).to_string()),
            None => Self::Unreachable(root_cause(error)),
        }
    }
}

/// The error and its causes. `io::Error::source` would skip the error that it wraps.
fn chain<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

pub(super) fn io_errors<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a io::Error> {
    chain(error).filter_map(|cause| cause.downcast_ref())
}

/// Never the text of a `reqwest::Error`, which quotes the URL.
pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let cause = chain(error).filter(|cause| !cause.is::<reqwest::Error>()).last();
    cause.map_or_else(|| "the request is not valid".into(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_errno_tells_a_shortage_from_an_outage() {
        let is_local = |error: io::Error| matches!(HttpError::of(&error), HttpError::Shortage(_));
        for errno in [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::ENOBUFS] {
            assert!(is_local(io::Error::from_raw_os_error(errno)), "{errno}");
        }
        for errno in [libc::ECONNREFUSED, libc::ECONNRESET, libc::ETIMEDOUT, libc::EHOSTUNREACH] {
            assert!(!is_local(io::Error::from_raw_os_error(errno)), "{errno}");
        }
        assert!(!is_local(io::Error::other("Too many open files (os error 24)")));
        assert!(is_local(io::Error::other(io::Error::from_raw_os_error(libc::ENOBUFS))));
    }
}
