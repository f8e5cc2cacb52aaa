use std::time::{SystemTime, UNIX_EPOCH};

use x509_parser::parse_x509_certificate;

use crate::{Pin, Transport};

/// The certificate that a server has shown.
#[derive(Clone, Copy, Debug)]
pub struct Leaf {
    pub pin: Pin,
    pub is_self_signed: bool,
    pub days_left: f64,
    /// From 1 when it is new to 0 when it expires.
    pub life_left: f64,
}

impl Leaf {
    /// `None` without TLS.
    pub fn of(transport: &Transport) -> Option<Self> {
        let Transport::Right(tls) = transport else { return None };
        let der = tls.get_ref().1.peer_certificates()?.first()?;
        let (_, leaf) = parse_x509_certificate(der).ok()?;
        let [start, end] =
            [leaf.validity().not_before, leaf.validity().not_after].map(|at| at.timestamp() as f64);
        let left = end - SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs_f64();
        Some(Self {
            pin: Pin::of(der),
            is_self_signed: leaf.subject().as_raw() == leaf.issuer().as_raw(),
            days_left: left / 86_400.0,
            life_left: left / (end - start).max(1.0),
        })
    }
}
