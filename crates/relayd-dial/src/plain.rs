//! rustls's errors in an operator's words. Its own text quotes the names of its types.

use std::io;

use relayd_common::shortage::is_shortage;
use rustls::{AlertDescription as Alert, CertificateError};

use crate::{Error, Step};

pub fn plain_tls(error: &rustls::Error) -> String {
    use rustls::Error;
    match error {
        Error::General(words) => return words.clone(),
        Error::InvalidCertificate(fault) => return of_certificate(fault),
        Error::AlertReceived(alert) => of_alert(*alert),
        Error::InvalidMessage(_) => "the other side does not speak TLS",
        Error::PeerIncompatible(_) => "the two sides have no TLS version or cipher in common",
        Error::NoApplicationProtocol => "the two sides have no application protocol in common",
        Error::NoCertificatesPresented => "no certificate was presented",
        Error::DecryptError => "a record was damaged on its way",
        Error::InconsistentKeys(_) => "the key does not belong to the certificate",
        _ => "the other side broke the rules of TLS",
    }
    .to_owned()
}

/// The same for an error that may hold one of rustls's.
pub fn plain_io(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(tls) => plain_tls(tls),
        None if error.kind() == io::ErrorKind::UnexpectedEof => "the other side hung up".to_owned(),
        None => error.to_string(),
    }
}

fn of_certificate(fault: &CertificateError) -> String {
    use CertificateError::*;
    let words = match fault {
        NotValidForNameContext { expected, .. } => {
            return format!("the certificate does not name {}", expected.to_str());
        }
        NotValidForName => "is for another name",
        Expired | ExpiredContext { .. } => "has expired",
        NotValidYet | NotValidYetContext { .. } => "is not valid yet",
        UnknownIssuer => "has an issuer that this host does not trust",
        BadSignature => "has a signature that its issuer did not make",
        BadEncoding => "is malformed",
        Revoked => "is revoked",
        InvalidPurpose | InvalidPurposeContext { .. } => "is not meant for a server",
        _ => "is not one that a trusted authority issued to a server",
    };
    format!("the certificate {words}")
}

fn of_alert(alert: Alert) -> &'static str {
    match alert {
        Alert::UnrecognisedName => "the server does not serve this name",
        Alert::ProtocolVersion | Alert::HandshakeFailure | Alert::InsufficientSecurity => {
            "the other side refused the handshake: it has no certificate for this name, or no cipher in common"
        }
        Alert::BadCertificate | Alert::UnknownCA | Alert::CertificateUnknown | Alert::CertificateExpired => {
            "the other side does not accept the certificate"
        }
        Alert::CertificateRequired => "the server wants a client certificate",
        Alert::InternalError => {
            "the other side failed, as a server does that has no certificate for this name"
        }
        _ => "the other side ended the handshake",
    }
}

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
            _ => {
                "Give the certificate's pin, or the file of the CA that signed it. If that is a public one, the server must send its whole chain."
            }
        },
        _ => "Check that this port speaks TLS; if it does not, use http://.",
    };
    Step::Tls.failed(plain_io(error), fix)
}
