use std::io;

use relayd_common::shortage::is_shortage;
use rustls::CertificateError;

use crate::{Error, Step, plain_io};

/// Adds the fix to the error of a TLS handshake.
pub fn explain_tls(error: &io::Error) -> Error {
    use CertificateError::{
        Expired, ExpiredContext, NotValidForName, NotValidForNameContext, NotValidYet, NotValidYetContext,
    };
    if is_shortage(error) {
        return Step::Tls.shortage(error);
    }
    let fix = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::General(cause)) => {
            return Step::Tls.failed(cause, "Compare the pin with the server's own DERP map entry.");
        }
        Some(rustls::Error::InvalidCertificate(fault)) => match fault {
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
                "Renew the certificate, or correct this host's clock."
            }
            NotValidForName | NotValidForNameContext { .. } => "Use a name that the certificate lists.",
            _ => "Give the certificate's pin, or the file of the CA that signed it.",
        },
        _ => "Check that this port speaks TLS; if it does not, use http://.",
    };
    Step::Tls.failed(plain_io(error), fix)
}
