use std::net::SocketAddr;

use super::settings::Settings;
use super::timeouts::Timeouts;
use crate::api::invalid;
use crate::{Error, Ktls, Tls};

pub(crate) struct DerpOptions {
    pub listen: Option<SocketAddr>,
    pub congestion: Option<String>,
    pub timeouts: Timeouts,
    pub ktls: Ktls,
}

impl DerpOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Self, Error> {
        if settings.ktls == Ktls::On && (settings.derp.is_none() || settings.tls == Tls::Off) {
            return Err(invalid(
                "ktls is on, but DERP or its TLS is off: turn those on, or set ktls to auto or off",
            ));
        }
        Ok(Self {
            listen: settings.derp,
            congestion: settings.tcp_congestion.clone(),
            timeouts: Timeouts::parse(settings)?,
            ktls: settings.ktls,
        })
    }
}
